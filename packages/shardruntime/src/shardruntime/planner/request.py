"""What the planner is asked for."""

from __future__ import annotations

import math
import os
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from ckptsolve.batching import MicroBatches, check_micro_batches
from ckptsolve.placing import Offloading, check_offload
from ckptsolve.staging import WeightPlacement, check_solver
from fxmeta import parse_bytes
from fxmeta.costing import OptimizerFactory
from fxmeta.tracing import (
    TILED_MASKS_FROM,
    Precision,
    fuse_activations,
    parse_precision,
    tile_masks,
)
from shardruntime.running import MeshLike, shape_of
from shardsolve import Cluster, describe_cluster
from shardsolve.search import PRESETS, check_batch, default_budget, mesh_shapes, with_stand_ins
from shardsolve.spmd import Mesh, Pins

PIPELINE = "pipeline"
STRATEGIES = ("auto", *PRESETS, PIPELINE)


class Fusions(NamedTuple):
    """The optional rewrites of a captured graph, under their keys in a plan's decisions."""

    fused_norms: bool
    grouped_keys: bool
    fused_experts: bool
    tiled_masks_from: int


@dataclass(frozen=True)
class Request:
    """All that a plan depends on, beside the graph. `parallelize` explains most fields.

    Attributes:
        mesh: The mesh's shape, or `None` to search for one over all `devices`.
        ragged: The symbols whose values may differ between ranks.
        constraint: Where `pins` aren't the user's, what an error says in their place.
        saved_fusions: The rewrites that a saved plan used, so that its graph is made again alike.
        host_bandwidth: The offload link's rate, if all ranks have measured it together.
        is_later: It is for a further way of calling a model that has a plan already.
        placed: What its earlier plans have offloaded.
        fixed: Its parameters whose values can't be.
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
    saved_fusions: Fusions | None = None
    host_budget: int | None = None
    host_bandwidth: float | None = field(default=None, repr=False)
    micro_batches: MicroBatches = "auto"
    offload: str = "activations"
    is_later: bool = False
    placed: WeightPlacement = WeightPlacement()  # noqa: RUF009
    fixed: frozenset[str] = frozenset()

    @property
    def sharding_strategy(self) -> str:
        """What the sharding search keeps to. A pipeline's stages are sharded in any way."""
        return "auto" if self.strategy == PIPELINE else self.strategy

    @property
    def fusions(self) -> Fusions:
        """The optional rewrites that `fused` applies: a saved plan's, or else the device's."""
        kind = self.cluster.device.kind
        return self.saved_fusions or Fusions(True, kind == "cpu", True, TILED_MASKS_FROM[kind])

    def fused(self, graph: fx.GraphModule) -> fx.GraphModule:
        """The graph to shard. One rank keeps the model's own arithmetic, but for long masks."""
        norms, keys, experts, length = self.fusions
        if self.devices == 1:
            return tile_masks(graph, length) if length else graph
        graph = with_stand_ins(graph) if experts else graph
        return fuse_activations(
            graph, norms=norms, slices=norms, keys=keys, experts=experts, masks_from=length
        )

    @property
    def host_bytes(self) -> int:
        """The most that a rank may offload."""
        if self.offload == "none":
            return 0
        described = self.cluster.device.host_memory_bytes
        return described if self.host_budget is None else self.host_budget

    @property
    def limits(self) -> Offloading:
        """What a plan keeps to, on the device and off it."""
        peak = self.cluster.device.peak_within(self.budget)
        return Offloading(peak, self.host_bytes, self.placed, self.fixed)


def check_options(
    strategy: str,
    batch: str,
    solver: str,
    time_limit: float,
    micro_batches: MicroBatches,
    offload: str,
) -> None:
    """Refuse wrong choices before any work is done."""
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}")
    check_micro_batches(micro_batches)
    check_solver(solver)
    check_offload(offload)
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
    host_budget: int | str | None = None,
    **options: Any,
) -> Request:
    """The request for a described cluster, with its arguments checked."""
    cluster, shape = describe_cluster(cluster), shape_of(mesh)
    shapes = mesh_shapes(shape, devices, cluster, options["pins"])
    nbytes = default_budget(cluster, shapes) if budget is None else parse_bytes(budget)
    host = None if host_budget is None else parse_bytes(host_budget)
    request = Request(shape, math.prod(shapes[0]), cluster, nbytes, host_budget=host, **options)
    check_options(
        request.strategy, request.batch, request.solver, request.time_limit, request.micro_batches,
        request.offload,
    )  # fmt: skip
    return request
