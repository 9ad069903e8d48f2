"""A schedule on a graph: what it runs, how long it takes and how much memory it needs."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ckptsolve.chains import Action, Schedule, Transfer, keep_everything
from ckptsolve.staging.chunking import has_chunked_loss
from ckptsolve.staging.placement import Streaming, WeightPlacement
from ckptsolve.staging.segments import Forward
from ckptsolve.staging.stages import Stages
from fxmeta import RestingMemory
from fxmeta.costing import (
    Workload,
    format_share,
    listed,
    printable,
    text_table,
    value_facts,
    value_lines,
)
from fxmeta.graph import cost_of, graph_meta, node_meta, op_name
from fxmeta.hardware import format_bytes

TEXT_WIDTH = 100
STEP_LEGEND = {
    Action.RECORD: "runs forward and keeps what backward needs",
    Action.PIN: "runs forward and keeps only its input and output",
    Action.PASS: "runs forward and keeps only its output",
    Action.BACKWARD: "runs backward and frees the record",
    Action.OFFLOAD: "starts a copy off the device",
    Action.RELEASE: "frees what was copied",
    Action.PREFETCH: "copies it back",
}


@dataclass(frozen=True)
class PlannedStep:
    """One step of a plan, as predicted.

    Attributes:
        action: What it does.
        stage: To which stage.
        start: When it starts.
        seconds: How long it takes.
        peak_bytes: The most that is allocated during it, with all weights and optimizer state,
            offloaded or not.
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
        seconds: The predicted time of the step, with the optimizer's: the longer of the last two.
        schedule: What runs when.
        stages: The graph, as cut.
        resting: The memory that no schedule changes.
        steps: The predictions for each step of the schedule.
        transfers: The copies that offloading makes, with their start times.
        budget: The bytes that it was solved for.
        accumulate: Whether the peak allows for gradients that are there during forward.
        device_seconds: The time that the device takes to run the step.
        host_seconds: The time that the host takes to launch it on a GPU.
        micro_batches: The parts that the batch runs in. With several, `schedule`, `stages`,
            `steps` and `transfers` are those of one part.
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
    device_seconds: float = field(default=0.0, repr=False)
    host_seconds: float = field(default=0.0, repr=False)
    micro_batches: int = 1
    streaming: Streaming | None = field(default=None, repr=False)

    @property
    def offloaded(self) -> dict[str, list[str]]:
        """The parameters whose `"weights"`, `"gradients"` and `"optimizer state"` are offloaded."""
        return (self.streaming.placement if self.streaming else WeightPlacement()).to_dict()

    @property
    def host_bytes(self) -> int:
        """The most that is off the device at once, which is what `host_budget` limits."""
        return self.streaming.host_bytes if self.streaming else self.offloaded_bytes

    @property
    def offloaded_bytes(self) -> int:
        """The bytes of activations that leave the device in a step."""
        return sum(copy.bytes for copy in self.transfers if copy.action is Action.OFFLOAD)

    @property
    def turn(self) -> int:
        """The position of the first step that runs in backward."""
        last = len(self.stages) - 1
        return 1 + next(i for i, step in enumerate(self.schedule) if step.stage == last)

    @property
    def keeps_everything(self) -> bool:
        """Whether the budget cost nothing, so that more memory would give the same plan."""
        return not self.streaming and self.schedule == keep_everything(self.stages.chain)

    @property
    def recomputed_seconds(self) -> float:
        """The time spent on running nodes again."""
        ran = sum(cost_of(node).forward_seconds for step in self.steps for node in step.ran)
        once = sum(cost_of(node).forward_seconds for node in self.stages.flow.calls)
        return max(0.0, float(ran - once))

    @property
    def recomputed_share(self) -> float:
        """That time over forward's own, without gathers and casts of weights. It can pass 1."""
        runs = Counter(node for step in self.steps for node in step.ran)
        once = {n: cost_of(n).forward_seconds for n in runs if not is_weight_copy(n)}
        return sum(once[node] * (runs[node] - 1) for node in once) / (sum(once.values()) or 1)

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

    def _workload(self) -> Workload:
        return Workload.of(self.stages.graph, self.resting.optimizer, self.stages.device)

    def __str__(self) -> str:
        graph, device = self.stages.graph, self.stages.device
        parts = ", ".join(f"{name} {format_bytes(n)}" for name, n in self.resting.parts.items())
        # A rank's graph has only its share of the batch and the work.
        is_whole = "sharding" not in graph_meta(graph)
        workload = self._workload() if is_whole else Workload()
        savings = saving_phrases(
            self.recomputed_share, self.offloaded_bytes, has_chunked_loss(graph),
            self.micro_batches, resting=self.streaming.resting if self.streaming else {},
        )  # fmt: skip
        budget = "" if self.budget is None else f"; the budget is {format_bytes(self.budget)}"
        speed = workload.speed_text(self.seconds, device)
        rows = [
            *workload.labelled(self.accumulate).items(),
            ("Hardware", f"{device.name} with {format_bytes(device.memory_bytes)}{budget}"),
            ("Stored", parts),
            *(
                [("Offloaded", resting_phrase(x.resting, x.moved_bytes))]
                if (x := self.streaming)
                else []
            ),
            ("Predicted", f"{speed}, and a peak of {format_bytes(self.peak_bytes)}"),
        ]
        used = {step.action for step in self.schedule}
        legend = [(action.value, text) for action, text in STEP_LEGEND.items() if action in used]
        legend.append(("0..3", "each of these stages in turn"))
        if any(step.recording for step in self.schedule):
            legend.append(("/1", "numbers a way to record that redoes some ops in backward"))
        return "\n".join([
            f"{'One device' if is_whole else 'One rank'}, with {listed(savings)}.",
            "",
            text_table(rows),
            *map(printable, value_lines(value_facts(graph, device))),
            "",
            textwrap.fill(f"Schedule of {len(self.stages)} stages: {self.schedule}", TEXT_WIDTH),
            "",
            text_table(legend),
        ])  # fmt: skip


