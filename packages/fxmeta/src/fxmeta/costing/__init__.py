"""What an op, an optimizer and a whole step cost in time and memory.

`probing.py` costs one op by running it, `annotating.py` puts costs on a graph, and `memory.py`
follows storages through forward and backward.
"""

from fxmeta.costing.annotating import annotate
from fxmeta.costing.cache import load_cached, store_cached
from fxmeta.costing.estimator import has_overrides, op_cost, register_cost
from fxmeta.costing.memory import Lifetime, Memory, SimulatedStorage, differentiated, last_uses
from fxmeta.costing.optimizers import OptimizerCost, OptimizerFactory, optimizer_cost
from fxmeta.costing.probing import Input, OpCall
from fxmeta.costing.profiling import ModuleProfile, Profile, profile
from fxmeta.costing.progress import progress_bar
from fxmeta.costing.simulation import RestingMemory, Timeline, resting_memory, timeline

__all__ = [
    "Input",
    "Lifetime",
    "Memory",
    "ModuleProfile",
    "OpCall",
    "OptimizerCost",
    "OptimizerFactory",
    "Profile",
    "RestingMemory",
    "SimulatedStorage",
    "Timeline",
    "annotate",
    "differentiated",
    "has_overrides",
    "last_uses",
    "load_cached",
    "op_cost",
    "optimizer_cost",
    "profile",
    "progress_bar",
    "register_cost",
    "resting_memory",
    "store_cached",
    "timeline",
]
