"""The planner: one best-first search over the choices that make a plan.

A plan is a list of choices, each made by a public pass. After each there is a lower bound on the
time of every plan that starts that way:

    choice            options from               lower bound
    mesh, sharding    shardsolve.frontier        its products, attention and links; once
                                                 apply_sharding has made its graph, all its nodes
    chunked loss      ckptsolve.chunk_loss       all the nodes of that graph
    schedule          ckptsolve's solvers        its time on the chain, and the waits for the first
                                                 stage's collectives, which nothing can hide
    room for buckets  plan_overlap               (the plan is complete)

The search always continues the partial plan with the lowest bound, and skips any that can't fit.
A complete plan is simulated node by node, and that alone gives its peak and its time. The first
complete plan to come out of the queue is the fastest of all.

No list of options depends on the budget, so a larger budget never gives a slower plan. The same
tree, searched by memory, gives the least budget for the error when nothing fits.

Within one sharding, the plan that keeps everything and has all the room it wants is the ideal. One
that recomputes, offloads or chunks is never credited with less time, which could only come from
luck in the greedy placing of buckets. So where the ideal fits, no more is tried for that sharding.

To search over one more thing, add a level of `Branch`es: here if it concerns ranks, and in
`ckptsolve/staging/forms.py` if `fit` needs it too. `timing.py` is where costs come from.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
    noted,
    smallest_plan,
)
from fxmeta import BudgetError
from fxmeta.costing import OptimizerFactory, progress_bar, resting_memory
from fxmeta.graph import node_meta, rare_full_collections, signature_of, spec_of
from fxmeta.hardware import format_bytes
from shardruntime.passes import Overlap, apply_sharding, overlap_within, unhidden_seconds
from shardruntime.planner.request import Request, described_request
from shardruntime.planner.timing import Timing
from shardruntime.running import MeshLike
from shardsolve import Cluster, Sharding
from shardsolve.spmd import Frame, Pins, local_numel

# The room for buckets above a schedule's peak, in multiples of a large weight.
BUCKET_ROOMS = (0, 4, 16)
# Schedules whose times are within this share of a step count as equal.
RESOLUTION = 0.0025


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
) -> Solution:
    """Choose a graph's sharding, schedule and buckets together: the search behind `plan`.

    It plans from the description, so every rank that calls it gets the same result, unless the
    time limit stops it. A larger budget never gives a slower plan. The arguments are `plan`'s.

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
    )  # fmt: skip
    return best_solution(graph, request, itertools.chain(*shardings_for(graph, request).values()))


def shardings_for(graph: fx.GraphModule, request: Request) -> dict[str, list[Sharding]]:
    """The options for the mesh and the sharding, by strategy."""
    return shardsolve.frontier(
        graph, mesh=request.mesh, devices=request.devices, cluster=request.cluster,
        strategy=request.strategy, batch=request.batch, pins=request.pins,
        optimizer=request.optimizer, accumulate=request.accumulate, ragged=request.ragged,
        time_limit=request.time_limit,
    )  # fmt: skip


@rare_full_collections()
def best_solution(
    graph: fx.GraphModule, request: Request, shardings: Iterable[Sharding]
) -> Solution:
    """The fastest plan with one of these shardings that fits; or else a `BudgetError`."""
    with progress_bar("Scheduling") as bar:
        root = plan_tree(graph, request, list(shardings), bar.update)
        found = fastest_plan(root, request.cluster.device.peak_within(request.budget))
        if found is None:
            raise _refusal(*smallest_plan(root, request.measure), request)
    schedule = noted(replace(found.schedule, budget=request.budget))
    return Solution(found.sharding, schedule, replace(found.overlap, budget=request.budget))


