"""Fit a training step into a memory budget by recomputing and offloading activations."""

from ckptsolve.budget import minimum_budget
from ckptsolve.chain import Chain, Recording, Stage
from ckptsolve.chen import chen
from ckptsolve.chunking import chunk_loss
from ckptsolve.compiling import compile_stages
from ckptsolve.fitting import fit
from ckptsolve.plan import Plan
from ckptsolve.pofo import pofo
from ckptsolve.replay import Replay, replay
from ckptsolve.rotor import rotor, tradeoff
from ckptsolve.schedule import Action, Schedule, Step
from ckptsolve.solving import solve
from ckptsolve.stages import linearize

__all__ = [
    # Most users need only these.
    "fit",
    "Plan",
    # The passes.
    "chunk_loss",
    "compile_stages",
    "linearize",
    "solve",
    # The solvers, on plain numbers.
    "Chain",
    "Stage",
    "Recording",
    "rotor",
    "pofo",
    "chen",
    "tradeoff",
    "minimum_budget",
    # Their schedules.
    "Schedule",
    "Step",
    "Action",
    "replay",
    "Replay",
]
