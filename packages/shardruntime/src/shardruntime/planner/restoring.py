"""From a `Plan` back to what a rank runs, mending the plan where it no longer suits."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import fx, nn

import ckptsolve
from ckptsolve.placing import Freeing, Occupancy, StoredWeights, Traffic, unsteppable
from ckptsolve.staging import Forms, Streaming, WeightPlacement, restore
from fxmeta import BudgetError, Cost, Device, TensorSpec
from fxmeta.costing import OptimizerFactory, measuring_within, trained_weights
from fxmeta.graph import copy_graph, node_meta
from fxmeta.hardware import format_bytes
from shardruntime.passes import annotate_communication, apply_sharding, restore_overlap
from shardruntime.planner.limits import ScratchDir
from shardruntime.planner.occupying import occupancy_of, split_occupancy
from shardruntime.planner.planning import as_plan, make_plan
from shardruntime.planner.request import Request
from shardruntime.planner.room import planning_room
from shardruntime.planner.search import Solution, best_solution
from shardruntime.planner.split_costs import SplitSolution, StepCosts
from shardruntime.planner.split_lowering import SplitLowering
from shardruntime.plans import (
    Plan,
    difference,
    fingerprint,
    graph_digest,
    read_cuts,
    read_schedule,
    read_sharding,
    surviving_strategies,
)
from shardruntime.running import (
    Bucket,
    RankBody,
    RankExecutor,
    RankRunner,
    RankSplitExecutor,
    sharding_of,
)
from shardsolve import Sharding
from shardsolve.search import Goal, ShardingSearch
from shardsolve.spmd import parse_layout

# Older formats name compiled nodes that held other runs of ops.
COMPILED_RUNS_SINCE = 4


class Restored(NamedTuple):
    """A plan, with its schedule and buckets on the per-rank graph."""

    plan: Plan
    schedule: ckptsolve.Plan
    buckets: list[Bucket]

    @property
    def graphs(self) -> list[fx.GraphModule]:
        """The graphs that run."""
        return [self.schedule.stages.graph]

    @property
    def trained(self) -> dict[str, TensorSpec]:
        """The largest shard of each weight that gets a gradient."""
        return trained_weights(self.schedule.stages.graph)

    @property
    def streaming(self) -> Streaming | None:
        """The weights, gradients and state that it offloads, if any."""
        return self.schedule.streaming

    def needs(self) -> tuple[int, int]:
        """A rank's peak, and the most that it has offloaded."""
        predicted = self.streaming or restore_overlap(self.schedule, self.buckets)
        return predicted.peak_bytes, self.schedule.host_bytes

    def executor(self, scratch_dir: ScratchDir) -> RankRunner:
        """What runs it."""
        return RankExecutor(self.schedule, self.buckets, self.plan, scratch_dir)


class RestoredSplit(NamedTuple):
    """The same for a plan with micro-batches."""

    plan: Plan
    found: SplitSolution

    @property
    def graphs(self) -> list[fx.GraphModule]:
        ends, stages = self.found.costs.ends, (each.schedule for each in self.found.stages)
        return [part.stages.graph for part in (ends.head, ends.tail, *stages) if part]

    @property
    def trained(self) -> dict[str, TensorSpec]:
        return self.found.trained

    @property
    def streaming(self) -> Streaming | None:
        return self.found.streaming

    def needs(self) -> tuple[int, int]:
        return self.found.peak_bytes, self.found.host_bytes

    def executor(self, scratch_dir: ScratchDir) -> RankRunner:
        found = self.found
        schedules = [(each.schedule, each.overlap.buckets) for each in found.stages]
        return RankSplitExecutor(
            found.body, found.costs.ends, schedules, self.plan, scratch_dir, found.streaming
        )


