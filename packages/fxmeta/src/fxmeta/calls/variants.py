"""A variant is one planned graph of a model. This says which calls it serves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta.calls.backward_again import RerunNeeds
from fxmeta.calls.inner_outputs import inner_outputs
from fxmeta.calls.plans import StepPlan
from fxmeta.graph import (
    Answers,
    CallArguments,
    Diverged,
    Read,
    Signature,
    SignatureError,
    Sizes,
    autocast_state,
    flatten,
    layers,
    leaf_names,
    normalize_call,
    reads_of,
    signature_of,
)
from fxmeta.state import Change, Reading, Structure, Surroundings
from fxmeta.tracing import Opaque


class Runner(Protocol):
    """A planned graph that is ready to run."""

    @property
    def plan(self) -> StepPlan:
        """Its predictions."""

    @property
    def graph(self) -> fx.GraphModule:
        """The graph that gives the outputs, which holds the constants."""

    @property
    def graphs(self) -> Sequence[fx.GraphModule]:
        """All graphs that run: several if there are micro-batches."""

    @property
    def weight_names(self) -> Iterable[str]:
        """The parameters, buffers and constants that it reads."""

    @property
    def trained_names(self) -> Iterable[str]:
        """Those of them that may get a gradient."""

    @property
    def gradient_bytes(self) -> int:
        """What the weights' gradients take on this device."""


R = TypeVar("R", bound=Runner)


class Binding(NamedTuple):
    """A graph's inputs for one call: from its arguments, and from the model's Python objects."""

    sizes: Sizes
    tensors: list[Tensor]
    reading: Reading

    @property
    def numbers(self) -> Sizes:
        """The graph's first input."""
        return Sizes(self.sizes | self.reading.numbers)


def present_modes(model: nn.Module) -> dict[str, Any]:
    """The switches that decide which graph a model gives, though its code needn't read them."""
    return {
        "training mode": model.training,
        "grad mode": torch.is_grad_enabled(),
        "autocast on the CPU": autocast_state("cpu"),
        "autocast on CUDA": autocast_state("cuda"),
        "the default dtype": torch.get_default_dtype(),
        "attention's backends": _torch.attention_backends(),
    }


@dataclass(eq=False)
class Variant(Generic[R]):
    """One way of calling a model, with its graph and plan.

    Attributes:
        modes: The `present_modes` when it was captured.
        structure: The latest snapshot of the model that it is known to suit.
        graph: The graph as captured.
        admitted: Sizes that fail a guard, at which the graph was found to be right anyway, with
            what forward read there.
        positions: Its `position_inputs`, once it has run.
        is_adopted: It came with its plan, so `graph` is what the passes have made of it.
        is_stale: Its runner no longer suits the budget, and is replaced at the next call.
        runner: What runs it, once it is planned. Variants with the same graph share one.
    """

    modes: dict[str, Any]
    structure: Structure
    graph: fx.GraphModule
    admitted: dict[Sizes, Surroundings] = field(default_factory=dict)
    positions: list[int] | None = None
    is_adopted: bool = False
    is_stale: bool = False
    runner: R = field(init=False, repr=False)

    @property
    def is_planned(self) -> bool:
        """Whether it has a runner that may be used."""
        return "runner" in vars(self) and not self.is_stale

    @cached_property
    def inner_outputs(self) -> dict[int, str | None]:
        """Where each output is made, if others are computed from it."""
        return inner_outputs(self.graph)

    @cached_property
    def rerun_needs(self) -> RerunNeeds:
        """What backward needs to run it again."""
        return RerunNeeds.of(self.graph, self.runner.trained_names)

    @cached_property
    def reads(self) -> list[Read]:
        """The values that its graph checks."""
        return reads_of(self.graph)

    @cached_property
    def may_diverge(self) -> bool:
        """Whether a call can turn out to need another variant."""
        ops = (op for node in self.graph.graph.nodes for op in layers(node.target))
        return bool(self.reads) or any(isinstance(op, Opaque) and op.path for op in ops)

    @property
    def answers(self) -> Answers:
        """What its reads found at capture."""
        return {read.question: read.answer for read in self.reads}

    def agrees(self, answers: Answers, sizes: Sizes) -> bool:
        """Whether its reads pass, as far as a call's answers are known."""
        sizes = Sizes(sizes)
        try:
            for read in takewhile(lambda read: read.question in answers, self.reads):
                read.check(sizes, answers[read.question])
        except Diverged:
            return False
        return True

    def changes(self, modes: dict[str, Any], structure: Structure) -> list[Change]:
        """How the model now differs from the one that was captured."""
        if modes != self.modes:
            return [Change(n, old, modes[n]) for n, old in self.modes.items() if old != modes[n]]
        if structure is not self.structure:
            before = self.structure
            if name := before.changed_layer(structure) or before.changed_weight(structure):
                return [Change(name)]
            self.structure = structure
        return self.signature.surroundings.changes()

    def changed_numbers(self, call: CallArguments) -> list[Change]:
        """The numbers, among the arguments or on a schedule, that keep it from serving a call."""
        signature = self.signature
        leaves, structure = flatten(normalize_call(*call))
        if structure != signature.structure:
            return []
        found = map(Change, signature.names, signature.inputs, leaves)
        changed = [change for change in found if change.is_of_number and change.old != change.new]
        with suppress(SignatureError):
            changed += signature.surroundings.misleading(signature.bind(*call)[0], call)
        return changed

    def shares_plan_with(self, other: Variant[Any]) -> bool:
        """Whether one runner serves both."""
        ours, theirs = self.signature.surroundings, other.signature.surroundings
        return ours.is_reusable and (ours.digest, self.modes) == (theirs.digest, other.modes)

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
            there = self.admitted.get(sizes)
            if guarded and (not there or there.changes() or not there.read(sizes, call)):
                return None
        if any(sizes[name] > signature.example[name] for name in signature.shape_symbols):
            return None
        reading = signature.surroundings.read(sizes, call)
        return Binding(sizes, tensors, reading) if reading else None


class Demand:
    """What a variant has to serve in one step. Unless ranks' batches differ, that is one call.

    Attributes:
        calls: The calls that its graph must be right for, in the same order on every rank.
        own: Which of them is this rank's.
        answers: What its values are known to give at the model's reads.
        diverged: The variants that it has turned out not to suit.
        switches_masks: Whether a new variant may rely on a mask that is all ones.
    """

    def __init__(self, calls: Sequence[CallArguments], own: int = 0) -> None:
        self.calls, self.own = calls, own
        self.answers: Answers = {}
        self.diverged: list[Variant[Any]] = []
        self.switches_masks = True

    def values(self) -> tuple[dict[str, Tensor], dict[str, int | None]]:
        """This rank's tensors by name, and the batch dimension of those that lack others' rows."""
        leaves, structure = flatten(normalize_call(*self.calls[self.own]))
        named = zip(leaf_names(structure), leaves, strict=True)
        return {name: leaf for name, leaf in named if isinstance(leaf, Tensor)}, {}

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
