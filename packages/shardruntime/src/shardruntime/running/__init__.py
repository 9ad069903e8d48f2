"""Runs a per-rank graph on real ranks.

`transport.py` sends, `redistributing.py` changes a tensor's layout, and `exchange.py` runs the
buckets that `passes/overlap.py` predicts. `peers.py` makes ranks agree and fail together.
`eager.py` and `gathering.py` serve the model's code that runs outside the plan. `rank_sweep.py`
runs micro-batches, in the order of `one_f_one_b.py`.
"""

from shardruntime.running.batches import LocalDemand, WholeBatch
from shardruntime.running.dispatch import RankDispatcher
from shardruntime.running.dtensors import repair_dtensors
from shardruntime.running.eager import allow_eager_use, eager_use
from shardruntime.running.exchange import Bucket
from shardruntime.running.executor import RankExecutor, late_deliveries
from shardruntime.running.gathering import (
    Errand,
    averaged,
    meet,
    own_part,
    paused_for_plans,
    replicated_like,
    sharded_like,
    stored_weights,
    whole_value,
)
from shardruntime.running.meshes import MeshLike, join_world, open_mesh, shape_of
from shardruntime.running.methods import assigned, wrap_method
from shardruntime.running.one_f_one_b import Span, most_in_flight, play, stage_order
from shardruntime.running.ops import Convert, Seeded
from shardruntime.running.optimizer_steps import split_axes_of
from shardruntime.running.optimizer_trial import check_optimizer
from shardruntime.running.peers import Peers, portable
from shardruntime.running.rank_body import HeldWeight, PipelineStage, RankBody, held_buckets
from shardruntime.running.rank_graph import cluster_of, example_frame, messages_of, sharding_of
from shardruntime.running.redistributing import Redistributor
from shardruntime.running.split_executor import RankRunner, RankSplitExecutor
from shardruntime.running.transport import workspace_bytes
from shardruntime.running.wrappers import refuse_ddp

__all__ = [
    "Bucket",
    "Convert",
    "Errand",
    "HeldWeight",
    "LocalDemand",
    "MeshLike",
    "Peers",
    "PipelineStage",
    "RankBody",
    "RankDispatcher",
    "RankExecutor",
    "RankRunner",
    "RankSplitExecutor",
    "Redistributor",
    "Seeded",
    "Span",
    "WholeBatch",
    "allow_eager_use",
    "assigned",
    "averaged",
    "check_optimizer",
    "cluster_of",
    "eager_use",
    "example_frame",
    "held_buckets",
    "join_world",
    "late_deliveries",
    "meet",
    "messages_of",
    "most_in_flight",
    "open_mesh",
    "own_part",
    "paused_for_plans",
    "play",
    "portable",
    "refuse_ddp",
    "repair_dtensors",
    "replicated_like",
    "shape_of",
    "sharded_like",
    "sharding_of",
    "split_axes_of",
    "stage_order",
    "stored_weights",
    "whole_value",
    "workspace_bytes",
    "wrap_method",
]
