"""The integer linear program.

Variables:
    x[d, o]      1 if decision d takes option o (`_Program.choose`).
    y[r, a, b]   1 if a value has layout a and its reader r wants b. Its marginals tie it to x,
                 sum_b y = [value has a] and sum_a y = [r wants b], so it needn't be whole (`pair`).
    z[a, b]      for a value with several readers, at least each y[r, a, b]: readers that want the
                 same layout share one conversion (`convert`).
    transient    at least what any one op or conversion needs while it runs (`note`).
    stepping     at least the optimizer's temporaries for any one weight (`note`).
    exposed      at least the overlapped communication less all compute (`solve_ilp`).
    peak         at least the memory at the turn to backward, and at the optimizer's step; at most
                 the limit (`solve_ilp`).

Minimise the seconds of the chosen options and conversions, plus `exposed`, plus `price * peak`.
Options and pairs that can't be part of a better plan get no variable (`pruning.py`).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import highspy
import numpy as np
import pulp

from shardsolve.search.costs import LENGTH, SLACK, STEPPING, SUMMED, TRANSIENT, Vector
from shardsolve.search.goals import Goal
from shardsolve.search.problem import End, Fanout, Picks
from shardsolve.search.pruning import Allowed, Pruning

Terms = list[tuple[Any, Vector]]


@dataclass(frozen=True)
class IlpResult:
    """What one solve found.

    Attributes:
        picks: The best plan found, if any.
        bound: A proven lower bound on the objective; infinite if there is no plan.
        failure: The solver's status, if it neither finished nor ran out of time.
    """

    picks: Picks | None
    bound: float
    failure: str | None = None


def solve_ilp(pruning: Pruning, goal: Goal, time_limit: float, gap: float) -> IlpResult:
    """Solve over the options and conversions that are left."""
    problem, allowed = pruning.problem, pruning.allowed
    if not all(allowed.values()):
        return IlpResult(None, math.inf)
    program = _Formulation(allowed)
    for decision, cost in problem.options.items():
        program.note([(x, cost[o]) for o, x in program.choices[decision].items()])
    for fanout in problem.fanouts:
        if not program.convert(fanout, pruning):
            return IlpResult(None, math.inf)

    # Solvers' tolerances are absolute, so measure in units that put a good plan near 100.
    least = sum((cost[allowed[d]].min(0) for d, cost in problem.options.items()), problem.constant)
    per_byte = 100 / max(1.0, goal.limit or goal.peak(least))
    per_second = 100 / max(1e-9, goal.seconds(least) + goal.price * goal.peak(least))
    model, exposed, peak = program.model, program.variable(), program.variable()
    vectors = np.array([problem.constant, *(cost for _, cost in program.terms)])
    variables = [1, *(variable for variable, _ in program.terms)]

    def weighted(weights: Vector, scale: float) -> Any:
        return _expression(variables, (vectors[:, :SUMMED] @ weights[:SUMMED] * scale).tolist())

    model += exposed + weighted(np.eye(LENGTH)[SLACK], per_second) >= 0
    if goal.limit is not None or goal.price:
        for weights, entry in zip(goal.peak_weights, (TRANSIENT, STEPPING), strict=True):
            largest = program.variable()
            for terms in program.groups:
                if (sizes := np.array([cost[entry] for _, cost in terms]) * per_byte).max() > 1e-6:
                    model += largest >= _expression([v for v, _ in terms], sizes.tolist())
            model += peak >= weighted(weights, per_byte) + largest
    if goal.limit is not None:
        model += peak <= goal.limit * per_byte
    price = goal.price * per_second / per_byte
    model += weighted(goal.time_weights, per_second) + exposed + price * peak

    try:
        model.solve(pulp.HiGHS(msg=False, timeLimit=max(time_limit, 0.05), gapRel=gap, gapAbs=0))
    except (pulp.PulpSolverError, KeyError, IndexError) as error:
        # PuLP trips over the statuses that it doesn't know, and over a missing solution.
        if getattr(model, "solverModel", None) is None:
            return IlpResult(None, 0.0, str(error))
    # PuLP 3 reports a time limit as optimal, so ask the solver itself.
    solver = model.solverModel
    status, kinds = solver.getModelStatus(), highspy.HighsModelStatus
    # No cost is negative, so the program is never unbounded.
    if status in (kinds.kInfeasible, kinds.kUnboundedOrInfeasible):
        return IlpResult(None, math.inf)
    if status not in (kinds.kOptimal, kinds.kTimeLimit, kinds.kModelEmpty):
        return IlpResult(None, 0.0, solver.modelStatusToString(status))
    info, offset = solver.getInfo(), model.objective.constant - solver.getObjectiveOffset()[1]
    branched = any(len(options) > 1 for options in program.choices.values())
    bound = (
        (info.mip_dual_bound if branched else info.objective_function_value) + offset
    ) / per_second
    if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return IlpResult(None, bound)
    picks = {
        d: max(xs, key=lambda o, xs=xs: pulp.value(xs[o]) or 0)  # type: ignore[misc]
        for d, xs in program.choices.items()
    }
    return IlpResult(picks, bound)


def _expression(variables: Sequence[Any], coefficients: Sequence[float]) -> Any:
    merged: dict[int, list[Any]] = {}  # By identity, as PuLP hashes in Python.
    constant = 0.0
    for variable, coefficient in zip(variables, coefficients, strict=True):
        if isinstance(variable, int):
            constant += variable * coefficient
        elif abs(coefficient) > 1e-9:
            merged.setdefault(id(variable), [variable, 0.0])[1] += coefficient
    if not merged:
        return pulp.lpSum([constant])
    # `lpDot` works in PuLP 3 and 4 alike, and takes several times as long as each one's own way.
    from_pairs = getattr(pulp, "lpSum_vars_coefs", pulp.LpAffineExpression)
    found = from_pairs(list(map(tuple, merged.values())))
    return found + constant if constant else found


class _Formulation:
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
        if terms:
            self.groups.append(terms)
        if summed:
            self.terms += terms

    def having(self, end: End) -> dict[int, list[Any]]:
        """For each layout, the variables of the options that have it."""
        found: dict[int, list[Any]] = {}
        for option, x in (self.choices[end.decision] if end.decision else {0: 1}).items():
            found.setdefault(int(end.index[option]), []).append(x)
        return found

    def pair(
        self, source: End, reader: End, left: list[tuple[int, int]]
    ) -> dict[tuple[int, int], list[Any]]:
        """For each pair of layouts that is left, variables that sum to 1 if it is the one."""
        starts, ends = self.having(source), self.having(reader)
        pairs: dict[tuple[int, int], list[Any]] = {}
        if len(starts) == 1:
            pairs = {(a, b): xs for a in starts for b, xs in ends.items()}
        elif len(ends) == 1:
            pairs = {(a, b): xs for a, xs in starts.items() for b in ends}
        elif source.decision and source.decision is reader.decision:
            for option, x in self.choices[source.decision].items():
                at = int(source.index[option]), int(reader.index[option])
                pairs.setdefault(at, []).append(x)
        else:
            pairs = {at: [self.variable()] for at in left}
            for side, layouts in enumerate((starts, ends)):
                for layout, xs in layouts.items():
                    ys = [pairs[at][0] for at in left if at[side] == layout]
                    self.model += _expression([*ys, *xs], [1] * len(ys) + [-1] * len(xs)) == 0
        for at in pairs.keys() - left:
            self.model += pulp.lpSum(pairs.pop(at)) == 0
        return pairs

    def convert(self, fanout: Fanout, pruning: Pruning) -> bool:
        """Add a value's conversions; false if a reader has none left."""
        readers: dict[tuple[int, int], list[list[Any]]] = {}
        for reader in fanout.readers:
            if not (left := pruning.pairs(fanout, reader)):
                return False
            pairs = self.pair(fanout.source, reader, left)
            pairs = {at: xs for at, xs in pairs.items() if fanout.cost(at).any()}
            self.note([(x, fanout.cost(at)) for at, xs in pairs.items() for x in xs], summed=False)
            for at, xs in pairs.items():
                readers.setdefault(at, []).append(xs)
        for at, sums in readers.items():
            if len(sums) == 1:
                self.terms += [(x, fanout.cost(at)) for x in sums[0]]
                continue
            shared = self.variable()
            self.terms.append((shared, fanout.cost(at)))
            for xs in sums:
                self.model += _expression([shared, *xs], [1, *[-1] * len(xs)]) >= 0
        return True