def restore_plan(
    graph: fx.GraphModule,
    saved: Plan,
    device: Device,
    optimizer: OptimizerFactory,
    *,
    measure: bool = False,
    costs: Sequence[Cost] = (),
) -> Restored | RestoredSplit:
    """A plan's schedule and buckets on a real device, with no search.

    Ranks must agree on what each op saves, as that decides which collectives backward repeats. So
    one rank finds the costs of its `graphs`, and the others are given them.

    Raises:
        ValueError: If the plan's decisions aren't for this graph.
    """
    restorer = _Restorer(saved, device, measure, costs)
    if "stages" in saved.decisions:
        found = restorer.split(graph, optimizer)
        if "offloaded" in saved.decisions:
            weights = StoredWeights(
                found.costs.ends.tail.stages.graph, found.trained, optimizer, device
            )
            found = replace(found, streaming=_streaming(saved, split_occupancy(found), weights))
        return RestoredSplit(saved, found)
    lowered = apply_sharding(graph, sharding := read_sharding(saved, graph), saved.cluster)
    schedule, buckets = restorer.schedule(lowered, saved.decisions, optimizer, saved.accumulate)
    if "offloaded" in saved.decisions:
        local, overlap = schedule.stages.graph, restore_overlap(schedule, buckets)
        weights = StoredWeights(local, trained_weights(local), optimizer, device)
        occupancy = occupancy_of(Solution(sharding, schedule, overlap))
        schedule = replace(schedule, streaming=_streaming(saved, occupancy, weights))
    return Restored(saved, schedule, buckets)


def _streaming(saved: Plan, occupancy: Occupancy, weights: StoredWeights) -> Streaming:
    """A plan's placement, with its copies timed again within its peak."""
    placement = WeightPlacement.from_dict(saved.offloaded)
    if weights.unsteppable and (placement.gradients or placement.states):
        raise ValueError(unsteppable(weights.unsteppable))
    traffic = Traffic(Freeing(occupancy, weights), saved.decisions["host_bandwidth"])
    return traffic.streaming(placement, saved.peak_bytes)


class _Restorer:
    def __init__(self, saved: Plan, device: Device, measure: bool, costs: Sequence[Cost]) -> None:
        self.saved, self.measure, self.costs = saved, measure, iter(costs)
        # Redistributions follow the plan's cluster, and costs are those of this device.
        self.cluster = replace(saved.cluster, device=device)
        self.annotate = partial(annotate_communication, cluster=self.cluster)

    def schedule(
        self,
        lowered: fx.GraphModule,
        decisions: Mapping[str, Any],
        optimizer: OptimizerFactory,
        accumulate: bool,
    ) -> tuple[ckptsolve.Plan, list[Bucket]]:
        forms = Forms(self.annotate(lowered), self.annotate, self.saved.compile, self.measure)
        local = forms.chunked() if decisions["chunked_loss"] else forms.plain()
        if local is None:
            raise ValueError("the plan runs the loss in chunks, and this model has no such loss")
        data, buckets = read_schedule(self.saved, decisions, self._with_given_costs(local))
        schedule = restore(
            local, data, optimizer=optimizer, accumulate=accumulate, measure=self.measure
        )
        _check_reductions(schedule, buckets)
        return schedule, buckets

    def split(self, graph: fx.GraphModule, optimizer: OptimizerFactory) -> SplitSolution:
        saved, decisions, count = self.saved, self.saved.decisions, self.saved.micro_batches
        lowering = SplitLowering(graph, saved.cluster, saved.batch, math.prod(saved.mesh))
        split, stages = lowering.split, saved.pipeline_stages
        sharding = read_sharding(saved, lowering.body_graph(count, stages), "body")
        local = lowering.lowered(count, saved.mesh, sharding, self.annotate)
        cutter = lowering.cutter(local, stages > 1, decisions["holds_gathered"])
        names, carried = read_cuts(saved, local), [node.name for node in cutter.carried]
        stored = {name: parse_layout(text, saved.mesh) for name, text in saved.layouts.items()}
        parts = cutter.stages(list(map(carried.index, names)))
        body = RankBody(split, count, local, parts, saved.mesh, stored)
        shardings = [
            split.head and read_sharding(saved, split.head.graph, "head"),
            read_sharding(saved, split.tail.graph, "tail"),
        ]

        def annotate(end: fx.GraphModule, measure: bool) -> fx.GraphModule:
            return self._with_given_costs(self.annotate(end, measure=measure))

        options = optimizer, saved.accumulate, self.measure
        ends, trained = lowering.ends(body, shardings, annotate, options)
        costs, found = StepCosts(body, ends, self.cluster), []
        for stage, chosen in zip(parts, decisions["stages"], strict=True):
            # The body keeps its described costs, by which all ranks know what gets a gradient.
            schedule, buckets = self.schedule(copy_graph(stage.part.graph), chosen, None, True)
            overlap = replace(restore_overlap(schedule, buckets), buckets=tuple(buckets))
            found.append(Solution(sharding, schedule, overlap))
        return SplitSolution(costs, shardings, decisions["holds_gathered"], names, trained, found)

    def _with_given_costs(self, graph: fx.GraphModule) -> fx.GraphModule:
        for node, cost in zip(graph.graph.nodes, self.costs, strict=False):
            node_meta(node)["cost"] = cost
        return graph


