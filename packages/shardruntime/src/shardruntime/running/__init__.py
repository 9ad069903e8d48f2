"""Runs a per-rank graph on real ranks.

`transport.py` sends, `redistributing.py` changes a tensor's layout, and `exchange.py` runs the
buckets that `passes/overlap.py` predicts. `peers.py` makes ranks agree and fail together.
"""

from shardruntime.running.batches import LocalDemand, WholeBatch
from shardruntime.running.dispatch import RankDispatcher
from shardruntime.running.dtensors import repair_dtensors
from shardruntime.running.exchange import Bucket
from shardruntime.running.executor import RankExecutor
from shardruntime.running.meshes import MeshLike, join_world, open_mesh, shape_of
from shardruntime.running.ops import Convert, Seeded
from shardruntime.running.peers import Peers, portable
from shardruntime.running.rank_graph import cluster_of, example_frame, messages_of, sharding_of
from shardruntime.running.redistributing import Redistributor
from shardruntime.running.transport import workspace_bytes

__all__ = [
    "LocalDemand",
    "Bucket",
    "Convert",
    "MeshLike",
    "Peers",
    "RankDispatcher",
    "RankExecutor",
    "Redistributor",
    "Seeded",
    "WholeBatch",
    "cluster_of",
    "example_frame",
    "join_world",
    "messages_of",
    "open_mesh",
    "portable",
    "repair_dtensors",
    "shape_of",
    "sharding_of",
    "workspace_bytes",
]
