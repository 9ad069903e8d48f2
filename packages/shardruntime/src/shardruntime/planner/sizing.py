"""Plans one training step for several kinds and counts of devices, capturing it only once.

Most of `plan`'s time goes into meshes of two axes, which seldom win inside a node. So unless it is
asked to be thorough, this tries one axis and, beyond a node, nodes by the devices in each. Every
answer is the plan that `plan` gives for its mesh, and is in the plan cache afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from fxmeta import BudgetError, TensorSpec
from fxmeta.costing import lasting_bytes, value_facts, warn_of_leaves
from fxmeta.graph import BatchDims
from fxmeta.tracing import Leaves, Precision
from shardruntime.planner.planning import described_graph, make_plan
from shardruntime.planner.request import Request, described_request, precision_name
from shardruntime.planner.room import weights_to_train
from shardruntime.plans import Plan
from shardsolve import Cluster
from shardsolve.spmd import Mesh


@dataclass(frozen=True)
class Sizing:
    """What is predicted for some devices of one kind.

    Attributes:
        budget: The bytes that each may use.
        plan: The fastest plan that was found, if any fits.
        needed_bytes: If none does, the smallest budget with which one would.
        is_lower_bound: That figure is of weights, gradients and optimizer state alone.
        problem: Why there is no plan at any budget, if there is none.
    """

    cluster: Cluster
    devices: int
    budget: int
    plan: Plan | None = None
    needed_bytes: int | None = None
    is_lower_bound: bool = False
    problem: str | None = None


class Sizer:
    """One step, to be planned for any devices. The arguments are `plan`'s.

    A `budget` holds for the devices that have that much memory.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        thorough: bool = False,
        budget: int | None = None,
        batch_dims: BatchDims = None,
        output: Callable[[Any], Any] | None = None,
        leaves: Leaves = (),
        precision: Precision = None,
        **options: Any,
    ) -> None:
        self.model, self.call, self.thorough, self.budget = model, (args, kwargs), thorough, budget
        self.options = options | {"pins": None, "precision": precision_name(precision)}
        self.capture_options: dict[str, Any] = {
            "batch_dims": batch_dims, "output": output, "leaves": leaves, "precision": precision,
        }  # fmt: skip
        self._graphs: dict[int, fx.GraphModule] = {}

    def on(self, cluster: Cluster, devices: int) -> Sizing:
        """Plan for this many devices of a cluster."""
        meshes = [None] if self.thorough else _likely_meshes(cluster, devices)
        memory = min(
            described_request(m, devices, cluster, None, **self.options).budget for m in meshes
        )
        budget = memory if self.budget is None else min(memory, self.budget)
        requests = [described_request(m, devices, cluster, budget, **self.options) for m in meshes]
        graph, found = self._graph(requests[0]), Sizing(cluster, devices, budget)
        if (floor := _floor_bytes(graph, requests[0])) > budget:
            return replace(found, needed_bytes=floor, is_lower_bound=True)
        plans, needs, problem = [], [], None
        for request in requests:
            try:
                plans.append(make_plan(self.model, graph, request))
            except BudgetError as error:
                needs.append(error.minimum_bytes)
            except ValueError as error:  # The other counts may still have an answer.
                problem = " ".join(str(error).split())
        if plans:
            return replace(found, plan=min(plans, key=lambda made: made.seconds))
        return replace(found, needed_bytes=min(needs)) if needs else replace(found, problem=problem)

    def _graph(self, request: Request) -> fx.GraphModule:
        # Local batches join into another whole batch for each count.
        ranks = request.devices if request.batch == "local" else 1
        if ranks not in self._graphs:
            self._graphs[ranks] = described_graph(
                self.model, *self.call, ranks, request.batch, **self.capture_options
            )
            warn_of_leaves(value_facts(self._graphs[ranks], request.cluster.device))
        return request.fused(self._graphs[ranks])


def _likely_meshes(cluster: Cluster, devices: int) -> list[Mesh | None]:
    nodes, rest = divmod(devices, cluster.devices_per_node)
    has_two_levels = nodes > 1 and cluster.devices_per_node > 1 and not rest
    return [(devices,), (nodes, cluster.devices_per_node)] if has_two_levels else [(devices,)]


def _floor_bytes(graph: fx.GraphModule, request: Request) -> int:
    """A device's share of the weights, gradients and optimizer state, less what may leave it."""
    trained, device = weights_to_train(graph), request.cluster.device
    weights: dict[str, torch.Tensor] = dict(graph.named_parameters())
    specs = [TensorSpec.of(weight) for name, weight in weights.items() if name in trained]
    held = lasting_bytes(request.optimizer, specs, device, accumulate=True)
    share = (held + sum(weight.nbytes for weight in weights.values())) // request.devices
    return share - request.host_bytes if request.offload == "all" else share
