"""Choose how to shard each tensor of a graph over a mesh of devices."""

from shardsolve.checking import check_rule
from shardsolve.cluster import Cluster, Link, describe_cluster
from shardsolve.operation import Operation
from shardsolve.registry import register_rule
from shardsolve.sharding import Sharding
from shardsolve.solving import solve

__all__ = [
    # Solving.
    "solve",
    "Sharding",
    "describe_cluster",
    "Cluster",
    "Link",
    # Adding a rule.
    "register_rule",
    "Operation",
    "check_rule",
]
