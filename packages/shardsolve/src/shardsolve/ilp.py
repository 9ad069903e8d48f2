"""The integer linear program.

Variables:
    x[d, o]      1 if decision d takes option o (`_Program.choose`).
    y[r, a, b]   1 if a value has layout a and its reader r wants b. It is tied to x by its marginals,
                 sum_b y = [value has a] and sum_a y = [r wants b], and needs no integrality (`pair`).
    z[a, b]      for a value with several readers, at least each y[r, a, b]: readers that want the
                 same layout share one conversion (`convert`).
    transient    at least what any one op or conversion needs while it runs (`note`).
    stepping     at least the optimizer's temporaries for any one weight (`note`).
    exposed      at least the overlapped communication less all compute (`solve_ilp`).
    peak         at least the memory at the turn to backward, and at the optimizer's step; at most
                 the limit (`solve_ilp`).

Minimise the seconds of the chosen options and conversions, plus `exposed`, plus `price * peak`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import highspy
import numpy as np
import pulp

from shardsolve.costs import LENGTH, SLACK, STEPPING, SUMMED, TRANSIENT, Vector
from shardsolve.decisions import Decision
from shardsolve.goals import Goal
from shardsolve.problem import End, Fan, Picks, Problem

Allowed = Mapping[Decision, Sequence[int]]
Terms = list[tuple[Any, Vector]]


@dataclass(frozen=True)
class Outcome:
    """The best plan found, if any, and a proven lower bound on the objective."""

    picks: Picks | None
    bound: float


def solve_ilp(
    problem: Problem,
    allowed: Allowed,
    banned: Mapping[Fan, Any],
    goal: Goal,
    time_limit: float,
    gap: float,
) -> Outcome:
    """Solve over the allowed options, with no conversion that `banned` marks."""
    program = _Program(allowed)
    for decision, cost in problem.options.items():
        program.note([(x, cost[o]) for o, x in program.choices[decision].items()])
    for fan in problem.fans:
        if not program.convert(fan, banned.get(fan)):
            return Outcome(None, math.inf)

    # Solvers' tolerances are absolute, so measure in units that put a good plan near 100.
    least = sum((cost[allowed[d]].min(0) for d, cost in problem.options.items()), problem.constant)
    per_byte = 100 / max(1.0, goal.limit or goal.peak(least))
    per_second = 100 / max(1e-9, goal.seconds(least) + goal.price * goal.peak(least))
    model, exposed, peak = program.model, program.variable(), program.variable()
    vectors = np.array([problem.constant, *(cost for _, cost in program.terms)])
    variables = [1, *(variable for variable, _ in program.terms)]

    def weighted(weights: Vector, scale: float) -> Any:
        return _expression(variables, vectors[:, :SUMMED] @ weights[:SUMMED] * scale)

    model += exposed + weighted(np.eye(LENGTH)[SLACK], per_second) >= 0
    if goal.limit is not None or goal.price:
        for weights, entry in zip(goal.peak_weights, (TRANSIENT, STEPPING), strict=True):
            largest = program.variable()
            for terms in program.groups:
                if (sizes := np.array([cost[entry] for _, cost in terms]) * per_byte).max() > 1e-6:
                    model += largest >= _expression([v for v, _ in terms], sizes)
            model += peak >= weighted(weights, per_byte) + largest
    if goal.limit is not None:
        model += peak <= goal.limit * per_byte
    price = goal.price * per_second / per_byte
    model += weighted(goal.time_weights, per_second) + exposed + price * peak

    model.solve(pulp.HiGHS(msg=False, timeLimit=max(time_limit, 0.05), gapRel=gap, gapAbs=0))
    # PuLP 3 reports a time limit as optimal, so ask the solver itself.
    solver = model.solverModel
    if solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
        return Outcome(None, math.inf)
    info, offset = solver.getInfo(), model.objective.constant - solver.getObjectiveOffset()[1]
    branched = any(len(options) > 1 for options in program.choices.values())
    bound = (
        (info.mip_dual_bound if branched else info.objective_function_value) + offset
    ) / per_second
    if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return Outcome(None, bound)
    picks = {
        d: max(xs, key=lambda o, xs=xs: pulp.value(xs[o]) or 0)  # type: ignore[misc]
        for d, xs in program.choices.items()
    }
    return Outcome(picks, bound)


def _expression(variables: Sequence[Any], coefficients: Any) -> Any:
    merged: dict[Any, float] = {}
    constant = 0.0
    for variable, coefficient in zip(
        variables, np.asarray(coefficients, float).tolist(), strict=True
    ):
        if isinstance(variable, int):
            constant += variable * coefficient
        elif abs(coefficient) > 1e-9:
            merged[variable] = merged.get(variable, 0.0) + coefficient
    return (
        pulp.lpDot(list(merged.values()), list(merged)) + constant
        if merged
        else pulp.lpSum([constant])
    )


class _Program:
    """The variables, each with the cost vector that it switches on. The number 1 is a sure one."""

    def __init__(self, allowed: Allowed) -> None:
        self.model = pulp.LpProblem("sharding", pulp.LpMinimize)
        self.count = 0
        self.terms: Terms = []
        self.groups: list[Terms] = []
        self.choices = {decision: self.choose(options) for decision, options in allowed.items()}

    def variable(self, binary: bool = False) -> Any:
        self.count += 1
        if binary:
            return self.model.add_variable(f"x{self.count}", 0, 1, cat="Integer")
        return self.model.add_variable(f"y{self.count}", 0)

    def choose(self, options: Sequence[int]) -> dict[int, Any]:
        if len(options) == 1:
            return {options[0]: 1}
        chosen = {option: self.variable(binary=True) for option in options}
        self.model += pulp.lpSum(chosen.values()) == 1
        return chosen

    def note(self, terms: Terms, summed: bool = True) -> None:
        """Count terms of which one at most is on."""
        self.groups += [terms] * bool(terms)
        self.terms += terms * summed

    def having(self, end: End) -> dict[int, list[Any]]:
        """For each layout, the variables of the options that have it."""
        found: dict[int, list[Any]] = {}
        for option, x in (self.choices[end.decision] if end.decision else {0: 1}).items():
            found.setdefault(int(end.index[option]), []).append(x)
        return found

    def pair(self, source: End, reader: End) -> dict[tuple[int, int], list[Any]]:
        """For each pair of layouts, variables that sum to 1 if it is the one."""
        starts, ends = self.having(source), self.having(reader)
        if len(starts) == 1:
            return {(a, b): xs for a in starts for b, xs in ends.items()}
        if len(ends) == 1:
            return {(a, b): xs for a, xs in starts.items() for b in ends}
        pairs: dict[tuple[int, int], list[Any]] = {}
        if source.decision and source.decision is reader.decision:
            for option, x in self.choices[source.decision].items():
                pairs.setdefault((int(source.index[option]), int(reader.index[option])), []).append(
                    x
                )
            return pairs
        pairs = {(a, b): [self.variable()] for a in starts for b in ends}
        for a, xs in starts.items():
            self.model += pulp.lpSum(pairs[a, b][0] for b in ends) == pulp.lpSum(xs)
        for b, xs in ends.items():
            self.model += pulp.lpSum(pairs[a, b][0] for a in starts) == pulp.lpSum(xs)
        return pairs

    def convert(self, fan: Fan, banned: Any) -> bool:
        """Add a value's conversions; false if one is banned and can't be avoided."""
        costly = fan.cost.any(-1)
        readers: dict[tuple[int, int], list[list[Any]]] = {}
        for reader in fan.readers:
            pairs = {at: xs for at, xs in self.pair(fan.source, reader).items() if costly[at]}
            self.note([(x, fan.cost[at]) for at, xs in pairs.items() for x in xs], summed=False)
            for at, xs in pairs.items():
                readers.setdefault(at, []).append(xs)
                if banned is not None and banned[at]:
                    if isinstance(xs[0], int):
                        return False
                    self.model += pulp.lpSum(xs) == 0
        for at, sums in readers.items():
            if len(sums) == 1:
                self.terms += [(x, fan.cost[at]) for x in sums[0]]
                continue
            shared = self.variable()
            self.terms.append((shared, fan.cost[at]))
            for xs in sums:
                self.model += shared >= pulp.lpSum(xs)
        return True
