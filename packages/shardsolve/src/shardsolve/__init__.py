"""Choose how to shard each tensor of a graph over a mesh of devices."""

from shardsolve.checking import check_rule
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
    # Solving.
    "solve",
    "frontier",
    "Sharding",
    "describe_cluster",
    "Cluster",
    "Link",
    # Adding a rule.
    "register_rule",
    "Operation",
    "check_rule",
    # What a rule is given and gives.
    "Operand",
    "Factors",
    "Partition",
    "LocalContext",
    # The parts of a Sharding.
    "Strategy",
    "Slice",
    "Layout",
    "Split",
    "Whole",
]
