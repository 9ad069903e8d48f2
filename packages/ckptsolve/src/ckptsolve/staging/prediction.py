"""Predicts a schedule's peak and time by following every node."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from ckptsolve.chains import Action, Schedule, Transfer, replay
from ckptsolve.staging.dataflow import Dataflow
from ckptsolve.staging.plan import Plan, PlannedStep
from ckptsolve.staging.segments import Forward, forward_of
from ckptsolve.staging.stage_memory import StageMemory
from ckptsolve.staging.stages import Stages
from fxmeta import RestingMemory
from fxmeta.costing import launching_seconds
from fxmeta.graph import add_note, tensor_specs

# The share of a copy's time that kernels lose. On a CPU it takes their cores and their bandwidth.
COPY_INTERFERENCE = {"cpu": 1.0, "cuda": 0.02}
# The executor's own time on the host for a call, a step and a trained weight, in kernel launches.
CALL_LAUNCHES, STEP_LAUNCHES, WEIGHT_LAUNCHES = 60, 6, 2


def predict(
    stages: Stages,
    schedule: Schedule,
    resting: RestingMemory,
    accumulate: bool,
    bandwidth: float,
    memory: StageMemory | None = None,
) -> Plan:
    """The plan that runs a schedule. Raises `ValueError` if the schedule is illegal."""
    timed = replay(stages.chain, schedule, bandwidth)
    forwards, finished = _forwards(stages, schedule), stages.finished_at()
    flow, device = stages.flow, stages.device
    memory = memory or StageMemory(device, flow)
    fixed = device.workspace_bytes + resting.before_step(accumulate)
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
            ran = forward.sequence.nodes
            redone[segment] = forward.redo.sequence.nodes if forward.redo else ()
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
    stepping = memory.totals.resident + resting.optimizer.scratch_bytes
    running = timed.seconds + resting.optimizer.seconds
    running += interference_seconds(stages, timed.transfers)
    launching = _host_seconds(stages, steps) + resting.optimizer.host_seconds
    return Plan(
        max(stepping, *(step.peak_bytes for step in steps)),
        max(running, launching),
        schedule,
        stages,
        resting,
        tuple(steps),
        timed.transfers,
        forwards,
        accumulate=accumulate,
        device_seconds=running,
        host_seconds=launching,
    )


def _host_seconds(stages: Stages, steps: Sequence[PlannedStep]) -> float:
    """The host's time to launch these steps."""
    nodes = sum(launching_seconds(step.ran, step.differentiated) for step in steps)
    weights = sum(node.op == "get_attr" for node in stages.gradient_stages)
    own = CALL_LAUNCHES + STEP_LAUNCHES * len(steps) + WEIGHT_LAUNCHES * weights
    return nodes + own * stages.device.dispatch_seconds


def interference_seconds(stages: Stages, transfers: Sequence[Transfer]) -> float:
    """The time that kernels lose to these copies."""
    return COPY_INTERFERENCE[stages.device.kind] * sum(copy.end - copy.start for copy in transfers)


def _turn(memory: StageMemory, flow: Dataflow) -> None:
    """The caller holds the outputs from here on, and gives each a gradient."""
    for node in flow.outputs:
        memory.held += memory.values.get(node, ())
        if node in flow.differentiated:
            memory.held.append(memory.seed_output(node))


def _forwards(stages: Stages, schedule: Schedule) -> dict[int, Forward]:
    """Each forward step's sequence. Going backwards tells which values a later step reads."""
    positions = [i for i, step in enumerate(schedule) if step.action.is_forward]
    needed: set[fx.Node] = set()
    forwards = {}
    for rank, position in reversed(list(enumerate(positions))):
        step = schedule.steps[position]
        if rank == len(stages) - 1:
            needed.update(stages.flow.outputs)
        segment, redo = stages.segments[step.stage], None
        if step.action is Action.RECORD:
            redo = segment.redo(stages.choices[step.stage][step.recording])
        forward = forward_of(segment, needed, rank < len(stages), redo)
        needed.difference_update(forward.stores)
        needed.update(forward.sequence.inputs)
        forwards[position] = forward
    return forwards


def note_schedule(plan: Plan) -> Plan:
    """Show on the printed graph each node's stage, and how often it runs."""
    runs = dict.fromkeys(plan.stages.flow.calls, 0)
    for step in plan.steps:
        for node in step.ran:
            runs[node] += 1
    offloaded = {copy.stage for copy in plan.transfers}
    for node, count in runs.items():
        stage = plan.stages.stage_of[node]
        text = f"stage {stage}, offloaded" if stage in offloaded else f"stage {stage}"
        add_note(node, "schedule", f"{text}, runs {count} times" if count > 1 else text)
    return plan
