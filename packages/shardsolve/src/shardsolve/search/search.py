"""Drives the ILP: presets first, then one axis at a time, then all that could still win."""

from __future__ import annotations

import itertools
import math
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxmeta import BudgetError
from fxmeta.costing import OptimizerFactory
from fxmeta.graph import signature_of
from fxmeta.hardware import format_bytes
from shardsolve.search.decisions import Decision, find_decisions, stored_layouts
from shardsolve.search.goals import Goal
from shardsolve.search.ilp import solve_ilp
from shardsolve.search.lengths import PAD, fixed_lengths, mixing_op, refuse_ragged
from shardsolve.search.presets import BY_ROWS, PRESETS, allowed_options, check_strategy
from shardsolve.search.problem import Picks, build_problem
from shardsolve.search.pruning import Allowed, Pruning
from shardsolve.search.sharding import Sharding, boundary_layouts
from shardsolve.search.sites import find_sites
from shardsolve.spmd import Cluster, Frame, Layout, Mesh, Pins, check_mesh, resolve_pins

DEFAULT_GAP = 0.002
PRESET_SECONDS = 30.0
# ILP size thresholds, in conversion pairs: solved at once as a start, and the largest solved whole.
QUICK_PAIRS, MOST_PAIRS = 3_000, 20_000


