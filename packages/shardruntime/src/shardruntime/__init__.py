"""Train an unchanged PyTorch model across devices within a memory budget."""

from shardruntime.parallelizing import parallelize
from shardruntime.passes import (
    Overlap,
    annotate_communication,
    apply_sharding,
    assemble,
    plan_overlap,
)
from shardruntime.planner import Solution, calibrate, plan, solve
from shardruntime.plans import Plan
from shardruntime.running import Bucket
from shardruntime.weights import gathered, prepare

__all__ = [
    # Most users need only these.
    "parallelize",
    "plan",
    "Plan",
    "calibrate",
    "gathered",
    # The passes.
    "solve",
    "Solution",
    "apply_sharding",
    "annotate_communication",
    "plan_overlap",
    "Overlap",
    "Bucket",
    "prepare",
    "assemble",
]
