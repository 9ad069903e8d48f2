"""Finds the graph that serves a call, and captures and plans one when none does."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxmeta.calls.equivalence import computes_the_same
from fxmeta.calls.guards import model_state
from fxmeta.graph import (
    Signature,
    SignatureError,
    Sizes,
    autocast_state,
    check_model,
    fetch,
    is_constant,
)

MOST_VARIANTS = 16


@dataclass(eq=False)
class Entry:
    """One variant, and the calls that it serves.

    Attributes:
        state: The model's mode and settings, autocast and grad mode, when it was captured.
        graph: The graph as captured.
        variant: What `build` made of the graph.
        admitted: Sizes that fail a guard, at which the graph was found to be right anyway.
    """

    state: Hashable
    graph: fx.GraphModule
    variant: Any
    admitted: set[Sizes] = field(default_factory=set)

    @property
    def signature(self) -> Signature:
        """The calls that the graph was captured for."""
        return self.graph.meta["signature"]  # type: ignore[no-any-return]

    def bind(self, args: Any, kwargs: Any, guarded: bool = True) -> Match | None:
        """The graph's inputs, if it covers the call and was planned for one at least as large."""
        signature = self.signature
        try:
            sizes, tensors = signature.bind(args, kwargs)
        except SignatureError:
            try:
                sizes, tensors = replace(signature, guards=()).bind(args, kwargs)
            except SignatureError:
                return None
            if guarded and sizes not in self.admitted:
                return None
        if any(sizes[name] > signature.example[name] for name in signature.shape_symbols):
            return None
        return Match(self, sizes, tensors)


@dataclass(frozen=True)
class Match:
    """A variant, and its inputs for one call."""

    entry: Entry
    sizes: Sizes
    tensors: list[Tensor]


class Dispatcher:
    """Keeps one *variant* for each way in which a model is called: mode, autocast, arguments.

    A subclass says how to `capture`, `build` and `execute` one.

    Attributes:
        model: The model.
        entries: The variants, the last used first.
        plan: The plan of the first variant, which is the example's.
    """

    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        self.model = model
        self.entries: list[Entry] = []
        self.plan: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy plans again when it is first called."""
        return vars(self) | {"entries": [], "plan": None}

    def capture(self, args: Any, kwargs: Any) -> fx.GraphModule:
        """Capture the original for a call, whose tensors may be on `meta`."""
        raise NotImplementedError

    def build(self, graph: fx.GraphModule) -> Any:
        """Plan for a graph. The result is the variant, and has a `plan`."""
        raise NotImplementedError

    def execute(self, variant: Any, sizes: Sizes, tensors: list[Tensor]) -> Any:
        """Run a variant, and return the graph's flat outputs."""
        raise NotImplementedError

    def state(self) -> Hashable:
        """All but the arguments that decides which graph the model gives."""
        casts = autocast_state("cpu"), autocast_state("cuda")
        return model_state(self.model), casts, torch.is_grad_enabled()

    def weights(self, graph: fx.GraphModule, names: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that a graph reads, as the model has them now."""
        return {name: fetch(graph if is_constant(name) else self.model, name) for name in names}

    def watch_gradients(self, peak_with_gradients: int, budget: int | None) -> None:
        """Warn if gradients are there during a forward that wasn't planned for them."""
        at_risk = budget is not None and peak_with_gradients > budget and torch.is_grad_enabled()
        if at_risk and any(parameter.grad is not None for parameter in self.model.parameters()):
            warnings.warn(
                "Gradients are there during forward, so this step may exceed its budget. Pass "
                "accumulate=True, or call zero_grad() before forward.",
                stacklevel=1,
            )

    def find(self, args: Any, kwargs: Any) -> Match | None:
        """The variant that serves a call, if there is one."""
        state = self.state()
        for entry in self.entries:
            if entry.state == state and (match := entry.bind(args, kwargs)):
                self.used(entry)
                return match
        return None

    def used(self, entry: Entry) -> Entry:
        """Put a variant first. The one that has gone unused for longest may be forgotten."""
        others = [other for other in self.entries if other is not entry]
        self.entries[:] = [entry, *others[: MOST_VARIANTS - 1]]
        if self.plan is None:
            self.plan = entry.variant.plan
        return entry

    def create(self, args: Any, kwargs: Any) -> Match:
        """Make a variant serve a call that `find` has none for."""
        return self.admit(args, kwargs) or self.add(self.capture_widely(args, kwargs), args, kwargs)

    def admit(self, args: Any, kwargs: Any) -> Match | None:
        """A variant that only a guard kept from the call, if the model does the same anyway."""
        state = self.state()
        for entry in self.entries:
            if entry.state == state and (match := self.covers(entry, args, kwargs)):
                return match
        return None

    def covers(self, entry: Entry, args: Any, kwargs: Any) -> Match | None:
        """A variant's inputs for a call, if its graph is right for it, guards or no guards."""
        if match := entry.bind(args, kwargs):
            return match
        if match := entry.bind(args, kwargs, guarded=False):
            exact = self.capture(args, kwargs)
            if computes_the_same(entry.graph, match.sizes, exact, match.tensors):
                entry.admitted.add(match.sizes)
                return match
        return None

    def capture_widely(self, args: Any, kwargs: Any) -> fx.GraphModule:
        """A graph for the call that, if it can, also serves sizes up to the example's."""
        if self.entries:
            widest = max(self.entries, key=lambda e: sum(e.signature.example.values()))
            try:
                graph = self.capture(*widest.signature.covering(args, kwargs))
            except Exception:  # The sizes are made up. A real fault shows again below.
                return self.capture(args, kwargs)
            if Entry(None, graph, None).bind(args, kwargs):
                return graph
        return self.capture(args, kwargs)

    def add(self, graph: fx.GraphModule, args: Any, kwargs: Any) -> Match:
        """Build the variant for a graph that covers the call."""
        entry = self.adopt(graph, self.build(graph))
        return Match(entry, *entry.signature.bind(args, kwargs))

    def adopt(self, graph: fx.GraphModule, variant: Any) -> Entry:
        """Serve the model's present state with a variant that is built already."""
        return self.used(Entry(self.state(), graph, variant))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward by its plan."""
        match = self.find(args, kwargs) or self.create(args, kwargs)
        outputs = self.execute(match.entry.variant, match.sizes, match.tensors)
        return match.entry.signature.restore(outputs)
