"""Chooses what to offload from one complete plan.

A *move* offloads one weight's value, gradient or state. It frees its bytes in some of the plan's
steps, so a table of moves by steps gives the peak of any set of them. Moves come in four rounds,
by the traffic that a freed byte costs:

1. Frozen values. They only come in, and can do so beside the computation.
2. Optimizer state, which comes in and goes out once.
3. Gradients, which go out and come in once.
4. Trained values, which come in for each reader too.

The choice is the shortest run of moves that fits. Each earlier round is then cut to what the peak
still needs of it. A little more than that is tried too, as it leaves room to fetch ahead.
"""

from __future__ import annotations

import operator
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from ckptsolve.placing.freeing import GRADIENT, STATE, VALUE, Freed, Freeing
from ckptsolve.placing.occupancy import Occupancy
from ckptsolve.placing.traffic import Traffic
from ckptsolve.placing.weights import Offloading, StoredWeights
from ckptsolve.staging import Streaming, WeightPlacement

# The room to fetch ahead that is tried, in the weights of a typical step.
LEEWAYS = (0, 1, 3)
# A weight below this share of a typical one costs a copy's latency for next to nothing.
SMALL_SHARE = 1 / 16
GOLDEN_RATIO = (5**0.5 - 1) / 2


def fastest_streaming(
    occupancy: Occupancy, weights: StoredWeights, limits: Offloading, bandwidth: float
) -> Streaming:
    """The fastest choice within the limits; if none fits the device, the smallest."""
    freeing = Freeing(occupancy, weights)
    moves, traffic = _MoveTable(freeing, limits), Traffic(freeing, bandwidth)
    least, typical = int(moves.peaks.min()), _typical_bytes(occupancy, weights)
    targets = dict.fromkeys(max(least, limits.limit - n * typical) for n in LEEWAYS)
    placements = list(dict.fromkeys(map(moves.within, targets)))
    if not placements[0]:
        del placements[1:]
    found = (traffic.streaming(placement, limits.limit) for placement in placements)
    return min(found, key=lambda streaming: streaming.seconds)


def _typical_bytes(occupancy: Occupancy, weights: StoredWeights) -> int:
    needed: Counter[int] = Counter()
    for name in occupancy.reads.keys() & weights.sizes.keys():
        needed.update(dict.fromkeys(occupancy.reads[name], weights.sizes[name].nbytes))
    return statistics.median_high([*needed.values()] or [0])


class _MoveTable:
    """`peaks[k]` is the peak after the first `k` moves, for as many as the host has room for."""

    def __init__(self, freeing: Freeing, limits: Offloading) -> None:
        self.freeing, self.placed = freeing, limits.placed
        self.start = reduce(Freed.joined, freeing.by_kind(limits.placed).values())
        self.rounds = [
            (kind, [name for name in names if name not in limits.placed.by_kind[kind]])
            for kind, names in self._rounds(limits.fixed)
        ]
        self.tables = [freeing.totals(kind, names) for kind, names in self.rounds]
        runs, before = [self.start], self.start
        for table in self.tables:
            runs.append(before.joined(table.rows(slice(1, None))))
            before = before.joined(table.rows(slice(-1, None)))
        peaks = np.concatenate([freeing.peaks(run) for run in runs])
        host = np.concatenate([run.host_bytes for run in runs]) + freeing.occupancy.activation_bytes
        self.peaks = peaks[: max(1, int((host <= limits.host_bytes).sum()))]

    def _rounds(self, fixed: frozenset[str]) -> list[tuple[str, Sequence[str]]]:
        sizes, occupancy = self.freeing.weights.sizes, self.freeing.occupancy
        small = SMALL_SHARE * statistics.mean([w.nbytes for w in sizes.values()] or [0])
        # Evenly over the layers, so that the copies are spread over the computation.
        spread = {name: index * GOLDEN_RATIO % 1 for index, name in enumerate(sizes)}

        def ordered(names: Iterable[str]) -> list[str]:
            return sorted(names, key=lambda name: (sizes[name].nbytes < small, spread[name]))

        trained = [name for name, weight in sizes.items() if weight.gradient_bytes]
        frozen = ordered(sizes.keys() - trained - fixed)
        frozen.sort(key=occupancy.reads.__contains__)  # One that nothing reads never travels.
        # The first gradients to be made are there for longest.
        gradients = sorted(trained, key=lambda n: occupancy.deliveries.get(n, len(occupancy.peaks)))
        return [
            (VALUE, frozen),
            (STATE, ordered(name for name in trained if sizes[name].state_bytes)),
            (GRADIENT, gradients),
            (VALUE, ordered(set(trained) - fixed)),
        ]

    def within(self, target: int) -> WeightPlacement:
        left, counts = int(np.argmax(self.peaks <= target)), []
        for _, names in self.rounds:
            counts.append(min(left, len(names)))
            left -= counts[-1]
        for index in reversed(range(len(counts))):
            rows = [slice(0 if i == index else n, n + 1) for i, n in enumerate(counts)]
            freed = reduce(Freed.joined, map(Freed.rows, self.tables, rows), self.start)
            counts[index] = int(np.argmax(self.freeing.peaks(freed) <= target))
        pairs = zip(self.rounds, counts, strict=True)
        chosen = (
            WeightPlacement.from_dict({kind: names[:count]}) for (kind, names), count in pairs
        )
        return reduce(operator.or_, chosen, self.placed)
