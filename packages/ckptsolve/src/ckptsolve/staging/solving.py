"""The pass from stages and a budget to a plan.

The chain is only the solvers' model: it counts side values for longer than they live, for one.
The node-by-node simulation decides what fits. Rotor's schedules, from the smallest to the fastest,
are a list that doesn't depend on the budget, and bisecting a fixed list never gives a larger budget
a slower plan. Pofo is given the budget, corrected a few times by what the simulation finds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ckptsolve.chains import (
    Chain,
    Schedule,
    Stage,
    build_table,
    chain_arrays,
    checked_budget,
    chen,
    keep_everything,
    look_up,
    minimum_budget,
    pofo,
    replay,
    rotor,
    span_steps,
)
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.prediction import noted, predict
from ckptsolve.staging.stages import Stages
from fxmeta import BudgetError
from fxmeta.costing import OptimizerFactory, RestingMemory, resting_memory
from fxmeta.hardware import format_bytes

SOLVERS = ("auto", "rotor", "pofo", "chen")
POFO_TRIES = 3
UNTIMED_BANDWIDTH = 1e12
# Of rotor's table: its memory slots, times the pairs of stages.
TABLE_CELLS = 1_200_000


def check_solver(solver: object) -> None:
    """Refuse a solver that doesn't exist."""
    if solver not in SOLVERS:
        raise ValueError(f"solver must be one of {', '.join(map(repr, SOLVERS))}, not {solver!r}")


def solve(
    stages: Stages,
    *,
    budget: int,
    solver: str = "auto",
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = False,
    bandwidth: float | Callable[[], float] = 0.0,
) -> Plan:
    """Find the fastest schedule whose whole step fits a budget, and note it on the graph.

    Args:
        stages: What `linearize` gave.
        budget: Bytes for everything on the device, with weights and optimizer state.
        solver: `"rotor"`, `"pofo"`, `"chen"`, or `"auto"`, which offloads where that clearly gains.
        optimizer: Builds the optimizer from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        measure: Time the optimizer on the graph's device.
        bandwidth: The offload link's bytes per second; zero for no offloading. It may be a
            function, which is called only if the budget is too small to keep everything.

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
    """
    check_solver(solver)
    budget, device = checked_budget(budget), stages.device
    limit = device.peak_within(budget)
    resting = resting_memory(stages.graph, optimizer, measure)
    search = _Search(stages, resting, accumulate, limit)
    best = search.fitting(keep_everything(search.chain))
    if best is None and solver == "chen":
        best = search.with_chen()
    elif best is None:
        best = search.with_rotor()
        if solver != "rotor":
            search.bandwidth = float(bandwidth() if callable(bandwidth) else bandwidth)
        if search.bandwidth:
            plans = [
                plan for plan in (best, search.with_pofo(best is not None)) if plan is not None
            ]
            # Whoever asks for pofo gets the schedule that is best if copies slow nothing down.
            trust = solver == "pofo"
            best = min(plans, key=lambda p: p.steps[-1].end if trust else p.seconds, default=None)
    best = best or search.leanest(solver)
    if best.peak_bytes > limit:
        # With other measurements, a repeated call may not try the same schedules.
        least = best.peak_bytes if measure else min(best.peak_bytes, search.least_peak)
        minimum = device.budget_for(least - device.workspace_bytes)
        fixed = resting.nbytes + resting.gradient_bytes
        raise BudgetError(
            f"No schedule fits in {format_bytes(budget)}. The smallest needs "
            f"{format_bytes(minimum)} ({minimum} bytes); weights, gradients, optimizer state and "
            f"inputs take {format_bytes(fixed)}.",
            minimum,
        )
    return noted(best)


