"""The planner: one best-first search over the choices that make a plan.

A plan is a list of choices, each made by a public pass. After each there is a lower bound on the
time of every plan that starts that way:

    choice            options from               lower bound
    mesh, sharding    shardsolve.frontier        its products, attention and links; once
                                                 apply_sharding has made its graph, all its nodes
    chunked loss      ckptsolve.chunk_loss       all the nodes of that graph
    room for buckets  shares of what they want   the same, and the waits for the first stage's
                                                 collectives, which nothing can hide
    schedule          ckptsolve's solvers        its time on the chain, and those waits

The search always continues the partial plan with the lowest bound, and skips any that can't fit.
A complete plan is simulated node by node with its buckets, and that alone gives its peak and time.
The first complete plan to come out of the queue is the fastest of all.

No list of options depends on the budget, so a larger budget never gives a slower plan. The same
tree, searched by memory, gives the least budget for the error when nothing fits.

Within one sharding, the plan that keeps everything and has all the room it wants is the ideal. One
that recomputes, offloads or chunks is never credited with less time, which could only come from
luck in the greedy placing of buckets. So where the ideal fits, no more is tried for that sharding.

`split_search.py` adds micro-batches and pipelines, `placing.py` offloaded weights, and
`choosing.py` searches them all.
To search over one more thing, add a level of `Branch`es: here if it concerns ranks, and in
`ckptsolve/staging/forms.py` if `fit` needs it too. `timing.py` is where costs come from.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

import ckptsolve
import shardsolve
from ckptsolve.staging import (
    ROUNDING,
    Branch,
    Finisher,
    Forms,
    ScheduleOptions,
    fastest_plan,
    note_schedule,
    smallest_plan,
)
from fxmeta import BudgetError
from fxmeta.costing import (
    OptimizerFactory,
    WeightShard,
    optimizer_cost,
    progress_bar,
    resting_memory,
)
from fxmeta.graph import node_meta, rare_full_collections, signature_of
from fxmeta.hardware import format_bytes
from shardruntime.passes import UNLIMITED, Overlap, apply_sharding, overlap_within, unhidden_seconds
from shardruntime.planner.request import Request, described_request
from shardruntime.planner.room import weights_to_train
from shardruntime.planner.timing import Timing
from shardruntime.running import MeshLike
from shardsolve import Cluster, Sharding
from shardsolve.search import check_strategy
from shardsolve.spmd import Frame, Mesh, Pins, axes_by_dim, local_numel


@dataclass(frozen=True, eq=False)
class Solution:
    """What the planner chose, in the form that `prepare` and `assemble` take.

    Attributes:
        sharding: How ops and parameters are split.
        schedule: What is recomputed and offloaded. Its `stages.graph` is the per-rank graph.
        overlap: The buckets, and the predictions for the whole step.
    """

    sharding: Sharding
    schedule: ckptsolve.Plan
    overlap: Overlap


def solve(
    graph: fx.GraphModule,
    *,
    mesh: MeshLike,
    cluster: Cluster | str | os.PathLike[str],
    budget: int | str | None = None,
    devices: int | None = None,
    strategy: str = "auto",
    batch: str = "global",
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    pins: Pins | None = None,
    solver: str = "auto",
    time_limit: float = 60.0,
    host_budget: int | str | None = None,
) -> Solution:
    """Choose a graph's sharding, schedule and buckets together: the search behind `plan`.

    It plans from the description, so every rank that calls it gets the same result, unless the
    time limit stops it. A larger budget never gives a slower plan. The arguments are `plan`'s,
    but the graph is always of the whole batch: with `batch="local"`, of all ranks' rows together.
    It runs that batch at once: only `plan` and `parallelize` have micro-batches, pipelines and
    offloaded weights.

    Example:
        ```python
        graph = fxmeta.capture(model, args)
        found = shardruntime.solve(graph, mesh=8, cluster="h100", budget="70GiB")
        print(found.sharding, found.schedule, found.overlap)
        ```

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
    """
    request = described_request(
        mesh, devices, cluster, budget, strategy=strategy, batch=batch, optimizer=optimizer,
        accumulate=accumulate, pins=pins, solver=solver, time_limit=time_limit,
        host_budget=host_budget,
    )  # fmt: skip
    check_strategy(strategy)
    return best_solution(graph, request, itertools.chain(*shardings_for(graph, request).values()))


def shardings_for(graph: fx.GraphModule, request: Request) -> dict[str, list[Sharding]]:
    """The options for the mesh and the sharding, by strategy."""
    groups = shardsolve.frontier(
        graph, mesh=request.mesh, devices=request.devices, cluster=request.cluster,
        strategy=request.strategy, batch=request.batch, pins=request.pins,
        optimizer=request.optimizer, accumulate=request.accumulate, ragged=request.ragged,
        time_limit=request.time_limit,
    )  # fmt: skip
    if request.solver == "chen":
        return groups
    # Rotor can drop a gathered weight and gather it again. So where shardings differ only in what
    # backward gathers again, the schedules of the one that gathers least cover the others.
    kept: dict[str, list[Sharding]] = {name: [] for name in groups}
    for name, shardings in groups.items():
        for sharding in sorted(shardings, key=lambda sharding: len(sharding.regathered)):
            # A preset keeps the same shardings whether or not it is searched alone.
            known = itertools.chain(*kept.values()) if name == "auto" else kept[name]
            if not any(_splits(other) == _splits(sharding) for other in known):
                kept[name].append(sharding)
    return kept


def distinct(shardings: Iterable[Sharding]) -> list[Sharding]:
    """Without those that another strategy has given too."""
    kept: list[Sharding] = []
    for new in shardings:
        if not any(x.regathered == new.regathered and _splits(x) == _splits(new) for x in kept):
            kept.append(new)
    return kept


def _splits(sharding: Sharding) -> Any:
    choices = [strategy.choices for strategy in sharding.strategies.values()]
    return sharding.mesh, sharding.stored, choices


@rare_full_collections()
def best_solution(
    graph: fx.GraphModule, request: Request, shardings: Iterable[Sharding]
) -> Solution:
    """The fastest plan with one of these shardings that fits; or else a `BudgetError`."""
    with progress_bar("Scheduling") as bar:
        root = plan_tree(graph, request, list(shardings), bar.update)
        found = fastest_plan(root, request.cluster.device.peak_within(request.budget))
        if found is None:
            smallest, peak = smallest_plan(root, request.measure)
            raise refusal(smallest.sharding.mesh, smallest.schedule.resting.parts, peak, request)
    return within_budget(found, request)


def within_budget(found: Solution, request: Request) -> Solution:
    """A solution that knows the budget, with its schedule noted on its graph."""
    schedule = note_schedule(replace(found.schedule, budget=request.budget))
    return Solution(found.sharding, schedule, replace(found.overlap, budget=request.budget))


def timing_for(graph: fx.GraphModule, request: Request, shardings: Sequence[Sharding]) -> Timing:
    """The source of times, which may measure the likeliest of these shardings."""
    likeliest = min(shardings, key=lambda sharding: sharding.seconds)
    return Timing(request, partial(apply_sharding, graph, likeliest, request.cluster))


def schedule_options(graph: fx.GraphModule, request: Request, timing: Timing) -> ScheduleOptions:
    """Those for the whole batch."""
    return ScheduleOptions(
        request.solver, request.optimizer, request.accumulate, request.measure,
        partial(timing.bandwidth, signature_of(graph).device), request.host_bytes,
    )  # fmt: skip


def plan_tree(
    graph: fx.GraphModule,
    request: Request,
    shardings: Sequence[Sharding],
    progress: Callable[[], object] = tuple,
    timing: Timing | None = None,
) -> Branch[Solution]:
    """Every plan with one of these shardings. It never looks at the budget."""
    timing = timing or timing_for(graph, request, shardings)
    cluster, options = request.cluster, schedule_options(graph, request, timing)

    def lowered(sharding: Sharding) -> list[Branch[Solution]]:
        progress()
        local = timing.annotate(apply_sharding(graph, sharding, cluster), measure=False)
        resting = resting_memory(local, request.optimizer, request.measure)
        forms = Forms(local, timing.annotate, request.compile, request.measure)
        seconds = ROUNDING * (timing.least_seconds(local) + resting.optimizer.seconds)
        expand = partial(forms.branches, options, Bucketing(sharding, progress))
        return [Branch(seconds, resting.optimizer_peak, expand)]

    def stepped(sharding: Sharding) -> list[Branch[Solution]]:
        nbytes = stored_bytes(graph, sharding) + _stepping_bytes(graph, sharding, request)
        return [Branch(nbytes=nbytes, expand=partial(lowered, sharding))]

    def sharded(sharding: Sharding) -> Branch[Solution]:
        seconds = ROUNDING * min(1.0, timing.least_ratio) * sharding.least_seconds
        return Branch(seconds, stored_bytes(graph, sharding), partial(stepped, sharding))

    return Branch(expand=partial(map, sharded, shardings))


class Bucketing(Finisher[Solution]):
    """Completes a schedule with its buckets."""

    resolution = 0.0025

    def __init__(self, sharding: Sharding, progress: Callable[[], object]) -> None:
        self.sharding, self.progress = sharding, progress

    def least_wait(self, plan: ckptsolve.Plan) -> float:
        return unhidden_seconds(plan)

    def finish(
        self, plan: ckptsolve.Plan, reserve: int | None, least_seconds: float = 0.0
    ) -> Branch[Solution]:
        self.progress()
        overlap = overlap_within(plan, UNLIMITED if reserve is None else plan.peak_bytes + reserve)
        overlap = replace(overlap, seconds=max(overlap.seconds, least_seconds))
        return Branch(
            overlap.seconds, overlap.peak_bytes, plan=Solution(self.sharding, plan, overlap)
        )


def stored_bytes(graph: fx.GraphModule, sharding: Sharding) -> int:
    """The bytes of the largest shards of the parameters."""
    frame = Frame({}, sharding.mesh)
    return sum(
        local_numel(tuple(parameter.shape), sharding.stored[name], frame) * parameter.element_size()
        for name, parameter in graph.named_parameters()
    )


def _stepping_bytes(graph: fx.GraphModule, sharding: Sharding, request: Request) -> int:
    """What the optimizer's step surely needs beside those. It takes no per-rank graph to know."""
    if any(node_meta(node).get("opaque") for node in graph.graph.nodes):
        return 0  # Only its costs tell which weights the user's code trains.
    trained, mesh = weights_to_train(graph), sharding.mesh
    shards = [
        WeightShard.cut(tuple(p.shape), p.dtype, mesh, axes_by_dim(sharding.stored[name], p.ndim))
        for name, p in graph.named_parameters()
        if name in trained
    ]
    cost = optimizer_cost(request.optimizer, shards, request.cluster.device)
    return sum(shard.nbytes for shard in shards) + cost.state_bytes + cost.scratch_bytes


def refusal(
    mesh: Mesh, parts: dict[str, int], peak: int, request: Request, advice: str = ""
) -> BudgetError:
    """The error for a budget below the smallest plan, with its mesh, resting memory and peak."""
    device = request.cluster.device
    minimum = device.budget_for(peak - device.workspace_bytes)
    parts["activations, temporaries and buffers"] = max(0, minimum - sum(parts.values()))
    room = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts.items())
    pinned = f" with the pins {list(request.pins)}" if request.pins else ""
    if request.constraint:
        pinned = f" {request.constraint}"
    return BudgetError(
        f"No {request.strategy!r} plan{pinned} fits in {format_bytes(request.budget)} a device. "
        f"The smallest, on the mesh {mesh}, needs {format_bytes(minimum)} "
        f"({minimum} bytes): {room}. {advice}".rstrip(),
        minimum,
    )
