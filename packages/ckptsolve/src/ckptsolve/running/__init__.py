"""Runs a plan: the executor, and the links that offloaded tensors travel over.

`execution.py` allocates what `staging/stage_memory.py` predicts. Change them together.
"""

from ckptsolve.running.assembling import DeviceDispatcher, assemble
from ckptsolve.running.execution import Take
from ckptsolve.running.executor import Executor, Owners
from ckptsolve.running.functions import trained_inputs, watched_functions
from ckptsolve.running.link import PROBE_TRIPS
from ckptsolve.running.opening import default_host_budget, open_link

__all__ = [
    "PROBE_TRIPS",
    "DeviceDispatcher",
    "Executor",
    "Owners",
    "Take",
    "assemble",
    "default_host_budget",
    "open_link",
    "trained_inputs",
    "watched_functions",
]