def _check_reductions(schedule: ckptsolve.Plan, buckets: Sequence[Bucket]) -> None:
    """A bucket that left before one of its gradients was made would lose that."""
    made = {n.name: i for i, step in enumerate(schedule.steps) for n in step.differentiated}
    for bucket in buckets:
        if bucket.backward and any(made.get(name, 0) > bucket.start for name in bucket.nodes):
            raise ValueError("the plan reduces a gradient before this graph has made it")


def runnable_plan(
    model: nn.Module, graph: fx.GraphModule, request: Request, saved: Plan | None
) -> Restored | RestoredSplit:
    """A plan that suits the graph and keeps the budget on this device: `saved`, or a new one."""
    with measuring_within(planning_room(model, graph, request)):
        return _suited_plan(model, graph, request, saved)


def _suited_plan(
    model: nn.Module, graph: fx.GraphModule, request: Request, saved: Plan | None
) -> Restored | RestoredSplit:
    identity, device = fingerprint(model, graph), request.cluster.device
    here = partial(
        restore_plan, graph, device=device, optimizer=request.optimizer, measure=request.measure
    )

    def rescheduled(sharding: Sharding) -> Plan:
        return as_plan(identity, graph, request, best_solution(graph, request, [sharding]), {})

    def mended(saved: Plan) -> Plan:
        if request.offload != "all" and (strategies := surviving_strategies(saved, graph)):
            with suppress(BudgetError):
                return rescheduled(_closest_sharding(graph, request, saved, strategies))
        return with_layouts_of(saved)

    def with_layouts_of(saved: Plan) -> Plan:
        constraint = "with the saved plan's stored layouts"
        pinned = replace(request, mesh=saved.mesh, pins=saved.layouts, constraint=constraint)
        return make_plan(model, graph, pinned)

    found = None
    if saved is not None:
        if reason := difference(saved.model, identity):
            raise ValueError(f"The plan doesn't suit this call: {reason}.")
        is_current = not saved.compile or saved.version >= COMPILED_RUNS_SINCE
        if is_current and saved.model["graph"] == graph_digest(graph, saved.version):
            with suppress(ValueError):  # A rule or a pass has changed since.
                found = here(saved)
        if found is None:
            warnings.warn(
                "The model runs other ops than it was planned with: its code, config or mode, "
                "output=, leaves=, autocast, the device or a library's version differs. It keeps "
                "the plan's stored layouts, and the rest is planned again.",
                stacklevel=1,
            )
    found = found or here(mended(saved) if saved else make_plan(model, graph, request))

    peak, offloaded = found.needs()
    fits = peak <= device.peak_within(request.budget)
    if fits and offloaded <= request.host_bytes:
        return found
    if isinstance(found, Restored) and request.offload != "all":
        smaller = rescheduled(sharding_of(found.schedule.stages.graph))
        change = "sharding, and recomputes more"
    else:
        smaller, change = (
            with_layouts_of(found.plan),
            "stored layouts, and the rest is planned again",
        )
    if found.plan is saved:
        excess = f"peak at {format_bytes(peak)}, over its budget of {format_bytes(request.budget)}"
        if fits:
            limit = format_bytes(request.host_bytes)
            excess = f"offload {format_bytes(offloaded)}, over the host_budget of {limit}"
        warnings.warn(
            f"Here the plan would {excess}. It keeps its {change}.",
            stacklevel=1,
        )
    return here(smaller)


def _closest_sharding(
    graph: fx.GraphModule, request: Request, saved: Plan, strategies: Mapping[str, Sequence[str]]
) -> Sharding:
    """The plan's stored layouts and these strategies, with the fastest ones for all other ops."""
    search = ShardingSearch(
        graph, saved.mesh, request.cluster, batch=saved.batch, pins=saved.layouts,
        optimizer=request.optimizer, ragged=request.ragged, preferred=strategies,
    )  # fmt: skip
    found = search.solve(Goal(accumulate=saved.accumulate), saved.strategy, request.time_limit)
    return replace(found, regathered=frozenset(saved.decisions["sharding"]["regathered"]))