class _Search:
    def __init__(
        self, stages: Stages, resting: RestingMemory, accumulate: bool, limit: int
    ) -> None:
        self.stages, self.resting, self.limit = stages, resting, limit
        self.accumulate, self.bandwidth = accumulate, 0.0
        self.chain = stages.chain_for(accumulate)
        self.slots = min(2000, max(100, 2 * TABLE_CELLS // len(stages) ** 2))
        # The smallest peak among the schedules that are tried whenever nothing else fits.
        self.least_peak = 2**63

    def simulated(self, schedule: Schedule) -> Plan:
        return predict(self.stages, schedule, self.resting, self.accumulate, self.bandwidth)

    def fitting(self, schedule: Schedule) -> Plan | None:
        plan = self.simulated(schedule)
        self.least_peak = min(self.least_peak, plan.peak_bytes)
        return plan if plan.peak_bytes <= self.limit else None

    def leanest(self, solver: str) -> Plan:
        """The last resort, which may not fit either. It doesn't depend on the stages' times."""
        chain = _untimed(self.chain)
        solvers: list[Callable[[Chain, int], Schedule]] = [
            chen if solver == "chen" else partial(rotor, slots=1)
        ]
        if self.bandwidth:
            solvers.append(partial(pofo, bandwidth=UNTIMED_BANDWIDTH, slots=self.slots))
        schedules = [keep_everything(chain), *(_at_minimum(each, chain) for each in solvers)]
        return min(map(self.simulated, schedules), key=lambda plan: plan.peak_bytes)

    def with_rotor(self) -> Plan | None:
        costs, last = chain_arrays(self.chain), len(self.chain) - 1
        top = replay(self.chain, keep_everything(self.chain)).peak_bytes
        table = build_table(costs, top, top, self.slots)
        peaks = []
        while top >= table.least[0, last]:
            peaks.append(look_up(table, 0, last, top)[1])
            top = peaks[-1] - 1
        best, low, high = None, 0, len(peaks)
        while low < high:
            middle = (low + high) // 2
            plan = self.fitting(Schedule(tuple(span_steps(costs, table, 0, last, peaks[middle]))))
            if plan is None:
                low = middle + 1
            else:
                best, high = plan, middle
        return best

    def with_chen(self) -> Plan | None:
        room = replay(self.chain, keep_everything(self.chain)).peak_bytes
        while True:
            try:
                schedule = chen(self.chain, room)
            except BudgetError:
                return None
            if plan := self.fitting(schedule):
                return plan
            room = replay(self.chain, schedule).peak_bytes - 1

    def with_pofo(self, has_fallback: bool) -> Plan | None:
        least = minimum_budget(self.chain, self.bandwidth)
        fixed = self.resting.nbytes + self.accumulate * self.resting.gradient_bytes
        room = self.limit - fixed - self.stages.device.workspace_bytes
        plans: list[Plan] = []
        tried: set[int] = set()
        while len(tried) < POFO_TRIES and room > least and room not in tried:
            tried.add(room)
            schedule = pofo(self.chain, room, bandwidth=self.bandwidth, slots=self.slots)
            plan = self.simulated(schedule)
            if plan.peak_bytes <= self.limit:
                plans.append(plan)
            modelled = replay(self.chain, schedule, self.bandwidth).peak_bytes
            corrected = modelled + self.limit - plan.peak_bytes
            if (plans and corrected <= 1.01 * room) or (has_fallback and not plan.transfers):
                break
            room = corrected
        if plans or has_fallback:
            return min(plans, key=lambda plan: plan.seconds, default=None)
        return self.fitting(pofo(self.chain, least, bandwidth=self.bandwidth, slots=self.slots))


def _untimed(chain: Chain) -> Chain:
    """Every stage takes a second. Of its recordings only the two ends don't depend on times."""

    def untimed(stage: Stage) -> Stage:
        first, last = stage.recordings[0], stage.recordings[-1]
        ways = [first] * (len(stage.recordings) - 1) + [last]
        recordings = (replace(w, backward_seconds=2.0 + (i > 0)) for i, w in enumerate(ways))
        return replace(stage, forward_seconds=1.0, recordings=tuple(recordings))

    return replace(chain, stages=tuple(map(untimed, chain.stages)))


def _at_minimum(solver: Callable[[Chain, int], Schedule], chain: Chain) -> Schedule:
    try:
        return solver(chain, 0)
    except BudgetError as refusal:
        return solver(chain, refusal.minimum_bytes)
