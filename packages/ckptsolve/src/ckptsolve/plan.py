"""A schedule on a graph: what it runs, how long it takes and how much memory it needs."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ckptsolve.cuts import inside_an_op
from ckptsolve.dataflow import Dataflow
from ckptsolve.programs import Forward, forward_of
from ckptsolve.replay import Transfer, replay
from ckptsolve.rotor import keep_everything
from ckptsolve.schedule import Action, Schedule, Step
from ckptsolve.stage_memory import StageMemory
from ckptsolve.stages import Stages
from fxmeta.graphs import add_note
from fxmeta.optimizers import OptimizerFactory
from fxmeta.simulation import RestingMemory, resting_memory
from fxmeta.specs import tensor_specs
from fxmeta.units import format_bytes, format_seconds

# The share of a copy's time that kernels lose. On a CPU it takes their cores and their bandwidth.
COPY_INTERFERENCE = {"cpu": 1.0, "cuda": 0.02}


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
    """

    peak_bytes: int
    seconds: float
    schedule: Schedule = field(repr=False)
    stages: Stages = field(repr=False)
    resting: RestingMemory = field(repr=False)
    steps: tuple[PlannedStep, ...] = field(repr=False)
    transfers: tuple[Transfer, ...] = field(repr=False)
    forwards: dict[int, Forward] = field(repr=False)

    @property
    def offloaded_bytes(self) -> int:
        """The bytes that leave the device in a step."""
        return sum(copy.bytes for copy in self.transfers if copy.action is Action.OFFLOAD)

    @property
    def keeps_everything(self) -> bool:
        """Whether the budget cost nothing, so that more memory would give the same plan."""
        return self.schedule == keep_everything(self.stages.chain)

    @property
    def recomputed_seconds(self) -> float:
        """The time spent on running nodes again."""
        ran = sum(node.meta["cost"].forward_seconds for step in self.steps for node in step.ran)
        once = sum(node.meta["cost"].forward_seconds for node in self.stages.flow.calls)
        return max(0.0, float(ran - once))

    def to_dict(self) -> dict[str, Any]:
        """The decisions as plain data, from which `restore` rebuilds the plan."""
        redone: list[list[str]] = [[] for _ in self.stages.nodes]
        for position, forward in self.forwards.items():
            if (redo := forward.redo) is not None:
                names = [node.name for node in redo.program.nodes if node in redo.nodes]
                redone[self.steps[position].stage] = names
        return {
            "cuts": [nodes[0].name for nodes in self.stages.nodes[1:]],
            "redo": redone,
            "steps": [[step.action.value, step.stage] for step in self.schedule],
        }

    def __str__(self) -> str:
        resting = self.resting
        parts = {
            "weights": resting.weight_bytes,
            "gradients": resting.gradient_bytes,
            "optimizer state": resting.optimizer.state_bytes,
            "inputs": resting.input_bytes,
        }
        return "\n".join([
            f"Predicted for {self.stages.device.name}: {format_seconds(self.seconds)} a step, "
            f"and a peak of {format_bytes(self.peak_bytes)}.",
            "Fixed: " + ", ".join(f"{name} {format_bytes(n)}" for name, n in parts.items()) + ".",
            f"{len(self.stages)} stages; recomputes for {format_seconds(self.recomputed_seconds)}"
            f" and offloads {format_bytes(self.offloaded_bytes)}.",
            f"Schedule: {self.schedule}",
        ])  # fmt: skip


def simulate(
    stages: Stages,
    schedule: Schedule,
    *,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = False,
    bandwidth: float = 0.0,
) -> Plan:
    """Predict a schedule's peak and time by following every node, and note it on the graph.

    Args:
        stages: What `linearize` gave.
        schedule: A schedule for `stages.chain`, from any source.
        optimizer: Builds the optimizer from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        measure: Time the optimizer on the graph's device.
        bandwidth: The offload link's bytes per second; zero if there is none.

    Raises:
        ValueError: If the schedule is illegal.
    """
    resting = resting_memory(stages.graph, optimizer, measure)
    return noted(predict(stages, schedule, resting, accumulate, bandwidth))


