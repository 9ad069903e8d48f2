"""What an op, an optimizer and a whole step cost in time and memory.

`probing.py` costs one op by running it, `annotating.py` puts costs on a graph, and `memory.py`
follows storages through forward and backward. `scaling.py` keeps measuring within a budget.
"""

from fxmeta.costing.annotating import annotate
from fxmeta.costing.cache import load_cached, store_cached
from fxmeta.costing.estimator import has_overrides, op_cost, register_cost
from fxmeta.costing.leaves import opaque_in
from fxmeta.costing.memory import Lifetime, Memory, SimulatedStorage, differentiated, last_uses
from fxmeta.costing.optimizers import OptimizerCost, OptimizerFactory, lasting_bytes, optimizer_cost
from fxmeta.costing.probing import Input, OpCall
from fxmeta.costing.profiling import ModuleProfile, Profile, profile
from fxmeta.costing.progress import progress_bar
from fxmeta.costing.room import given_bytes, local_part, measuring_within, spare_bytes, weight_bytes
from fxmeta.costing.simulation import (
    RestingMemory,
    Timeline,
    resting_memory,
    timeline,
    trained_weights,
)
from fxmeta.costing.values import value_facts, value_lines, warn_of_leaves

__all__ = [
    "opaque_in",
    "value_facts",
    "value_lines",
    "warn_of_leaves",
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
    "given_bytes",
    "has_overrides",
    "last_uses",
    "lasting_bytes",
    "load_cached",
    "local_part",
    "measuring_within",
    "op_cost",
    "optimizer_cost",
    "profile",
    "progress_bar",
    "register_cost",
    "resting_memory",
    "spare_bytes",
    "store_cached",
    "timeline",
    "trained_weights",
    "weight_bytes",
]
