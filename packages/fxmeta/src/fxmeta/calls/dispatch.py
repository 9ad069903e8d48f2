"""Finds the variant that serves a call, and captures and plans one when none does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, fx, nn

from fxmeta.calls.equivalence import computes_the_same
from fxmeta.calls.guards import model_state
from fxmeta.calls.held_gradients import watch_held_gradients
from fxmeta.calls.plans import StepPlan
from fxmeta.calls.variants import Binding, Demand, Runner, Variant
from fxmeta.graph import CallArguments, TensorSpec, autocast_state, check_model, fetch, is_constant

MOST_VARIANTS = 16
R = TypeVar("R", bound=Runner)


class Dispatcher(Generic[R]):
    """Keeps one variant for each way in which a model is called: mode, autocast, arguments.

    A subclass says how to `capture`, `build` and `call` one.

    Attributes:
        model: The model.
        variants: The variants, the last used first.
        plan: The plan of the first variant, which is the example's.
    """

    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        self.model = model
        self.variants: list[Variant[R]] = []
        self.plan: StepPlan | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy plans again when it is first called."""
        vars(self).update(state, variants=[], plan=None)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("variants", "plan")}

    def capture(self, call: CallArguments) -> fx.GraphModule:
        """Capture the model for a call, whose tensors may be on `meta`."""
        signature = self.variants[0].signature
        shapes = (spec.shape for spec in signature.inputs if isinstance(spec, TensorSpec))
        raise ValueError(
            "This module was assembled from one graph, which doesn't cover this call: its "
            "arguments, sizes, mode or settings differ. The graph takes whole batches of up to "
            f"{', '.join(str(list(shape)) for shape in shapes)}. Use fit or parallelize to plan "
            "other calls as they come."
        )

    def build(self, graph: fx.GraphModule, ragged: frozenset[str]) -> R:
        """Plan a captured graph, in which the `ragged` symbols may differ between ranks."""
        raise NotImplementedError

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward by its plan."""
        raise NotImplementedError

    def state(self) -> Hashable:
        """All but the arguments that decides which graph the model gives."""
        casts = autocast_state("cpu"), autocast_state("cuda")
        return model_state(self.model), casts, torch.is_grad_enabled()

    def lookup(self, demand: Demand) -> tuple[Variant[R], Binding]:
        """The variant for a demand, planned now if there is none, and this rank's inputs."""
        state = self.state()
        current = [variant for variant in self.variants if variant.state == state]
        # Guards alone settle nearly every call. Only then are graphs compared, which captures.
        for compare in (False, True):
            for variant in current:
                suits = demand.accepts_graph(variant) and demand.accepts_plan(variant)
                if suits and (found := self._bind(variant, demand, compare)):
                    return self._put_first(variant), found

        variant = Variant(state, self.capture_widely(demand.example()))
        if demand.accepts_graph(variant) and (found := self._bind(variant, demand, compare=True)):
            variant.runner = self.build(variant.graph, demand.ragged_symbols(variant.signature))
            if demand.accepts_plan(variant):
                return self._put_first(variant), found
        demand.refuse(variant)

    def adopt(self, runner: R) -> None:
        """Serve the model's present state with a graph that is planned already."""
        variant: Variant[R] = Variant(self.state(), runner.graph)
        variant.runner = runner
        self._put_first(variant)

    def capture_widely(self, call: CallArguments) -> fx.GraphModule:
        """A graph for the call that, if it can, also serves sizes up to the example's."""
        if self.variants:
            widest = max(self.variants, key=lambda v: sum(v.signature.example.values()))
            try:
                graph = self.capture(widest.signature.covering(*call))
            except Exception:  # The sizes are made up. A real fault shows again below.
                return self.capture(call)
            if Variant(None, graph).bind(call):
                return graph
        return self.capture(call)

    def run(self, variant: Variant[R], forward: Callable[[dict[str, Tensor]], Any]) -> Any:
        """Call `forward` with the model's present weights, and nest its flat outputs.

        Warns of gradients that the plan has no room for.
        """
        runner = variant.runner
        self._watch_gradients(runner)
        outputs = forward({
            name: fetch(runner.graph if is_constant(name) else self.model, name)
            for name in runner.weight_names
        })  # fmt: skip
        watch_held_gradients(outputs, runner.plan.peak_bytes, runner.plan.budget)
        return variant.signature.restore(outputs)

    def _bind(self, variant: Variant[R], demand: Demand, compare: bool) -> Binding | None:
        bindings = []
        for call in demand.calls:
            found = variant.bind(call)
            if found is None and compare:
                found = self._admit(variant, call)
            if found is None:
                return None
            bindings.append(found)
        return bindings[demand.own]

    def _admit(self, variant: Variant[R], call: CallArguments) -> Binding | None:
        """The inputs for a call that fails only a guard, if the model does the same anyway."""
        found = variant.bind(call, guarded=False)
        if found and computes_the_same(
            variant.graph, found.sizes, self.capture(call), found.tensors
        ):
            variant.admitted.add(found.sizes)
            return found
        return None

    def _put_first(self, variant: Variant[R]) -> Variant[R]:
        """The variant that has gone unused for longest may be forgotten."""
        others = [other for other in self.variants if other is not variant]
        self.variants[:] = [variant, *others[: MOST_VARIANTS - 1]]
        if self.plan is None:
            self.plan = variant.runner.plan
        return variant

    def _watch_gradients(self, runner: R) -> None:
        plan = runner.plan
        if plan.accumulate or plan.budget is None or not torch.is_grad_enabled():
            return
        lacks_room = plan.peak_bytes + runner.gradient_bytes > plan.budget
        if lacks_room and any(p.grad is not None for p in self.model.parameters()):
            warnings.warn(
                "Gradients are there during forward, so this step may exceed its budget. Pass "
                "accumulate=True, or call zero_grad() before forward.",
                stacklevel=1,
            )