def is_weight_copy(node: fx.Node) -> bool:
    """Whether a node only gathers a weight, or casts it to the dtype of the computation."""
    is_cast = op_name(node.target) == "to" and node.all_input_nodes[0].op == "get_attr"
    return "weight" in node_meta(node) or is_cast


def resting_phrase(resting: Mapping[str, int], moved_bytes: Sequence[int]) -> str:
    """What rests off the device, and what a step therefore copies to it and from it."""
    parts = ", ".join(f"{kind} {format_bytes(n)}" for kind, n in resting.items() if n)
    inward, outward = map(format_bytes, moved_bytes)
    return f"{parts}; a step fetches {inward} and writes back {outward}"


def saving_phrases(
    recomputed_share: float,
    offloaded_bytes: int,
    is_chunked: bool,
    micro_batches: int,
    is_brief: bool = False,
    resting: Mapping[str, int] | None = None,
) -> list[str]:
    """How a plan saves memory on a device, in phrases that follow "with"."""
    forward, activations = ("", "") if is_brief else (" of forward", " of activations")
    phrases = ["nothing recomputed"]
    if recomputed_share:
        phrases = [f"{format_share(recomputed_share)}{forward} recomputed"]
    if micro_batches > 1:
        phrases.insert(0, f"{micro_batches:,} micro-batches")
    if offloaded_bytes:
        phrases.append(f"{format_bytes(offloaded_bytes)}{activations} offloaded")
    if kinds := [kind for kind, nbytes in (resting or {}).items() if nbytes]:
        what = " stored" if is_brief else f" of {listed(kinds)}"
        phrases.append(f"{format_bytes(sum((resting or {}).values()))}{what} off the device")
    if is_chunked:
        phrases.append("chunked loss" if is_brief else "the loss in chunks")
    return phrases
