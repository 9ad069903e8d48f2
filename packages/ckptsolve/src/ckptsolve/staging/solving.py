"""The pass from stages and a budget to a plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from ckptsolve.chains import checked_budget
from ckptsolve.staging.branching import Branch, fastest_plan, smallest_plan
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.prediction import interference_seconds, note_schedule
from ckptsolve.staging.schedules import Finisher, ScheduleOptions, Schedules
from ckptsolve.staging.stages import Stages
from fxmeta import BudgetError, Device
from fxmeta.costing import OptimizerFactory
from fxmeta.hardware import format_bytes, parse_bytes

SOLVERS = ("auto", "rotor", "pofo", "chen")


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
    host_budget: int | str | None = None,
) -> Plan:
    """Find the fastest schedule whose whole step fits a budget, and note it on the graph.

    A larger budget never gives a slower plan. `assemble` makes the module that runs it.

    Args:
        stages: What `linearize` gave.
        budget: Bytes for everything on the device, with weights and optimizer state.
        solver: `"rotor"`, `"pofo"`, `"chen"`, or `"auto"`, which offloads where that clearly gains.
        optimizer: Builds the optimizer from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        measure: Time the optimizer on the graph's device.
        bandwidth: The offload link's bytes per second; zero for no offloading. It may be a
            function, which is called only if the budget is too small to keep everything.
        host_budget: The most bytes that may be offloaded; by default any number.

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
    """
    check_solver(solver)
    room = math.inf if host_budget is None else parse_bytes(host_budget)
    options = ScheduleOptions(solver, optimizer, accumulate, measure, bandwidth, room)
    root = Schedules(stages, options, OneDevice(options)).branch()
    return plan_within(root, checked_budget(budget), stages.device, measure)


class OneDevice(Finisher[Plan]):
    """On one device a schedule is a complete plan."""

    def __init__(self, options: ScheduleOptions) -> None:
        # Whoever asks for pofo gets the schedule that is best if copies slow nothing down.
        self.minds_interference = options.solver != "pofo"

    def finish(self, plan: Plan, reserve: int | None, least_seconds: float = 0.0) -> Branch[Plan]:
        ignored = (
            0.0 if self.minds_interference else interference_seconds(plan.stages, plan.transfers)
        )
        plan = replace(plan, seconds=max(plan.seconds, least_seconds))
        return Branch(plan.seconds - ignored, plan.peak_bytes, plan=plan)


def plan_within(
    root: Branch[Plan],
    budget: int,
    device: Device,
    measured: bool,
    idle: int = 0,
    advice: Callable[[Plan], str] = lambda _: "",
) -> Plan:
    """The fastest of a tree's plans that fits, noted on its graph; or else a `BudgetError`.

    The `idle` bytes are there too, though the graph has no part in them. The error ends with
    the `advice` for the smallest plan.
    """
    if plan := fastest_plan(root, device.peak_within(budget) - idle):
        return note_schedule(replace(plan, budget=budget, peak_bytes=plan.peak_bytes + idle))
    smallest, peak = smallest_plan(root, measured)
    minimum = device.budget_for(peak + idle - device.workspace_bytes)
    fixed = smallest.resting.before_step(accumulate=True) + idle
    away = sum(smallest.streaming.resting.values()) if smallest.streaming else 0
    where = " on the device" if away else ""
    raise BudgetError(
        f"No schedule fits in {format_bytes(budget)}. The smallest needs {format_bytes(minimum)} "
        f"({minimum} bytes); weights, gradients, optimizer state and inputs take "
        f"{format_bytes(fixed - away)}{where}. {advice(smallest)}".rstrip(),
        minimum,
    )
