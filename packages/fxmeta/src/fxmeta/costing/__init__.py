"""What an op, an optimizer and a whole step cost in time and memory.

`probing.py` costs one op by running it, `annotating.py` puts costs on a graph, and `memory.py`
follows storages through forward and backward. `scaling.py` keeps measuring within a budget.
"""

from fxmeta.costing.annotating import annotate
from fxmeta.costing.cache import load_cached, store_cached
from fxmeta.costing.dataless_shards import WeightShard
from fxmeta.costing.estimator import has_overrides, op_cost, register_cost
from fxmeta.costing.leaves import opaque_in
from fxmeta.costing.memory import (
    Lifetime,
    Memory,
    SimulatedStorage,
    Wiring,
    differentiated,
    last_uses,
)
from fxmeta.costing.op_calls import Input, OpCall
from fxmeta.costing.optimizer_building import (
    OptimizerFactory,
    groups_of,
    optimizers_for,
    unchanged_random_state,
)
from fxmeta.costing.optimizers import (
    OptimizerCost,
    first_alike,
    lasting_bytes,
    optimizer_cost,
    weight_step,
    weight_steps,
)
from fxmeta.costing.profiling import ModuleProfile, Profile, profile
from fxmeta.costing.progress import progress_bar
from fxmeta.costing.room import given_bytes, local_part, measuring_within, spare_bytes, weight_bytes
from fxmeta.costing.shardwise import LocalPart, ShardwiseOps, SplitAxes
from fxmeta.costing.simulation import (
    RestingMemory,
    Timeline,
    launching_seconds,
    resting_memory,
    timeline,
    trained_weights,
)
from fxmeta.costing.text import listed, printable, text_table
from fxmeta.costing.values import value_facts, value_lines, warn_of_leaves
from fxmeta.costing.workload import Workload, format_rate, format_share

__all__ = [
    "Input",
    "Lifetime",
    "LocalPart",
    "Memory",
    "ModuleProfile",
    "OpCall",
    "OptimizerCost",
    "OptimizerFactory",
    "Profile",
    "RestingMemory",
    "ShardwiseOps",
    "SimulatedStorage",
    "SplitAxes",
    "Timeline",
    "WeightShard",
    "Wiring",
    "Workload",
    "annotate",
    "differentiated",
    "first_alike",
    "format_rate",
    "format_share",
    "given_bytes",
    "groups_of",
    "has_overrides",
    "last_uses",
    "lasting_bytes",
    "launching_seconds",
    "listed",
    "load_cached",
    "local_part",
    "measuring_within",
    "op_cost",
    "opaque_in",
    "optimizer_cost",
    "optimizers_for",
    "printable",
    "profile",
    "progress_bar",
    "register_cost",
    "resting_memory",
    "spare_bytes",
    "store_cached",
    "text_table",
    "timeline",
    "trained_weights",
    "unchanged_random_state",
    "value_facts",
    "value_lines",
    "warn_of_leaves",
    "weight_bytes",
    "weight_step",
    "weight_steps",
]
