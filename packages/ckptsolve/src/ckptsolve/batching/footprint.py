"""The memory and time of a step around its micro-batches' own schedule.

`running/sweeps.py` allocates what this predicts. Change them together.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import fx

from ckptsolve.batching.splitting import BatchSplit
from ckptsolve.chains import keep_everything
from ckptsolve.staging import Plan, linearize, predict
from fxmeta import Device, RestingMemory, TensorSpec
from fxmeta.costing import OptimizerFactory, optimizer_cost, resting_memory
from fxmeta.graph import spec_of, tensor_specs


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums over micro-batches are kept in."""
    is_real = dtype.is_floating_point or dtype.is_complex
    return torch.promote_types(dtype, torch.float32) if is_real else dtype


def plain_plan(graph: fx.GraphModule) -> Plan:
    """The plan of an annotated head or tail, which keeps everything."""
    stages = linearize(graph)
    return predict(stages, keep_everything(stages.chain), resting_memory(graph, None), False, 0.0)


def fixed_bytes(plan: Plan) -> int:
    """The part of a plan's peak that is there before it starts."""
    return plan.stages.device.workspace_bytes + plan.resting.before_step(plan.accumulate)


def waiting_bytes(plan: Plan) -> int:
    """What a plan holds between its forward and its backward, beside that."""
    return plan.steps[plan.turn - 1].resident_bytes - fixed_bytes(plan)


@dataclass(frozen=True)
class GradientSums:
    """The gradients that a device adds up over the micro-batches.

    Attributes:
        nbytes: The sums.
        scratch_bytes: What adding to one takes.
        narrowing_bytes: What giving one its weight's dtype takes.
        seconds: The time to add one micro-batch's.
    """

    nbytes: int
    scratch_bytes: int
    narrowing_bytes: int
    seconds: float

    @classmethod
    def of(cls, specs: Iterable[TensorSpec], device: Device) -> GradientSums:
        """For these weights."""
        pairs = [(spec, replace(spec, dtype=sum_dtype(spec.dtype))) for spec in specs]
        # A GPU widens as it adds, and a CPU makes a copy.
        copies = (wide.nbytes for spec, wide in pairs if spec != wide and device.kind == "cpu")
        return cls(
            sum(device.allocated(wide.nbytes) for _, wide in pairs),
            max(copies, default=0),
            max((spec.nbytes for spec, wide in pairs if spec != wide), default=0),
            sum(
                device.seconds(0, spec.nbytes + 2 * wide.nbytes, wide.dtype) for spec, wide in pairs
            ),
        )


