"""Leaves out of the ILP whatever alone would make a plan worse than one in hand.

No cost is negative, so every decision at its cheapest option, with no conversion, is a lower bound.
The room between that bound and the plan in hand is all that any choice may add.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardsolve.search.costs import SUMMED
from shardsolve.search.decisions import Decision
from shardsolve.search.goals import Goal
from shardsolve.search.problem import End, Fanout, Problem

Allowed = Mapping[Decision, Sequence[int]]


class Pruning:
    """The options and conversions that may still be part of a better plan.

    Attributes:
        bound: A lower bound on the objective.
        allowed: The options that are left.
    """

    def __init__(self, problem: Problem, allowed: Allowed, goal: Goal, to_beat: float) -> None:
        def bound(weights: Any) -> float:
            cheapest = ((problem.options[d][xs] @ weights).min() for d, xs in allowed.items())
            return float(problem.constant @ weights + sum(cheapest))

        # The peak is at least the memory at either moment.
        moments = [goal.time_weights + goal.price * weights for weights in goal.peak_weights]
        for weights in moments:
            weights[SUMMED:] = 0
        self.problem, self.weights = problem, max(moments, key=bound)
        self.bound = bound(self.weights)
        self.room = to_beat * (1 + 1e-9) - self.bound
        self.excess: dict[Decision, Any] = {}
        for decision, options in allowed.items():
            costs = problem.options[decision] @ self.weights
            self.excess[decision] = costs - costs[options].min()
        self.allowed = {
            d: [option for option in options if self.excess[d][option] <= self.room]
            for d, options in allowed.items()
        }

    def size(self) -> int:
        """How many conversions would have to be costed."""
        return sum(
            len(self._open(fanout, r)) for fanout in self.problem.fanouts for r in fanout.readers
        )

    def pairs(self, fanout: Fanout, reader: End) -> list[tuple[int, int]]:
        """The pairs of a value's layout and a reader's that are left."""
        return [
            at
            for at, excess in self._open(fanout, reader).items()
            if fanout.is_possible(at) and excess + fanout.cost(at) @ self.weights <= self.room
        ]

    def _open(self, fanout: Fanout, reader: End) -> dict[tuple[int, int], float]:
        source, decision = fanout.source, reader.decision
        found: dict[tuple[int, int], float] = {}
        if decision and decision is source.decision:
            for option in self.allowed[decision]:
                at = int(source.index[option]), int(reader.index[option])
                found[at] = min(found.get(at, math.inf), self.excess[decision][option])
            return found
        starts, ends = self._layouts(source).items(), self._layouts(reader).items()
        return {(a, b): x + y for a, x in starts for b, y in ends if x + y <= self.room}

    def _layouts(self, end: End) -> dict[int, float]:
        """The least that it costs for an end to have each layout."""
        if end.decision is None:
            return {int(end.index[0]): 0.0}
        found: dict[int, float] = {}
        for option in self.allowed[end.decision]:
            layout, excess = int(end.index[option]), float(self.excess[end.decision][option])
            found[layout] = min(found.get(layout, math.inf), excess)
        return found