def predict(
    stages: Stages, schedule: Schedule, resting: RestingMemory, accumulate: bool, bandwidth: float
) -> Plan:
    """`simulate`, for trying schedules out: it leaves the graph alone."""
    timed = replay(stages.chain, schedule, bandwidth)
    forwards, finished = _forwards(stages, schedule), stages.finished_at()
    flow, device = stages.flow, stages.device
    memory = StageMemory(device.kind == "cpu")
    fixed = device.workspace_bytes + resting.nbytes + accumulate * resting.gradient_bytes
    memory.held.append(memory.allocate(fixed, "resting"))
    for node in stages.graph.graph.nodes:
        if node.op in ("placeholder", "get_attr") and tensor_specs(node):
            memory.values[node] = [memory.allocate(0, "given")]

    steps, redone = [], {}
    for position, (step, times) in enumerate(zip(schedule, timed.steps, strict=True)):
        segment = stages.segments[step.stage]
        ran: tuple[fx.Node, ...] = ()
        differentiated: tuple[fx.Node, ...] = ()
        memory.restart_peak()
        if (forward := forwards.get(position)) is not None:
            memory.run_forward(segment, forward)
            ran = forward.program.nodes
            redone[segment] = forward.redo.program.nodes if forward.redo else ()
            if forward.is_first and step.stage == len(stages) - 1:
                _turn(memory, flow)
        elif step.action is Action.BACKWARD:
            memory.run_backward(segment)
            memory.deliver(finished[step.stage], accumulate)
            ran = redone[segment]
            differentiated = tuple(n for n in reversed(segment.nodes) if n in flow.differentiated)
        else:
            getattr(memory, step.action.value)(segment)
        peak, resident, seconds = (
            memory.totals.peak,
            memory.totals.resident,
            times.end - times.start,
        )
        steps.append(
            PlannedStep(
                step.action, step.stage, times.start, seconds, peak, resident, ran, differentiated
            )
        )
    copying = sum(copy.end - copy.start for copy in timed.transfers)
    stepping = memory.totals.resident + resting.optimizer.scratch_bytes
    return Plan(
        max(stepping, *(step.peak_bytes for step in steps)),
        timed.seconds + resting.optimizer.seconds + COPY_INTERFERENCE[device.kind] * copying,
        schedule,
        stages,
        resting,
        tuple(steps),
        timed.transfers,
        forwards,
    )


def _turn(memory: StageMemory, flow: Dataflow) -> None:
    """The caller holds the outputs from here on, and gives each a gradient."""
    for node in flow.outputs:
        memory.held += memory.values.get(node, ())
        if node in flow.differentiated:
            memory.seed(node)


def _forwards(stages: Stages, schedule: Schedule) -> dict[int, Forward]:
    """Each forward step's program. Going backwards tells which values a later step reads."""
    positions = [i for i, step in enumerate(schedule) if step.action.is_forward]
    needed: set[fx.Node] = set()
    forwards = {}
    for rank, position in reversed(list(enumerate(positions))):
        step = schedule.steps[position]
        if rank == len(stages) - 1:
            needed.update(stages.flow.outputs)
        redo = stages.redo(step.stage, step.recording) if step.action is Action.RECORD else None
        forward = forward_of(stages.segments[step.stage], needed, rank < len(stages), redo)
        needed.difference_update(forward.stores)
        needed.update(forward.program.inputs)
        forwards[position] = forward
    return forwards


def noted(plan: Plan) -> Plan:
    """Show on the printed graph each node's stage, and how often it runs."""
    runs = dict.fromkeys(plan.stages.flow.calls, 0)
    for step in plan.steps:
        for node in step.ran:
            runs[node] += 1
    offloaded = {copy.stage for copy in plan.transfers}
    for node, count in runs.items():
        stage = plan.stages.stage_of[node]
        text = f"stage {stage}" + ", offloaded" * (stage in offloaded)
        add_note(node, "schedule", text + f", runs {count} times" * (count > 1))
    return plan


def restore(
    graph: fx.GraphModule,
    data: Mapping[str, Any],
    *,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = False,
    bandwidth: float = 0.0,
) -> Plan:
    """Rebuild a plan from `Plan.to_dict()` without solving. What runs depends on `data` alone.

    Args:
        graph: The annotated graph, or an equal one.
        data: The decisions.
        optimizer: As for `simulate`.
        accumulate: As for `simulate`.
        measure: As for `simulate`.
        bandwidth: As for `simulate`; by default the device description's, if the plan offloads.

    Raises:
        ValueError: If the data is malformed, or doesn't suit the graph.
    """
    flow = Dataflow(graph)
    if not isinstance(data, Mapping) or not all(
        isinstance(data.get(key), list | tuple) for key in ("cuts", "redo", "steps")
    ):
        raise ValueError("a saved schedule has the lists 'cuts', 'redo' and 'steps'")
    position = {node.name: i for i, node in enumerate(flow.calls)}

    def positions(names: Any) -> list[int]:
        for name in names if isinstance(names, list | tuple) else [None]:
            if not isinstance(name, str) or name not in position:
                raise ValueError(f"the saved schedule names {name!r:.80}, which the graph lacks")
        return [position[name] for name in names]

    cuts = positions(data["cuts"])
    if cuts != sorted(set(cuts) - {0} - inside_an_op(flow)):
        raise ValueError("the saved schedule's cuts are out of order, or split an op")
    if len(data["redo"]) != len(cuts) + 1:
        raise ValueError(f"'redo' must have one list for each of the {len(cuts) + 1} stages")
    choices = []
    bounds = itertools.pairwise([0, *cuts, len(flow.calls)])
    for (start, stop), names in zip(bounds, data["redo"], strict=True):
        for i in positions(names):
            if not start <= i < stop or flow.calls[i].meta.get("once"):
                raise ValueError(f"{flow.calls[i].name} cannot be redone in that stage")
        choices.append([frozenset(flow.calls[i] for i in positions(names))])
    entries = [[*e, 0] if isinstance(e, list | tuple) else e for e in data["steps"]]
    steps: tuple[Step, ...] = Schedule.from_json(entries).steps
    return simulate(
        Stages(graph, flow, cuts, choices),
        Schedule(steps),
        optimizer=optimizer,
        accumulate=accumulate,
        measure=measure,
        bandwidth=bandwidth or graph.meta["device"].host_bandwidth,
    )
