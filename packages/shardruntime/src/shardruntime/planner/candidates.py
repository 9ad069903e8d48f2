"""One sharding under consideration, and what the planner finds out about it."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import fx

import ckptsolve
from ckptsolve.running import open_link
from ckptsolve.staging import Stages, charge_at_least
from fxmeta import BudgetError
from fxmeta.costing import OpCall, OptimizerFactory, RestingMemory, op_cost, resting_memory
from shardruntime.passes import Overlap, per_rank_graph, plan_overlap
from shardsolve import Cluster, Sharding
from shardsolve.search import GRADIENTS, RESTING, Goal
from shardsolve.spmd import Mesh, Pins

# Shardings are measured one after another, and a CPU's speed drifts by more than they differ. So
# only this share of a difference that the description doesn't explain is believed.
TRUST_IN_MEASUREMENTS = {"cpu": 0.25, "cuda": 1.0}


@dataclass(frozen=True)
class Request:
    """All that a plan depends on, beside the graph. `parallelize` explains most fields.

    Attributes:
        ragged: The symbols whose values may differ between ranks.
        is_later: Whether it is for a further way of calling a model that is sharded already.
    """

    meshes: tuple[Mesh, ...]
    cluster: Cluster
    budget: int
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
    ragged: frozenset[str] = frozenset()
    is_later: bool = False

    @property
    def crowding(self) -> float:
        """How much slower ops run in a step than when one rank measures them, on shared cores."""
        if self.cluster.device.kind != "cpu":
            return 1.0
        ranks = min(self.cluster.devices_per_node, math.prod(self.meshes[0]))
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return max(1.0, ranks * torch.get_num_threads() / cores)

    def bandwidth(self, graph: fx.GraphModule) -> float:
        """The offload link's bytes a second."""
        if self.measure:
            return open_link(graph.meta["signature"].device).bandwidth
        return self.cluster.device.host_bandwidth


@dataclass(frozen=True)
class Outcome:
    """A sharding, scheduled for the budget or for less, which leaves room for buckets."""

    sharding: Sharding
    chunked: bool
    schedule: ckptsolve.Plan
    overlap: Overlap
    scheduled_for: int

    @property
    def seconds(self) -> float:
        """The predicted time of a step."""
        return self.overlap.seconds