def plan_tree(
    graph: fx.GraphModule,
    request: Request,
    shardings: Sequence[Sharding],
    progress: Callable[[], object] = tuple,
) -> Branch[Solution]:
    """Every plan with one of these shardings. It never looks at the budget."""
    cluster, on = request.cluster, signature_of(graph).device
    likeliest = min(shardings, key=lambda sharding: sharding.seconds)
    timing = Timing(request, partial(apply_sharding, graph, likeliest, cluster))
    options = ScheduleOptions(
        request.solver, request.optimizer, request.accumulate, request.measure,
        partial(timing.bandwidth, on),
    )  # fmt: skip

    def lowered(sharding: Sharding) -> list[Branch[Solution]]:
        progress()
        local = timing.annotate(apply_sharding(graph, sharding, cluster), measure=False)
        resting = resting_memory(local, request.optimizer, request.measure)
        forms = Forms(local, timing.annotate, request.compile, request.measure)
        seconds = ROUNDING * (timing.least_seconds(local) + resting.optimizer.seconds)
        expand = partial(forms.branches, options, _Bucketing(sharding, local, progress))
        return [Branch(seconds, resting.optimizer_peak, expand)]

    def sharded(sharding: Sharding) -> Branch[Solution]:
        seconds = ROUNDING * min(1.0, timing.least_ratio) * sharding.least_seconds
        return Branch(seconds, _stored_bytes(graph, sharding), partial(lowered, sharding))

    return Branch(expand=partial(map, sharded, shardings))


class _Bucketing(Finisher[Solution]):
    """The last choice: how much room a schedule leaves for its buckets."""

    resolution = RESOLUTION

    def __init__(
        self, sharding: Sharding, local: fx.GraphModule, progress: Callable[[], object]
    ) -> None:
        self.sharding, self.progress = sharding, progress
        sizes = sorted(spec_of(n).nbytes for n in local.graph.nodes if "weight" in node_meta(n))
        large = sizes[len(sizes) * 9 // 10] if sizes else 0
        self.rooms = sorted({multiple * large for multiple in BUCKET_ROOMS})

    def least_wait(self, plan: ckptsolve.Plan) -> float:
        return unhidden_seconds(plan)

    def unconstrained(self, plan: ckptsolve.Plan) -> Branch[Solution]:
        return self._leaf(plan, overlap_within(plan))

    def constrained(self, plan: ckptsolve.Plan, ideal_seconds: float) -> list[Branch[Solution]]:
        def bucketed(limit: int) -> list[Branch[Solution]]:
            overlap = overlap_within(plan, limit)
            return [self._leaf(plan, replace(overlap, seconds=max(overlap.seconds, ideal_seconds)))]

        limits = (plan.peak_bytes + room for room in reversed(self.rooms))
        return [Branch(nbytes=limit, expand=partial(bucketed, limit)) for limit in limits]

    def _leaf(self, plan: ckptsolve.Plan, overlap: Overlap) -> Branch[Solution]:
        self.progress()
        found = Solution(self.sharding, plan, overlap)
        return Branch(overlap.seconds, overlap.peak_bytes, plan=found)


def _stored_bytes(graph: fx.GraphModule, sharding: Sharding) -> int:
    """The bytes of the largest shards of the parameters."""
    frame = Frame({}, sharding.mesh)
    return sum(
        local_numel(tuple(parameter.shape), sharding.stored[name], frame) * parameter.element_size()
        for name, parameter in graph.named_parameters()
    )


def _refusal(smallest: Solution, peak: int, request: Request) -> BudgetError:
    device = request.cluster.device
    minimum, parts = (
        device.budget_for(peak - device.workspace_bytes),
        smallest.schedule.resting.parts,
    )
    parts["activations, temporaries and buffers"] = max(0, minimum - sum(parts.values()))
    room = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts.items())
    pinned = f" with the pins {list(request.pins)}" if request.pins else ""
    if request.is_later:
        pinned = " for this call, which is larger than the example or in another mode,"
    return BudgetError(
        f"No {request.strategy!r} plan{pinned} fits in {format_bytes(request.budget)} a device. "
        f"The smallest, on the mesh {smallest.sharding.mesh}, needs {format_bytes(minimum)} "
        f"({minimum} bytes): {room}.",
        minimum,
    )
