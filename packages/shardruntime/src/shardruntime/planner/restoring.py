"""From a `Plan` back to the schedule and buckets that a rank runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

import ckptsolve
from ckptsolve.staging import restore
from fxmeta import Cost, Device
from fxmeta.costing import OptimizerFactory
from shardruntime.passes import per_rank_graph
from shardruntime.plans import Plan
from shardruntime.running import Bucket
from shardsolve import Sharding


def restored(
    graph: fx.GraphModule,
    saved: Plan,
    device: Device,
    optimizer: OptimizerFactory,
    *,
    measure: bool = False,
    costs: Sequence[Cost] = (),
) -> tuple[ckptsolve.Plan, list[Bucket]]:
    """A plan's schedule and buckets on a real device, with no search.

    Ranks must agree on what each op saves, as that decides which collectives backward repeats. So
    one rank finds the costs, and the others are given them.
    """
    decisions = saved.decisions
    sharding = Sharding.from_dict(graph, decisions["sharding"])
    local = per_rank_graph(
        graph, sharding, saved.cluster, chunked=decisions["chunked_loss"], compile=saved.compile,
        measure=measure, device=device,
    )  # fmt: skip
    if local is None:
        raise ValueError("the plan runs the loss in chunks, and this model has no such loss")
    for node, cost in zip(local.graph.nodes, costs, strict=False):
        node.meta["cost"] = cost
    options: Any = {"optimizer": optimizer, "accumulate": saved.accumulate, "measure": measure}
    buckets = [
        Bucket(back, start, end, tuple(names)) for back, start, end, names in decisions["buckets"]
    ]
    return restore(local, decisions["schedule"], **options), buckets
