"""The joint search over sharding, recomputation and offloading.

`shardsolve` gives shardings from the fastest to the smallest, and the presets'. Each is turned into
its per-rank graph, where recomputing a stage repeats its collectives, and scheduled for the budget.
The fastest wins. The shardings don't depend on the budget, so more memory is never slower.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import fx

from fxmeta import BudgetError
from fxmeta.costing import progress_bar
from fxmeta.hardware import format_bytes
from shardruntime.planner.candidates import Candidate, Outcome, Request
from shardsolve import Sharding
from shardsolve.search import PRESETS, RECOMPUTED_SHARE, Goal, ShardingSearch, pareto_shardings

# Further points on the curves of time against memory: for meshes of one axis, and of more.
CORNERS = {"auto": (8, 2), "data": (2, 0), "fsdp": (2, 2), "tensor": (2, 0)}
# Each point's program is solved whole up to this many conversions, and else an axis at a time.
MOST_PAIRS = 8_000
# Once a plan fits, shardings are scheduled, and refined, until they have this many nodes together.
SCHEDULING_EFFORT, REFINING_EFFORT = 4_500, 2_000
SAME_TIME, SAME_PEAK = 0.005, 0.01
# A sharding is dropped unscheduled if even this share of its estimated time would lose.
TRUST_IN_ESTIMATES = {"described": 0.95, "measured": 0.85}


class Rival(NamedTuple):
    """A preset's best within the budget; with no `seconds`, the peak that it can't get under.

    One that loses clearly is never scheduled, and has the sharding search's estimate.
    """

    name: str
    seconds: float | None
    peak_bytes: int
    is_estimate: bool


def search(
    graph: fx.GraphModule, request: Request, tick: Callable[[], None]
) -> tuple[Outcome, list[Rival]]:
    """The best outcome, and how the presets would do."""
    bar = progress_bar("Planning")

    def progress(doing: str) -> None:
        bar.set_postfix_str(doing, refresh=False)
        bar.update()
        tick()

    with bar:
        groups = _candidates(graph, request, progress)
        everything = list(itertools.chain(*groups.values()))
        for candidate in everything:
            candidate.anchor = everything[0]
        best = _fastest(everything, request)
        if best is None:
            raise refusal(everything, request)
    scale = _scale(everything)
    return best, [_rival(name, groups[name], request, scale) for name in PRESETS if name in groups]


def _rival(name: str, candidates: list[Candidate], request: Request, scale: float) -> Rival:
    scheduled = [c.outcome.overlap for c in candidates if c.outcome]
    if scheduled:
        fastest = min(scheduled, key=lambda overlap: overlap.seconds)
        return Rival(name, fastest.seconds, fastest.peak_bytes, is_estimate=False)
    goals = [Goal(recompute=r, accumulate=request.accumulate) for r in (0, RECOMPUTED_SHARE)]
    points = [
        (goal.seconds(c.sharding.costs) * (c.scale or scale), int(goal.peak(c.sharding.costs)))
        for c in candidates
        for goal in goals
        if not c.is_scheduled
    ]
    if fitting := [point for point in points if point[1] <= request.budget]:
        return Rival(name, *min(fitting), is_estimate=True)
    least = [*(peak for _, peak in points), *(c.needs for c in candidates if c.is_scheduled)]
    return Rival(name, None, min(least), is_estimate=bool(points))


def _candidates(
    graph: fx.GraphModule, request: Request, progress: Callable[[str], None]
) -> dict[str, list[Candidate]]:
    names = [*PRESETS * (request.strategy == "auto" and not request.ragged), request.strategy]
    groups: dict[str, list[Candidate]] = {name: [] for name in names}
    for mesh in request.meshes:
        progress(f"costing strategies on {mesh}")
        problem = ShardingSearch(
            graph, mesh, request.cluster, batch=request.batch, pins=request.pins,
            optimizer=request.optimizer, ragged=request.ragged, most_pairs=MOST_PAIRS,
        )  # fmt: skip
        for name in names:
            corners = CORNERS[name][sum(size > 1 for size in mesh) > 1]
            for found in pareto_shardings(
                problem, name, request.accumulate, corners, request.time_limit
            ):
                progress(f"sharding on {mesh}")
                # A preset keeps the same shardings whether or not it is searched alone.
                rivals = itertools.chain(*groups.values()) if name == "auto" else groups[name]
                if not any(_is_as_good(rival.sharding, found) for rival in rivals):
                    groups[name].append(Candidate(graph, found, request, progress))
    return groups


def _is_as_good(known: Sharding, new: Sharding) -> bool:
    """Whether a sharding is, within the error of the estimates, as fast and as small as another."""
    return all(
        goal.seconds(known.costs) <= (1 + SAME_TIME) * goal.seconds(new.costs)
        and goal.peak(known.costs) <= (1 + SAME_PEAK) * goal.peak(new.costs)
        for goal in (Goal(), Goal(recompute=RECOMPUTED_SHARE))
    )


def _fastest(candidates: list[Candidate], request: Request) -> Outcome | None:
    trust = TRUST_IN_ESTIMATES["measured" if request.measure else "described"]
    best, seconds = None, math.inf
    for candidate in sorted(candidates, key=lambda c: c.estimate):
        sizes = [len(c.local.graph.nodes) for c in candidates if c.outcome]
        is_enough = len(sizes) > 1 and sum(sizes) > SCHEDULING_EFFORT
        if is_enough or (best and trust * _scale(candidates) * candidate.estimate >= seconds):
            break
        may_win = candidate.fixed_bytes <= request.budget and candidate.floor < seconds
        if may_win and (found := candidate.recompute()) and found.seconds < seconds:
            best, seconds = found, found.seconds
    scheduled = sorted((c for c in candidates if c.is_scheduled), key=lambda c: c.floor)
    scheduled.sort(key=lambda candidate: best is None or candidate.outcome is not best)
    effort = 0
    for candidate in scheduled:
        if candidate.floor < seconds and not (best and effort > REFINING_EFFORT):
            effort += len(candidate.local.graph.nodes)
            if (found := candidate.refine()) and found.seconds < seconds:
                best, seconds = found, found.seconds
    return best


def _scale(candidates: list[Candidate]) -> float:
    """The least that the costs of a rank's graph have come to, over the search's estimate."""
    return min(c.scale for c in candidates if c.scale is not None)


def refusal(candidates: list[Candidate], request: Request) -> BudgetError:
    """The error for candidates none of which fits."""
    smallest, *others = sorted(candidates, key=lambda candidate: candidate.fixed_bytes)
    smallest.refine()
    for candidate in others:
        if candidate.fixed_bytes < smallest.needs:
            candidate.refine()
            smallest = min(smallest, candidate, key=lambda c: c.needs)
    parts, minimum = smallest.resting.parts, smallest.needs
    parts["activations, temporaries and buffers"] = max(0, minimum - sum(parts.values()))
    room = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts.items())
    pinned = f" with the pins {list(request.pins)}" if request.pins else ""
    if request.is_later:
        pinned = " for this call, which is larger than the example or in another mode,"
    return BudgetError(
        f"No {request.strategy!r} plan{pinned} fits in {format_bytes(request.budget)} a device. "
        f"The smallest, on the mesh {smallest.sharding.mesh}, needs {format_bytes(minimum)} "
        f"({minimum} bytes): {room}.",
        minimum,
    )
