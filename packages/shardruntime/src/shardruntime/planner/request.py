"""What the planner is asked for."""

from __future__ import annotations

import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from ckptsolve.staging import check_compile, check_solver
from fxmeta import parse_bytes
from fxmeta.costing import OptimizerFactory
from fxmeta.tracing import Precision, parse_precision
from shardruntime.running import MeshLike, shape_of
from shardsolve import Cluster, describe_cluster
from shardsolve.search import check_batch, check_strategy, mesh_shapes
from shardsolve.spmd import Mesh, Pins


@dataclass(frozen=True)
class Request:
    """All that a plan depends on, beside the graph. `parallelize` explains most fields.

    Attributes:
        mesh: The mesh's shape, or `None` to search for one over all `devices`.
        ragged: The symbols whose values may differ between ranks.
        constraint: Where `pins` aren't the user's, what an error says in their place.
    """

    mesh: Mesh | None
    devices: int
    cluster: Cluster
    budget: int
    _: KW_ONLY
    strategy: str = "auto"
    batch: str = "global"
    optimizer: OptimizerFactory = torch.optim.AdamW
    accumulate: bool = False
    pins: Pins | None = None
    solver: str = "auto"
    measure: bool = False
    compile: bool = False
    precision: str | None = None
    time_limit: float = 60.0
    scratch_dir: str | os.PathLike[str] | None = None
    ragged: frozenset[str] = frozenset()
    constraint: str = ""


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


def described_request(
    mesh: MeshLike,
    devices: int | None,
    cluster: Cluster | str | os.PathLike[str],
    budget: int | str | None,
    **options: Any,
) -> Request:
    """The request for a described cluster, with its arguments checked."""
    cluster, shape = describe_cluster(cluster), shape_of(mesh)
    ranks = math.prod(mesh_shapes(shape, devices, cluster, options["pins"])[0])
    nbytes = cluster.device.memory_bytes if budget is None else parse_bytes(budget)
    request = Request(shape, ranks, cluster, nbytes, **options)
    check_options(request.strategy, request.batch, request.solver, request.time_limit)
    check_compile(request.compile, request.measure)
    return request
