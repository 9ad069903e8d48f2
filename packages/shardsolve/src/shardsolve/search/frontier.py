"""Shardings across the range of memory pressures, for a planner that also recomputes.

Put a price on a byte of the peak. Each price gives one corner of the convex curve of time against
memory, and the price at which two known corners cost the same finds a corner between them, if there
is one. There are two curves: with activations kept, and with most of them recomputed. Neither
depends on a budget, so a planner that picks from them never does worse with more memory.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import replace

from shardsolve.search.goals import Goal
from shardsolve.search.search import ShardingSearch
from shardsolve.search.sharding import Sharding

RECOMPUTED_SHARE = 0.9
# What the whole peak is worth at the two ends, in steps: just enough to break ties, and a lot.
LOWEST_PRICE, HIGHEST_PRICE = 0.004, 8.0
# Corners that are closer than this share of memory aren't worth a solve between them.
CLOSEST = 0.12


def pareto_shardings(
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
