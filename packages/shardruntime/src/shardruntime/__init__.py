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
    "Bucket",
    "Overlap",
    "Plan",
    "Solution",
    "annotate_communication",
    "apply_sharding",
    "assemble",
    "calibrate",
    "gathered",
    # Most users need only these.
    "parallelize",
    "plan",
    "plan_overlap",
    "prepare",
    # The passes.
    "solve",
]
