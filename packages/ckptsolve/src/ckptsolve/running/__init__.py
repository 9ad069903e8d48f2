"""Runs a plan: the executor.

`execution.py` allocates what `staging/stage_memory.py` predicts. Change them together. `sweeps.py`
runs it once for each micro-batch.
"""

from ckptsolve.running.assembling import DeviceDispatcher, DeviceRunner, assemble
from ckptsolve.running.execution import Execution, Take
from ckptsolve.running.executor import Executor, Owners
from ckptsolve.running.functions import trained_inputs, watched_functions
from ckptsolve.running.micro_batching import SplitExecutor, executor_for
from ckptsolve.running.prepared import resident_gradient_bytes
from ckptsolve.running.sweeps import MicroBatch, Named, Sweep, add_weight_gradient, summing

__all__ = [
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
    "add_weight_gradient",
    "assemble",
    "executor_for",
    "resident_gradient_bytes",
    "summing",
    "trained_inputs",
    "watched_functions",
]
