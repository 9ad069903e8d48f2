"""The memory that moves free in each step of a plan, before anything is fetched ahead.

`running/fetching.py` and `offloading/stepping.py` allocate what this predicts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptsolve.placing.occupancy import Occupancy
from ckptsolve.placing.weights import StoredWeight, StoredWeights
from ckptsolve.staging import KINDS, WeightPlacement

VALUE, GRADIENT, STATE = KINDS
PAGE_BYTES = 4096
# One part is fetched, one is stepped and one is written back.
PARTS_IN_FLIGHT = 3
# The least of an elementwise step that is run at a time, unless the largest weight is small too.
LEAST_PART_BYTES, LEAST_PART_SHARE = {"cpu": 2**18, "cuda": 2**23}, 1 / 32
# A range of the step has at least 64 elements, of up to 16 bytes.
SHORTEST_RANGE_BYTES = 1024
ByteCounts = NDArray[np.int64]


class Freed(NamedTuple):
    """What some sets of moves do, one set in each row.

    Attributes:
        nbytes: The bytes freed in each step, then outside the micro-batches, and last in the
            optimizer's step.
        host_bytes: Those taken off the device.
        handing_bytes: The room to scale and hand over the sums of micro-batches.
        stepping_bytes: The least room for a streamed step; 0 if it isn't streamed.
    """

    nbytes: ByteCounts
    host_bytes: ByteCounts
    handing_bytes: ByteCounts
    stepping_bytes: ByteCounts

    def rows(self, some: slice) -> Freed:
        """Some of the sets."""
        return Freed(*(column[some] for column in self))

    def joined(self, other: Freed) -> Freed:
        """Each of these with other moves. One of the two has a single row."""
        return Freed(
            self.nbytes + other.nbytes,
            self.host_bytes + other.host_bytes,
            np.maximum(self.handing_bytes, other.handing_bytes),
            np.maximum(self.stepping_bytes, other.stepping_bytes),
        )


class Freeing:
    """Works out `Freed` for one plan.

    Attributes:
        least_part_bytes: The least that an elementwise optimizer steps at a time.
        largest_bytes: The most that one weight has, with its gradient and state.
    """

    def __init__(self, occupancy: Occupancy, weights: StoredWeights) -> None:
        self.occupancy, self.weights = occupancy, weights
        self.base = np.array([*occupancy.peaks, occupancy.outside_bytes, occupancy.ended_bytes])
        trained = [weight for weight in weights.sizes.values() if weight.gradient_bytes]
        self.largest_bytes = max((2 * w.nbytes + w.state_bytes for w in trained), default=0)
        largest = max(trained, default=StoredWeight(1))
        least = min(LEAST_PART_BYTES[weights.device.kind], LEAST_PART_SHARE * largest.nbytes)
        self.least_part_bytes = max(int(least), SHORTEST_RANGE_BYTES)
        self.state_share = largest.state_bytes / largest.nbytes
        self.least_window = int(self.copies(2 + self.state_share) * self.least_part_bytes)
        if not weights.is_elementwise:
            whole = occupancy.resting.optimizer.scratch_bytes + self.largest_bytes
            self.least_window = max(self.least_window, whole)

    def copies(self, offloaded: float) -> float:
        """An elementwise step's memory over its parts' bytes, if it fetches this multiple."""
        # The first step makes a part's state before that goes to its place.
        fetched = max(PARTS_IN_FLIGHT * offloaded, 2 * offloaded + self.state_share)
        return fetched + self.weights.scratch_share

    def peaks(self, freed: Freed) -> ByteCounts:
        """The whole step's peak for each set."""
        return self.usage(freed).max(1)  # type: ignore[no-any-return]

    def usage(self, freed: Freed) -> ByteCounts:
        """What is left on the device, in the columns of `Freed.nbytes`."""
        left, scratch = self.base - freed.nbytes, self.occupancy.resting.optimizer.scratch_bytes
        left[:, -2] += freed.handing_bytes
        left[:, -1] += np.where(freed.stepping_bytes, freed.stepping_bytes, scratch)
        return left  # type: ignore[no-any-return]

    def by_kind(self, placement: WeightPlacement) -> dict[str, Freed]:
        """One row for each kind of a placement's moves."""
        sizes = self.weights.sizes
        return {
            kind: self.totals(kind, [n for n in sizes if n in names]).rows(slice(-1, None))
            for kind, names in placement.by_kind.items()
        }

    def totals(self, kind: str, names: Sequence[str]) -> Freed:
        """For none of these moves, the first, the first two, and so on."""
        nbytes = np.zeros((len(names) + 1, len(self.base)), np.int64)
        others = np.zeros((3, len(names) + 1), np.int64)
        for row, name in enumerate(names, 1):
            others[:, row] = self._move(kind, name, nbytes[row])
        if kind == GRADIENT and self.occupancy.late:
            self._free_together(names, nbytes)
        return Freed(nbytes.cumsum(0), others[0].cumsum(), *np.maximum.accumulate(others[1:], 1))

    def _move(self, kind: str, name: str, freed: ByteCounts) -> tuple[int, int, int]:
        """Fill in a move's row, and give its other columns."""
        occupancy, weight = self.occupancy, self.weights.sizes[name]
        window = self.least_window if weight.gradient_bytes else 0
        if kind == STATE:
            freed[:] = weight.state_bytes
            return weight.state_bytes + PAGE_BYTES * round(self.state_share + 1), 0, window
        nbytes = weight.nbytes if kind == VALUE else weight.gradient_bytes
        if not nbytes:
            return 0, 0, 0
        earlier = nbytes if occupancy.accumulate else 0
        delivery = occupancy.deliveries.get(name, len(occupancy.peaks))
        host, handing = nbytes + PAGE_BYTES, 0
        if kind == VALUE:
            freed[:] = nbytes
            freed[occupancy.reads.get(name, [])] = 0
        elif occupancy.ends is None:
            freed[:delivery], freed[delivery + 1 :] = earlier, nbytes
        elif name not in occupancy.pinned:
            freed[:] = earlier + weight.sum_bytes
            freed[delivery] = earlier
            is_narrower = weight.sum_bytes > nbytes
            host = earlier + weight.sum_bytes + is_narrower * nbytes + 3 * PAGE_BYTES
            handing = weight.sum_bytes + (nbytes if is_narrower else earlier)
        if name in occupancy.pinned:
            freed[:] = 0
        freed[-1] = nbytes
        # Clipping and unscaling fetch one whole gradient at a time.
        return host, handing, max(window, nbytes if kind == GRADIENT else 0)

    def _free_together(self, names: Sequence[str], nbytes: ByteCounts) -> None:
        """Gradients that are reduced together share a buffer, which goes with the last of them."""
        deliveries = self.occupancy.deliveries
        missing = Counter(
            deliveries[name] for name in deliveries.keys() & self.weights.sizes.keys()
        )
        waiting: dict[int, ByteCounts] = {}
        for row, name in enumerate(names, 1):
            if (position := deliveries.get(name)) is not None:
                missing[position] -= 1
                waiting[position] = waiting.get(position, 0) + nbytes[row]
                nbytes[row] = 0 if missing[position] else waiting[position]
