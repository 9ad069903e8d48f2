"""Fit a training step into a memory budget by recomputing and offloading activations."""

from ckptsolve.budget import minimum_budget
from ckptsolve.chain import Chain, Recording, Stage
from ckptsolve.chen import chen
from ckptsolve.pofo import pofo
from ckptsolve.replay import Replay, replay
from ckptsolve.rotor import rotor, tradeoff
from ckptsolve.schedule import Action, Schedule, Step

__all__ = [
    "Action",
    "Chain",
    "Recording",
    "Replay",
    "Schedule",
    "Stage",
    "Step",
    "chen",
    "minimum_budget",
    "pofo",
    "replay",
    "rotor",
    "tradeoff",
]
