"""Train an unchanged PyTorch model across devices within a memory budget."""

from shardruntime.buckets import Overlap, plan_overlap
from shardruntime.calibration import calibrate
from shardruntime.comm_apply import apply_sharding
from shardruntime.comm_metainfo import annotate_communication
from shardruntime.dispatch import assemble
from shardruntime.parallelizing import parallelize
from shardruntime.planning import plan
from shardruntime.plans import Plan
from shardruntime.preparation import prepare

__all__ = [
    "Overlap",
    "Plan",
    "annotate_communication",
    "apply_sharding",
    "assemble",
    "calibrate",
    "parallelize",
    "plan",
    "plan_overlap",
    "prepare",
]
