"""Shardings across the range of memory pressures, for a planner that also recomputes.

Put a price on a byte of the peak. Each price gives one corner of the convex curve of time against
memory, and the price at which two known corners cost the same finds a corner between them, if there
is one. There are two curves: with activations kept, and with most of them recomputed. Neither
depends on a budget, so a planner that picks from them never does worse with more memory.
"""

from __future__ import annotations

import heapq
import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch
from torch import fx

from fxmeta.costing import OptimizerFactory, progress_bar
from fxmeta.graph import is_batch_marked, rare_full_collections
from shardsolve.search.goals import Goal
from shardsolve.search.presets import PRESETS, check_strategy
from shardsolve.search.row_checks import warn_of_rows
from shardsolve.search.search import ShardingSearch
from shardsolve.search.sharding import Sharding
from shardsolve.search.solving import mesh_shapes
from shardsolve.spmd import Cluster, Pins, describe_cluster

RECOMPUTED_SHARE = 0.9
# What the whole peak is worth at the two ends, in steps: just enough to break ties, and a lot.
LOWEST_PRICE, HIGHEST_PRICE = 0.004, 8.0
# Corners that are closer than this share of memory aren't worth a solve between them.
CLOSEST = 0.12
# Further points on the curves of time against memory: for meshes of one axis, and of more.
CORNERS = {"auto": (8, 2), "data": (2, 0), "fsdp": (2, 2), "tensor": (2, 0)}
# Each point's program is solved whole up to this many conversion pairs, and else an axis at a time.
# A preset on several axes has little left to gain after that.
FRONTIER_PAIRS, PRESET_PAIRS = 8_000, 3_000
# Shardings whose estimates are within these shares of each other count as equal.
SAME_TIME, SAME_PEAK = 0.005, 0.01


@rare_full_collections()
def frontier(
    graph: fx.GraphModule,
    *,
    mesh: Sequence[int] | int | None,
    cluster: Cluster | str | os.PathLike[str],
    devices: int | None = None,
    strategy: str = "auto",
    batch: str = "global",
    pins: Pins | None = None,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    ragged: Collection[str] = (),
    time_limit: float = 60.0,
) -> dict[str, list[Sharding]]:
    """Find shardings that trade time for memory, for a pass that goes on to recompute.

    There is no budget: which one is best depends on what is recomputed. Arguments that aren't
    listed are `solve`'s.

    Example:
        ```python
        graph = fxmeta.capture(model, args)
        for name, shardings in shardsolve.frontier(graph, mesh=8, cluster="h100").items():
            print(name, [(found.seconds, found.peak_bytes) for found in shardings])
        ```

    Args:
        ragged: With `batch="local"`, the graph's symbols whose values may differ between ranks.
        time_limit: Seconds that the solver may take for each sharding.

    Returns:
        The shardings by strategy, from the largest `peak_bytes` to the smallest. The estimates of
        the smaller ones assume that most activations are recomputed.
        With `"auto"`, each preset has those that it has alone, and
        `"auto"` has the ones that are better than all of those in time or memory.
    """
    check_strategy(strategy)
    cluster = describe_cluster(cluster)
    names = [*PRESETS, "auto"] if strategy == "auto" and not ragged else [strategy]
    groups: dict[str, list[Sharding]] = {name: [] for name in names}
    shapes = mesh_shapes(mesh, devices, cluster, pins)
    # Whoever marks a graph knows what was guessed, and warns.
    if batch == "local" and math.prod(shapes[0]) > 1 and not is_batch_marked(graph):
        warn_of_rows(graph)
    with progress_bar("Sharding") as bar:
        for shape in shapes:
            search = ShardingSearch(
                graph, shape, cluster, batch=batch, pins=pins, optimizer=optimizer, ragged=ragged,
                most_pairs=FRONTIER_PAIRS, most_preset_pairs=PRESET_PAIRS,
            )  # fmt: skip
            for name in names:
                on_one_axis, on_several = CORNERS[name]
                solves = on_several if max(shape) < math.prod(shape) else on_one_axis
                for found in _corners(search, name, accumulate, solves, time_limit):
                    bar.update()
                    known = itertools.chain(*groups.values()) if name == "auto" else groups[name]
                    if not any(_is_as_good(other, found) for other in known):
                        groups[name].append(found)
    return {name: sorted(found, key=lambda s: -s.peak_bytes) for name, found in groups.items()}


def _is_as_good(known: Sharding, new: Sharding) -> bool:
    """Whether a sharding is, within the error of the estimates, as fast and as small as another."""
    return all(
        goal.seconds(known.costs) <= (1 + SAME_TIME) * goal.seconds(new.costs)
        and goal.peak(known.costs) <= (1 + SAME_PEAK) * goal.peak(new.costs)
        for goal in (Goal(), Goal(recompute=RECOMPUTED_SHARE))
    )


def _corners(
    search: ShardingSearch, strategy: str, accumulate: bool, solves: int, time_limit: float
) -> Iterator[Sharding]:
    """The ends of the curves, then up to `solves` corners between them, widest gaps first."""
    kept = Goal(accumulate=accumulate)
    recomputed = replace(kept, recompute=RECOMPUTED_SHARE)

    def corner(goal: Goal, price: float) -> Sharding:
        return search.solve(replace(goal, price=price), strategy, time_limit)

    scale = search.solve(kept, "fsdp", time_limit)
    unit = scale.seconds / max(1, scale.peak_bytes)
    yield (fastest := corner(kept, LOWEST_PRICE * unit))
    scale = search.solve(replace(recomputed, price=HIGHEST_PRICE * unit), "fsdp", time_limit)
    highest = HIGHEST_PRICE * scale.seconds / max(1, scale.peak_bytes)
    yield (smallest := corner(recomputed, highest))

    gaps: list[tuple[float, int, Goal, Sharding, Sharding]] = []
    found = 0

    def add_gap(goal: Goal, large: Sharding, small: Sharding) -> None:
        nonlocal found
        (fast, high), (slow, low) = (_point(goal, end) for end in (large, small))
        if low < (1 - CLOSEST) * high and fast < slow:
            heapq.heappush(gaps, (low / high, found := found + 1, goal, large, small))

    add_gap(kept, fastest, smallest)
    add_gap(recomputed, fastest, smallest)
    for _ in range(solves):
        if not gaps:
            return
        _, _, goal, large, small = heapq.heappop(gaps)
        (fast, high), (slow, low) = (_point(goal, end) for end in (large, small))
        yield (middle := corner(goal, (slow - fast) / (high - low)))
        if _point(goal, middle) not in ((fast, high), (slow, low)):
            add_gap(goal, large, middle)
            add_gap(goal, middle, small)


def _point(goal: Goal, sharding: Sharding) -> tuple[float, float]:
    return goal.seconds(sharding.costs), goal.peak(sharding.costs)
