"""The schedules of one chain, as branches for the search in `branching.py`.

The chain is only the solvers' model: it counts side values for longer than they live, for one. It
gives the bounds on time, and the node-by-node simulation decides what fits.

First comes how much memory to reserve for what follows a schedule; on one device that is none. Then
the options are:

- Keep everything.
- Recompute: rotor's schedules from the fastest to the smallest, bisected by their simulated peaks.
  With `solver="chen"`, that scheme's instead.
- Offload too: pofo's schedule at each of a fixed series of memory levels, within the host's room.
- As a last resort, each solver's smallest schedule, found without looking at times.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from ckptsolve.chains import (
    Chain,
    RotorCurve,
    Schedule,
    Stage,
    TradeoffPoint,
    chen,
    keep_everything,
    minimum_budget,
    pofo_within,
    replay,
    rotor,
)
from ckptsolve.staging.branching import Branch
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.prediction import COPY_INTERFERENCE, interference_seconds, predict
from ckptsolve.staging.stages import Stages
from fxmeta import BudgetError
from fxmeta.costing import OptimizerFactory, resting_memory
from fxmeta.graph import cost_of, node_meta

# Of rotor's table: its memory slots, times the pairs of stages.
TABLE_CELLS = 1_200_000
# Pofo's memory levels are at most this ratio apart, and this share of keeping everything.
LEVEL_RATIO, LEVEL_SHARE = 1.2, 1 / 24
# Rotor's schedules are thinned out, but to no more than this share of keeping everything apart.
ROTOR_SHARE = 1 / 48
# Each of pofo's takes a solve, so they are this many times as far apart in time.
POFO_SPACING = 3
# Where their bounds no longer differ, they are this share of keeping everything apart.
POFO_SHARE = 1 / 8
UNTIMED_BANDWIDTH = 1e12
# The memory that a schedule leaves free for its finisher, as shares of what that would like.
RESERVE_SHARES = (1, 1 / 2, 1 / 4, 0)
# How many schedules of one kind may have to be finished because the bounds miss some waits.
SPACINGS_PER_MISS = 10
# Bounds are sums in another order than the simulation's, and rounding must not lift them above it.
ROUNDING = 1 - 1e-9

T = TypeVar("T")


@dataclass(frozen=True)
class ScheduleOptions:
    """The arguments of `solve` that decide which schedules there are."""

    solver: str
    optimizer: OptimizerFactory
    accumulate: bool
    measure: bool
    bandwidth: float | Callable[[], float]
    host_budget: float = math.inf


class Finisher(ABC, Generic[T]):
    """Turns a schedule into a complete plan, which may take memory of its own, as buckets do.

    Attributes:
        resolution: Of schedules whose times are within this share of a step, only the smallest is
            an option.
        minds_interference: Whether plans are ranked with the time that kernels lose to copies.
    """

    resolution = 0.0
    minds_interference = True

    def least_wait(self, plan: Plan) -> float:
        """Seconds that finishing adds to every schedule of this plan's stages."""
        return 0.0

    @abstractmethod
    def finish(self, plan: Plan, reserve: int | None, least_seconds: float = 0.0) -> Branch[T]:
        """The leaf for a schedule.

        Args:
            plan: The schedule.
            reserve: The bytes that it may take above the schedule's peak; `None` for any.
            least_seconds: A time that it is not credited with beating.
        """


