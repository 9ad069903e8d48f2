"""From a `Plan` back to what a rank runs, mending the plan where it no longer suits."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import fx, nn

import ckptsolve
from ckptsolve.staging import Forms, restore
from fxmeta import BudgetError, Cost, Device
from fxmeta.costing import OptimizerFactory, measuring_within
from fxmeta.graph import node_meta
from fxmeta.hardware import format_bytes
from shardruntime.passes import annotate_communication, apply_sharding, restore_overlap
from shardruntime.planner.planning import as_plan, make_plan
from shardruntime.planner.request import Request
from shardruntime.planner.room import planning_room
from shardruntime.planner.search import best_solution
from shardruntime.plans import (
    Plan,
    difference,
    fingerprint,
    graph_digest,
    read_schedule,
    read_sharding,
    surviving_strategies,
)
from shardruntime.running import Bucket, sharding_of
from shardsolve import Sharding
from shardsolve.search import Goal, ShardingSearch

# Older formats name compiled nodes that held other runs of ops.
COMPILED_RUNS_SINCE = 4


class Restored(NamedTuple):
    """A plan, with its schedule and buckets on the per-rank graph."""

    plan: Plan
    schedule: ckptsolve.Plan
    buckets: list[Bucket]


def restore_plan(
    graph: fx.GraphModule,
    saved: Plan,
    device: Device,
    optimizer: OptimizerFactory,
    *,
    measure: bool = False,
    costs: Sequence[Cost] = (),
) -> Restored:
    """A plan's schedule and buckets on a real device, with no search.

    Ranks must agree on what each op saves, as that decides which collectives backward repeats. So
    one rank finds the costs, and the others are given them.

    Raises:
        ValueError: If the plan's decisions aren't for this graph.
    """
    # Redistributions follow the plan's cluster, and costs are those of this device.
    annotate = partial(annotate_communication, cluster=replace(saved.cluster, device=device))
    lowered = apply_sharding(graph, read_sharding(saved, graph), saved.cluster)
    forms = Forms(annotate(lowered), annotate, saved.compile, measure)
    local = forms.chunked() if saved.decisions["chunked_loss"] else forms.plain()
    if local is None:
        raise ValueError("the plan runs the loss in chunks, and this model has no such loss")
    for node, cost in zip(local.graph.nodes, costs, strict=False):
        node_meta(node)["cost"] = cost
    data, buckets = read_schedule(saved, local)
    schedule = restore(
        local, data, optimizer=optimizer, accumulate=saved.accumulate, measure=measure
    )
    _check_reductions(schedule, buckets)
    return Restored(saved, schedule, buckets)


def _check_reductions(schedule: ckptsolve.Plan, buckets: Sequence[Bucket]) -> None:
    """A bucket that left before one of its gradients was made would lose that."""
    made = {n.name: i for i, step in enumerate(schedule.steps) for n in step.differentiated}
    for bucket in buckets:
        if bucket.backward and any(made.get(name, 0) > bucket.start for name in bucket.nodes):
            raise ValueError("the plan reduces a gradient before this graph has made it")


def runnable_plan(
    model: nn.Module, graph: fx.GraphModule, request: Request, saved: Plan | None
) -> Restored:
    """A plan that suits the graph and keeps the budget on this device: `saved`, or a new one."""
    with measuring_within(planning_room(model, graph, request)):
        return _suited_plan(model, graph, request, saved)


def _suited_plan(
    model: nn.Module, graph: fx.GraphModule, request: Request, saved: Plan | None
) -> Restored:
    identity, device = fingerprint(model, graph), request.cluster.device
    here = partial(
        restore_plan, graph, device=device, optimizer=request.optimizer, measure=request.measure
    )

    def rescheduled(sharding: Sharding) -> Plan:
        return as_plan(identity, graph, request, best_solution(graph, request, [sharding]), {})

    def mended(saved: Plan) -> Plan:
        if strategies := surviving_strategies(saved, graph):
            with suppress(BudgetError):
                return rescheduled(_closest_sharding(graph, request, saved, strategies))
        constraint = "with the saved plan's stored layouts"
        return make_plan(model, graph, replace(request, pins=saved.layouts, constraint=constraint))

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

    peak = restore_overlap(found.schedule, found.buckets).peak_bytes
    offloaded = found.schedule.offloaded_bytes
    fits = peak <= device.peak_within(request.budget)
    if fits and offloaded <= request.host_bytes:
        return found
    smaller = rescheduled(sharding_of(found.schedule.stages.graph))
    if found.plan is saved:
        excess = f"peak at {format_bytes(peak)}, over its budget of {format_bytes(request.budget)}"
        if fits:
            limit = format_bytes(request.host_bytes)
            excess = f"offload {format_bytes(offloaded)}, over the host_budget of {limit}"
        warnings.warn(
            f"Here the plan would {excess}. It keeps its sharding, and recomputes more.",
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
