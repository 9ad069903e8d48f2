"""A schedule on a graph: what it runs, how long it takes and how much memory it needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ckptsolve.chains import Action, Schedule, Transfer, keep_everything
from ckptsolve.staging.segments import Forward
from ckptsolve.staging.stages import Stages
from fxmeta import RestingMemory
from fxmeta.costing import value_facts, value_lines
from fxmeta.graph import cost_of
from fxmeta.hardware import format_bytes, format_seconds


@dataclass(frozen=True)
class PlannedStep:
    """One step of a plan, as predicted.

    Attributes:
        action: What it does.
        stage: To which stage.
        start: When it starts.
        seconds: How long it takes.
        peak_bytes: The most that is allocated during it, with weights and optimizer state.
        resident_bytes: What is allocated after it.
        ran: The nodes that it runs forward, in order; for a backward, those that it redoes first.
        differentiated: The nodes whose backward it runs, in that order.
    """

    action: Action
    stage: int
    start: float
    seconds: float
    peak_bytes: int
    resident_bytes: int
    ran: tuple[fx.Node, ...] = field(repr=False)
    differentiated: tuple[fx.Node, ...] = field(repr=False)

    @property
    def end(self) -> float:
        """When it ends."""
        return self.start + self.seconds


@dataclass(frozen=True, eq=False)
class Plan:
    """How one training step runs on one device. Print it for a summary.

    Attributes:
        peak_bytes: The predicted peak of the whole step.
        seconds: The predicted time of the step, with the optimizer's.
        schedule: What runs when.
        stages: The graph, as cut.
        resting: The memory that no schedule changes.
        steps: The predictions for each step of the schedule.
        transfers: The copies that offloading makes, with their start times.
        budget: The bytes that it was solved for.
        accumulate: Whether the peak allows for gradients that are there during forward.
    """

    peak_bytes: int
    seconds: float
    schedule: Schedule = field(repr=False)
    stages: Stages = field(repr=False)
    resting: RestingMemory = field(repr=False)
    steps: tuple[PlannedStep, ...] = field(repr=False)
    transfers: tuple[Transfer, ...] = field(repr=False)
    forwards: dict[int, Forward] = field(repr=False)
    budget: int | None = None
    accumulate: bool = False

    @property
    def offloaded_bytes(self) -> int:
        """The bytes that leave the device in a step."""
        return sum(copy.bytes for copy in self.transfers if copy.action is Action.OFFLOAD)

    @property
    def turn(self) -> int:
        """The position of the first step that runs in backward."""
        last = len(self.stages) - 1
        return 1 + next(i for i, step in enumerate(self.schedule) if step.stage == last)

    @property
    def keeps_everything(self) -> bool:
        """Whether the budget cost nothing, so that more memory would give the same plan."""
        return self.schedule == keep_everything(self.stages.chain)

    @property
    def recomputed_seconds(self) -> float:
        """The time spent on running nodes again."""
        ran = sum(cost_of(node).forward_seconds for step in self.steps for node in step.ran)
        once = sum(cost_of(node).forward_seconds for node in self.stages.flow.calls)
        return max(0.0, float(ran - once))

    def to_dict(self) -> dict[str, Any]:
        """The decisions as plain data, with nodes by name."""
        redone: list[list[str]] = [[] for _ in self.stages.nodes]
        for position, forward in self.forwards.items():
            if (redo := forward.redo) is not None:
                names = [node.name for node in redo.sequence.nodes if node in redo.nodes]
                redone[self.steps[position].stage] = names
        return {
            "cuts": [nodes[0].name for nodes in self.stages.nodes[1:]],
            "redo": redone,
            "steps": [[step.action.value, step.stage] for step in self.schedule],
        }

    def __str__(self) -> str:
        parts = self.resting.parts
        return "\n".join([
            f"Predicted for {self.stages.device.name}: {format_seconds(self.seconds)} a step, "
            f"and a peak of {format_bytes(self.peak_bytes)}.",
            "Fixed: " + ", ".join(f"{name} {format_bytes(n)}" for name, n in parts.items()) + ".",
            f"{len(self.stages)} stages; recomputes for {format_seconds(self.recomputed_seconds)}"
            f" and offloads {format_bytes(self.offloaded_bytes)}.",
            *value_lines(value_facts(self.stages.graph, self.stages.device)),
            f"Schedule: {self.schedule}",
        ])  # fmt: skip
