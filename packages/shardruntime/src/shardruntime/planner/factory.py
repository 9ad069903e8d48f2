"""Plans each way of calling a model on rank 0, and builds its program on all ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx, nn

from fxmeta import Cost
from fxmeta.graph import is_constant
from fxmeta.hardware import format_bytes
from shardruntime.passes import restore_overlap
from shardruntime.planner.candidates import Candidate, Request
from shardruntime.planner.planning import as_plan, make_plan
from shardruntime.planner.restoring import restored
from shardruntime.planner.search import refusal
from shardruntime.plans import Plan, difference, differs_by_device, fingerprint
from shardruntime.running import Peers, RankExecutor, checksum, open_mesh


class PlanningFactory:
    """The first variant chooses how weights are stored, and later ones keep to that."""

    def __init__(
        self,
        model: nn.Module,
        peers: Peers,
        request: Request,
        capture: Callable[..., fx.GraphModule],
        saved: Plan | None,
        is_shaped: bool,
    ) -> None:
        self.model, self.peers, self.request, self.capture = model, peers, request, capture
        self.saved, self.is_shaped = saved, is_shaped
        self.first: Plan | None = None

    def build(self, graph: fx.GraphModule, ragged: frozenset[str]) -> RankExecutor:
        identity = fingerprint(self.model, graph)
        facts = {
            "the model's weights (names, shapes, dtypes)": identity["weights"],
            "the shapes of the batch": identity["inputs"],
            "the ops that the model runs": identity["graph"],
            "the shapes of the buffers": [
                (n, b.shape, b.dtype) for n, b in self.model.named_buffers()
            ],
            "the tensors that the model keeps outside its buffers": [
                checksum(t) for name, t in graph.named_buffers() if is_constant(name)
            ],
        }
        advice = (
            "All ranks need the same model, and unless batch='local' the same batch. If its code "
            "loops over a set, give them the same PYTHONHASHSEED."
        )
        self.peers.agree(facts, advice)
        request = replace(self.request, ragged=ragged)
        if self.first is not None:
            request = self._later_request(request, self.first, graph)
        made, costs = self.peers.lead(partial(self._plan, graph, identity, request))
        schedule, buckets = self.peers.together(
            lambda: restored(graph, made, request.cluster.device, request.optimizer, costs=costs)
        )
        if self.first is None:
            self.first, self.saved = made, None
            if not self.is_shaped:
                self.peers = Peers(open_mesh(self.peers.mesh.device_type, made.mesh))
        return RankExecutor(schedule, buckets, made)

    def _later_request(self, request: Request, first: Plan, graph: fx.GraphModule) -> Request:
        """The weights are stored already. Evaluation runs beside the optimizer's state."""
        outputs = graph.graph.output_node().all_input_nodes
        trains = any(getattr(node.meta["spec"], "requires_grad", False) for node in outputs)
        memory = first.explanation["memory"]
        unseen = 0 if trains else memory["optimizer state"] + first.accumulate * memory["gradients"]
        return replace(
            request,
            meshes=(first.mesh,),
            pins=first.layouts,
            budget=request.budget - unseen,
            is_later=True,
        )

    def _plan(
        self, graph: fx.GraphModule, identity: Any, request: Request, tick: Callable[[], None]
    ) -> tuple[Plan, list[Cost]]:
        saved = self.saved
        if saved and (reason := difference(saved.model, identity)):
            if not differs_by_device(saved.model, identity):
                raise ValueError(f"The plan doesn't suit this call: {reason}.")
            warnings.warn(
                f"On {identity['device']} the model runs other ops than where it was planned. It "
                "keeps the plan's stored layouts, and the rest is planned again.",
                stacklevel=1,
            )
            request, saved = replace(request, pins=saved.layouts), None
        made = saved or make_plan(self.model, graph, request, tick)
        device = request.cluster.device
        check = partial(
            restored, graph, device=device, optimizer=request.optimizer, measure=request.measure
        )
        schedule, buckets = check(made)
        peak = restore_overlap(schedule, buckets, made.accumulate).peak_bytes
        if peak > device.peak_within(request.budget):
            candidate = Candidate(graph, schedule.stages.graph.meta["sharding"], request)
            if (found := candidate.refine()) is None:
                raise refusal([candidate], request)
            if saved:
                warnings.warn(
                    f"Here the plan would peak at {format_bytes(peak)}, over its budget of "
                    f"{format_bytes(request.budget)}. It keeps its sharding, and recomputes more.",
                    stacklevel=1,
                )
            made = as_plan(identity, request, found, [])
            schedule, _ = check(made)
        return made, [node.meta["cost"] for node in schedule.stages.graph.graph.nodes]
