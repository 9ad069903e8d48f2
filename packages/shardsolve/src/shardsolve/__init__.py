"""Choose how to shard each tensor of a graph over a mesh of devices."""

from shardsolve.cluster import Cluster, Link, describe_cluster

__all__ = [
    "Cluster",
    "Link",
    "describe_cluster",
]