@dataclass(frozen=True, eq=False)
class Ends:
    """A split graph's head and tail, planned for one device.

    Attributes:
        split: The graph's parts.
        head: The head's plan, if there is a head.
        tail: The tail's plan.
        resting: The memory of the whole step that no schedule changes.
        accumulate: Whether gradients from an earlier batch are there during the step.
    """

    split: BatchSplit
    head: Plan | None
    tail: Plan
    resting: RestingMemory
    accumulate: bool

    @classmethod
    def of(
        cls,
        split: BatchSplit,
        plans: tuple[Plan | None, Plan],
        trained: Sequence[TensorSpec],
        optimizer: OptimizerFactory,
        accumulate: bool,
        measure_on: torch.device | None,
    ) -> Ends:
        """`trained` has the stored weights that get a gradient from any part."""
        head, tail = plans
        device = tail.stages.device
        given = tail.stages.graph.graph.find_nodes(op="placeholder")[1 : 1 + len(split.inputs)]
        inputs = [spec for node in given for spec in tensor_specs(node)]
        resting = RestingMemory(
            tail.resting.weight_bytes,
            sum(device.allocated(spec.nbytes) for spec in trained),
            tail.resting.input_bytes - sum(_crossing_bytes(split, tail).values()),
            optimizer_cost(optimizer, trained, device, measure_on),
            sum(device.allocated(spec.nbytes) for spec in inputs if spec.requires_grad),
        )
        return cls(split, head, tail, resting, accumulate)

    @property
    def seconds(self) -> float:
        """Their time, and the optimizer's."""
        return (
            self.tail.seconds
            + (self.head.seconds if self.head else 0)
            + self.resting.optimizer.seconds
        )

    @property
    def repeats_forward(self) -> bool:
        """Whether backward is expected to run each micro-batch's forward again."""
        return self.split.loss is None and bool(self._trained_outputs)

    def peak_bytes(self, looping: int, sums: int, handing: int) -> int:
        """The step's peak.

        Args:
            looping: The most that running the micro-batches takes, beside the sums.
            sums: The sums of the weights' gradients.
            handing: What turning those into stored gradients takes, beside both.
        """
        resting, tail, ended = self.resting, self.tail, self._left_by_tail
        looped, sums = self.looping_bytes(looping, sums), sums + self.input_gradient_bytes
        phases = [
            (0 if self.split.loss is None else sums) + tail.peak_bytes - fixed_bytes(tail),
            max(sums, resting.gradient_bytes) + handing + ended,
        ]
        if self.head:
            gradients = (
                resting.gradient_bytes + ended if self.head.stages.flow.differentiated else 0
            )
            phases.append(gradients + self.head.peak_bytes - fixed_bytes(self.head))
        stepping = self.ended_bytes + resting.optimizer.scratch_bytes
        return max(looped, self._throughout + max(phases), stepping)

    def looping_bytes(self, looping: int, sums: int) -> int:
        """The peak while the micro-batches run."""
        may_repeat = self._trained_outputs != [self.split.loss]
        beside = self.input_gradient_bytes + (self._left_by_tail if may_repeat else 0)
        return self._throughout + sums + looping + beside

    def outside_bytes(self, sums: int, handing: int) -> int:
        """A bound on the peak before and after that, which has all sums in it."""
        tail, head, ended = self.tail, self.head, self._left_by_tail
        phases = [handing + ended, tail.peak_bytes - fixed_bytes(tail)]
        phases += [ended + head.peak_bytes - fixed_bytes(head)] if head else []
        gradients = max(sums, self.resting.gradient_bytes) + self.input_gradient_bytes
        return self._throughout + gradients + max(phases)

    @cached_property
    def ended_bytes(self) -> int:
        """What is there in the optimizer's step, without its temporaries."""
        stages = self.tail.stages
        left = sum(spec.nbytes for node in stages.flow.outputs for spec in tensor_specs(node))
        return stages.device.workspace_bytes + self.resting.before_step(accumulate=True) + left

    @property
    def _throughout(self) -> int:
        workspace = self.tail.stages.device.workspace_bytes
        return workspace + self.resting.before_step(self.accumulate) + self.beside_bytes

    @property
    def _left_by_tail(self) -> int:
        return self.tail.steps[-1].resident_bytes - fixed_bytes(self.tail)

    @cached_property
    def beside_bytes(self) -> int:
        """What the head leaves, and the body's outputs for the whole batch."""
        crossing = _crossing_bytes(self.split, self.tail)
        passed = sum(crossing[name] for name in self.split.head.outputs) if self.split.head else 0
        kept = max(0, waiting_bytes(self.head) - passed) if self.head else 0
        return kept + sum(crossing.values())

    @cached_property
    def given_bytes(self) -> dict[str, int]:
        """This device's part of each value that passes between the parts."""
        nodes = self.tail.stages.graph.graph.find_nodes(op="placeholder")[1:]
        pairs = zip(self.split.tail.inputs, nodes, strict=True)
        return {name: self.tail.stages.device.allocated(spec_of(n).nbytes) for name, n in pairs}

    @property
    def input_gradient_bytes(self) -> int:
        """The gradients of the body's inputs, for the whole batch."""
        specs, names = self.split.specs, self.split.body.inputs
        return sum(
            self.given_bytes[name]
            * sum_dtype(specs[name].dtype).itemsize
            // specs[name].dtype.itemsize
            for name in names
            if specs[name].requires_grad
        )

    @property
    def _trained_outputs(self) -> list[str]:
        return [name for name in self.split.body.outputs if self.split.specs[name].requires_grad]


def _crossing_bytes(split: BatchSplit, tail: Plan) -> dict[str, int]:
    """The tail's inputs that the other parts make."""
    nodes, device = tail.stages.graph.graph.find_nodes(op="placeholder")[1:], tail.stages.device
    pairs = list(zip(split.tail.inputs, nodes, strict=True))[len(split.inputs) :]
    return {name: device.allocated(spec_of(node).nbytes) for name, node in pairs}


def copied_input_bytes(split: BatchSplit, body: fx.GraphModule) -> int:
    """A micro-batch's inputs that are copies, as rows of a later dimension don't lie together."""
    pairs = zip(split.body.inputs, body.graph.find_nodes(op="placeholder")[1:], strict=True)
    return sum(spec_of(node).nbytes for name, node in pairs if split.dims[name])
