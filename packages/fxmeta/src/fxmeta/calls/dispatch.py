"""Finds the variant that serves a call, and captures and plans one when none does."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn

from fxmeta.calls.backward_again import PLAINLY, FlatForward, Rerun, Sources, run_plainly
from fxmeta.calls.causes import Causes
from fxmeta.calls.divergences import Divergences
from fxmeta.calls.equivalence import computes_the_same
from fxmeta.calls.held_gradients import watch_held_gradients
from fxmeta.calls.inner_outputs import watch_inner_outputs
from fxmeta.calls.leaf_memory import limit_leaves
from fxmeta.calls.outside import OutsideUses
from fxmeta.calls.packing import position_inputs, warn_if_packed
from fxmeta.calls.plans import StepPlan
from fxmeta.calls.variants import Binding, Demand, Runner, Variant, present_modes
from fxmeta.graph import (
    Answers,
    CallArguments,
    Diverged,
    Sizes,
    TensorSpec,
    check_model,
    default_generators,
    fetch,
    flatten,
    is_constant,
    real_call,
    signature_of,
)
from fxmeta.state import Change, Structure, current_visits
from fxmeta.tracing import hinting

MOST_VARIANTS = 16
R = TypeVar("R", bound=Runner)


class Dispatcher(Generic[R]):
    """Keeps one variant for each way in which a model is called: modes, settings, arguments.

    A subclass says how to `capture`, `build` and `call` one.

    Attributes:
        model: The model.
        variants: The variants, the last used first.
        plan: The plan of the first variant, which is the example's.
        structure: The model's modules, hooks and weights at the last call.
        changing: The names of the numbers that have changed between calls.
        outside: The uses that the budget doesn't cover, and that the user has been told of.
    """

    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        self.model = model
        self._start()

    def _start(self) -> None:
        self.variants: list[Variant[R]] = []
        self.plan: StepPlan | None = None
        self.structure: Structure | None = None
        self.changing: set[str] = set()
        self._causes, self._cause = Causes(), list[Change]()
        self._has_told_of_packing = False
        self._divergences = Divergences()
        self.outside = OutsideUses()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy plans again when it is first called."""
        vars(self).update(state)
        self._start()

    def __getstate__(self) -> dict[str, Any]:
        own = ("variants", "plan", "structure", "changing", "_causes", "_cause", "_divergences")
        return {k: v for k, v in vars(self).items() if k not in (*own, "outside")}

    def capture(self, call: CallArguments) -> fx.GraphModule:
        """Capture the model for a call, whose tensors may be on `meta`."""
        recapture = self.variants[0].signature.surroundings.recapture
        return recapture(self.model, *call) if recapture else self._refuse_to_plan()

    def build(self, graph: fx.GraphModule, ragged: frozenset[str]) -> R:
        """Plan a captured graph, in which the `ragged` symbols may differ between ranks."""
        self._refuse_to_plan()

    def _refuse_to_plan(self) -> NoReturn:
        signature = self.variants[0].signature
        shapes = (spec.shape for spec in signature.inputs if isinstance(spec, TensorSpec))
        why = self._cause[0] if self._cause else "its arguments or sizes differ"
        raise ValueError(
            f"This module was assembled from one graph, which doesn't cover this call: {why}. The "
            f"graph takes whole batches of up to {', '.join(str(list(x)) for x in shapes)}. Use "
            "fit or parallelize to plan other calls as they come."
        )

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward by its plan."""
        raise NotImplementedError

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run another method of the model, as it is."""
        with self.outside.telling_if_it_computes(f"{method.__name__}()"):
            return method(*args, **kwargs)

    def check_attribute(self, name: str) -> None:
        """Refuse a library that gives itself away by reading this, and would give wrong numbers."""

    def no_sync(self) -> AbstractContextManager[None]:
        """The context for calls whose gradients needn't be reduced yet."""
        return nullcontext()

    def check_weights(self) -> None:
        """Refuse a model whose layers or weights have changed in a way that no plan can follow."""

    def spare_bytes(self) -> float:
        """What a capture may allocate to work out the values that the model reads."""
        return math.inf

    def serve(self, demand: Demand, run: Callable[[Variant[R], Binding], Any]) -> Any:
        """Run the variant for a demand, or another if its values lead forward another way."""
        while True:
            variant, inputs = self.lookup(demand)
            if not variant.may_diverge:
                return run(variant, inputs)
            generators = default_generators(variant.signature.device)
            states = [generator.get_state() for generator in generators]
            try:
                return run(variant, inputs)
            except Diverged as other:
                self._divergences.note(other, demand)
            demand.diverged.append(variant)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def lookup(self, demand: Demand) -> tuple[Variant[R], Binding]:
        """The variant for a demand, planned now if there is none, and this rank's inputs."""
        variant, inputs = self.find(demand) or self.draft(demand)
        return self.complete(variant, demand), inputs

    def find(self, demand: Demand) -> tuple[Variant[R], Binding] | None:
        """A variant that serves the demand as it is."""
        modes, structure = present_modes(self.model), self._present_structure()
        current, causes = [], []
        # Guards alone settle nearly every call. Only then are graphs compared, which captures.
        for variant in self.variants:
            causes.append(changes := variant.changes(modes, structure))
            if not changes and demand.accepts_graph(variant) and demand.accepts_plan(variant):
                if found := self._bind(variant, demand, compare=False):
                    return variant, found
                current.append(variant)
        for variant in current:
            if found := self._bind(variant, demand, compare=True):
                return variant, found
        for variant, changes in zip(self.variants, causes, strict=True):
            changes += [] if changes else variant.changed_numbers(demand.calls[demand.own])
            self.changing.update(change.name for change in changes if change.is_of_number)
        pairs = zip(self.variants, causes, strict=True)
        self._cause = next((c for v, c in pairs if v.modes == modes), causes[0] if causes else [])
        self._cause = self._divergences.cause(demand) or self._cause
        return None

    def draft(self, demand: Demand) -> tuple[Variant[R], Binding]:
        """A new variant. It has a runner already if another variant has the same graph."""
        with self._hinting(demand):
            graph = self.capture_widely(demand.example(), demand.answers)
        variant: Variant[R] = Variant(present_modes(self.model), self._present_structure(), graph)
        found = self._bind(variant, demand, compare=True) if demand.accepts_graph(variant) else None
        if found is None:
            demand.refuse(variant)
        for other in filter(variant.shares_plan_with, self.variants):
            if other.is_planned and demand.accepts_plan(other):
                variant.runner = other.runner
        return variant, found

    def complete(self, variant: Variant[R], demand: Demand, plan_anew: bool = False) -> Variant[R]:
        """Make a variant the one in use, and plan it if it has no runner."""
        is_planned = plan_anew or not variant.is_planned
        if self.variants and (is_planned or variant not in self.variants):
            self._causes.report(type(self.model).__name__, self._cause, is_planned)
        if is_planned:
            runner = self.build(variant.graph, demand.ragged_symbols(variant.signature))
            if variant.is_stale and variant.runner.plan is self.plan:
                self.plan = runner.plan
            variant.runner, variant.is_stale = runner, False
            limit_leaves(variant.runner.graphs, variant.runner.plan)
            if not demand.accepts_plan(variant):
                demand.refuse(variant)
        return self._put_first(variant)

    def adopt(self, runner: R) -> None:
        """Serve the model with a graph that is planned already, and so has suitable weights."""
        now = self.structure = Structure(self.model)
        python = signature_of(runner.graph).surroundings
        python.guards.accept_tensors()
        then = python.structure if python.structure and python.structure.changed_layer(now) else now
        variant: Variant[R] = Variant(present_modes(self.model), then, runner.graph)
        variant.runner, variant.is_adopted = runner, True
        limit_leaves(runner.graphs, runner.plan)
        self._put_first(variant)

    def capture_widely(self, call: CallArguments, answers: Answers) -> fx.GraphModule:
        """A graph for the call that, if it can, also serves sizes up to the example's."""
        if self.variants:
            widest = max(self.variants, key=lambda v: sum(v.signature.input_sizes))
            # The sizes are made up. A real fault shows again below.
            with suppress(Exception):
                graph = self.capture(widest.signature.covering(*call))
                variant: Variant[R] = Variant({}, widest.structure, graph)
                if (found := variant.bind(call)) and variant.agrees(answers, found.sizes):
                    return graph
        return self.capture(call)

    def _hinting(self, demand: Demand) -> AbstractContextManager[None]:
        tensors, repeated = demand.values()
        return hinting(
            changing=frozenset(self.changing), answers=demand.answers, tensors=tensors,
            repeated=repeated, guesses=self.variants[0].answers if self.variants else {},
            room=cache(self.spare_bytes), switches_masks=demand.switches_masks,
            **self._divergences.hints(demand),
        )  # fmt: skip

    def run(
        self,
        variant: Variant[R],
        inputs: Binding,
        call: CallArguments,
        forward: FlatForward,
        plain: FlatForward | None = None,
    ) -> Any:
        """Call `forward` with the inputs and present weights, and then do what the model's would.

        `plain` gives the same outputs with a second derivative; by default it is `run_plainly`.
        Warns of gradients that the plan has no room for.
        """
        runner, python = variant.runner, variant.signature.surroundings
        self._watch_gradients(runner, call)
        self._watch_packing(variant, inputs.tensors)
        finish, given = python.begin(inputs.reading, call), inputs.reading.tensors
        python.renew_buffers()
        weights = {
            name: given[name]
            if name in given
            else fetch(runner.graph if is_constant(name) else self.model, name)
            for name in runner.weight_names
        }
        plan, rerun = runner.plan, None
        if torch.is_grad_enabled():
            sources: Sources = {**dict(enumerate(inputs.tensors)), **weights}  # type: ignore[dict-item]
            room = math.inf if plan.budget is None else plan.budget - plan.peak_bytes
            plain = plain or partial(self.run_plainly, variant, inputs)
            rerun = Rerun(variant.rerun_needs, sources, max(room, 0), forward, plain, self.outside)
        with real_call():
            outputs, visits = forward(inputs.tensors, weights), current_visits()
        if rerun:
            outputs = rerun.attach(outputs, list(variant.inner_outputs), visits)
        watch_held_gradients(outputs, plan.peak_bytes, plan.budget)
        outputs = watch_inner_outputs(outputs, variant.inner_outputs)
        finish(outputs)
        return variant.signature.restore(outputs)

    def run_plainly(
        self,
        variant: Variant[R],
        inputs: Binding,
        tensors: list[Tensor],
        weights: dict[str, Tensor],
    ) -> Any:
        """The flat outputs of a variant's graph as it was captured, from whole tensors."""
        if variant.is_adopted:
            raise RuntimeError(f"An assembled module has no second derivative. {PLAINLY}")
        return run_plainly(variant.graph, inputs.numbers, tensors, weights)

    def _present_structure(self) -> Structure:
        if self.structure is None or not self.structure.is_current():
            self.check_weights()
            self.structure = Structure(self.model)
        return self.structure

    def _bind(self, variant: Variant[R], demand: Demand, compare: bool) -> Binding | None:
        if variant in demand.diverged:
            return None
        bindings = []
        for call in demand.calls:
            found = variant.bind(call)
            if found is None and compare:
                found = self._admit(variant, call)
            if found is None or not variant.agrees(demand.answers, found.sizes):
                return None
            bindings.append(found)
        return bindings[demand.own]

    def _admit(self, variant: Variant[R], call: CallArguments) -> Binding | None:
        """The inputs for a call that fails only a guard, if the model does the same anyway."""
        found = variant.bind(call, guarded=False)
        if found is None:
            return None
        try:
            with hinting(
                changing=frozenset(self.changing), answers=variant.answers,
                switches_masks=any(read.question.is_of_mask for read in variant.reads),
            ):  # fmt: skip
                exact = self.capture(call)
        except Exception:
            if variant.reads:  # Those answers needn't be this call's.
                return None
            raise
        numbers = Sizes(signature_of(exact).example | found.numbers)  # With those from reads.
        if not computes_the_same(variant.graph, numbers, exact, found.tensors):
            return None
        variant.admitted[found.sizes] = signature_of(exact).surroundings
        return found

    def _put_first(self, variant: Variant[R]) -> Variant[R]:
        """The variant that has gone unused for longest may be forgotten."""
        if variant not in self.variants:
            # One with a layer that has been replaced would keep that layer's weights in memory.
            keeps = variant.structure.keeps_layers_of
            self.variants[:] = [other for other in self.variants if keeps(other.structure)]
        others = [other for other in self.variants if other is not variant]
        self.variants[:] = [variant, *others[: MOST_VARIANTS - 1]]
        if self.plan is None:
            self.plan = variant.runner.plan
        return variant

    def _watch_packing(self, variant: Variant[R], tensors: list[Tensor]) -> None:
        if variant.positions is None:
            variant.positions = position_inputs(self.model, variant.graph)
        if variant.positions and not self._has_told_of_packing:
            self._has_told_of_packing = warn_if_packed([tensors[i] for i in variant.positions])

    def _watch_gradients(self, runner: R, call: CallArguments) -> None:
        plan = runner.plan
        if plan.accumulate or plan.budget is None or not torch.is_grad_enabled():
            return
        leaves = (x for x in flatten(call)[0] if isinstance(x, Tensor) and x.is_leaf)
        room = plan.budget - plan.peak_bytes - sum(x.nbytes for x in leaves if x.grad is not None)
        lacks_room = room < runner.gradient_bytes
        if room < 0 or (lacks_room and any(p.grad is not None for p in self.model.parameters())):
            warnings.warn(
                "Gradients are there during forward, so this step may exceed its budget. Pass "
                "accumulate=True, or call zero_grad() before forward and clear the inputs' .grad.",
                stacklevel=1,
            )
