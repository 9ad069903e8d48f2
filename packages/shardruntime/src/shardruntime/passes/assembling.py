"""The last pass: from a scheduled per-rank graph to a module."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import ckptsolve
from fxmeta.calls import PlannedModule
from shardruntime.passes.comm_apply import example_frame
from shardruntime.passes.overlap import Overlap
from shardruntime.running import Peers, RankDispatcher, RankExecutor


def assemble(
    model: nn.Module, mesh: DeviceMesh, schedule: ckptsolve.Plan, overlap: Overlap | None = None
) -> nn.Module:
    """Make the module that runs passes composed by hand.

    It serves the calls that the graph was captured for, up to the example's size.

    Args:
        model: The model, after `prepare`.
        mesh: The devices.
        schedule: What `ckptsolve.solve` found for the per-rank graph. It must be the same on all
            ranks, as it is when all solve with the same described costs.
        overlap: What `plan_overlap` found; without it every collective blocks in its node.
    """
    graph, buckets = schedule.stages.graph, overlap.buckets if overlap else ()
    if (planned := example_frame(graph).mesh) != tuple(mesh.shape):
        raise ValueError(f"the schedule is for the mesh {planned}, not {tuple(mesh.shape)}")
    peers = Peers(mesh)
    listing = str(graph).replace(f"{peers.device}", "device")  # Each rank has another GPU.
    facts = {"the graph": listing, "the schedule": schedule.to_dict(), "the buckets": buckets}
    peers.agree(facts, "Plan from descriptions, or plan on one rank and send the result.")
    dispatcher = RankDispatcher(model, peers, graph.meta["sharding"].batch, _Fixed())
    dispatcher.adopt(graph, RankExecutor(schedule, buckets, overlap or schedule))
    return PlannedModule(dispatcher)


class _Fixed:
    def capture(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "This module was assembled from one graph, which doesn't cover this call: its "
            "arguments, sizes or mode differ. Use parallelize to plan such calls as they come."
        )

    build = capture
