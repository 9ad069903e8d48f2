"""Choose how to shard each tensor of a graph over a mesh of devices."""

from shardsolve.checking import check_rule
from shardsolve.rules import expert_factors
from shardsolve.search import Sharding, frontier, solve
from shardsolve.spmd import (
    Cluster,
    Factors,
    Layout,
    Link,
    LocalContext,
    Operand,
    Operation,
    Partition,
    Slice,
    Split,
    Strategy,
    Whole,
    describe_cluster,
    register_rule,
)

__all__ = [
    "Cluster",
    "Factors",
    "Layout",
    "Link",
    "LocalContext",
    # What a rule is given and gives.
    "Operand",
    "Operation",
    "Partition",
    "Sharding",
    "Slice",
    "Split",
    # The parts of a Sharding.
    "Strategy",
    "Whole",
    "check_rule",
    "describe_cluster",
    "expert_factors",
    "frontier",
    # Adding a rule.
    "register_rule",
    # Solving.
    "solve",
]
