"""A complete plan's memory with all weights on the device, and when it needs each of them."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import fx

from ckptsolve.batching import Ends
from ckptsolve.chains import Action
from ckptsolve.staging import Hold, Plan
from fxmeta import RestingMemory
from fxmeta.graph import cost_of, node_meta, tensor_inputs


@dataclass(frozen=True, eq=False)
class Occupancy:
    """What choosing a placement has to know of a plan.

    Attributes:
        schedule: The steps: of the whole batch, or of one micro-batch.
        peaks: All that is on the device during each.
        starts: When each starts, and last when they end.
        resting: The whole step's resting memory.
        accumulate: Whether gradients from an earlier batch are there.
        ended_bytes: What is on the device in the optimizer's step, without its temporaries.
        ends: With micro-batches, what runs around them.
        micro_batches: Their number.
        outside_bytes: The peak before and after them.
        staying: The weights whose values and gradients stay until the optimizer's step.
        gathers: The steps in which collectives read weights ahead of their readers.
        late: The stage that completes a gradient, where collectives do.
        activation_bytes: The activations that are offloaded at once.
    """

    schedule: Plan
    peaks: Sequence[int]
    starts: Sequence[float]
    resting: RestingMemory
    accumulate: bool
    ended_bytes: int
    activation_bytes: int
    ends: Ends | None = None
    micro_batches: int = 1
    outside_bytes: int = 0
    staying: Collection[str] = ()
    gathers: Sequence[Hold] = ()
    late: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan) -> Occupancy:
        """For a schedule of the whole batch."""
        steps = plan.steps
        starts = [*(step.start for step in steps), steps[-1].end]
        peaks, ended = [step.peak_bytes for step in steps], steps[-1].resident_bytes
        return cls(plan, peaks, starts, plan.resting, plan.accumulate, ended, plan.offloaded_bytes)

    @cached_property
    def pinned(self) -> frozenset[str]:
        """Those `staying`, and the weights that the ends read."""
        ends = (self.ends.head, self.ends.tail) if self.ends else ()
        graphs = (plan.stages.graph.graph for plan in ends if plan)
        read = (node for graph in graphs for node in graph.find_nodes(op="get_attr") if node.users)
        return frozenset([*self.staying, *(str(node.target) for node in read)])

    @cached_property
    def reads(self) -> dict[str, list[int]]:
        """For each weight, the positions of the steps that need its value."""
        plan, flow = self.schedule, self.schedule.stages.flow
        found: dict[str, set[int]] = {}
        redone: dict[int, Sequence[fx.Node]] = {}

        def note(storages: Iterable[tuple[fx.Node, int]], positions: Iterable[int]) -> None:
            for owner, _ in storages:
                if owner.op == "get_attr":
                    found.setdefault(str(owner.target), set()).update(positions)

        for position, step in enumerate(plan.steps):
            inputs: Sequence[fx.Node] = ()
            if (forward := plan.forwards.get(position)) is not None:
                inputs = forward.sequence.inputs
                redone[step.stage] = forward.redo.sequence.inputs if forward.redo else ()
            elif step.action is Action.BACKWARD:
                inputs = redone[step.stage]
            note((s for node in inputs for s in flow.storages[node]), [position])
            note((s for node in step.differentiated for s in flow.saved.get(node, ())), [position])
            # The user's backward may write to any of its weights, so a step watches them all.
            opaque = (node for node in step.differentiated if node_meta(node).get("opaque"))
            note((s for node in opaque for s in flow.read_by(node)), [position])
        # What a custom function keeps on its context, or the caller gets, can't be taken away.
        kept = [tensor_inputs(n)[i] for n in flow.calls for i in cost_of(n).retained_inputs]
        kept += [n for n in flow.calls if cost_of(n).retained_outputs]
        kept += [n for n in flow.outputs if n.op == "call_function"]
        note((s for node in kept for s in flow.storages[node]), range(len(plan.steps)))
        readers = {name: sorted(positions) for name, positions in found.items()}
        for name, first, last in self.gathers:
            later = readers[name][bisect.bisect_left(readers[name], last) :]
            found[name].update(range(first, min(later, default=last) + 1))
        return {name: sorted(positions) for name, positions in found.items()}

    @cached_property
    def deliveries(self) -> dict[str, int]:
        """For each weight, the position of the step after which its gradient is handed over."""
        steps, finished = self.schedule.steps, self.schedule.stages.finished_at()
        stage_of = {n: stage for stage, nodes in enumerate(finished) for n in nodes}
        stages = {str(n.target): stage for n, stage in stage_of.items() if n.op == "get_attr"}
        stages |= self.late
        position = {s.stage: i for i, s in enumerate(steps) if s.action is Action.BACKWARD}
        # The last gradients wait for the rest of the schedule.
        position[min([*stage_of.values(), *stages.values()], default=0)] = len(steps) - 1
        return {name: position[stage] for name, stage in stages.items()}
