"""Runs a plan: the executor, and the links that offloaded tensors travel over.

`execution.py` allocates what `staging/stage_memory.py` predicts. Change them together.
"""

from ckptsolve.running.assembling import DeviceDispatcher, assemble
from ckptsolve.running.executor import Executor, Owners
from ckptsolve.running.functions import trained_inputs, watched_functions
from ckptsolve.running.opening import open_link

__all__ = [
    "Owners",
    "DeviceDispatcher",
    "Executor",
    "assemble",
    "open_link",
    "trained_inputs",
    "watched_functions",
]