class Schedules(Generic[T]):
    """The schedules of some stages.

    Args:
        stages: What to schedule.
        options: Which solvers to use, and what else is in memory.
        finisher: Completes each schedule.
        ideal: The fastest plan if memory were free; by default these stages', keeping everything.
    """

    def __init__(
        self,
        stages: Stages,
        options: ScheduleOptions,
        finisher: Finisher[T],
        ideal: Branch[T] | None = None,
    ) -> None:
        self.stages, self.options, self.finisher = stages, options, finisher
        self.resting = resting_memory(stages.graph, options.optimizer, options.measure)
        self.chain = stages.chain_for(options.accumulate)
        self.slots = min(2000, max(100, 2 * TABLE_CELLS // len(stages) ** 2))
        self._plans: dict[Schedule, Plan] = {}
        self._offloading: dict[int, Schedule | None] = {}
        self.whole = self._simulate(keep_everything(self.chain))
        self.ideal = ideal or replace(finisher.finish(self.whole, None), is_timed=True)
        self._owns_ideal = ideal is None
        self._wait = finisher.least_wait(self.whole)

    def branch(self) -> Branch[T]:
        """All of them."""
        least = max(self.whole.device_seconds + self._wait, self.whole.host_seconds)
        options = [
            self.ideal if self._owns_ideal else Branch(least, self.whole.peak_bytes, self._kept),
            Branch(least, expand=self._reserves, is_timed=True),
            Branch(least, expand=self._last_resorts),
        ]
        return Branch(self.ideal.seconds, self._least_peak(), options.copy)

    def _kept(self) -> list[Branch[T]]:
        """Keeping everything comes first, so that where it fits no solver is loaded."""
        return [self.finisher.finish(self.whole, 0, self.ideal.seconds)]

    def _least_peak(self) -> int:
        """No schedule gets under its largest op, so a budget below that needs no solver."""
        costs = (cost_of(n) for n in self.stages.flow.calls if not node_meta(n).get("collective"))
        largest = max((min(cost.forward_peak, cost.no_grad_peak) for cost in costs), default=0)
        return self.resting.before_step(self.options.accumulate) + largest

    def _reserves(self) -> Iterator[Branch[T]]:
        """Shares of the memory that the finisher would take beside a typical schedule."""
        points = self._curve.points
        typical = self._simulate(self._curve.schedule(points[len(points) // 2]))
        wanted = self.finisher.finish(typical, None).nbytes - typical.peak_bytes
        for reserve in dict.fromkeys(int(share * wanted) for share in RESERVE_SHARES):
            yield Branch(expand=partial(self._with_reserve, reserve, typical))

    def _with_reserve(self, reserve: int, typical: Plan) -> Iterator[Branch[T]]:
        # The bounds miss this much of the waits, so they can't rule out a schedule within it.
        missed = (
            self.finisher.finish(typical, reserve).seconds - typical.device_seconds - self._wait
        )
        spacing = max(self.finisher.resolution * self.whole.seconds, missed / SPACINGS_PER_MISS)
        yield self._scheduled(self.whole.schedule, reserve)
        if self.options.solver == "chen":
            yield Branch(expand=partial(self._chen, self._whole_peak - 1, reserve))
        else:
            # Where links set the pace, more memory saves waits although it saves little time.
            points = _spaced(self._curve.points, spacing, ROTOR_SHARE * self._whole_peak)
            yield from self._bisect(self._curve.points, set(points), reserve)
        yield Branch(expand=partial(self._pofo, spacing, reserve))

    def _bisect(
        self, curve: list[TradeoffPoint], offered: set[TradeoffPoint], reserve: int
    ) -> list[Branch[T]]:
        """The middle of a part of rotor's curve and both halves, as far as they are `offered`.

        All reserves halve the same curve, and so share their simulations.
        """
        middle = len(curve) // 2
        smaller, faster = curve[:middle], curve[middle + 1 :]
        branches, peak = [], 0
        if curve[middle] in offered or not offered.isdisjoint(faster):
            schedule = self._curve.schedule(curve[middle])
            peak = self._simulate(schedule).peak_bytes + reserve
            branches += [self._scheduled(schedule, reserve)] if curve[middle] in offered else []
        for half, nbytes in ((faster, peak), (smaller, 0)):
            if points := [point for point in half if point in offered]:
                least = self._bound(points[-1].seconds)
                expand = partial(self._bisect, half, offered, reserve)
                branches.append(Branch(least, nbytes, expand))
        return branches

    def _chen(self, room: int, reserve: int) -> list[Branch[T]]:
        """The scheme's fastest schedule within `room`, and all that are smaller."""
        try:
            schedule = chen(self.chain, room)
        except BudgetError:
            return []
        fastest, smaller = (
            self._scheduled(schedule, reserve),
            replay(self.chain, schedule).peak_bytes - 1,
        )
        return [fastest, Branch(fastest.seconds, expand=partial(self._chen, smaller, reserve))]

    def _pofo(self, spacing: float, reserve: int) -> Iterator[Branch[T]]:
        def solved(room: int) -> list[Branch[T]]:
            if room not in self._offloading:
                self._offloading[room] = pofo_within(
                    self.chain, room, self._bandwidth, self.options.host_budget, self.slots
                )
            found = self._offloading[room]
            return [] if found is None else [self._scheduled(found, reserve)]

        # A level's peak is expected to exceed its room by as much as keeping everything does.
        beside = max(step.peak_bytes for step in self.whole.steps) - self._whole_peak
        levels = _spaced(self._levels, POFO_SPACING * spacing)
        if levels:  # Beyond these the link hides every copy: bounds are alike, but times aren't.
            rest = self._levels[self._levels.index(levels[-1]) :]
            levels += _spaced(rest, math.inf, POFO_SHARE * self._whole_peak)[1:]
        for index, (room, seconds) in enumerate(levels):
            yield Branch(seconds, room + beside + reserve if index else 0, partial(solved, room))

    def _last_resorts(self) -> Iterator[Branch[T]]:
        chain = _untimed(self.chain)

        def smallest(solver: Callable[..., Schedule], **options: Any) -> list[Branch[T]]:
            return [self._scheduled(_at_minimum(partial(solver, **options), chain), 0)]

        def offloading(room: int) -> list[Branch[T]]:
            found = pofo_within(
                chain, room, UNTIMED_BANDWIDTH, self.options.host_budget, self.slots
            )
            return [] if found is None else [self._scheduled(found, 0)]

        yield self._scheduled(keep_everything(chain), 0)
        yield from smallest(chen) if self.options.solver == "chen" else smallest(rotor, slots=1)
        if self._bandwidth:
            room = minimum_budget(chain, UNTIMED_BANDWIDTH)
            yield Branch(self._offload_bound(room), expand=partial(offloading, room))

    def _scheduled(self, schedule: Schedule, reserve: int) -> Branch[T]:
        """One schedule: bounded by its time on the chain, then simulated, and then finished."""

        def simulated() -> list[Branch[T]]:
            plan = self._simulate(schedule)
            return [Branch(nbytes=plan.peak_bytes + reserve, expand=partial(finished, plan))]

        def finished(plan: Plan) -> list[Branch[T]]:
            return [self.finisher.finish(plan, reserve, self.ideal.seconds)]

        timed = replay(self.chain, schedule, self._bandwidth_for(schedule))
        seconds = timed.seconds
        if self.finisher.minds_interference:
            seconds += interference_seconds(self.stages, timed.transfers)
        return Branch(self._bound(seconds), expand=simulated)

    def _simulate(self, schedule: Schedule) -> Plan:
        if schedule not in self._plans:
            accumulate, bandwidth = self.options.accumulate, self._bandwidth_for(schedule)
            self._plans[schedule] = predict(
                self.stages, schedule, self.resting, accumulate, bandwidth
            )
        return self._plans[schedule]

    def _bound(self, chain_seconds: float) -> float:
        """The least time of a complete plan whose forward and backward take this long."""
        running = chain_seconds + self.resting.optimizer.seconds + self._wait
        return ROUNDING * max(running, self.whole.host_seconds)

    def _offload_bound(self, room: int) -> float:
        """At best, a byte that leaves in forward and returns in backward is one more of room."""
        forward = sum(stage.forward_seconds for stage in self.chain.stages)
        interference = COPY_INTERFERENCE[self.stages.device.kind]
        points, times = self._curve.points, []
        # Schedules between two of rotor's points may have the peak of one and the time of the next.
        for peak, point in zip([0, *(p.peak_bytes for p in points)], points, strict=False):
            copying = max(0, peak - room) / self._bandwidth
            seconds = max(forward, copying) + max(point.seconds - forward, copying)
            if self.finisher.minds_interference:
                seconds += 2 * interference * copying
            times.append(seconds)
        return self._bound(min(times))

    def _bandwidth_for(self, schedule: Schedule) -> float:
        return self._bandwidth if any(step.action.is_transfer for step in schedule) else 0.0

    @cached_property
    def _bandwidth(self) -> float:
        """The offload link's; zero if nothing is to be offloaded. Asking may measure it."""
        may_offload = self.options.solver in ("auto", "pofo") and self.options.host_budget
        given = self.options.bandwidth if may_offload else 0.0
        return float(given() if callable(given) else given)

    @cached_property
    def _whole_peak(self) -> int:
        """The chain's peak when it keeps everything."""
        return replay(self.chain, self.whole.schedule).peak_bytes

    @cached_property
    def _curve(self) -> RotorCurve:
        return RotorCurve(self.chain, self.slots)

    @cached_property
    def _levels(self) -> list[TradeoffPoint]:
        """Pofo's memory levels from the smallest up, each with a bound on its time."""
        levels, most = [], self._whole_peak
        room = minimum_budget(self.chain, self._bandwidth) if self._bandwidth else most
        while room < most:
            levels.append(TradeoffPoint(room, self._offload_bound(room)))
            room += math.ceil(min((LEVEL_RATIO - 1) * max(room, most / 1000), LEVEL_SHARE * most))
        return levels


def _spaced(
    points: Iterable[TradeoffPoint], seconds: float, nbytes: float = math.inf
) -> list[TradeoffPoint]:
    """Of points from the smallest to the fastest, those that are this far apart in either."""
    kept: list[TradeoffPoint] = []
    for point in points:
        last = kept[-1] if kept else None
        if (
            not last
            or last.seconds - point.seconds >= seconds
            or point.peak_bytes - last.peak_bytes >= nbytes
        ):
            kept.append(point)
    return kept


def _untimed(chain: Chain) -> Chain:
    """Every stage takes a second. Of its recordings only the two ends don't depend on times."""

    def untimed(stage: Stage) -> Stage:
        first, last = stage.recordings[0], stage.recordings[-1]
        ways = [first] * (len(stage.recordings) - 1) + [last]
        recordings = (replace(w, backward_seconds=3.0 if i else 2.0) for i, w in enumerate(ways))
        return replace(stage, forward_seconds=1.0, recordings=tuple(recordings))

    return replace(chain, stages=tuple(map(untimed, chain.stages)))


def _at_minimum(solver: Callable[[Chain, int], Schedule], chain: Chain) -> Schedule:
    try:
        return solver(chain, 0)
    except BudgetError as refusal:
        return solver(chain, refusal.minimum_bytes)
