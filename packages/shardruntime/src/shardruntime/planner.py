"""The joint search over sharding, recomputation and offloading.

`shardsolve` gives shardings from the fastest to the smallest, and the presets'. Each is turned into
its per-rank graph, where recomputing a stage repeats its collectives, and scheduled for the budget.
The fastest wins. The shardings don't depend on the budget, so more memory never gives a slower plan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

import ckptsolve
from ckptsolve.chunking import charge_at_least
from ckptsolve.link import open_link
from ckptsolve.stages import Stages
from fxmeta import BudgetError
from fxmeta.optimizers import OptimizerFactory
from fxmeta.progress import progress_bar
from fxmeta.simulation import RestingMemory, resting_memory
from fxmeta.units import format_bytes
from shardruntime.buckets import Overlap, plan_overlap
from shardruntime.lowering import per_rank_graph
from shardsolve import Cluster, Sharding
from shardsolve.costs import GRADIENTS, RESTING
from shardsolve.frontier import frontier
from shardsolve.goals import Goal
from shardsolve.layouts import Mesh
from shardsolve.pins import Pins
from shardsolve.presets import PRESETS
from shardsolve.search import Search

# Further points on the curves of time against memory: for meshes of one axis, and of more.
CORNERS, CORNERS_ON_SEVERAL_AXES, PRESET_CORNERS = 8, 3, 2
# A sharding is dropped unscheduled if even this share of its estimated time would lose.
TRUST_IN_ESTIMATES = {"described": 0.95, "measured": 0.75}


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

    def bandwidth(self, graph: fx.GraphModule) -> float:
        """The offload link's bytes a second."""
        if self.measure:
            return open_link(graph.meta["signature"].device).bandwidth
        return self.cluster.device.host_bandwidth


@dataclass(frozen=True)
class Outcome:
    """A sharding, scheduled for the budget."""

    sharding: Sharding
    chunked: bool
    schedule: ckptsolve.Plan
    overlap: Overlap


def search(
    graph: fx.GraphModule, request: Request, tick: Callable[[], None]
) -> tuple[Outcome, dict[str, Outcome | int]]:
    """The best outcome, and for each preset its own, or the bytes that it needs at least."""
    bar = progress_bar("Planning")

    def progress(doing: str) -> None:
        bar.set_postfix_str(doing, refresh=False)
        bar.update()
        tick()

    with bar:
        groups = _candidates(graph, request, progress)
        everything = list(dict.fromkeys(c for group in groups.values() for c in group))
        best = _fastest(everything, request)
        if best is None:
            raise refusal(everything, request)
        presets: dict[str, Outcome | int] = {}
        for name in filter(groups.__contains__, PRESETS):
            presets[name] = _fastest(groups[name], request) or min(c.needs for c in groups[name])
    outcomes = [best, *(found for found in presets.values() if isinstance(found, Outcome))]
    return min(outcomes, key=lambda outcome: outcome.overlap.seconds), presets


def _candidates(
    graph: fx.GraphModule, request: Request, progress: Callable[[str], None]
) -> dict[str, list[Candidate]]:
    names = [request.strategy, *PRESETS * (request.strategy == "auto" and not request.ragged)]
    groups: dict[str, list[Candidate]] = {name: [] for name in names}
    for mesh in request.meshes:
        progress(f"costing strategies on {mesh}")
        problem = Search(
            graph, mesh, request.cluster, batch=request.batch, pins=request.pins,
            optimizer=request.optimizer, ragged=request.ragged,
        )  # fmt: skip
        known: dict[object, Candidate] = {}
        free = CORNERS if sum(size > 1 for size in mesh) < 2 else CORNERS_ON_SEVERAL_AXES
        for name in names:
            corners = free if name == "auto" else PRESET_CORNERS
            for sharding in frontier(
                problem, name, request.accumulate, corners, request.time_limit
            ):
                key = (
                    *sharding.strategies.values(),
                    *sharding.stored.values(),
                    sharding.regathered,
                )
                groups[name].append(
                    known.setdefault(key, Candidate(graph, sharding, request, progress))
                )
                progress(f"sharding on {mesh}")
    return groups


