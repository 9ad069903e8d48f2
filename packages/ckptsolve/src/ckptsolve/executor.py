"""Runs a plan.

The first sweep runs in the call. Each recorded stage gets an autograd graph of its own, which the
caller never sees. The caller's graph has one node for each stage that completes a gradient, linked
by empty tokens. The backward of such a node runs the schedule up to its stage's backward, and hands
over those gradients, so that they reach `.grad` as backward proceeds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from ckptsolve.codegen import Runner, runner_of
from ckptsolve.link import Link, open_link
from ckptsolve.plan import Plan
from ckptsolve.programs import Forward, Program
from ckptsolve.randomness import Draws
from ckptsolve.record import Gradients, Record, add_gradient, discard, enter
from ckptsolve.schedule import Action
from ckptsolve.slots import Shipment, Slot, storage_of
from fxmeta.sizes import Sizes

Swaps = Mapping[fx.Node, Callable[..., Any]]


class Hooks(Protocol):
    """Code that runs around each step of a schedule, which it knows by position."""

    def before(self, position: int) -> None:
        """The step is about to run."""

    def after(self, position: int) -> Mapping[str, Tensor] | None:
        """The step has run. May return gradients to add to those of the named weights."""

    def abort(self) -> None:
        """A step raised, and no further one will run."""


class Executor:
    """Runs a plan's schedule, forward in the call and the rest in `backward()`.

    Args:
        plan: What to run.
        late: For a weight, the stage with whose backward its gradient is handed to autograd. By
            default that is the first stage that reads it, and it can't be a later one.
        offload_link: Where offloaded tensors go; by default `open_link` of the graph's device.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        late: Mapping[str, int] | None = None,
        offload_link: Link | None = None,
    ) -> None:
        self.plan, stages = plan, plan.stages
        graph = stages.graph.graph
        self.device: torch.device = stages.graph.meta["signature"].device
        self.placeholders = graph.find_nodes(op="placeholder")
        self.weights: list[fx.Node] = graph.find_nodes(op="get_attr")
        self.named = {str(node.target): node for node in reversed(self.weights)}
        self.returned: Any = graph.output_node().args[0]
        self.numbers = Program(stages.flow.numbers, stages.flow.numbers)
        self.offloaded = {copy.stage for copy in plan.transfers}
        self.offload_link = offload_link or (open_link(self.device) if self.offloaded else None)
        self.deliveries = self._deliveries(late or {})
        steps = list(enumerate(plan.schedule))
        self.turn = 1 + next(i for i, step in steps if step.stage == len(stages) - 1)
        self.ends = {step.stage: i + 1 for i, step in steps if step.action is Action.BACKWARD}
        self._runners: dict[tuple[Program, bool, bool], Runner] = {}

    def _deliveries(self, late: Mapping[str, int]) -> dict[int, list[fx.Node]]:
        stages = self.plan.stages
        stage_of = {n: stage for stage, nodes in enumerate(stages.finished_at()) for n in nodes}
        for name, stage in late.items():
            if name not in self.named:
                raise ValueError(f"late names {name!r}, which is not a weight of the graph")
            if not 0 <= stage <= stage_of.get(self.named[name], len(stages) - 1):
                raise ValueError(f"the gradient of {name} is not complete at stage {stage}")
            stage_of[self.named[name]] = stage
        deliveries: dict[int, list[fx.Node]] = {}
        for node, stage in stage_of.items():
            deliveries.setdefault(stage, []).append(node)
        return deliveries

    def runner(self, program: Program, watched: bool, swapping: bool) -> Runner:
        """The generated function for one of the plan's programs."""
        if (key := (program, watched, swapping)) not in self._runners:
            self._runners[key] = runner_of(*key)
        return self._runners[key]

    def run(
        self,
        sizes: Sizes,
        tensors: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        *,
        hooks: Hooks | None = None,
        link: Callable[[str], Tensor] | None = None,
        swaps: Swaps | None = None,
    ) -> tuple[Any, ...]:
        """Run forward, and return the graph's flat outputs.

        With gradients off, or nothing to differentiate, only the first sweep runs.

        Args:
            sizes: The graph's first input.
            tensors: Its other inputs.
            weights: The tensor for each `get_attr` target.
            hooks: Code to run around each step.
            link: Gives the tensor that receives a weight's gradient; by default the weight.
            swaps: Functions that this call runs in place of some nodes' ops.
        """
        given: dict[fx.Node, Any] = dict(zip(self.placeholders, (sizes, *tensors), strict=True))
        given |= {node: weights[str(node.target)] for node in self.weights}

        def outer(node: fx.Node) -> Any:
            return link(str(node.target)) if link and node.op == "get_attr" else given[node]

        trains = torch.is_grad_enabled() and bool(self.deliveries)
        call, token = _Call(self, given, hooks, trains, swaps), None
        for position, step in enumerate(self.plan.schedule.steps[: self.turn]):
            call.advance(position + 1)
            if trains and step.action.is_forward and step.stage in self.deliveries:
                sources = map(outer, self.deliveries[step.stage])
                token = _Stage.apply(call, step.stage, token, *sources)
        flow = self.plan.stages.flow
        results = {n: outer(n) if n in given else call.result(n) for n in flow.outputs}
        call.forget_outputs()
        if roots := [n for n in flow.outputs if trains and n in flow.differentiated - given.keys()]:
            outputs = _Outputs.apply(call, roots, [results[node] for node in roots], token)
            results.update(zip(roots, outputs, strict=True))
        return tuple(fx.node.map_arg(self.returned, results.__getitem__))


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, stage: int, token: Tensor | None, *_: Tensor) -> Tensor:
        ctx.call, ctx.stage, ctx.is_last = call, stage, token is None or not token.requires_grad
        return torch.empty(0, device=call.executor.device)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        executor = call.executor
        call.advance(executor.ends[0 if ctx.is_last else ctx.stage])
        gradients = [call.gradients.pop(node, None) for node in executor.deliveries[ctx.stage]]
        if ctx.is_last:
            call.close()
        return None, None, None if ctx.is_last else token, *gradients


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, nodes: list[fx.Node], outputs: list[Tensor], token: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.nodes, ctx.has_run = call, nodes, False
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A planned step has no second derivative, so backward can't take create_graph=True."
                " Use the original model for that."
            )
        if ctx.has_run:
            raise RuntimeError(
                "A planned step frees its memory as backward proceeds, so backward can run only "
                "once for each forward, even with retain_graph=True. Add the losses up and call "
                "backward once, or run forward again."
            )
        ctx.has_run = True
        for node, gradient in zip(ctx.nodes, gradients, strict=True):
            add_gradient(ctx.call.gradients, node, gradient)
        return None, None, None, torch.empty(0, device=ctx.call.executor.device)


