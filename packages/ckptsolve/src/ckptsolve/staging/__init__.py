"""From a graph to a chain of stages, and from a schedule back to a plan for that graph.

`cuts.py` and `stages.py` make the chain, `solving.py` schedules it, and `prediction.py` simulates
the result node by node. `chunking.py` and `compiling.py` rewrite a graph beforehand.
"""

from ckptsolve.staging.branching import (
    Branch,
    continued,
    fastest_leaf,
    fastest_plan,
    mapped,
    smallest_leaf,
    smallest_plan,
)
from ckptsolve.staging.breakdown import memory_by_kind
from ckptsolve.staging.chunking import chunk_loss, has_chunked_loss
from ckptsolve.staging.compiling import check_compile, compile_stages
from ckptsolve.staging.drift import local_ops, measured_over_described, rescale
from ckptsolve.staging.forms import Forms, computing_seconds, described_seconds
from ckptsolve.staging.merging import merge_stages
from ckptsolve.staging.placement import KINDS, Hold, Stepping, Streaming, WeightPlacement
from ckptsolve.staging.plan import Plan, PlannedStep, is_weight_copy, resting_phrase, saving_phrases
from ckptsolve.staging.prediction import COPY_INTERFERENCE, note_schedule, predict
from ckptsolve.staging.restoring import restore
from ckptsolve.staging.schedules import ROUNDING, Finisher, ScheduleOptions
from ckptsolve.staging.segments import Forward, NodeSequence, Redo
from ckptsolve.staging.solving import SOLVERS, OneDevice, check_solver, plan_within, solve
from ckptsolve.staging.stages import Stages, linearize

__all__ = [
    "COPY_INTERFERENCE",
    "KINDS",
    "ROUNDING",
    "SOLVERS",
    "Branch",
    "Finisher",
    "Forms",
    "Forward",
    "Hold",
    "NodeSequence",
    "OneDevice",
    "Plan",
    "PlannedStep",
    "Redo",
    "ScheduleOptions",
    "Stages",
    "Stepping",
    "Streaming",
    "WeightPlacement",
    "check_compile",
    "check_solver",
    "chunk_loss",
    "compile_stages",
    "computing_seconds",
    "continued",
    "described_seconds",
    "fastest_leaf",
    "fastest_plan",
    "has_chunked_loss",
    "is_weight_copy",
    "linearize",
    "local_ops",
    "mapped",
    "measured_over_described",
    "memory_by_kind",
    "merge_stages",
    "note_schedule",
    "plan_within",
    "predict",
    "rescale",
    "resting_phrase",
    "restore",
    "saving_phrases",
    "smallest_leaf",
    "smallest_plan",
    "solve",
]
