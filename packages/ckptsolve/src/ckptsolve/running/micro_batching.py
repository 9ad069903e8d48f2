"""Runs a plan with micro-batches: its head, its body on each of them, and its tail."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor, fx

from ckptsolve.batching import BatchSplit, MicroBatchPlan, count_for, part_bounds
from ckptsolve.running.executor import Executor
from ckptsolve.running.prepared import resident_gradient_bytes
from ckptsolve.running.sweeps import MicroBatch, Named, Sweep, add_weight_gradient, summing, swept
from ckptsolve.staging import Plan, merge_stages
from fxmeta.graph import Sizes

S = TypeVar("S", bound=Sizes, contravariant=True)


class PartRunner(Protocol[S]):
    """Runs a head or a tail."""

    def run(self, sizes: S, tensors: list[Tensor], weights: Mapping[str, Tensor], /) -> Any:
        """Its flat outputs."""


class SplitExecutor(Generic[S]):
    """Runs the three parts of a graph in turn. A subclass says how the body is swept.

    Attributes:
        expects_loss: Whether each micro-batch's backward runs in forward. It stops once that was
            in vain, as the caller's backward is likely to start from the same outputs again.
    """

    def __init__(self, split: BatchSplit, head: PartRunner[S] | None, tail: PartRunner[S]) -> None:
        self.split, self.head, self.tail = split, head, tail
        self.expects_loss = split.loss is not None

    def sweep(self, sizes: S, weights: Mapping[str, Tensor]) -> Sweep:
        """The passes over one call's micro-batches."""
        raise NotImplementedError

    def run(self, sizes: S, tensors: Sequence[Tensor], weights: Mapping[str, Tensor]) -> Any:
        """Run forward, and return the graph's flat outputs."""
        split = self.split
        values = dict(zip(split.inputs, tensors, strict=True))
        if split.head and self.head:
            found = self.head.run(sizes, list(tensors), weights)
            values.update(zip(split.head.outputs, found, strict=True))
        inputs = [values[name] for name in split.body.inputs]
        found = swept(self.sweep(sizes, weights), inputs, self.expects_loss, self._note_miss)
        values.update(zip(split.body.outputs, found, strict=True))
        return self.tail.run(sizes, [values[name] for name in split.tail.inputs], weights)

    def _note_miss(self) -> None:
        self.expects_loss = False


class MicroBatchExecutor(SplitExecutor[Sizes]):
    """The same on one device."""

    def __init__(self, plan: MicroBatchPlan, scratch_dir: str | os.PathLike[str] | None) -> None:
        ends = plan.ends
        head, tail = Executor(ends.head) if ends.head else None, Executor(ends.tail)
        super().__init__(ends.split, head, tail)
        body = plan.body if plan.streaming else merge_stages(plan.body, ())[0]
        self.plan, self.streaming = plan, plan.streaming
        self.body = Executor(body, scratch_dir=scratch_dir, streaming=plan.streaming)
        parts = [part for part in (head, self.body, tail) if part]
        self.graphs = [part.graph for part in parts]
        self.graph = tail.graph
        self.gradient_bytes = resident_gradient_bytes(plan.resting, plan.streaming)
        self.weight_names = tuple(dict.fromkeys(n for part in parts for n in part.weight_names))
        self.trained_names = {name for part in parts for name in part.trained_names}

    def sweep(self, sizes: Sizes, weights: Mapping[str, Tensor]) -> Sweep:
        return _DeviceSweep(self, sizes, {name: weights[name] for name in self.body.weight_names})


def executor_for(
    plan: Plan, scratch_dir: str | os.PathLike[str] | None
) -> Executor | MicroBatchExecutor:
    """What runs a plan on one device."""
    if isinstance(plan, MicroBatchPlan):
        return MicroBatchExecutor(plan, scratch_dir)
    return Executor(plan, scratch_dir=scratch_dir)


class _DeviceSweep(Sweep):
    def __init__(self, owner: MicroBatchExecutor, sizes: Sizes, weights: Named) -> None:
        super().__init__(owner.split, weights, owner.body.trained_names)
        self.body, self.sizes = owner.body, sizes
        batch, rows = self.split.batch, sizes[self.split.batch]
        count = count_for(rows, self.split.rows, owner.plan.micro_batches)
        bounds = (part_bounds(rows, count, index) for index in range(count))
        self.parts = [MicroBatch(0, start, n, Sizes(sizes | {batch: n})) for start, n in bounds]

    def source_sizes(self, source: int) -> Mapping[str, int]:
        return self.sizes

    def run(self, inputs: Named, seeds: Named | None, is_first: bool) -> Named:
        self.begin([inputs])
        with summing({name: self.weights[name] for name in self.trained}, self.sums) as leaves:
            for part in self.parts:
                self._run_part(part, leaves, seeds, is_first)
        self.batches = []
        return self.scaled(self.results[0], None)

    def _run_part(
        self, part: MicroBatch, leaves: Named, seeds: Named | None, is_first: bool
    ) -> None:
        names = self.split.body
        tensors = [self.part_of(name, self.batches[0][name], part) for name in names.inputs]
        call, outputs = self.body.start(
            part.sizes,
            tensors,
            self.weights,
            records=bool(seeds),
            draws=bool(self.split.draws),
            leaves=leaves,
            sums=self.sums,
        )
        for index, name in enumerate(names.outputs if is_first else ()):
            self.collect(self.results, name, part, outputs[index])
        del outputs

        def deliver(node: fx.Node, gradient: Tensor) -> None:
            if node.op == "get_attr":
                name = str(node.target)
                add_weight_gradient(self.sums, call, name, gradient, self.weights[name])
                return
            name = names.inputs[self.body.placeholders.index(node) - 1]
            self.collect(self.input_gradients, name, part, gradient)

        given = {name: self.part_of(name, seed, part) for name, seed in (seeds or {}).items()}
        self.body.finish(call, [given.pop(name, None) for name in names.outputs], deliver)
