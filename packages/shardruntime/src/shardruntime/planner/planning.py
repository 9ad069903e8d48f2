"""From a model to a `Plan`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

import ckptsolve
import fxmeta
import shardsolve
from ckptsolve.batching import MicroBatches
from fxmeta.calls import Demand
from fxmeta.costing import (
    OptimizerFactory,
    has_overrides,
    load_cached,
    optimizer_cost,
    store_cached,
    value_facts,
    warn_of_leaves,
)
from fxmeta.graph import (
    BatchDims,
    BatchFinder,
    CallArguments,
    attributes_of,
    check_model,
    is_parameter,
    normalize_call,
    rare_full_collections,
    signature_of,
    spec_of,
)
from fxmeta.hardware import machine_name
from fxmeta.tracing import Leaves, Precision, hinting
from shardruntime.passes import Overlap
from shardruntime.planner.capturing import capture_joined, mark_rows
from shardruntime.planner.choosing import choose
from shardruntime.planner.explanation import explain, with_streaming
from shardruntime.planner.request import Request, described_request, precision_name
from shardruntime.planner.search import Solution
from shardruntime.planner.split_costs import SplitSolution
from shardruntime.planner.split_explanation import explain_split
from shardruntime.plans import (
    Plan,
    content_digest,
    fingerprint,
    write_decisions,
    write_split_decisions,
)
from shardruntime.running import LocalDemand, MeshLike, WholeBatch
from shardsolve import Cluster, Sharding
from shardsolve.spmd import Pins, registered


@rare_full_collections()
def plan(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mesh: MeshLike,
    cluster: Cluster | str | os.PathLike[str],
    budget: int | str | None = None,
    devices: int | None = None,
    strategy: str = "auto",
    batch: str = "global",
    batch_dims: BatchDims = None,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    output: Callable[[Any], Any] | None = None,
    leaves: Leaves = (),
    precision: Precision = None,
    pins: Pins | None = None,
    solver: str = "auto",
    compile: bool = False,
    time_limit: float = 60.0,
    host_budget: int | str | None = None,
    micro_batches: MicroBatches = "auto",
    offload: str = "activations",
) -> Plan:
    """Plan for a cluster from its description, with no device and no process group.

    The model and the example may be on `meta`. Arguments that aren't listed are `parallelize`'s.

    Example:
        ```python
        plan = shardruntime.plan(model, kwargs=batch, mesh=(8, 8), cluster="h100", budget="70GiB")
        print(plan)
        plan.save("plan.json")
        ```

    Args:
        mesh: A shape of one to three axes, the last innermost; `None` to search for it too.
        cluster: A built-in name such as `"h100"`, a TOML file, or a `Cluster`.
        budget: Bytes for each device; by default its memory, less what CUDA and NCCL take.
        devices: With `mesh=None`, how many there are; by default one node's.
        compile: Plan for compiled stages. What they gain is estimated, and measured when the plan
            is run.
        host_budget: The most that one rank may offload; by default the device's `host_memory`.

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
    """
    request = described_request(
        mesh, devices, cluster, budget, strategy=strategy, batch=batch, optimizer=optimizer,
        accumulate=accumulate, pins=pins, solver=solver, precision=precision_name(precision),
        compile=compile, time_limit=time_limit, host_budget=host_budget,
        micro_batches=micro_batches, offload=offload,
    )  # fmt: skip
    graph = described_graph(
        model, args, kwargs, request.devices, batch, batch_dims, output=output, leaves=leaves,
        precision=precision,
    )  # fmt: skip
    made = make_plan(model, request.fused(graph), request)
    warn_of_leaves(made.explanation["values"])
    return made


def described_graph(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    ranks: int,
    batch: str,
    batch_dims: BatchDims,
    **options: Any,
) -> fx.GraphModule:
    """The graph of the whole batch with its rows marked, from one process's example."""
    check_model(model)
    call, finder = normalize_call(args, kwargs), BatchFinder(batch_dims, model)
    finder.check(call)
    demand = Demand([call])
    if batch == "local":
        demand = LocalDemand(whole := WholeBatch.of_example(call, ranks, finder))
        call = whole.largest()
    tensors, repeated = demand.values()

    def capture(call: CallArguments) -> fx.GraphModule:
        return fxmeta.capture(model, *call, **options)

    hints = hinting(tensors=tensors, repeated=repeated, switches_masks=True, runs=False)
    with torch.enable_grad(), hints:
        graph = capture_joined(capture, call, finder, ranks if batch == "local" else 1)
    mark_rows(graph, finder, batch, ranks)
    return graph


