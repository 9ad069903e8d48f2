"""One run of a model's forward on fake tensors, which leaves the model as it was."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    AttentionKernels,
    CallArguments,
    Number,
    Signature,
    Template,
    autocast_state,
    flatten,
    graph_module,
    is_constant,
    leaf_names,
    node_meta,
    preserved_random_state,
    read_symbols_in,
    remove_dead_nodes,
    remove_identities,
    unflatten,
)
from fxmeta.state import (
    ATTRIBUTES,
    Form,
    Reference,
    Scheduled,
    Structure,
    can_be_scheduled,
    is_scheduled,
    parts_of,
)
from fxmeta.tracing.attention import restore_attention_kernels
from fxmeta.tracing.bounding import rewritten
from fxmeta.tracing.digests import plan_digest
from fxmeta.tracing.escapes import Escapes
from fxmeta.tracing.findings import Findings
from fxmeta.tracing.guarding import Guarding, order_reads
from fxmeta.tracing.hints import Lessons
from fxmeta.tracing.hooks import Deferred, HookRecorder
from fxmeta.tracing.journal import Journal
from fxmeta.tracing.leaks import Leaks
from fxmeta.tracing.logs import log_handler
from fxmeta.tracing.masks import MaskSwitches
from fxmeta.tracing.opaque import OpaqueRecorder
from fxmeta.tracing.ordering import in_fixed_order
from fxmeta.tracing.precision import insert_cast, narrowed_parameters
from fxmeta.tracing.python_watch import PythonWatch
from fxmeta.tracing.reading import Reader
from fxmeta.tracing.sandbox import Leaves, Sandbox
from fxmeta.tracing.scheduling import Scheduler
from fxmeta.tracing.symbols import Symbols
from fxmeta.tracing.tracer import Tracer
from fxmeta.tracing.updates import write_updates_back


@dataclass(frozen=True)
class TraceOptions:
    """As for `capture`, and which numbers are plain ones where they could be symbols.

    Attributes:
        has_fixed_sizes: All of them. Tensors then also print with their values.
        has_fixed_sides: The sides of images.
        has_fixed_reads: Those that the model reads from tensors.
    """

    leaves: Leaves
    output: Callable[[Any], Any] | None
    device: torch.device
    dtype: torch.dtype | None
    has_fixed_sizes: bool = False
    has_fixed_sides: bool = False
    has_fixed_reads: bool = False


@dataclass
class Traced:
    """What a trace gave, and what it suggests for the next.

    Attributes:
        deferred: The hooks that only look.
        graph: Missing if they were tried, and so must be left out of another trace.
        numbers: The names of the numbers that should be inputs.
        doubts: The names of things that forward used, and whose state can't be seen.
    """

    deferred: Deferred
    graph: fx.GraphModule = field(init=False)
    numbers: Collection[str] = ()
    doubts: Collection[str] = ()


def trace(
    model: nn.Module,
    call: CallArguments,
    options: TraceOptions,
    lessons: Lessons,
    *,
    deferred: Deferred | None,
    scheduled: Collection[str] = (),
) -> Traced:
    """Trace forward once.

    Args:
        model: The model.
        call: Its example arguments.
        options: What the user chose.
        lessons: From earlier calls and traces. This one may add to them, and raise `Retrace`.
        deferred: The hooks to leave out of the graph, or `None` to try them all.
        scheduled: The names of the numbers to make inputs of the graph.
    """
    leaks = Leaks()
    try:
        with preserved_random_state(options.device):
            traced = _Tracing(model, options, lessons, deferred, scheduled).run(call, leaks)
    except BaseException:
        leaks.clear_caches()
        raise
    leaks.check()
    return traced


class _Tracing:
    def __init__(
        self,
        model: nn.Module,
        options: TraceOptions,
        lessons: Lessons,
        deferred: Deferred | None,
        scheduled: Collection[str],
    ) -> None:
        self.model, self.options, self.hints = model, options, lessons.hints
        self.tracer = tracer = Tracer(options.device, lessons)
        is_fixed = options.has_fixed_sizes
        self.symbols = Symbols(tracer, is_fixed, options.has_fixed_sides or is_fixed)
        self.reader = Reader(tracer, lessons, options.has_fixed_reads or is_fixed)
        self.guarding = Guarding(self.reader, self.symbols)
        tracer.rewrite = partial(rewritten, self.reader)
        self.opaque = OpaqueRecorder(tracer, self.reader.evaluator)
        tracer.as_leaf = self.opaque.op
        self.scheduler = Scheduler(tracer, self.symbols, scheduled)
        self.sandbox = Sandbox(model, tracer, options.leaves)
        self.escapes = Escapes(self.sandbox, self.scheduler)
        self.journal = Journal(self.escapes)
        self.hooks = HookRecorder(self.journal, deferred)
        self.findings = Findings(self.journal, self.opaque.trials, self.hints.changing)
        self.python = self.findings.python
        self.python.structure = Structure(model)
        if scheduled:
            tracer.watch.schedule = self.scheduler.for_slot

    def run(self, call: CallArguments, leaks: Leaks) -> Traced:
        watch = self.tracer.watch
        try:
            return self._run(call)
        finally:
            watch.undo()
            watch.forget()
            for holder in (*self.escapes.containers, *self.escapes.made.values()):
                holder.owner = None
            leaks.note(self.tracer)
            # These refer to each other, and would leave the fakes to the cycle collector.
            parts = self.hooks, self.journal, self.escapes, self.opaque, self.sandbox
            for part in (*parts, self.reader.evaluator, watch, self):
                vars(part).clear()

    def _run(self, call: CallArguments) -> Traced:
        tracer, symbols = self.tracer, self.symbols
        inputs, structure = flatten(call)
        names = leaf_names(structure)
        fakes = self._stand_ins(call, inputs, names)
        fake_call = unflatten(fakes, structure)
        self.sandbox.lend(self.opaque)
        self.hooks.lend()
        self.escapes.know_call(fake_call, fakes, names)
        try:
            result = self._forward(fake_call)
        except Exception as error:
            self.reader.learn_from_error(error)
            tracer.check_draws()  # NumPy may have tripped over a symbolic size.
            raise
        self.reader.end_probe()
        traced = Traced(self.hooks.decide())
        if traced.deferred and self.hooks.deferred is None:
            return traced
        template = self._end(result, inputs)
        graph = tracer.recorder.graph
        symbols.name_inputs()
        self.guarding.name_symbols()
        symbols.finish(graph)
        self.scheduler.finish()
        for node, stored in tracer.stored_dtypes.items():
            insert_cast(node, stored)
        placeholders = iter(graph.find_nodes(op="placeholder")[1:])

        def described(fake: Any) -> Any:
            if isinstance(fake, Tensor):
                return node_meta(next(placeholders))["spec"]
            if isinstance(fake, torch.SymInt):
                return Number(symbols.dim(fake))
            return Form.of(fake.value) if is_scheduled(fake) else fake

        signature = Signature(
            structure, tuple(map(described, fakes)), tuple(names), symbols.example(),
            symbols.guards(), template, tracer.device, autocast_state(tracer.device.type),
            self.python,
        )  # fmt: skip
        traced.graph = self._tidied(graph, signature)
        changed = (n for n, x in zip(names, fakes, strict=True) if can_be_scheduled(x))
        traced.numbers = self.findings.numbers | {n for n in changed if n in self.findings.changing}
        traced.doubts = dict.fromkeys(tracer.watch.doubts)
        return traced

    def _stand_ins(self, call: CallArguments, inputs: list[Any], names: list[str]) -> list[Any]:
        if dtype := self.options.dtype:
            floating = {
                id(t) for t in inputs if isinstance(t, Tensor) and t.ndim and t.is_floating_point()
            }
            self.tracer.dtypes = dict.fromkeys(floating | narrowed_parameters(self.model), dtype)
        self.symbols.find_images(inputs)
        fakes = [self.symbols.stand_in(n, leaf) for n, leaf in zip(names, inputs, strict=True)]
        for name, leaf, fake in zip(names, inputs, fakes, strict=True):
            if isinstance(leaf, Tensor):
                self.reader.evaluator.know(self.tracer.recorder.argument(fake), name, leaf)
        for index, name in enumerate(names):
            if name in self.scheduler.names and can_be_scheduled(value := fakes[index]):
                # A marker shows the way to this leaf, as another may be the same object.
                marked = [object() if i == index else x for i, x in enumerate(inputs)]
                parts = parts_of(unflatten(marked, flatten(call)[1]), set(map(id, marked)))
                path = next(path for path, _, part in parts if part is marked[index])
                fakes[index] = Scheduled(
                    self.scheduler, value, None, (Reference("argument", path),)
                )
        return fakes

    def _forward(self, call: Any) -> Any:
        tracer, watch, output = self.tracer, self.tracer.watch, self.options.output
        watch.read(watch.holder(ATTRIBUTES, vars(self.model), ""), "training")
        watch.use(output, "output")
        watch.lend_to_class(*_torch.intercept_functions(self.opaque.function))
        for patch in (*_torch.watch_branches(tracer.note_branch), _torch.skip_idle_casts()):
            watch.lend_to_class(*patch)
        watch.lend_to_class(*_torch.intercept_lists(self.reader.tolist))
        if self.hints.is_as_released:
            watch.lend_to_class(*_torch.DISTRIBUTIONS_UNCHECKED)
        watch.lend_to_class(logging.Logger, "handle", log_handler(tracer))
        try:
            with (
                _torch.enable_python_dispatcher(),
                tracer.fake_mode,
                _torch.autograd_dispatch(False),
                tracer,
                PythonWatch(self.reader, self.scheduler, self.options.has_fixed_sizes),
                watch.acting(watch.forward),
            ):
                result = self.model(*call[0], **call[1])
                return output(result) if output else result
        finally:
            torch.clear_autocast_cache()

    def _end(self, result: Any, inputs: list[Any]) -> Template:
        """Give the graph its outputs, and note what forward did in Python."""
        tracer, recorder, findings = self.tracer, self.tracer.recorder, self.findings
        if tracer.refusal:
            raise CaptureError(tracer.refusal)
        if tracer.watch.events.was_cut:
            raise CaptureError(
                "Python's trace function was replaced while the model was captured, as by a "
                "breakpoint in forward, so what it reads is not known. To go on, remove that."
            )
        tracer.check_seeds()
        tracer.check_draws()
        with tracer.fake_mode:
            template, results = Template.split(result)
            results = [tracer.adopt(r) if isinstance(r, Tensor) else r for r in results]
            returned = tuple(recorder.argument(value) for value in results)
            assigned = findings.assigned_buffers()
            findings.find_writes(len(self.hooks.calls))
            self.hooks.finish([old for old, _ in assigned])
            objects = (leaf for leaf in inputs if not isinstance(leaf, Tensor))
            findings.find_guards([*template.leaves, *objects], self.hooks.deferred or {})
            write_updates_back(tracer, assigned)
        further = [node for node in self.escapes.nodes if node not in returned]
        outputs = [*returned, *further]
        places = {id(node): index for index, node in reversed(list(enumerate(outputs)))}
        self.python.places = [places[id(node)] for node in self.escapes.nodes]
        self.python.hooks, self.python.tape = self.hooks.calls, self.scheduler.tape
        recorder.graph.output(tuple(outputs))
        findings.check_buffers()
        findings.check_outputs(outputs)
        return template

    def _tidied(self, graph: fx.Graph, signature: Signature) -> fx.GraphModule:
        tracer, python = self.tracer, self.python
        node_meta(tracer.recorder.sizes)["spec"] = signature.example
        remove_identities(graph)
        remove_dead_nodes(graph)
        constants = {name: t for name, t in tracer.attributes.items() if is_constant(name)}
        fixed = {name: t for name, t in constants.items() if not self.escapes.source_of(t)}
        masks = MaskSwitches(self.reader)
        limits = restore_attention_kernels(graph, fixed, signature.example, masks.are_ones)
        self.guarding.complete(signature.example)
        self.guarding.add_checks(graph, signature.guards, signature.example)
        order_reads(graph)
        guards = (guard for guard in signature.guards if not read_symbols_in([guard]))
        assumed = [f"{name} has padding" for name in masks.assumed] + self.reader.assumptions()
        signature = replace(signature, guards=(*guards, *limits), assumed=tuple(assumed))
        for node, backends in tracer.kernels.items():
            node.target = AttentionKernels(node.target, backends)  # type: ignore[arg-type]
        for position, node in tracer.recorder.scheduled.items():
            number: Any = node.target
            python.inputs[str(number.expr)] = position, type(number.example)
        graph, attributes = in_fixed_order(graph, tracer.attributes)
        sources = {n: self.escapes.source_of(t) for n, t in attributes.items() if is_constant(n)}
        python.constants = {name: slot for name, slot in sources.items() if slot}
        python.draws = any(node_meta(node).get("random") for node in graph.nodes)
        python.is_reusable = not self.opaque.trials
        module = graph_module(graph, attributes, {"signature": signature}, self.hints.runs)
        python.digest = plan_digest(module, python.constants)
        return module
