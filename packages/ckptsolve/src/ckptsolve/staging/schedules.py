"""The schedules of one chain, as branches for the search in `branching.py`.

The chain is only the solvers' model: it counts side values for longer than they live, for one. It
gives the bounds on time, and the node-by-node simulation decides what fits. The options are:

- Keep everything.
- Recompute: rotor's schedules from the fastest to the smallest, bisected by their simulated peaks.
  With `solver="chen"`, that scheme's instead.
- Offload too: pofo's schedule at each of a fixed series of memory levels.
- As a last resort, each solver's smallest schedule, found without looking at times.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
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
    pofo,
    replay,
    rotor,
)
from ckptsolve.staging.branching import Branch
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.prediction import COPY_INTERFERENCE, interference_seconds, predict
from ckptsolve.staging.stages import Stages
from fxmeta import BudgetError
from fxmeta.costing import OptimizerFactory, resting_memory

# Of rotor's table: its memory slots, times the pairs of stages.
TABLE_CELLS = 1_200_000
# Pofo's memory levels are at most this ratio apart, and this share of keeping everything.
LEVEL_RATIO, LEVEL_SHARE = 1.2, 1 / 24
UNTIMED_BANDWIDTH = 1e12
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


class Finisher(ABC, Generic[T]):
    """Makes the choices that come after a schedule, and so gives complete plans.

    Attributes:
        resolution: Of rotor's schedules that are within this share of a step, only the smallest
            is finished.
        minds_interference: Whether plans are ranked with the time that kernels lose to copies.
    """

    resolution = 0.0
    minds_interference = True

    def least_wait(self, plan: Plan) -> float:
        """Seconds that finishing adds to every schedule of this plan's stages."""
        return 0.0

    @abstractmethod
    def unconstrained(self, plan: Plan) -> Branch[T]:
        """The leaf for this schedule if memory were free."""

    @abstractmethod
    def constrained(self, plan: Plan, ideal_seconds: float) -> list[Branch[T]]:
        """The ways to finish it in less memory. None is credited with beating `ideal_seconds`."""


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
        self.whole = self._simulate(keep_everything(self.chain))
        self.ideal = ideal or replace(finisher.unconstrained(self.whole), is_timed=True)
        self._wait = finisher.least_wait(self.whole)

    def branch(self) -> Branch[T]:
        """All of them."""
        return Branch(self.ideal.seconds, expand=self._options)

    def _options(self) -> Iterator[Branch[T]]:
        solver, least = self.options.solver, self.whole.seconds + self._wait
        yield self.ideal
        yield Branch(least, self.whole.peak_bytes, partial(self._finish, self.whole), is_timed=True)
        if solver == "chen":
            yield Branch(least, expand=partial(self._chen, self._whole_peak), is_timed=True)
        else:
            yield Branch(least, expand=self._rotor, is_timed=True)
        yield Branch(least, expand=self._last_resorts)
        if solver in ("auto", "pofo"):
            yield Branch(least, expand=self._pofo)

    def _simulate(self, schedule: Schedule, bandwidth: float = 0.0) -> Plan:
        return predict(self.stages, schedule, self.resting, self.options.accumulate, bandwidth)

    def _finish(self, plan: Plan) -> list[Branch[T]]:
        return self.finisher.constrained(plan, self.ideal.seconds)

    def _bound(self, chain_seconds: float) -> float:
        """The least time of a complete plan whose forward and backward take this long."""
        return ROUNDING * (chain_seconds + self.resting.optimizer.seconds + self._wait)

    def _replayed(self, schedule: Schedule, bandwidth: float = 0.0) -> Branch[T]:
        """One schedule, bounded by its time on the chain until it has to be simulated."""
        timed = replay(self.chain, schedule, bandwidth)
        seconds = timed.seconds
        if self.finisher.minds_interference:
            seconds += interference_seconds(self.stages, timed.transfers)
        return Branch(
            self._bound(seconds), expand=lambda: self._finish(self._simulate(schedule, bandwidth))
        )

    @cached_property
    def _whole_peak(self) -> int:
        """The chain's peak when it keeps everything."""
        return replay(self.chain, self.whole.schedule).peak_bytes

    @cached_property
    def _curve(self) -> RotorCurve:
        return RotorCurve(self.chain, self.slots)

    def _rotor(self) -> list[Branch[T]]:
        spacing = self.finisher.resolution * self.whole.seconds
        points: list[TradeoffPoint] = []
        for point in self._curve.points:
            if not points or points[-1].seconds - point.seconds > spacing:
                points.append(point)
        return self._bisect(points)

    def _bisect(self, points: list[TradeoffPoint]) -> list[Branch[T]]:
        """The middle one of some points from the smallest to the fastest, and both halves."""
        middle = len(points) // 2
        plan = self._simulate(self._curve.schedule(points[middle]))
        branches = [
            Branch(
                self._bound(points[middle].seconds), plan.peak_bytes, partial(self._finish, plan)
            )
        ]
        for half, nbytes in ((points[middle + 1 :], plan.peak_bytes), (points[:middle], 0)):
            if half:
                least = self._bound(half[-1].seconds)
                branches.append(Branch(least, nbytes, partial(self._bisect, half)))
        return branches

    def _chen(self, room: int) -> list[Branch[T]]:
        """The scheme's fastest schedule within `room`, and all that are smaller."""
        try:
            schedule = chen(self.chain, room)
        except BudgetError:
            return []
        fastest, smaller = self._replayed(schedule), replay(self.chain, schedule).peak_bytes - 1
        return [fastest, Branch(fastest.seconds, expand=partial(self._chen, smaller))]

    def _last_resorts(self) -> list[Branch[T]]:
        chain = _untimed(self.chain)
        solver: Any = chen if self.options.solver == "chen" else partial(rotor, slots=1)
        return [self._replayed(keep_everything(chain)), self._replayed(_at_minimum(solver, chain))]

    def _pofo(self) -> Iterator[Branch[T]]:
        given = self.options.bandwidth
        bandwidth = float(given() if callable(given) else given)
        if not bandwidth:
            return

        def solved(chain: Chain, room: int, assumed_bandwidth: float) -> list[Branch[T]]:
            schedule = pofo(chain, room, bandwidth=assumed_bandwidth, slots=self.slots)
            return [self._replayed(schedule, bandwidth)]

        # A level's peak is expected to exceed its room by as much as keeping everything does.
        beside = max(step.peak_bytes for step in self.whole.steps) - self._whole_peak
        least = minimum_budget(self.chain, bandwidth)
        for room in _levels(least, self._whole_peak):
            nbytes = 0 if room == least else room + beside
            expand = partial(solved, self.chain, room, bandwidth)
            yield Branch(self._offload_bound(room, bandwidth), nbytes, expand, is_timed=True)

        untimed = _untimed(self.chain)
        room = minimum_budget(untimed, UNTIMED_BANDWIDTH)
        expand = partial(solved, untimed, room, UNTIMED_BANDWIDTH)
        yield Branch(self._offload_bound(room, bandwidth), expand=expand)

    def _offload_bound(self, room: int, bandwidth: float) -> float:
        """At best, a byte that leaves in forward and returns in backward is one more of room."""
        forward = sum(stage.forward_seconds for stage in self.chain.stages)
        interference = COPY_INTERFERENCE[self.stages.device.kind]
        points, times = self._curve.points, []
        # Schedules between two of rotor's points may have the peak of one and the time of the next.
        for peak, point in zip([0, *(p.peak_bytes for p in points)], points, strict=False):
            copying = max(0, peak - room) / bandwidth
            seconds = max(forward, copying) + max(point.seconds - forward, copying)
            if self.finisher.minds_interference:
                seconds += 2 * interference * copying
            times.append(seconds)
        return self._bound(min(times))


def _levels(least: int, most: int) -> Iterator[int]:
    room = least
    while room < most:
        yield room
        room += max(1, int(min((LEVEL_RATIO - 1) * max(room, most / 1000), LEVEL_SHARE * most)))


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
