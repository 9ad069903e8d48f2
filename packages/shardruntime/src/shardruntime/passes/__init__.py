"""The passes from a sharding to a module.

`comm_apply.py` makes a rank's graph, `comm_metainfo.py` costs its collectives, `overlap.py` buckets
them around a schedule, and `assembling.py` makes the module. For micro-batches, `hoisting.py` takes
the weights' collectives out of the graph, and `pipelining.py` cuts it into stages.
"""

from shardruntime.passes.assembling import assemble
from shardruntime.passes.comm_apply import apply_sharding, lower_part
from shardruntime.passes.comm_metainfo import annotate_communication, charged_seconds
from shardruntime.passes.hoisting import gathers_weights, hoist_weights
from shardruntime.passes.overlap import (
    UNLIMITED,
    Overlap,
    merged_messages,
    overlap_within,
    plan_overlap,
    restore_overlap,
    unhidden_seconds,
)
from shardruntime.passes.pipelining import StageCutter

__all__ = [
    "UNLIMITED",
    "Overlap",
    "StageCutter",
    "annotate_communication",
    "apply_sharding",
    "assemble",
    "charged_seconds",
    "gathers_weights",
    "hoist_weights",
    "lower_part",
    "merged_messages",
    "overlap_within",
    "plan_overlap",
    "restore_overlap",
    "unhidden_seconds",
]
