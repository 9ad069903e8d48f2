"""Carries out a schedule's steps for one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from ckptsolve.chains import Action
from ckptsolve.running.fetching import WeightStream
from ckptsolve.running.prepared import PreparedPlan
from ckptsolve.running.randomness import Draws
from ckptsolve.running.record import Gradients, Record, add_gradient, discard, enter
from ckptsolve.running.slots import OffloadedProduct, Slot
from ckptsolve.staging import Forward, NodeSequence
from fxmeta.graph import is_read_size, storage_of
from fxmeta.state import current_visits, visiting

Swaps = Mapping[fx.Node, Callable[..., Any]]
# Removes the gradient so far of the named weight, and gives it.
Take = Callable[[str], Tensor | None]


class Hooks(Protocol):
    """Code that runs around each step of a schedule, which it knows by position."""

    def before(self, position: int) -> None:
        """The step is about to run."""

    def after(self, position: int, take: Take) -> Mapping[str, Tensor] | None:
        """The step has run. May `take` weights' gradients, and return some to add to theirs."""

    def abort(self) -> None:
        """A step raised, and no further one will run."""


def _value(held: Any) -> Any:
    return held.get() if isinstance(held, Slot) else held


class Execution:
    """The state of one call, from its first step to its last. Calls share nothing."""

    def __init__(
        self,
        prepared: PreparedPlan,
        given: dict[fx.Node, Any],
        hooks: Hooks | None,
        trains: bool,
        swaps: Swaps | None,
        stream: WeightStream | None,
        rehearses: bool = False,
    ) -> None:
        # A rehearsal keeps nothing, but has to draw what a later call that trains will.
        self.has_autograd = trains or rehearses
        self.prepared, self.hooks, self.trains = prepared, hooks, trains
        self.stages, self.position, self.swaps = prepared.plan.stages, 0, swaps
        self.draw: Any = Draws(prepared.device) if trains else nullcontext
        self.visits, self.stream = current_visits(), stream
        self._slot_for: Callable[[Tensor], Slot] = stream.slot if stream else Slot
        self.check: Callable[[], None] = lambda: None
        numbers = prepared.numbers
        sizes = self._run(numbers, [given[node] for node in numbers.inputs])
        self.values = {node: self._held(value) for node, value in given.items()}
        self.values.update(zip(numbers.outputs, sizes, strict=True))
        self.constants = {*given, *numbers.outputs}
        self.gradients: Gradients = {}
        self.leaves: Gradients = {}
        self.records: dict[int, Record] = {}
        self.offloaded_products: dict[int, OffloadedProduct] = {}

    def _held(self, value: Any) -> Any:
        return self._slot_for(value) if isinstance(value, Tensor) else value

    def _run(self, sequence: NodeSequence, inputs: list[Any], watch: Any = None) -> list[Any]:
        function = self.prepared.function_of(sequence, watch is not None, bool(self.swaps))
        return function(inputs, self.draw, watch, self.swaps)

    def result(self, node: fx.Node) -> Any:
        """One of the graph's outputs."""
        held = self.values[node]
        if is_read_size(node):
            return held()
        return held.get().detach() if isinstance(held, Slot) else held

    def forget_outputs(self) -> None:
        """Leave it to the caller how long the outputs live, unless a later step reads them."""
        for node in self.stages.flow.outputs:
            if node not in self.constants and len(node.users) == 1:
                del self.values[node]

    def close(self) -> None:
        """Free everything, as the caller may keep the outputs, and so this call, for long."""
        for table in (self.values, self.gradients, self.records, self.offloaded_products):
            table.clear()
        self.draw = self.hooks = self.visits = None
        self.leaves = {}
        stream, self.stream, self._slot_for = self.stream, None, Slot
        if stream is not None:
            stream.close()

    def advance(self, stop: int) -> None:
        """Run the steps before position `stop`."""
        hooks, named, stream = self.hooks, self.prepared.named, self.stream
        with self._stepping():
            while self.position < stop:
                if stream is not None:
                    stream.before(self.position, self.trains)
                if hooks is not None:
                    hooks.before(self.position)
                self._step()
                if stream is not None:
                    stream.after()
                if hooks is not None and (late := hooks.after(self.position, self._take)):
                    for name in late:
                        add_gradient(self.gradients, named[name], late[name])
                    del late
                self.position += 1

    def _take(self, name: str) -> Tensor | None:
        return self.gradients.pop(self.prepared.named[name], None)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        kind = self.prepared.device.type
        casting = kind != "meta" and torch.is_autocast_enabled(kind)  # The casts are nodes.
        try:
            with (
                torch.autocast(kind, enabled=False) if casting else nullcontext(),
                visiting(self.visits),
            ):
                yield
        except BaseException:
            hooks = self.hooks
            self.close()
            if hooks is not None:
                hooks.abort()
            raise

    def _step(self) -> None:
        plan = self.prepared.plan
        step = plan.schedule.steps[self.position]
        if step.action.is_forward:
            with torch.set_grad_enabled(self.has_autograd):
                self._forward(step.stage, plan.forwards[self.position])
        elif not self.trains:
            return
        elif step.action is Action.BACKWARD:
            self._backward(self.records.pop(step.stage))
        elif step.action is Action.OFFLOAD:
            self._offload(step.stage)
        elif step.action is Action.RELEASE:
            self.offloaded_products[step.stage].release(self._slots(step.stage, step.stage + 1))
        else:
            self.offloaded_products.pop(step.stage).prefetch()

    def _forward(self, stage: int, forward: Forward) -> None:
        sequence = forward.sequence
        inputs = self._inputs(stage, forward)
        if self.trains and forward.redo is not None:
            record = self.records[stage] = Record(forward.redo)
            outputs = self._record(stage, sequence, inputs, record)
        else:
            # With autograd on, ops pick the kernels, and draw the numbers, that a record would.
            with saved_tensors_hooks(discard, discard) if self.has_autograd else nullcontext():
                if self.has_autograd:
                    enter(sequence, inputs, [])
                results = self._run(sequence, inputs)
            outputs = dict(zip(sequence.outputs, results, strict=True))
        self.values.update((node, self._held(outputs[node])) for node in forward.stores)

    def _inputs(self, stage: int, forward: Forward) -> list[Any]:
        held = [self.values[node] for node in forward.sequence.inputs]
        spent: Any = forward.takes
        if not self.trains:
            stage_of, end = self.stages.stage_of, len(self.stages)
            read = forward.sequence.inputs
            spent = [n for n in read if all(stage_of.get(user, end) <= stage for user in n.users)]
        for node in spent:
            if node not in self.constants:
                del self.values[node]
        if forward.is_first:  # A buffer may have been updated by this very sweep.
            return [slot.tensor if _is_resident(slot) else _value(slot) for slot in held]
        return [_value(slot) for slot in held]

    def _record(
        self, stage: int, sequence: NodeSequence, inputs: list[Any], record: Record
    ) -> dict[fx.Node, Any]:
        segment, redo, offloaded = self.stages.segments[stage], record.redo, self.prepared.offloaded
        storages, drops = segment.flow.storages, bool(redo.sequence.nodes)

        def watch(node: fx.Node, arguments: list[Tensor], result: Any) -> None:
            lasting = [i for i, storage in enumerate(storages[node]) if storage not in redo.dropped]
            record.drop(node, arguments, result, lasting)

        if stage in offloaded:
            record.foreign.update(_storages(inputs))
        saving: AbstractContextManager[Any] = nullcontext()
        if drops or stage in offloaded or stage - 1 in offloaded or self.stream:
            saving = record.saving(self._slot_for)
        enter(sequence, inputs, record.found, self.leaves)
        with saving:
            results = self._run(sequence, inputs, watch if drops else None)
        outputs = dict(zip(sequence.outputs, results, strict=True))
        record.held = [self._held(outputs[node]) for node in redo.sequence.inputs]
        for node in segment.roots:
            record.add_root(node, outputs[node], self.gradients)
        if stage in offloaded:
            side = (value for n, value in outputs.items() if segment.side.intersection(storages[n]))
            record.foreign.update(_storages(side))
        return outputs

    def _backward(self, record: Record) -> None:
        sequence = record.redo.sequence
        if sequence.nodes:
            inputs, record.held = [_value(slot) for slot in record.held], []
            saved: list[Tensor] = []
            with torch.enable_grad(), saved_tensors_hooks(saved.append, discard):
                enter(sequence, inputs, [])
                self._run(sequence, inputs, lambda node, _, out: record.refill(node, out, saved))
        record.backward(self.gradients)

    def _offload(self, stage: int) -> None:
        segment, record = self.stages.segments[stage], self.records.get(stage)
        movable = segment.lasting() - segment.side
        stored = (node for node in segment.exports if node in self.values)
        slots = [self.values[n] for n in stored if movable.intersection(segment.flow.storages[n])]
        found = (storage_of(slot.tensor) for slot in (*(record.slots() if record else ()), *slots))
        own = [s for s in found if s is not None and not (record and s in record.foreign)]
        assert self.prepared.offload_link is not None
        self.offloaded_products[stage] = OffloadedProduct(self.prepared.offload_link, own)

    def _slots(self, stage: int, reader: int) -> list[Slot]:
        """Every slot that may hold part of a stage's product."""
        stored = (self.values.get(node) for node in self.stages.segments[stage].exports)
        records = (self.records[i] for i in (stage, reader) if i in self.records)
        saved = (slot for record in records for slot in record.slots())
        return [*saved, *(slot for slot in stored if isinstance(slot, Slot))]


def _is_resident(held: Any) -> bool:
    return isinstance(held, Slot) and held.tensor is not None


def _storages(values: Iterable[Any]) -> list[torch.UntypedStorage]:
    return [storage for storage in map(storage_of, values) if storage is not None]
