"""From a model to a `Plan`."""

from __future__ import annotations

import json
import math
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
from ckptsolve.staging import check_solver
from fxmeta import TensorSpec
from fxmeta.costing import (
    OptimizerFactory,
    has_overrides,
    load_cached,
    optimizer_cost,
    store_cached,
)
from fxmeta.graph import normalize_call, rare_full_collections
from fxmeta.tracing import Leaves, Precision, parse_precision
from shardruntime.passes import whole_graph
from shardruntime.planner.candidates import Outcome, Request
from shardruntime.planner.explanation import explain
from shardruntime.planner.search import Rival, search
from shardruntime.plans import Plan, fingerprint
from shardruntime.running import MeshLike, WholeBatch, shape_of
from shardsolve import Cluster, describe_cluster
from shardsolve.search import check_batch, check_strategy, mesh_shapes
from shardsolve.spmd import Pins, registered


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
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    output: Callable[[Any], Any] | None = None,
    leaves: Leaves = (),
    precision: Precision = None,
    pins: Pins | None = None,
    solver: str = "auto",
    time_limit: float = 60.0,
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
        budget: Bytes for each device; by default its memory.
        devices: With `mesh=None`, how many there are; by default one node's.

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
    """
    check_options(strategy, batch, solver, time_limit)
    cluster = describe_cluster(cluster)
    meshes = tuple(mesh_shapes(shape_of(mesh), devices, cluster, pins))
    nbytes = cluster.device.memory_bytes if budget is None else fxmeta.parse_bytes(budget)
    call = normalize_call(args, kwargs)
    if batch == "local":
        call = WholeBatch.of_example(call, math.prod(meshes[0]), {}).largest()
    with torch.enable_grad():
        graph = whole_graph(
            model, *call, math.prod(meshes[0]), output=output, leaves=leaves, precision=precision
        )
    request = Request(
        meshes, cluster, nbytes, strategy, batch, optimizer, accumulate, pins, solver,
        precision=precision_name(precision), time_limit=time_limit,
    )  # fmt: skip
    return make_plan(model, graph, request, lambda: None)


def check_options(strategy: str, batch: str, solver: str, time_limit: float) -> None:
    """Refuse wrong choices before any work is done."""
    check_strategy(strategy)
    check_solver(solver)
    check_batch(batch)
    if not (isinstance(time_limit, int | float) and time_limit > 0):
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}")


def precision_name(precision: Precision) -> str | None:
    """How a plan names a precision."""
    dtype = parse_precision(precision)
    return str(dtype).removeprefix("torch.") if dtype else None


@rare_full_collections()
def make_plan(
    model: nn.Module, graph: fx.GraphModule, request: Request, tick: Callable[[], None]
) -> Plan:
    """Search, unless the disk cache has the answer."""
    identity = fingerprint(model, graph)
    key = _cache_key(identity, graph, request)
    if key and (known := load_cached("plans", key)):
        return Plan.from_dict(known)
    made = as_plan(identity, request, *search(graph, request, tick))
    if key:
        store_cached("plans", key, made.to_dict())
    return made


def as_plan(
    identity: Mapping[str, Any],
    request: Request,
    best: Outcome,
    presets: Sequence[Rival],
) -> Plan:
    """The plain data of what the search found."""
    decisions = {
        "sharding": best.sharding.to_dict(),
        "chunked_loss": best.chunked,
        "schedule": best.schedule.to_dict(),
        "buckets": best.overlap.buckets,
    }
    # Through JSON, so that a plan equals what its file gives back.
    data = json.loads(json.dumps([identity, decisions, explain(best, presets)]))
    return Plan(
        best.sharding.mesh, request.batch, request.budget, int(best.overlap.peak_bytes),
        float(best.overlap.seconds), request.strategy, request.accumulate, request.precision,
        request.compile, request.cluster, *data,
    )  # fmt: skip


def _cache_key(identity: Mapping[str, Any], graph: fx.GraphModule, request: Request) -> str | None:
    """`None` where the plan depends on the user's code, which can change under the same name."""
    is_custom = any(not rule.__module__.startswith("shardsolve.") for rule in registered().values())
    if is_custom or has_overrides() or any(node.meta.get("opaque") for node in graph.graph.nodes):
        return None
    probe = [TensorSpec((64, 64), (64, 1), torch.float32)] * 4
    stepping = optimizer_cost(request.optimizer, probe, request.cluster.device)
    settings = replace(request, optimizer=None, ragged=frozenset()), sorted(request.ragged)
    return repr((identity, settings, stepping, torch.get_num_threads(), _code_version()))


@cache
def _code_version() -> Any:
    below = (Path(package.__path__[0]) for package in (fxmeta, shardsolve, ckptsolve))
    folders = (*below, Path(__file__).parents[1])
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return torch.__version__, [path.stat().st_mtime_ns for path in paths]
