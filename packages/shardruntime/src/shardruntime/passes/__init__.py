"""The passes from a sharding to a module.

`comm_apply.py` makes a rank's graph, `comm_metainfo.py` costs its collectives, `overlap.py` buckets
them around a schedule, and `assembling.py` makes the module.
"""

from shardruntime.passes.assembling import assemble
from shardruntime.passes.comm_apply import apply_sharding, example_frame
from shardruntime.passes.comm_metainfo import annotate_communication
from shardruntime.passes.lowering import per_rank_graph, whole_graph
from shardruntime.passes.overlap import Overlap, plan_overlap, restore_overlap

__all__ = [
    "Overlap",
    "annotate_communication",
    "apply_sharding",
    "assemble",
    "example_frame",
    "per_rank_graph",
    "plan_overlap",
    "restore_overlap",
    "whole_graph",
]
