"""Plans each way of calling a model on rank 0, and builds its executor on all ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import fx, nn

from ckptsolve.offloading import Residence, fixed_values
from ckptsolve.placing import idle_bytes
from ckptsolve.staging import Streaming
from fxmeta import Cost, TensorSpec
from fxmeta.calls import beside_reserve
from fxmeta.costing import warn_of_leaves
from fxmeta.graph import BatchDims, CallArguments, cost_of
from fxmeta.hardware import format_bytes, release_cached
from fxmeta.tracing import hinting
from shardruntime.planner.capturing import capture_joined, hints_for, mark_rows
from shardruntime.planner.request import Request
from shardruntime.planner.restoring import restore_plan, runnable_plan
from shardruntime.planner.room import capture_room, weights_to_train
from shardruntime.plans import Plan
from shardruntime.running import Peers, RankDispatcher, RankRunner


class PlanningDispatcher(RankDispatcher):
    """The first variant chooses how weights are stored, and later ones keep to that.

    Args:
        model: The model.
        peers: The ranks.
        request: What to plan for.
        capture: Gives the graph for `(model, args, kwargs)`.
        saved: A plan for the first variant, if there is one.
        batch_dims: The batch dimension of each input.

    Attributes:
        residence: Where the plans have put this rank's shards, gradients and state.
    """

    def __init__(
        self,
        model: nn.Module,
        peers: Peers,
        request: Request,
        capture: Callable[..., fx.GraphModule],
        saved: Plan | None,
        batch_dims: BatchDims = None,
    ) -> None:
        super().__init__(model, peers, request.batch, batch_dims)
        self._request, self._capture, self._saved = request, capture, saved
        self._first: Plan | None = None
        # The largest shard of each weight that any plan has trained.
        self._trained: dict[str, TensorSpec] = {}
        self.residence = Residence(model)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.residence.settle()
        return super().call(*args, **kwargs)

    def capture(self, call: CallArguments) -> fx.GraphModule:
        ranks = self._request.devices if self._request.batch == "local" else 1
        carried = (x for v in self.variants for x in v.signature.surroundings.carried_tensors())
        with hinting(**hints_for(self._saved), runs=False):
            return capture_joined(
                lambda c: self._request.fused(self._capture(self.model, *c)),
                call,
                self.finder,
                ranks,
                carried,
            )

    def spare_bytes(self) -> float:
        return capture_room(self.model, self.peers.device, self._request)

    def build(self, graph: fx.GraphModule, ragged: frozenset[str]) -> RankRunner:
        batch, ranks = self._request.batch, self._request.devices
        self.peers.together(lambda: mark_rows(graph, self.finder, batch, ranks))
        request = replace(self._request, ragged=ragged)
        if self._first is not None:
            request = self._later_request(request, self._first, graph)

        def planned() -> tuple[Plan, list[Cost]]:
            with beside_reserve(graph, request.budget) as budget:
                rest = request if self._saved else replace(request, budget=budget)
                found = runnable_plan(self.model, graph, rest, self._saved)
            return found.plan, [cost_of(node) for part in found.graphs for node in part.graph.nodes]

        made, costs = self.peers.lead(planned)
        release_cached(self.peers.device)

        def built() -> tuple[RankRunner, dict[str, TensorSpec], Streaming | None]:
            device = request.cluster.device
            found = restore_plan(graph, made, device, request.optimizer, costs=costs)
            executor = found.executor(request.scratch_dir)
            if request.offload == "all":
                self.residence.reserve(found.streaming, self.peers.device, request.scratch_dir)
            return executor, found.trained, found.streaming

        executor, trained, streaming = self.peers.together(built)
        self.residence.extend(streaming)
        if streaming and self._first is not None:  # The first plan's shards are yet to be made.
            self.peers.together(self.residence.settle)
        warn_of_leaves(made.explanation.get("values", {}))
        self._first, self._saved = self._first or made, None
        self._trained |= trained
        return executor

    def settle(self, peers: Peers) -> None:
        """Take up the mesh that the planner chose, once the model's weights are on it."""
        self.peers = peers
        self.residence.settle()
        self.accept_weights()

    def _later_request(self, request: Request, first: Plan, graph: fx.GraphModule) -> Request:
        """The weights are stored already. Those that this graph doesn't train keep their state."""
        trained = weights_to_train(graph)
        shards = {name: spec for name, spec in self._trained.items() if name not in trained}
        placed, device = self.residence.placement, request.cluster.device
        idle = idle_bytes(shards, placed, request.optimizer, device, first.accumulate)
        why = "for this call, which is larger than the example or in another mode,"
        return replace(
            request,
            is_later=True,
            placed=placed,
            fixed=fixed_values(self.model) if request.offload == "all" else frozenset(),
            mesh=first.mesh,
            pins=first.layouts,
            budget=request.budget - idle,
            constraint=f"{why} beside {format_bytes(idle)} left by training," if idle else why,
        )
