"""Runs a plan: the executor, and the links that offloaded tensors travel over.

`execution.py` allocates what `staging/stage_memory.py` predicts. Change them together. `sweeps.py`
runs it once for each micro-batch.
"""

from ckptsolve.running.assembling import DeviceDispatcher, DeviceRunner, assemble
from ckptsolve.running.execution import Execution, Take
from ckptsolve.running.executor import Executor, Owners
from ckptsolve.running.functions import trained_inputs, watched_functions
from ckptsolve.running.link import PROBE_TRIPS
from ckptsolve.running.micro_batching import SplitExecutor, executor_for
from ckptsolve.running.opening import default_host_budget, open_link
from ckptsolve.running.sweeps import MicroBatch, Named, Sweep, add_into, summing

__all__ = [
    "PROBE_TRIPS",
    "DeviceDispatcher",
    "DeviceRunner",
    "Execution",
    "Executor",
    "MicroBatch",
    "Named",
    "Owners",
    "SplitExecutor",
    "Sweep",
    "Take",
    "add_into",
    "assemble",
    "default_host_budget",
    "executor_for",
    "open_link",
    "summing",
    "trained_inputs",
    "watched_functions",
]
