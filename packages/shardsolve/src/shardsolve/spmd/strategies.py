"""The ways to run one op on a mesh, derived from its factors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from fxmeta import Dim
from shardsolve.spmd.layouts import (
    Layout,
    Mesh,
    P,
    Placement,
    R,
    Split,
    V,
    Whole,
    chunks,
    is_valid,
    quotient,
    times,
)
from shardsolve.spmd.lowering import lower
from shardsolve.spmd.operation import Factors, LocalCall, Operation, Place
from shardsolve.spmd.partition import FactorCuts, Partition


@dataclass(frozen=True)
class Slice:
    """A part of an op's factor to cut: the factor is seen as `[outer, n, inner]`, and `n` is cut.

    Attributes:
        factor: The factor's name in the op's rule.
        outer: The size of what lies outside `n`, as a batch does in a product of batch and length.
        inner: The size of what lies inside it, as a head's features do in a product of heads.
        partner: A second factor that the axis cuts, as experts are beside their tokens. The op then
            exchanges its pieces between the ranks.
    """

    factor: str
    outer: Dim = 1
    inner: Dim = 1
    partner: str = ""

    @property
    def alone(self) -> Slice:
        """The same without its partner."""
        return replace(self, partner="") if self.partner else self

    def size(self, factors: Factors) -> Dim:
        """The size `n` that is cut."""
        return Split(0, self.outer, self.inner).factor([factors.sizes[self.factor]])

    def __str__(self) -> str:
        plain = self.outer == self.inner == 1
        text = f"/{self.factor}" if plain else f"/{self.factor}({self.outer}|{self.inner})"
        return f"{text}+{self.partner}" if self.partner else text


# What an op does on one axis: cut a factor; or run whole, on values that are all replicated, all
# shared, or partial sums.
Choice = Slice | Whole


@dataclass(frozen=True, eq=False)
class Strategy:
    """One way to run an op: a choice for each axis, and the layouts that follow.

    Attributes:
        operation: The op and its arguments.
        choices: What the op does on each axis: it cuts a `Slice`, or runs on `Whole` tensors.
        inputs: The layout that each tensor argument must have; `None` if any will do.
        outputs: The layouts of its results.
    """

    operation: Operation
    factors: Factors | None
    choices: tuple[Choice, ...]
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]

    def __str__(self) -> str:
        return " ".join(map(str, self.choices))

    @cached_property
    def part(self) -> Partition:
        """How each factor is cut."""
        found, axes = [], _axes_by_slice(self.choices)
        for name, size in self.factors.sizes.items() if self.factors else ():
            assert self.factors
            slices = [piece for piece in axes if piece.factor == name]
            cuts = tuple((piece.size(self.factors), axes[piece]) for piece in slices)
            found.append(FactorCuts(name, size, cuts, next(iter(slices)).inner if slices else 1))
        results = tuple(zip(self.operation.results, self.outputs, strict=True))
        return Partition(tuple(found), results, next(iter(_paired_axes(self.choices)), None))

    @cached_property
    def calls(self) -> list[LocalCall]:
        """What a rank runs."""
        return lower(self.operation, self.factors, self.part)


def _axes_by_slice(choices: tuple[Choice, ...]) -> dict[Slice, tuple[int, ...]]:
    axes: dict[Slice, tuple[int, ...]] = {}
    for axis, choice in enumerate(choices):
        for piece in _slices_in(choice):
            axes[piece] = (*axes.get(piece, ()), axis)
    return axes


def _slices_in(choice: Choice) -> tuple[Slice, ...]:
    if not isinstance(choice, Slice):
        return ()
    return (choice.alone, Slice(choice.partner)) if choice.partner else (choice,)


def _paired_axes(choices: tuple[Choice, ...]) -> list[int]:
    return [axis for axis, c in enumerate(choices) if isinstance(c, Slice) and c.partner]


def with_pairs(slices: Iterable[Slice], factors: Factors | None) -> list[Slice]:
    """The slices that an op can take: these, and each with the partner that its rule allows."""
    pairing, slices = factors and factors.pairing, list(slices)
    if not (factors and pairing):
        return slices
    own = [piece for piece in slices if pairing.is_partner_free or piece.factor != pairing.partner]
    paired = (replace(s, partner=pairing.partner) for s in slices if s.factor == pairing.factor)
    return [*own, *paired] if pairing.partner in factors.sizes else own


def split_of(piece: Slice, place: Place) -> Split:
    """The cut that a slice of a factor makes in a tensor that has the factor at `place`."""
    return Split(place.dim, times(place.outer, piece.outer), times(piece.inner, place.inner))


def slice_of(split: Split, places: dict[str, Place], factors: Factors) -> Slice | None:
    """The part of an op's factor that a cut of one of its tensors is, if it is one."""
    for name, place in places.items():
        if place.dim == split.dim:
            outer, inner = quotient(split.outer, place.outer), quotient(split.inner, place.inner)
            if name in factors.indivisible and (outer, inner) != (1, 1):
                continue
            # A rule's own function gets one unbroken range of a factor.
            if (
                outer is not None
                and inner is not None
                and (outer == 1 or factors.any_part or name not in factors.local_for)
            ):
                return Slice(name, outer, inner)
    return None


