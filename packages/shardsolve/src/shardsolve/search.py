"""Drives the ILP: presets first, then one axis at a time, then all that could still win."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxmeta.errors import BudgetError
from fxmeta.optimizers import OptimizerFactory
from fxmeta.units import format_bytes
from shardsolve.candidates import find_sites
from shardsolve.cluster import Cluster
from shardsolve.decisions import find_decisions, stored_layouts
from shardsolve.frames import Frame
from shardsolve.goals import Goal
from shardsolve.ilp import Allowed, solve_ilp
from shardsolve.layouts import Layout, Mesh, check_mesh
from shardsolve.pins import Pins, resolve_pins
from shardsolve.presets import BY_ROWS, PRESETS, allowed_options, check_strategy
from shardsolve.problem import Picks, build_problem
from shardsolve.sharding import Sharding, boundary_layouts

DEFAULT_GAP = 0.002
PRESET_SECONDS = 30.0


class Search:
    """The sharding problem of one graph on one mesh, to be solved for any number of goals.

    `solve` explains the arguments. `ragged` names symbols whose values may differ between ranks.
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
    ) -> None:
        self.mesh: Mesh = check_mesh(mesh)
        self.cluster, self.batch, self.pins = cluster, batch, pins
        self.shapes = {name: tuple(p.shape) for name, p in graph.named_parameters()}
        self.pinned = resolve_pins(pins, self.shapes, self.mesh)
        self.sites = find_sites(graph)
        self.inputs, self.outputs = boundary_layouts(graph, self.sites, self.mesh, batch)
        self.decisions = find_decisions(graph, self.sites, self.mesh, self.inputs, self.pinned)
        frame = Frame(graph.meta["signature"].example, self.mesh)
        self.problem = build_problem(
            graph, self.sites, self.decisions, self.outputs, frame, cluster, optimizer
        )
        self.ragged = bool(ragged)
        self.banned = {fan: fan.sends for fan in self.problem.fans if fan.symbols & set(ragged)}
        self._allowed: dict[tuple[str, ...], Allowed] = {}
        self._solved: dict[Any, Any] = {}

    def solve(
        self, goal: Goal, strategy: str = "auto", time_limit: float = 60.0, gap: float = DEFAULT_GAP
    ) -> Sharding:
        """The best plan for a goal.

        Raises:
            BudgetError: If none is within the goal's limit.
        """
        check_strategy(strategy)
        if self.ragged and strategy in ("auto", "tensor"):
            strategy = BY_ROWS
        picks, bound = self._best(goal, strategy, time.monotonic() + time_limit, gap)
        if picks is None and goal.limit is not None:
            # At this price a byte outweighs any time.
            smallest = replace(goal, limit=None, price=1.0)
            picks, _ = self._best(smallest, strategy, time.monotonic() + time_limit, gap)
            if picks and (peak := math.ceil(goal.peak(self.problem.total(picks)))) > goal.limit:
                needed = self.cluster.device.budget_for(peak)
                pinned = f" with the pins {list(self.pins)}" if self.pins else ""
                raise BudgetError(
                    f"No {strategy!r} sharding on the mesh {self.mesh} fits the budget{pinned}. "
                    f"The smallest needs {format_bytes(needed)} ({needed} bytes) a device.",
                    needed,
                )
        if picks is None:
            raise ValueError(
                "This model mixes rows along a dimension whose size differs between ranks. "
                "Pad every rank's batch to the same length."
                if self.banned
                else f"The search found no plan in {time_limit:g} s. Raise time_limit."
            )
        score = goal.score(self.problem.total(picks))
        return self.sharding(
            picks, goal, strategy, max(0.0, 1 - max(bound, 0.0) / score) if score else 0.0
        )

    def allowed(self, per_axis: tuple[str, ...]) -> Allowed:
        """The options under a strategy for each axis."""
        if per_axis not in self._allowed:
            self._allowed[per_axis] = allowed_options(self.decisions, self.sites, per_axis)
        return self._allowed[per_axis]

    def _best(self, goal: Goal, strategy: str, deadline: float, gap: float) -> tuple[Any, float]:
        def run(allowed: Allowed, at_least: float = 0.0) -> tuple[Picks | None, float]:
            key = (goal, gap, tuple(tuple(options) for options in allowed.values()))
            if key not in self._solved:
                seconds = max(at_least, deadline - time.monotonic())
                self._solved[key] = solve_ilp(
                    self.problem, allowed, self.banned, goal, seconds, gap
                )
            return self._solved[key].picks, self._solved[key].bound

        def score(picks: Picks | None) -> float:
            return goal.score(self.problem.total(picks)) if picks else math.inf

        axes = len(self.mesh)
        everything = self.allowed((strategy,) * axes)
        if not everything:
            return {}, 0.0
        # Presets are small programs, and get the time to finish whatever the limit.
        if strategy != "auto":
            return run(everything, PRESET_SECONDS)
        best = min(
            (run(self.allowed((name,) * axes), PRESET_SECONDS)[0] for name in PRESETS), key=score
        )
        if time.monotonic() > deadline:
            return best, 0.0
        allowed = self._could_win(everything, goal, score(best))
        picks, bound = run(allowed)
        return min(best, picks, key=score), min(bound, score(best))

    def _could_win(self, allowed: Allowed, goal: Goal, to_beat: float) -> Allowed:
        """Drop options that alone make a plan worse than the one in hand."""
        weights = goal.time_weights
        costs = {d: self.problem.options[d] @ weights for d in allowed}
        least = {d: costs[d][options].min() for d, options in allowed.items()}
        slack = to_beat * (1 + 1e-9) - sum(least.values())
        return {
            d: [o for o in options if costs[d][o] - least[d] <= slack]
            for d, options in allowed.items()
        }

    def sharding(
        self, picks: Picks, goal: Goal, strategy: str = "auto", gap: float = 0.0
    ) -> Sharding:
        """The plan that takes these options."""
        storage = {
            str(n.target): port.layouts[picks[port.decision]]
            for n, port in self.decisions.parameters.items()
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
                n.name: lane.strategies[picks[lane.decision]]
                for n, lane in self.decisions.lanes.items()
            },
            {name: layout(name) for name in self.shapes},
            frozenset(name for name, chosen in storage.items() if chosen.regather),
            {node.name: x for node, x in self.inputs.items()},
            {node.name: x for node, x in self.outputs.items()},
            goal.seconds(total),
            math.ceil(goal.peak(total)),
            gap,
            total,
        )