def _fastest(candidates: Iterable[Candidate], request: Request) -> Outcome | None:
    trust = TRUST_IN_ESTIMATES["measured" if request.measure else "described"]
    best, seconds, scale = None, math.inf, math.inf
    for candidate in sorted(dict.fromkeys(candidates), key=lambda c: c.estimate):
        if best and trust * scale * candidate.estimate >= seconds:
            break
        if candidate.needs > request.budget:
            continue
        scale = min(scale, candidate.floor / max(candidate.estimate, 1e-12))
        if candidate.floor < seconds and (found := candidate.outcome):
            if found.overlap.seconds < seconds:
                best, seconds = found, found.overlap.seconds
    return best


def refusal(candidates: list[Candidate], request: Request) -> BudgetError:
    """The error for candidates none of which fits."""
    smallest, *others = sorted(candidates, key=lambda candidate: candidate.needs)
    smallest.outcome  # noqa: B018
    for candidate in others:
        if candidate.needs < smallest.needs and not candidate.outcome:
            smallest = min(smallest, candidate, key=lambda c: c.needs)
    resting, minimum = smallest.resting, smallest.needs
    parts = {
        "weights": resting.weight_bytes,
        "gradients": resting.gradient_bytes,
        "optimizer state": resting.optimizer.state_bytes,
        "inputs": resting.input_bytes,
    }
    parts["activations, temporaries and buffers"] = max(0, minimum - sum(parts.values()))
    room = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts.items())
    pinned = f" with the pins {list(request.pins)}" if request.pins else ""
    if request.is_later:
        pinned = " for this call, which is larger than the example or in another mode,"
    return BudgetError(
        f"No {request.strategy!r} plan{pinned} fits in {format_bytes(request.budget)} a device. The "
        f"smallest, on the mesh {smallest.sharding.mesh}, needs {format_bytes(minimum)} "
        f"({minimum} bytes): {room}.",
        minimum,
    )


class Candidate:
    """A sharding, about which more is worked out only as far as it might still win.

    Attributes:
        estimate: The sharding search's seconds, with nothing recomputed.
        needs: A budget below which it can't fit; exact once `outcome` has found that it doesn't.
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
        self.needs = 0 if costs is None else int(0.9 * (costs[RESTING] + costs[GRADIENTS]))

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

    @cached_property
    def outcome(self) -> Outcome | None:
        """Its fastest schedule within the budget, if it has one."""
        refusals: list[int] = []
        found = self._scheduled(self.local, False, refusals)
        if not (found and found[0].schedule.keeps_everything):
            if chunked := self._lowered(chunked=True):
                charge_at_least(chunked, self.local)
                found += self._scheduled(chunked, True, refusals)
        if not found:
            self.needs = min(refusals)
        return min(found, key=lambda outcome: outcome.overlap.seconds, default=None)

    def _scheduled(
        self, local: fx.GraphModule, chunked: bool, refusals: list[int]
    ) -> list[Outcome]:
        given, stages = self.request, ckptsolve.linearize(local)
        found = []
        for budget in (given.budget, given.budget - _room_for_buckets(stages)):
            self.progress("scheduling")
            try:
                schedule = ckptsolve.solve(
                    stages, budget=budget, solver=given.solver, optimizer=given.optimizer,
                    accumulate=given.accumulate, measure=given.measure,
                    bandwidth=lambda: given.bandwidth(local),
                )  # fmt: skip
            except BudgetError as error:
                refusals.append(error.minimum_bytes)
                break
            overlap = plan_overlap(schedule, budget=given.budget, accumulate=given.accumulate)
            found.append(Outcome(self.sharding, chunked, schedule, overlap))
            # A schedule that fills the budget may leave the collectives no room to hide in.
            if overlap.seconds < 1.01 * schedule.seconds:
                break
        return found


def _room_for_buckets(stages: Stages) -> int:
    sizes = sorted(n.meta["spec"].nbytes for n in stages.flow.calls if "weight" in n.meta)
    return int(4 * sizes[len(sizes) * 9 // 10]) if sizes else 0