def list_strategies(
    operation: Operation, factors: Factors | None, slices: Iterable[Slice], mesh: Mesh, shared: bool
) -> list[Strategy]:
    """Every valid mix of choices over the axes; running whole comes first."""
    choices: list[Choice] = [R]
    if factors:
        if shared and any(spec.requires_grad for spec in operation.specs):
            choices.append(V)
        is_real = all(spec.dtype.is_floating_point for spec in operation.specs)
        if factors.linear and is_real:
            choices.append(P)
    slices = with_pairs(slices, factors)
    per_axis = [choices + _coarsest(slices, factors, n) if n > 1 else [R] for n in mesh]
    mixes = (build(operation, factors, mix, mesh) for mix in itertools.product(*per_axis))
    return [strategy for strategy in mixes if strategy]


def _coarsest(slices: list[Slice], factors: Factors | None, parts: int) -> list[Choice]:
    """Where whole heads divide evenly, a cut by features is the same cut, and is left out."""

    def repeats(fine: Slice, coarse: Slice) -> bool:
        assert factors
        n, finer = coarse.size(factors), quotient(coarse.inner, fine.inner)
        same_start = replace(fine, inner=coarse.inner) == coarse and fine != coarse
        return same_start and finer is not None and isinstance(n, int) and n % parts == 0

    return [s for s in slices if not any(repeats(s, other) for other in slices)]


def build(
    operation: Operation, factors: Factors | None, choices: tuple[Choice, ...], mesh: Mesh
) -> Strategy | None:
    """The strategy for these choices, unless they conflict or leave a rank with no weights."""
    if factors is None:
        whole = (R,) * len(mesh)
        return Strategy(
            operation,
            None,
            choices,
            (whole,) * len(operation.operands),
            (whole,) * len(operation.specs),
        )
    slices, paired = _axes_by_slice(choices), _paired_axes(choices)
    if len(paired) > 1:  # A collective runs along one axis.
        return None
    for piece, axes in slices.items():
        n = piece.size(factors)
        for axis in axes:
            n = chunks(n, mesh[axis])[-1] if isinstance(n, int) else n
        several = any(s.factor == piece.factor and s != piece for s in slices)
        several |= len(axes) > 1 and any(choices[axis].factor == piece.factor for axis in paired)  # type: ignore[union-attr]
        if n == 0 or (several and piece.factor in factors.local_for):
            return None

    def given(index: int, choice: Choice) -> Placement:
        if isinstance(choice, Slice):
            for piece in _slices_in(choice):
                if place := factors.inputs[index].get(piece.factor):
                    return split_of(piece, place)
            summed = choice.factor not in factors.outputs[0]
            choice = P if summed and index in factors.added else V
        elif choice is P:
            choice = P if index in factors.linear else V
        return R if choice is V and not operation.operands[index].spec.requires_grad else choice

    def made(index: int, choice: Choice) -> Placement:
        if index in factors.copies:
            return given(factors.copies[index], choice)
        if isinstance(choice, Slice):
            if place := factors.outputs[index].get(choice.factor):
                return split_of(choice, place)
            return R if choice.factor in factors.joined else P
        return R if choice is V and not operation.specs[index].requires_grad else choice

    inputs = [tuple(given(i, c) for c in choices) for i in range(len(operation.operands))]
    outputs = [tuple(made(i, c) for c in choices) for i in range(len(operation.specs))]
    shapes = [*(x.sizes for x in operation.operands), *operation.results]
    if not all(map(is_valid, [*inputs, *outputs], shapes)):
        return None
    read = tuple(None if i in factors.unread else layout for i, layout in enumerate(inputs))
    return Strategy(operation, factors, choices, read, tuple(outputs))
