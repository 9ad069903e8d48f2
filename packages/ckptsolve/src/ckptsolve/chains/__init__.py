"""The solvers, which see only numbers: a `Chain` goes in and a `Schedule` comes out.

`rotor_solver.py` recomputes, `pofo_solver.py` also offloads,
and `replaying.py` checks any schedule independently.
"""

from ckptsolve.chains.budget import checked_budget, minimum_budget
from ckptsolve.chains.chain import Chain, Recording, Stage
from ckptsolve.chains.chen_solver import chen
from ckptsolve.chains.host_budget import pofo_within
from ckptsolve.chains.pofo_solver import pofo
from ckptsolve.chains.replaying import Replay, TimedStep, Transfer, replay
from ckptsolve.chains.rotor_solver import (
    RotorCurve,
    TradeoffPoint,
    keep_everything,
    rotor,
    tradeoff,
)
from ckptsolve.chains.schedule import Action, Schedule, Step

__all__ = [
    "Action",
    "Chain",
    "Recording",
    "Replay",
    "RotorCurve",
    "Schedule",
    "Stage",
    "Step",
    "TimedStep",
    "TradeoffPoint",
    "Transfer",
    "checked_budget",
    "chen",
    "keep_everything",
    "minimum_budget",
    "pofo",
    "pofo_within",
    "replay",
    "rotor",
    "tradeoff",
]