class Candidate:
    """A sharding, about which more is worked out only as far as it might still win.

    Attributes:
        estimate: The sharding search's seconds, with nothing recomputed.
        fixed_bytes: Somewhat less than its weights, gradients and optimizer state.
        needs: A budget below which it can't fit; exact once scheduling has found that it doesn't.
        outcome: Its fastest schedule so far.
        anchor: The sharding whose measured speed this one's is drawn towards.
        is_scheduled: Whether `recompute` has run.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        sharding: Sharding,
        request: Request,
        progress: Callable[[str], None] = lambda doing: None,
    ) -> None:
        self.graph, self.sharding, self.request, self.progress = graph, sharding, request, progress
        costs = sharding.costs
        self.estimate = sharding.seconds if costs is None else Goal().seconds(costs)
        self.needs = self.fixed_bytes = (
            0 if costs is None else int(0.9 * (costs[RESTING] + costs[GRADIENTS]))
        )
        self.outcome: Outcome | None = None
        self.is_scheduled = self._is_refined = False
        self.anchor: Candidate | None = None
        self._correction = 1.0
        self._forms: dict[bool, Stages] = {}
        self._refusals: list[int] = []

    def _lowered(self, chunked: bool) -> fx.GraphModule | None:
        given = self.request
        self.progress("measuring ops" if given.measure else "costing a rank's graph")
        return per_rank_graph(
            self.graph, self.sharding, given.cluster, chunked=chunked, compile=given.compile,
            measure=given.measure,
        )  # fmt: skip

    @cached_property
    def local(self) -> fx.GraphModule:
        """Its per-rank graph."""
        graph = self._lowered(chunked=False)
        assert graph is not None
        if self.request.measure:
            self._correction = self.request.crowding
        if self.request.measure and self.anchor is not None and self.anchor is not self:
            trust = TRUST_IN_MEASUREMENTS[self.request.cluster.device.kind]
            drift = _slowdown(graph) * self._correction / self.anchor.slowdown
            self._correction /= drift ** (1 - trust)
        return self._corrected(graph)

    @cached_property
    def slowdown(self) -> float:
        """How its ops' costs compare with the device's description."""
        return _slowdown(self.local)

    def _corrected(self, graph: fx.GraphModule) -> fx.GraphModule:
        for node in graph.graph.nodes if self._correction != 1 else ():
            if not node.meta.get("collective"):
                cost = node.meta["cost"]
                node.meta["cost"] = replace(
                    cost,
                    forward_seconds=cost.forward_seconds * self._correction,
                    backward_seconds=cost.backward_seconds * self._correction,
                )
        return graph

    @cached_property
    def resting(self) -> RestingMemory:
        """The memory that no schedule changes."""
        return resting_memory(self.local, self.request.optimizer, self.request.measure)

    @cached_property
    def floor(self) -> float:
        """The seconds that no schedule can beat."""
        work = sum(node.meta["cost"].seconds for node in self.local.graph.nodes)
        return float(work + self.resting.optimizer.seconds)

    @property
    def scale(self) -> float | None:
        """`floor` over `estimate`, if the first has been worked out."""
        return self.floor / max(self.estimate, 1e-12) if "floor" in vars(self) else None

    def recompute(self) -> Outcome | None:
        """Find the fastest schedule that only recomputes."""
        if not self.is_scheduled:
            self.is_scheduled = True
            self._try_form(False, self.local)
        return self.outcome

    def refine(self) -> Outcome | None:
        """Improve on that with the loss in chunks and by offloading, which take longer to plan."""
        found, given = self.recompute(), self.request
        if self._is_refined or (found and found.schedule.keeps_everything):
            return self.outcome
        self._is_refined = True
        if chunked := self._lowered(chunked=True):
            charge_at_least(self._corrected(chunked), self.local)
            self._try_form(True, chunked)
        if given.solver in ("auto", "pofo"):
            found = self.outcome
            for form in [found.chunked] if found else self._forms:
                self._try(form, found.scheduled_for if found else given.budget, given.solver)
        return self.outcome

    def _try_form(self, chunked: bool, local: fx.GraphModule) -> None:
        stages = self._forms[chunked] = ckptsolve.linearize(local)
        solver, budget = "chen" if self.request.solver == "chen" else "rotor", self.request.budget
        found = self._try(chunked, budget, solver)
        # A schedule that fills the budget may leave the collectives no room to hide in.
        smaller = budget - _room_for_buckets(stages)
        if (
            found
            and found.schedule.peak_bytes > smaller
            and found.seconds > 1.01 * found.schedule.seconds
        ):
            self._try(chunked, smaller, solver)

    def _try(self, chunked: bool, budget: int, solver: str) -> Outcome | None:
        given = self.request
        self.progress("scheduling")
        try:
            schedule = ckptsolve.solve(
                self._forms[chunked], budget=budget, solver=solver, optimizer=given.optimizer,
                accumulate=given.accumulate, measure=given.measure,
                bandwidth=lambda: given.bandwidth(self.graph),
            )  # fmt: skip
        except BudgetError as error:
            self._refusals.append(error.minimum_bytes)
            self.needs = self.needs if self.outcome else min(self._refusals)
            return None
        overlap = plan_overlap(schedule, budget=given.budget, accumulate=given.accumulate)
        found = Outcome(self.sharding, chunked, schedule, overlap, budget)
        if self.outcome is None or found.seconds < self.outcome.seconds:
            self.outcome = found
        return found


def _slowdown(graph: fx.GraphModule) -> float:
    nodes = [
        n for n in graph.graph.nodes if n.meta["cost"].seconds and not n.meta.get("collective")
    ]
    described = sum(op_cost(OpCall.of(node), graph.meta["device"])[0].seconds for node in nodes)
    return float(sum(n.meta["cost"].seconds for n in nodes) / described) if described else 1.0


def _room_for_buckets(stages: Stages) -> int:
    sizes = sorted(n.meta["spec"].nbytes for n in stages.flow.calls if "weight" in n.meta)
    return int(4 * sizes[len(sizes) * 9 // 10]) if sizes else 0
