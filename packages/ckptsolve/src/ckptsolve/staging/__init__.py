"""From a graph to a chain of stages, and from a schedule back to a plan for that graph.

`cuts.py` and `stages.py` make the chain, `solving.py` schedules it, and `prediction.py` simulates
the result node by node. `chunking.py` and `compiling.py` rewrite a graph beforehand.
"""

from ckptsolve.staging.chunking import charge_at_least, chunk_loss
from ckptsolve.staging.compiling import check_compile, compile_stages
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.restoring import restore
from ckptsolve.staging.segments import Forward, NodeSequence, Redo
from ckptsolve.staging.solving import SOLVERS, check_solver, solve
from ckptsolve.staging.stages import Stages, linearize

__all__ = [
    "Forward",
    "NodeSequence",
    "Plan",
    "Redo",
    "SOLVERS",
    "Stages",
    "charge_at_least",
    "check_compile",
    "check_solver",
    "chunk_loss",
    "compile_stages",
    "linearize",
    "restore",
    "solve",
]
