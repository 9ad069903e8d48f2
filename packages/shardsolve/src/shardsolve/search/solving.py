"""The pass from a graph to a sharding."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import torch
from torch import fx

from fxmeta import BudgetError, parse_bytes
from fxmeta.costing import OptimizerFactory
from fxmeta.graph import is_batch_marked, rare_full_collections
from shardsolve.search.goals import Goal
from shardsolve.search.row_checks import warn_of_rows
from shardsolve.search.search import ShardingSearch
from shardsolve.search.sharding import Sharding
from shardsolve.spmd import Cluster, Mesh, Pins, check_mesh, describe_cluster

MAX_DEVICES = 2**17


@rare_full_collections()
def solve(
    graph: fx.GraphModule,
    *,
    mesh: Sequence[int] | int | None,
    cluster: Cluster | str | os.PathLike[str],
    budget: int | str | None = None,
    devices: int | None = None,
    strategy: str = "auto",
    batch: str = "global",
    pins: Pins | None = None,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    time_limit: float = 60.0,
) -> Sharding:
    """Find the fastest sharding of a graph that fits a budget with nothing recomputed.

    It needs no device and no process group. Unless the time limit stops it, the same call gives
    the same result, and no result is predicted slower than a preset that fits.

    Example:
        ```python
        graph = fxmeta.capture(model, args)
        print(shardsolve.solve(graph, mesh=(4, 8), cluster="h100", budget="70GiB"))
        ```

    Args:
        graph: A captured graph.
        mesh: A shape of one to three axes, the last innermost; `None` to search for it too.
        cluster: A built-in name, a TOML file or a `Cluster`.
        budget: Bytes for each device; by default its memory.
        devices: With `mesh=None`, how many there are; by default one node's.
        strategy: `"auto"`, or the preset `"data"`, `"fsdp"` or `"tensor"`.
        batch: `"global"` if every rank gets the whole batch, `"local"` if only its own rows.
            They are on dimension 0, or where `fxmeta.mark_batch_dims` has put them.
        pins: Stored layouts by parameter or module pattern, such as `{"*.mlp": "R,S0"}`.
        optimizer: Builds the optimizer from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        time_limit: Seconds that the solver may take for each mesh. `Sharding.gap` tells how far
            from the optimum it may have stopped.

    Raises:
        BudgetError: If nothing fits.
    """
    cluster = describe_cluster(cluster)
    shapes = mesh_shapes(mesh, devices, cluster, pins)
    nbytes = default_budget(cluster, shapes) if budget is None else parse_bytes(budget)
    goal = Goal(limit=max(1, nbytes - cluster.device.reserve_bytes(nbytes)), accumulate=accumulate)
    if batch == "local" and math.prod(shapes[0]) > 1:
        warn_of_rows(graph, () if is_batch_marked(graph) else None)
    found, refusals = [], []
    for shape in shapes:
        search = ShardingSearch(graph, shape, cluster, batch=batch, pins=pins, optimizer=optimizer)
        try:
            found.append(search.solve(goal, strategy, time_limit))
        except BudgetError as error:
            refusals.append(error)
    if not found:
        raise min(refusals, key=lambda error: error.minimum_bytes)
    return min(found, key=lambda sharding: sharding.seconds)


def mesh_shapes(
    mesh: Sequence[int] | int | None, devices: int | None, cluster: Cluster, pins: Pins | None
) -> list[Mesh]:
    """The given shape; or one axis, and each pair of axes whose inner one stays within a node."""
    if mesh is not None:
        return [check_mesh(mesh)]
    if pins:
        raise ValueError("pins name a placement for each axis, so they need a mesh")
    devices = cluster.devices_per_node if devices is None else devices
    if type(devices) is not int or not 1 <= devices <= MAX_DEVICES:
        raise ValueError(f"devices must be a whole number from 1 to {MAX_DEVICES}, not {devices!r}")
    node = min(devices, cluster.devices_per_node)
    inner = [n for n in range(node, 1, -1) if node % n == devices % n == 0 and n < devices]
    return [(devices,), *((devices // n, n) for n in inner)]


def default_budget(cluster: Cluster, shapes: Sequence[Mesh]) -> int:
    """A device's memory, less its context and the communicators of any of these meshes."""
    axes = max(sum(ranks > 1 for ranks in shape) for shape in shapes)
    # A mesh of several axes doesn't use the communicator of all ranks, but that is there too.
    return cluster.device.usable_bytes(axes + (axes > 1))
