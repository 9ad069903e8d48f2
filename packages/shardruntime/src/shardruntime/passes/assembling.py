"""The last pass: from a scheduled per-rank graph to a module."""

from __future__ import annotations

import os
import warnings
from functools import partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import ckptsolve
from fxmeta import PlannedModule, StepPlan
from fxmeta.graph import signature_of
from shardruntime.passes.overlap import Overlap
from shardruntime.running import Peers, RankDispatcher, RankExecutor, example_frame, sharding_of


def assemble(
    model: nn.Module,
    mesh: DeviceMesh,
    schedule: ckptsolve.Plan,
    overlap: Overlap | None = None,
    *,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> PlannedModule[StepPlan]:
    """Make the module that runs passes composed by hand.

    It serves the calls that the graph was captured for, up to the example's size.

    Args:
        model: The model that the graph was captured from, after `prepare`.
        mesh: The devices.
        schedule: What `ckptsolve.solve` found for the per-rank graph. It must be the same on all
            ranks, as it is when all solve with the same described costs.
        overlap: What `plan_overlap` found; without it every collective blocks in its node.
        scratch_dir: On a CPU, the folder that offloaded tensors go to.

    Returns:
        A module whose `.plan` is `overlap`, or without that the schedule.
    """
    graph, buckets = schedule.stages.graph, overlap.buckets if overlap else ()
    if (planned := example_frame(graph).mesh) != tuple(mesh.shape):
        raise ValueError(f"the schedule is for the mesh {planned}, not {tuple(mesh.shape)}")
    if change := signature_of(graph).surroundings.staleness(model):
        warnings.warn(
            f"The graph may be out of date: {change}. The module raises when it is called, unless "
            "the model still gives that graph.",
            stacklevel=2,
        )
    peers = Peers(mesh)
    listing = str(graph).replace(f"{peers.device}", "device")  # Each rank has another GPU.
    facts = {"the graph": listing, "the schedule": schedule.to_dict(), "the buckets": buckets}
    peers.agree(facts, "Plan from descriptions, or plan on one rank and send the result.")
    dispatcher = RankDispatcher(model, peers, sharding_of(graph).batch)
    build = partial(RankExecutor, schedule, buckets, overlap or schedule, scratch_dir)
    dispatcher.adopt(peers.together(build))
    return PlannedModule(dispatcher)
