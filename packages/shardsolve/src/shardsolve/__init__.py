"""Choose how to shard each tensor of a graph over a mesh of devices."""

from shardsolve.checking import check_rule
from shardsolve.cluster import Cluster, Link, describe_cluster
from shardsolve.operation import Operation
from shardsolve.registry import register_rule
from shardsolve.sharding import Sharding
from shardsolve.solving import solve

__all__ = [
    "Cluster",
    "Link",
    "Operation",
    "Sharding",
    "check_rule",
    "describe_cluster",
    "register_rule",
    "solve",
]
