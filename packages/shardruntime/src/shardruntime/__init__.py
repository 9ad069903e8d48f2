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
    # Most users need only these.
    "parallelize",
    "plan",
    "Plan",
    "calibrate",
    # The passes.
    "apply_sharding",
    "annotate_communication",
    "plan_overlap",
    "Overlap",
    "prepare",
    "assemble",
]
