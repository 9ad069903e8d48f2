"""When a placement's tensors cross the link, and the time that this adds to a step.

Weights are fetched ahead, and gradients written behind, as far as their copies need and the
device has room. Room that is still free then keeps weights from one reader to the next. Last, the
step is played with one queue each way, which offloaded activations share.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ckptsolve.chains import Action
from ckptsolve.placing.freeing import (
    GRADIENT,
    PARTS_IN_FLIGHT,
    STATE,
    VALUE,
    ByteCounts,
    Freed,
    Freeing,
)
from ckptsolve.staging import COPY_INTERFERENCE, Hold, Stepping, Streaming, WeightPlacement

# A copy gets this multiple of its own time, as others share the link.
LEEWAY = 2.0
# A larger part gains nothing: on a CPU it leaves the cache, and on a GPU the first waits longer.
MOST_PART_BYTES = {"cpu": 2**22, "cuda": 2**27}
# The host's time to set up and step one part, and to start one copy.
PART_SECONDS, COPY_SECONDS = 5e-4, 5e-5


class _Crossing(NamedTuple):
    """A copy that starts before the step at `start`, and has to end before the one at `due`."""

    outward: bool
    start: int
    due: int
    nbytes: int


class Traffic:
    """Completes placements for one plan."""

    def __init__(self, freeing: Freeing, bandwidth: float) -> None:
        self.freeing, self.bandwidth = freeing, bandwidth
        self.occupancy, self.weights = freeing.occupancy, freeing.weights
        self.interference = COPY_INTERFERENCE[self.weights.device.kind]

    def streaming(self, placement: WeightPlacement, limit: int) -> Streaming:
        """Use the room up to a peak of `limit`, if there is any."""
        occupancy, sizes, count = self.occupancy, self.weights.sizes, len(self.occupancy.peaks)
        kinds = self.freeing.by_kind(placement)
        freed = reduce(Freed.joined, kinds.values())
        usage = self.freeing.usage(freed)[0]
        limit = max(limit, int(usage.max()))
        room = limit - usage[:count]
        changes = {kind: -np.delete(found.nbytes[0], -2) for kind, found in kinds.items()}

        def taking_room(kind: str, holds: Iterator[Hold]) -> list[Hold]:
            before, found = room.copy(), list(holds)
            changes[kind][:count] += before - room
            return found

        movable = [name for name in sizes if name not in occupancy.pinned]
        read = [name for name in movable if name in placement.values and name in occupancy.reads]
        made = [n for n in movable if n in placement.gradients and n in occupancy.deliveries]
        gradients = taking_room(GRADIENT, self._written_behind(made, room))
        values = taking_room(VALUE, self._fetched_ahead(read, room))
        crossings = [*self._value_crossings(values), *self._gradient_crossings(gradients)]
        stepping, window = None, occupancy.resting.optimizer.scratch_bytes
        ended = int(usage[-1]) - (int(freed.stepping_bytes[0]) or window)
        if freed.stepping_bytes[0]:
            stepping, window = self._stepping(placement, limit - ended)
            window = max(
                window, *(sizes[n].gradient_bytes for n in placement.gradients & {*sizes}), 0
            )
        changes["temporaries"] = np.zeros(count + 1, np.int64)
        changes["temporaries"][-1] = window - occupancy.resting.optimizer.scratch_bytes

        resting = {
            VALUE: sum(w.nbytes for n, w in sizes.items() if n in placement.values),
            GRADIENT: sum(w.gradient_bytes for n, w in sizes.items() if n in placement.gradients),
            STATE: sum(w.state_bytes for n, w in sizes.items() if n in placement.states),
        }
        updated = resting[STATE]
        updated += sum(w.gradient_bytes for n, w in sizes.items() if n in placement.values)
        stepped = updated + resting[GRADIENT], updated
        optimizer_seconds = self._optimizer_seconds(stepping, *stepped)
        handed = sum(map(self._gradient_bytes, made)) if occupancy.ends else 0
        passes = occupancy.micro_batches
        seconds = passes * self._schedule_seconds(crossings) + 2 * handed / self.bandwidth
        moved = [
            passes * sum(c.nbytes for c in crossings if c.outward == outward) + handed + nbytes
            for outward, nbytes in zip((False, True), stepped, strict=True)
        ]
        adding = (sum(map(self._gradient_bytes, x)) for x in self._by_delivery(made).values())
        return Streaming(
            placement, values, gradients, stepping,
            max(limit - int(room.min()), int(usage[-2]), ended + window),
            seconds + optimizer_seconds, optimizer_seconds, resting,
            int(freed.host_bytes[0]) + occupancy.activation_bytes, (moved[0], moved[1]),
            max(adding, default=0), {kind: change.tolist() for kind, change in changes.items()},
            self.bandwidth,
        )  # fmt: skip

    def _gradient_bytes(self, name: str) -> int:
        weight = self.weights.sizes[name]
        return weight.sum_bytes if self.occupancy.ends else weight.gradient_bytes

    def _by_delivery(self, names: list[str]) -> dict[int, list[str]]:
        together = defaultdict(list)
        for name in names:
            together[self.occupancy.deliveries[name]].append(name)
        return together

    def _written_behind(self, names: list[str], room: ByteCounts) -> Iterator[Hold]:
        """The gradients of one step leave together, as they may share a buffer."""
        starts = self.occupancy.starts
        for first, group in sorted(self._by_delivery(names).items()):
            nbytes, last = sum(map(self._gradient_bytes, group)), first
            until = starts[first + 1] + LEEWAY * nbytes / self.bandwidth
            while last + 1 < len(room) and starts[last + 1] < until and room[last + 1] >= nbytes:
                last += 1
                room[last] -= nbytes
            yield from (Hold(name, first, last) for name in group)

    def _fetched_ahead(self, names: list[str], room: ByteCounts) -> Iterator[Hold]:
        """No fetch for backward starts in forward, which may be all that runs."""
        starts, sizes, turn = (
            self.occupancy.starts,
            self.weights.sizes,
            self.occupancy.schedule.turn,
        )
        reads = sorted(
            (position, name) for name in names for position in self.occupancy.reads[name]
        )
        needed: Counter[int] = Counter()
        for position, name in reads:
            needed[position] += sizes[name].nbytes
        spans: dict[str, list[list[int]]] = {name: [] for name in names}
        for position, name in reads:
            nbytes, first, own = sizes[name].nbytes, position, spans[name]
            floor = max(turn if position >= turn else 0, own[-1][1] + 1 if own else 0)
            since = starts[position] - LEEWAY * needed[position] / self.bandwidth
            while first > floor and starts[first] > since and room[first - 1] >= nbytes:
                first -= 1
                room[first] -= nbytes
            own.append([first, position])
        gaps = [
            (b[0] - a[1], n, a[1] + 1, b[0]) for n in names for a, b in itertools.pairwise(spans[n])
        ]
        bridged = set()
        for _, name, start, stop in sorted(gaps):
            if start == stop or room[start:stop].min() >= sizes[name].nbytes:
                room[start:stop] -= sizes[name].nbytes
                bridged.add((name, stop))
        holds: list[Hold] = []
        for name in names:
            for first, last in spans[name]:
                holds.append(
                    Hold(name, holds.pop().first if (name, first) in bridged else first, last)
                )
        # What is needed first is fetched first.
        yield from sorted(holds, key=self._first_read)

    def _first_read(self, hold: Hold) -> int:
        return next(p for p in self.occupancy.reads[hold.name] if p >= hold.first)

    def _value_crossings(self, holds: list[Hold]) -> Iterator[_Crossing]:
        for hold in holds:
            nbytes = self.weights.sizes[hold.name].nbytes
            yield _Crossing(False, hold.first, self._first_read(hold), nbytes)

    def _gradient_crossings(self, holds: list[Hold]) -> Iterator[_Crossing]:
        for name, first, last in holds:
            if self.occupancy.accumulate or self.occupancy.ends:  # It is added to an earlier one.
                yield _Crossing(False, first, first + 1, self._gradient_bytes(name))
            yield _Crossing(True, first + 1, last + 1, self._gradient_bytes(name))

    def _activation_crossings(self) -> Iterator[_Crossing]:
        plan = self.occupancy.schedule
        nbytes = {copy.stage: copy.bytes for copy in plan.transfers}
        for start, step in enumerate(plan.steps):
            later = (pair for pair in enumerate(plan.steps) if pair[0] > start)
            if step.action is Action.OFFLOAD:
                dues = (i for i, s in later if s.action is Action.RELEASE and s.stage == step.stage)
            elif step.action is Action.PREFETCH:
                dues = (
                    i for i, s in later if not s.action.is_transfer and s.stage <= step.stage + 1
                )
            else:
                continue
            due = next(dues, len(plan.steps))
            yield _Crossing(step.action is Action.OFFLOAD, start, due, nbytes[step.stage])

    def _schedule_seconds(self, crossings: list[_Crossing]) -> float:
        """What these copies add to one run of the schedule."""
        if not crossings:
            return 0.0
        starts, ends, turn = (
            self.occupancy.starts,
            self.occupancy.ends,
            self.occupancy.schedule.turn,
        )
        starting = defaultdict(list)
        for crossing in (*crossings, *self._activation_crossings()):
            starting[crossing.start].append(crossing)
        free, due, delay, delays = [0.0, 0.0], [0.0] * len(starts), 0.0, []
        for position, time in enumerate(starts):
            delay = max(delay, due[position] - time)
            for outward, _, deadline, nbytes in starting[position]:
                free[outward] = max(free[outward], time + delay) + nbytes / self.bandwidth
                due[deadline] = max(due[deadline], free[outward])
            delays.append(delay := max(delay, due[position] - time))
        if ends and ends.repeats_forward:
            delay += delays[turn - 1]
            crossings = crossings + [crossing for crossing in crossings if crossing.start < turn]
        copying = sum(crossing.nbytes for crossing in crossings) / self.bandwidth
        return self._added(delay, copying + COPY_SECONDS * len(crossings))

    def _added(self, waiting: float, copying: float) -> float:
        """Where copies take the kernels' own time, nothing hides them and nothing waits."""
        return (1 - self.interference) * waiting + self.interference * copying

    def _stepping(self, placement: WeightPlacement, room: int) -> tuple[Stepping, int]:
        """The largest parts that there is room for, and the memory that the step then takes."""
        freeing, sizes = self.freeing, self.weights.sizes
        trained = [name for name, weight in sizes.items() if weight.gradient_bytes]
        kinds = zip(placement.by_kind.values(), (1, 1, freeing.state_share), strict=True)
        copies = freeing.copies(sum(n for names, n in kinds if not names.isdisjoint(trained)))
        most = min(MOST_PART_BYTES[self.weights.device.kind], max(sizes[n].nbytes for n in trained))
        part = max(freeing.least_part_bytes, min(most, int(room / copies)))
        if self.weights.is_elementwise:
            return Stepping(part, True), int(part * copies)
        overlapping = freeing.least_window + (PARTS_IN_FLIGHT - 1) * freeing.largest_bytes
        overlaps = overlapping <= room
        window = overlapping if overlaps else freeing.least_window
        return Stepping(min(part, int(window / copies)), overlaps), window

    def _optimizer_seconds(self, stepping: Stepping | None, inward: int, outward: int) -> float:
        if stepping is None:
            return 0.0
        copying = (inward + outward) / self.bandwidth
        parts = math.ceil(self.weights.total("gradient_bytes") / stepping.part_bytes)
        waiting, own = copying, self.occupancy.resting.optimizer.seconds
        if stepping.overlaps:
            # The first part's fetch and the last one's write have nothing beside them.
            waiting = max(0.0, inward / self.bandwidth - own, parts * PART_SECONDS - own)
            waiting += copying / parts
        return self._added(waiting, copying + parts * PART_SECONDS)
