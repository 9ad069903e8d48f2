"""The passes before and after the sharding search, in the order that planning and running share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import fx, nn

import ckptsolve
import fxmeta
from fxmeta import Device
from shardruntime.passes.comm_apply import apply_sharding
from shardruntime.passes.comm_metainfo import annotate_communication
from shardsolve import Cluster, Sharding


def whole_graph(
    model: nn.Module, args: Any, kwargs: Any, ranks: int, **options: Any
) -> fx.GraphModule:
    """The graph to shard. One rank keeps the model's own arithmetic, to the last bit."""
    graph = fxmeta.capture(model, args, kwargs, **options)
    return fxmeta.fuse_activations(graph) if ranks > 1 else graph


def per_rank_graph(
    graph: fx.GraphModule,
    sharding: Sharding,
    cluster: Cluster,
    *,
    chunked: bool,
    compile: bool,
    measure: bool,
    device: Device | None = None,
) -> fx.GraphModule | None:
    """The annotated graph of a rank; `None` if it is to be `chunked` and has no loss that can be.

    Routes follow the cluster. Costs are those of `device`, where that isn't the cluster's.
    """
    local = apply_sharding(graph, sharding, cluster)
    cluster = replace(cluster, device=device or cluster.device)
    if chunked or compile:
        annotate_communication(local, cluster)
    if chunked:
        if (fused := ckptsolve.chunk_loss(local)) is local:
            return None
        local = annotate_communication(fused, cluster) if compile else fused
    if compile:
        local = ckptsolve.compile_stages(local)
    return annotate_communication(local, cluster, measure=measure)