def _held(value: Any) -> Any:
    return Slot(value) if isinstance(value, Tensor) else value


def _value(held: Any) -> Any:
    return held.get() if isinstance(held, Slot) else held


class _Call:
    """The state of one call, from its first step to its last. Calls share nothing."""

    def __init__(
        self,
        executor: Executor,
        given: dict[fx.Node, Any],
        hooks: Hooks | None,
        trains: bool,
        swaps: Swaps | None,
    ) -> None:
        self.executor, self.hooks, self.trains = executor, hooks, trains
        self.stages, self.position, self.swaps = executor.plan.stages, 0, swaps
        self.draw: Any = Draws(executor.device) if trains else nullcontext
        numbers = executor.numbers
        sizes = self._run(numbers, [given[node] for node in numbers.inputs])
        self.values = {node: _held(value) for node, value in given.items()}
        self.values.update(zip(numbers.outputs, sizes, strict=True))
        self.constants = {*given, *numbers.outputs}
        self.gradients: Gradients = {}
        self.records: dict[int, Record] = {}
        self.shipments: dict[int, Shipment] = {}

    def _run(self, program: Program, inputs: list[Any], watch: Any = None) -> list[Any]:
        runner = self.executor.runner(program, watch is not None, bool(self.swaps))
        return runner(inputs, self.draw, watch, self.swaps)

    def result(self, node: fx.Node) -> Any:
        """One of the graph's outputs."""
        held = self.values[node]
        return held.get().detach() if isinstance(held, Slot) else held

    def forget_outputs(self) -> None:
        """Leave it to the caller how long the outputs live, unless a later step reads them."""
        for node in self.stages.flow.outputs:
            if node not in self.constants and len(node.users) == 1:
                del self.values[node]

    def close(self) -> None:
        """Free everything, as the caller may keep the outputs, and so this call, for long."""
        for table in (self.values, self.gradients, self.records, self.shipments):
            table.clear()
        self.draw = self.hooks = None

    def advance(self, stop: int) -> None:
        """Run the steps before position `stop`."""
        hooks, named = self.hooks, self.executor.named
        with self._stepping():
            while self.position < stop:
                if hooks is not None:
                    hooks.before(self.position)
                self._step()
                if hooks is not None and (late := hooks.after(self.position)):
                    for name in late:
                        add_gradient(self.gradients, named[name], late[name])
                    del late
                self.position += 1

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        kind = self.executor.device.type
        casting = kind != "meta" and torch.is_autocast_enabled(kind)  # The casts are nodes.
        try:
            with torch.autocast(kind, enabled=False) if casting else nullcontext():
                yield
        except BaseException:
            hooks = self.hooks
            self.close()
            if hooks is not None:
                hooks.abort()
            raise

    def _step(self) -> None:
        plan = self.executor.plan
        step = plan.schedule.steps[self.position]
        if step.action.is_forward:
            with torch.set_grad_enabled(self.trains):
                self._forward(step.stage, plan.forwards[self.position])
        elif not self.trains:
            return
        elif step.action is Action.BACKWARD:
            self._backward(self.records.pop(step.stage))
        elif step.action is Action.OFFLOAD:
            self._offload(step.stage)
        elif step.action is Action.RELEASE:
            self.shipments[step.stage].release(self._slots(step.stage, step.stage + 1))
        else:
            self.shipments.pop(step.stage).prefetch()

    def _forward(self, stage: int, forward: Forward) -> None:
        program = forward.program
        inputs = self._inputs(stage, forward)
        if self.trains and forward.redo is not None:
            record = self.records[stage] = Record(forward.redo)
            outputs = self._record(stage, program, inputs, record)
        else:
            # With autograd on, ops pick the kernels, and draw the numbers, that a record would.
            with saved_tensors_hooks(discard, discard) if self.trains else nullcontext():
                if self.trains:
                    enter(program.inputs, inputs, [])
                results = self._run(program, inputs)
            outputs = dict(zip(program.outputs, results, strict=True))
        self.values.update((node, _held(outputs[node])) for node in forward.stores)

    def _inputs(self, stage: int, forward: Forward) -> list[Any]:
        held = [self.values[node] for node in forward.program.inputs]
        spent: Any = forward.takes
        if not self.trains:
            stage_of, end = self.stages.stage_of, len(self.stages)
            read = forward.program.inputs
            spent = [n for n in read if all(stage_of.get(user, end) <= stage for user in n.users)]
        for node in spent:
            if node not in self.constants:
                del self.values[node]
        if forward.is_first:  # A buffer may have been updated by this very sweep.
            return [slot.tensor if _is_resident(slot) else _value(slot) for slot in held]
        return [_value(slot) for slot in held]

    def _record(
        self, stage: int, program: Program, inputs: list[Any], record: Record
    ) -> dict[fx.Node, Any]:
        segment, redo, offloaded = self.stages.segments[stage], record.redo, self.executor.offloaded
        storages, drops = segment.flow.storages, bool(redo.program.nodes)

        def watch(node: fx.Node, arguments: list[Tensor], result: Any) -> None:
            lasting = [i for i, storage in enumerate(storages[node]) if storage not in redo.dropped]
            record.drop(node, arguments, result, lasting)

        if stage in offloaded:
            record.foreign.update(_storages(inputs))
        saving: AbstractContextManager[Any] = nullcontext()
        if drops or stage in offloaded or stage - 1 in offloaded:
            saving = record.saving()
        enter(program.inputs, inputs, record.found)
        with saving:
            results = self._run(program, inputs, watch if drops else None)
        outputs = dict(zip(program.outputs, results, strict=True))
        record.held = [_held(outputs[node]) for node in redo.program.inputs]
        for node in segment.roots:
            record.add_root(node, outputs[node], self.gradients)
        if stage in offloaded:
            side = (value for n, value in outputs.items() if segment.side.intersection(storages[n]))
            record.foreign.update(_storages(side))
        return outputs

    def _backward(self, record: Record) -> None:
        program = record.redo.program
        if program.nodes:
            inputs, record.held = [_value(slot) for slot in record.held], []
            saved: list[Tensor] = []
            with torch.enable_grad(), saved_tensors_hooks(saved.append, discard):
                enter(program.inputs, inputs, [])
                self._run(program, inputs, lambda node, _, out: record.refill(node, out, saved))
        record.backward(self.gradients)

    def _offload(self, stage: int) -> None:
        segment, record = self.stages.segments[stage], self.records.get(stage)
        movable = segment.lasting() - segment.side
        stored = (node for node in segment.exports if node in self.values)
        slots = [self.values[n] for n in stored if movable.intersection(segment.flow.storages[n])]
        found = (storage_of(slot.tensor) for slot in (*(record.slots() if record else ()), *slots))
        own = [s for s in found if s is not None and not (record and s in record.foreign)]
        assert self.executor.offload_link is not None
        self.shipments[stage] = Shipment(self.executor.offload_link, own)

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