@rare_full_collections()
def make_plan(model: nn.Module, graph: fx.GraphModule, request: Request) -> Plan:
    """Search, unless the disk cache has the answer."""
    identity = fingerprint(model, graph)
    key = _cache_key(identity, graph, request)
    if key and (known := load_cached("plans", key)):
        return Plan.from_dict(known)
    made = as_plan(identity, graph, request, *choose(graph, request))
    if key:
        store_cached("plans", key, made.to_dict())
    return made


def as_plan(
    identity: Mapping[str, Any],
    graph: fx.GraphModule,
    request: Request,
    best: Solution | SplitSolution,
    shardings: Mapping[str, Sequence[Sharding]],
) -> Plan:
    """The plain data of what the search found among some shardings."""
    predicted: Overlap | SplitSolution
    if isinstance(best, Solution):
        decisions = write_decisions(graph, best.sharding, best.schedule, best.overlap.buckets)
        mesh, predicted = best.sharding.mesh, best.overlap
        facts, streaming = explain(graph, best, request, shardings), best.schedule.streaming
    else:
        stages = [(found.schedule, found.overlap.buckets) for found in best.stages]
        decisions = write_split_decisions(
            best.body, best.end_shardings, best.holds_gathered, best.cuts, stages
        )
        mesh, predicted, facts = best.body.mesh, best, explain_split(graph, best, request)
        streaming = best.streaming
    decisions |= request.fusions._asdict()
    if streaming:
        decisions["offloaded"] = streaming.placement.to_dict()
        decisions["host_bandwidth"] = streaming.bandwidth
        facts = with_streaming(facts, streaming)
    # Through JSON, so that a plan equals what its file gives back.
    data = json.loads(json.dumps([identity, decisions, facts]))
    return Plan(
        mesh, request.batch, request.budget, int(predicted.peak_bytes),
        float(predicted.seconds), request.strategy, request.accumulate, request.precision,
        request.compile, request.cluster, *data,
    )  # fmt: skip


def _cache_key(identity: Mapping[str, Any], graph: fx.GraphModule, request: Request) -> str | None:
    """`None` where the plan depends on the user's code, which can change under the same name."""
    ours = "shardsolve.", "shardruntime."
    is_custom = any(not rule.__module__.startswith(ours) for rule in registered().values())
    if is_custom or has_overrides() or (content := content_digest(graph)) is None:
        return None
    # An optimizer has no name to trust, so it is known by what it costs for these weights.
    weights = {str(n.target): spec_of(n) for n in graph.graph.nodes if is_parameter(graph, n)}
    ordered = (weights[name] for name in attributes_of(graph) if name in weights)
    trained = [spec for spec in ordered if spec.requires_grad]
    stepping = optimizer_cost(request.optimizer, trained, request.cluster.device)
    # Sets have no order that another process shares.
    sets = sorted(request.ragged), sorted(request.fixed), request.placed.to_dict()
    empty: dict[str, Any] = {"ragged": None, "fixed": None, "placed": None}
    settings = replace(request, optimizer=None, **empty), sets
    machine = machine_name(signature_of(graph).device if request.measure else torch.device("cpu"))
    # The plan tells where values are read, and what was assumed of them.
    values = value_facts(graph, request.cluster.device)
    return repr((identity, content, values, settings, stepping, machine, _code_version()))


@cache
def _code_version() -> Any:
    below = (Path(package.__path__[0]) for package in (fxmeta, shardsolve, ckptsolve))
    folders = (*below, Path(__file__).parents[1])
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return torch.__version__, [path.stat().st_mtime_ns for path in paths]
