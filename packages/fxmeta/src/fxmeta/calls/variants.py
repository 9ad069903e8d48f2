"""A variant is one planned graph of a model. This says which calls it serves."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

from torch import Tensor, fx

from fxmeta.calls.plans import StepPlan
from fxmeta.graph import CallArguments, Signature, SignatureError, Sizes, signature_of


class Runner(Protocol):
    """A planned graph that is ready to run."""

    @property
    def plan(self) -> StepPlan:
        """Its predictions."""

    @property
    def graph(self) -> fx.GraphModule:
        """The graph that runs, which holds the constants."""

    @property
    def weight_names(self) -> Iterable[str]:
        """The parameters, buffers and constants that it reads."""

    @property
    def gradient_bytes(self) -> int:
        """What the weights' gradients take on this device."""


R = TypeVar("R", bound=Runner)


class Binding(NamedTuple):
    """A graph's inputs for one call."""

    sizes: Sizes
    tensors: list[Tensor]


@dataclass(eq=False)
class Variant(Generic[R]):
    """One way of calling a model, with its graph and plan.

    Attributes:
        state: The model's mode and settings, autocast and grad mode, when it was captured.
        graph: The graph as captured.
        admitted: Sizes that fail a guard, at which the graph was found to be right anyway.
        runner: What runs it, once it is planned.
    """

    state: Hashable
    graph: fx.GraphModule
    admitted: set[Sizes] = field(default_factory=set)
    runner: R = field(init=False, repr=False)

    @property
    def signature(self) -> Signature:
        """The calls that the graph was captured for."""
        return signature_of(self.graph)

    def bind(self, call: CallArguments, guarded: bool = True) -> Binding | None:
        """The graph's inputs, if it covers the call and was planned for one at least as large."""
        signature = self.signature
        try:
            sizes, tensors = signature.bind(*call)
        except SignatureError:
            try:
                sizes, tensors = replace(signature, guards=()).bind(*call)
            except SignatureError:
                return None
            if guarded and sizes not in self.admitted:
                return None
        if any(sizes[name] > signature.example[name] for name in signature.shape_symbols):
            return None
        return Binding(sizes, tensors)


class Demand:
    """What a variant has to serve in one step. Unless ranks' batches differ, that is one call.

    Attributes:
        calls: The calls that its graph must be right for, in the same order on every rank.
        own: Which of them is this rank's.
    """

    def __init__(self, calls: Sequence[CallArguments], own: int = 0) -> None:
        self.calls, self.own = calls, own

    def example(self) -> CallArguments:
        """The call to capture a new variant for."""
        return self.calls[self.own]

    def accepts_graph(self, variant: Variant[Any]) -> bool:
        """Whether the graph suits, beyond being right for each call."""
        return True

    def accepts_plan(self, variant: Variant[Any]) -> bool:
        """Whether its plan suits too."""
        return True

    def ragged_symbols(self, signature: Signature) -> frozenset[str]:
        """The graph's symbols whose values differ between the calls."""
        return frozenset()

    def refuse(self, variant: Variant[Any]) -> NoReturn:
        """Say why even a variant that was made for this demand doesn't serve it."""
        variant.signature.bind(*self.example())
        raise SignatureError("the graph doesn't cover the call that it was captured for")