class ShardingSearch:
    """The sharding problem of one graph on one mesh, to be solved for any number of goals.

    `solve` explains the arguments. `ragged` names symbols whose values may differ between ranks.
    `preferred` has, for some nodes by name, the choices that they take if they can. A program
    is solved whole up to `most_pairs`, and a preset's on several axes up to `most_preset_pairs`.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        mesh: Sequence[int],
        cluster: Cluster,
        *,
        batch: str = "global",
        pins: Pins | None = None,
        optimizer: OptimizerFactory = torch.optim.AdamW,
        ragged: Collection[str] = (),
        most_pairs: int = MOST_PAIRS,
        most_preset_pairs: int = MOST_PAIRS,
        preferred: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.mesh: Mesh = check_mesh(mesh)
        self.cluster, self.batch, self.pins = cluster, batch, pins
        self.shapes = {name: tuple(p.shape) for name, p in graph.named_parameters()}
        self.pinned = resolve_pins(pins, self.shapes, self.mesh)
        self.sites = find_sites(graph)
        self.inputs, self.outputs = boundary_layouts(graph, self.sites, self.mesh, batch)
        self.fixed_lengths = fixed_lengths(graph, self.sites) if batch == "local" else {}
        refuse_ragged(self.fixed_lengths, ragged)
        self.decisions = find_decisions(graph, self.sites, self.mesh, self.inputs, self.pinned)
        frame = Frame(signature_of(graph).example, self.mesh)
        self.problem = build_problem(
            graph, self.sites, self.decisions, self.outputs, frame, cluster, optimizer, ragged
        )
        self.ragged = bool(ragged)
        self._mixing = mixing_op(graph, self.sites, ragged) if ragged else ""
        self.most_pairs, self.preferred = most_pairs, preferred or {}
        self.most_preset_pairs = min(most_pairs, most_preset_pairs)
        self._allowed: dict[str, Allowed] = {}
        self._solved: dict[tuple[Goal, str, float, float], Sharding] = {}

    def solve(
        self, goal: Goal, strategy: str = "auto", time_limit: float = 60.0, gap: float = DEFAULT_GAP
    ) -> Sharding:
        """The best plan for a goal.

        Raises:
            BudgetError: If none is within the goal's limit.
            RuntimeError: If the solver fails.
        """
        check_strategy(strategy)
        if self.ragged and strategy in ("auto", "tensor"):
            strategy = BY_ROWS
        if (key := (goal, strategy, time_limit, gap)) not in self._solved:
            self._solved[key] = self._solve(*key)
        return self._solved[key]

    def _solve(self, goal: Goal, strategy: str, time_limit: float, gap: float) -> Sharding:
        picks, bound = self._best(goal, strategy, time.monotonic() + time_limit, gap)
        if picks is None and goal.limit is not None:
            # At this price a byte outweighs any time.
            smallest = replace(goal, limit=None, price=1.0)
            picks, least = self._best(smallest, strategy, time.monotonic() + time_limit, gap)
            if picks and (peak := math.ceil(goal.peak(self.problem.total(picks)))) > goal.limit:
                needed = self.cluster.device.budget_for(peak)
                pinned = f" with the pins {list(self.pins)}" if self.pins else ""
                raise BudgetError(
                    f"No {strategy!r} sharding on the mesh {self.mesh} fits the budget{pinned}. "
                    f"The smallest needs {format_bytes(needed)} ({needed} bytes) a device.",
                    needed,
                )
            bound = least if picks is None else bound
        if picks is None and bound < math.inf:
            raise ValueError(f"The search found no plan in {time_limit:g} s. Raise time_limit.")
        if picks is None:
            raise ValueError(
                f"This model mixes rows along a dimension whose size differs between ranks"
                f"{self._mixing}. {PAD}"
                if self.ragged
                else f"No {strategy!r} sharding on the mesh {self.mesh} exists for this model."
            )
        score = goal.score(self.problem.total(picks))
        return self.sharding(
            picks, goal, strategy, max(0.0, 1 - max(bound, 0.0) / score) if score else 0.0
        )

    def allowed(self, strategy: str) -> Allowed:
        """The options under a strategy."""
        if strategy not in self._allowed:
            self._allowed[strategy] = allowed_options(
                self.decisions, self.sites, strategy, self.preferred
            )
        return self._allowed[strategy]

    def _best(self, goal: Goal, strategy: str, deadline: float, gap: float) -> tuple[Any, float]:
        """The best picks, if any, and a lower bound on the objective: infinite if none exist."""
        best: Picks | None = None
        score = math.inf
        failures: list[str] = []

        def attempt(pruning: Pruning, at_least: float = 0.0) -> float:
            nonlocal best, score
            seconds = max(at_least, deadline - time.monotonic())
            outcome = solve_ilp(pruning, goal, seconds, gap)
            if outcome.picks and (found := goal.score(self.problem.total(outcome.picks))) < score:
                best, score = outcome.picks, found
            if outcome.failure:
                failures.append(outcome.failure)
            return outcome.bound

        def pruned(allowed: Allowed) -> Pruning:
            return Pruning(self.problem, allowed, goal, score)

        def descend(allowed: Allowed) -> None:
            """Free one axis at a time, until none gains."""
            unchanged = 0
            for axis in itertools.cycle(reversed(axes)):
                if best is None or unchanged == len(axes) or time.monotonic() > deadline:
                    return
                before = score
                attempt(pruned(self._differing_on(axis, best, allowed)))
                unchanged = 1 if score < before * (1 - gap) else unchanged + 1

        axes = [axis for axis, size in enumerate(self.mesh) if size > 1]
        everything = self.allowed(strategy)
        if not everything:
            return {}, 0.0
        # Presets get the time to finish whatever the limit.
        for name in ("fsdp", "data", "tensor") if strategy == "auto" else ():
            attempt(self._thinned(pruned(self.allowed(name)), goal, score), PRESET_SECONDS)
        if strategy == "auto" and len(axes) > 1:
            descend(everything)
        elif len(axes) > 1 and (start := pruned(everything)).size() > QUICK_PAIRS:
            attempt(self._thinned(start, goal, score), PRESET_SECONDS)
            descend(everything)
        whole = pruned(everything)
        bound = whole.bound
        most = self.most_preset_pairs if strategy in PRESETS and len(axes) > 1 else self.most_pairs
        if not best or (time.monotonic() <= deadline and whole.size() <= most):
            at_least = PRESET_SECONDS if best is None and strategy != "auto" else 0.0
            bound = max(bound, min(attempt(whole, at_least), score))
        if failures:
            problem = f"HiGHS, the ILP solver, failed with the status {failures[0]!r}"
            if best is None:
                raise RuntimeError(f"{problem}, and found no sharding on the mesh {self.mesh}.")
            warnings.warn(f"{problem}. The sharding may not be the fastest.", stacklevel=1)
        return best, bound

    def _differing_on(self, axis: int, picks: Picks, allowed: Allowed) -> Allowed:
        def elsewhere(decision: Decision, option: int) -> tuple[Any, ...]:
            per_axis = decision.options[option]
            return *per_axis[:axis], *per_axis[axis + 1 :]

        return {
            d: [option for option in options if elsewhere(d, option) == elsewhere(d, picks[d])]
            for d, options in allowed.items()
        }

    def _thinned(self, pruning: Pruning, goal: Goal, score: float) -> Pruning:
        """A large program is cut down to the options that do the same on all axes, for a start."""
        if pruning.size() <= QUICK_PAIRS:
            return pruning
        axes = [axis for axis, size in enumerate(self.mesh) if size > 1]
        alike = {
            d: [o for o in options if len({d.options[o][axis] for axis in axes}) == 1] or options
            for d, options in pruning.allowed.items()
        }
        return Pruning(self.problem, alike, goal, score)

    def sharding(
        self, picks: Picks, goal: Goal, strategy: str = "auto", gap: float = 0.0
    ) -> Sharding:
        """The plan that takes these options."""
        storage = {
            str(n.target): port.layouts[picks[port.decision]]
            for n, port in self.decisions.parameters.items()
            if port.decision
        }

        def layout(name: str) -> Layout:
            if name in storage:
                return storage[name].layout  # type: ignore[no-any-return]
            # The graph doesn't read it, so splitting it costs nothing.
            options = stored_layouts(self.shapes[name], self.mesh)
            return self.pinned.get(name) or options[0 if strategy == "data" else -1]

        total = self.problem.total(picks)
        return Sharding(
            self.mesh,
            self.batch,
            {
                n.name: node_options.strategies[picks[node_options.decision]]
                for n, node_options in self.decisions.nodes.items()
            },
            {name: layout(name) for name in self.shapes},
            frozenset(name for name, chosen in storage.items() if chosen.regather),
            {node.name: x for node, x in self.inputs.items()},
            {node.name: x for node, x in self.outputs.items()},
            goal.seconds(total),
            math.ceil(goal.peak(total)),
            gap,
            total,
            self.fixed_lengths,
        )
