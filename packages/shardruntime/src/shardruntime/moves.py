"""Carries tensors along their routes from one layout to another.

Tensors whose routes have the same collectives may travel together, in one buffer.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fxmeta.sizes import Dim, symbols_in
from shardsolve.cluster import COLLECTIVES
from shardsolve.frames import Cut, Frame, Wait
from shardsolve.layouts import Layout, Split, precedes, split_axes
from shardsolve.routes import Route

# Yields whenever a collective is in flight, and returns the results.
Journey = Generator[None, None, list[Tensor]]


class Pieces(NamedTuple):
    """One dimension as `[outer, n, inner]` in one call, and the sizes into which `n` is cut."""

    dim: int
    outer: int
    sizes: list[int]
    inner: int

    def of(self, whole: Tensor) -> Sequence[Tensor]:
        """Views of each rank's piece."""
        factors = whole.unflatten(self.dim, (self.outer, sum(self.sizes), self.inner))
        return factors.split(self.sizes, self.dim + 1)

    def shape(self, shape: Sequence[int], n: int) -> list[int]:
        """A shape in which the dimension holds `n` of the cut factor."""
        return [*shape[: self.dim], self.outer * n * self.inner, *shape[self.dim + 1 :]]

    def are_rows(self, shape: Sequence[int]) -> bool:
        """Whether the pieces are equal, and lie one after another."""
        return self.outer * math.prod(shape[: self.dim]) == 1 and len(set(self.sizes)) == 1


@dataclass(frozen=True)
class Cutting:
    """A `Split` by some axes, with the other cuts of its dimension before and after it."""

    split: Split
    cut: Cut
    before: tuple[Cut, ...]
    after: tuple[Cut, ...]

    @classmethod
    def of(cls, layout: Layout, axis: int, sizes: Sequence[Dim]) -> Cutting | None:
        """The cut that an axis makes, if it makes one."""
        split = layout[axis]
        if not isinstance(split, Split):
            return None
        cuts = {s: (s.factor(sizes), axes) for s, axes in split_axes(layout).items()}
        own = cuts.pop(split)
        before = tuple(cut for s, cut in cuts.items() if precedes(s, split, sizes))
        after = tuple(cut for s, cut in cuts.items() if precedes(split, s, sizes))
        return cls(split, own, before, after)

    def pieces(self, frame: Frame) -> Pieces:
        """The cut at this call's sizes."""
        outer = frame.local(self.split.outer, self.before)
        inner = frame.local(self.split.inner, self.after)
        return Pieces(self.split.dim, outer, frame.pieces(*self.cut)[1], inner)


@dataclass(frozen=True)
class Leg:
    """A move, with the cut that it undoes and the cut that it makes."""

    kind: str
    axis: int
    old: Cutting | None
    new: Cutting | None


@dataclass(frozen=True)
class Trip:
    """A route with its geometry worked out, so that a step only puts in the sizes."""

    legs: tuple[Leg, ...]
    route: Route = field(compare=False, repr=False)

    @classmethod
    def of(cls, route: Route, sizes: Sequence[Dim]) -> Trip:
        """The trip of a tensor with these symbolic sizes."""
        legs = (
            Leg(m.kind, m.axis, *(Cutting.of(x, m.axis, sizes) for x in (m.before, m.after)))
            for m in route.moves
        )
        return cls(tuple(legs), route)

    @property
    def collectives(self) -> tuple[tuple[str, int], ...]:
        """Each collective, with its axis."""
        return tuple((leg.kind, leg.axis) for leg in self.legs if leg.kind in COLLECTIVES)

    def staging_bytes(self, sizes: Sequence[Dim], frame: Frame) -> int:
        """What a smaller call may need beyond this one: equal rows travel with no copy."""
        steps = (
            s for s in zip(self.legs, self.route.moves, strict=True) if s[0].kind in COLLECTIVES
        )
        needs = [0]
        for (leg, move), message in zip(steps, self.route.messages, strict=True):
            cuts, shape = [c for c in (leg.old, leg.new) if c], frame.shape(sizes, move.before)
            may_vary = bool(symbols_in(cutting.cut[0] for cutting in cuts))
            if may_vary and any(cutting.pieces(frame).are_rows(shape) for cutting in cuts):
                needs.append(message.nbytes)
        return max(needs)


def finish(journey: Journey) -> list[Tensor]:
    """Run a journey to its end."""
    try:
        while True:
            next(journey)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class _Abandoned(Exception):
    pass


def abandon(journey: Journey) -> None:
    """Wait for a journey's collective, whose buffers must outlive it, and start no other."""
    with suppress(_Abandoned, RuntimeError), torch.no_grad():
        journey.throw(_Abandoned())


def _in_flight(wait: Wait) -> Generator[None]:
    try:
        yield
    except _Abandoned:
        wait()
        raise
    wait()


def travel(tensors: list[Tensor], trips: Sequence[Trip], frame: Frame, view: bool) -> Journey:
    """Convert tensors of one dtype. The list is overwritten, so that each input is freed early.

    With `view`, a slice may be a view. Otherwise it is copied, so that the whole can be freed.
    """
    ahead = [list(trip.legs) for trip in trips]
    is_own = False
    for kind, axis in trips[0].collectives:
        for i, legs in enumerate(ahead):
            tensors[i] = _move_locally(tensors[i], legs, frame, view=True)
        legs = [remaining.pop(0) for remaining in ahead]
        if kind == "all_reduce":
            yield from _all_reduce(tensors, axis, frame, is_own)
        else:
            yield from _redistribute(tensors, legs, frame)
        is_own = True
    for i, legs in enumerate(ahead):
        tensors[i] = _move_locally(tensors[i], legs, frame, view and not is_own)
    return tensors


def _move_locally(x: Tensor, legs: list[Leg], frame: Frame, view: bool) -> Tensor:
    """Take the legs up to the next collective off the list, and run them."""
    is_view = False
    while legs and legs[0].kind not in COLLECTIVES:
        leg = legs.pop(0)
        position, is_view = frame.coordinate[leg.axis], False
        if leg.new is not None:
            cut = leg.new.pieces(frame)
            piece, size = cut.of(x)[position], cut.sizes[position]
            while legs and legs[0].kind == "slice" and _is_finer(legs[0], leg):
                finer = legs.pop(0)
                assert finer.new is not None
                sizes, position = finer.new.pieces(frame).sizes, frame.coordinate[finer.axis]
                piece, size = piece.split(sizes, cut.dim + 1)[position], sizes[position]
            if cut.outer > 1:
                piece = piece.clone(memory_format=torch.contiguous_format)
            x, is_view = piece.reshape(cut.shape(x.shape, size)), cut.outer <= 1
        elif leg.old is not None:
            cut = leg.old.pieces(frame)
            padded = x.new_zeros(cut.shape(x.shape, sum(cut.sizes)))
            place = cut.of(padded)[position]
            place.copy_(x.reshape(place.shape))
            x = padded
        else:
            x = x.clone() if position == 0 else torch.zeros_like(x)
    return x.clone() if is_view and not view else x


def _is_finer(leg: Leg, last: Leg) -> bool:
    return leg.new is not None and last.new is not None and leg.new.split == last.new.split


def _all_reduce(tensors: list[Tensor], axis: int, frame: Frame, is_own: bool) -> Generator[None]:
    shapes = [x.shape for x in tensors]
    if len(tensors) > 1:
        flat = torch.cat([x.reshape(-1) for x in tensors])
        parts = flat.split([shape.numel() for shape in shapes])
        tensors[:] = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    elif is_own and tensors[0].is_contiguous():
        flat = tensors[0]
    else:
        # Autograd may have handed the same gradient to another node too.
        flat = tensors[0] = tensors[0].clone(memory_format=torch.contiguous_format)
    yield from _in_flight(frame.transport.all_reduce(flat, axis))


class _Parcel(NamedTuple):
    """One tensor's part in a collective. `width` is its room in each rank's row of the buffer."""

    old: Pieces | None
    new: Pieces | None
    shape: list[int]
    width: int

    @classmethod
    def of(cls, x: Tensor, leg: Leg, frame: Frame) -> _Parcel:
        old, new = (cutting.pieces(frame) if cutting else None for cutting in (leg.old, leg.new))
        shape = widest = list(x.shape)
        if old:
            shape, widest = old.shape(shape, sum(old.sizes)), old.shape(widest, max(old.sizes))
        if new:
            mine = new.sizes[frame.coordinate[leg.axis]]
            shape, widest = new.shape(shape, mine), new.shape(widest, max(new.sizes))
        return cls(old, new, shape, math.prod(widest))


def _redistribute(tensors: list[Tensor], legs: list[Leg], frame: Frame) -> Generator[None]:
    """An all-gather, reduce-scatter or all-to-all, over a buffer with one row for each rank."""
    kind, axis, transport = legs[0].kind, legs[0].axis, frame.transport
    ranks, position = frame.mesh[axis], frame.coordinate[axis]
    parcels = [_Parcel.of(x, leg, frame) for x, leg in zip(tensors, legs, strict=True)]
    widths, only = [parcel.width for parcel in parcels], parcels[0] if len(legs) == 1 else None
    received = tensors[0].new_empty((ranks, sum(widths)) if legs[0].old else (sum(widths),))
    if kind == "all_gather":
        sent = received[position]
        _pack(tensors, parcels, sent.unsqueeze(0))
    elif only and only.new and only.new.are_rows(tensors[0].shape) and _is_even(only.old):
        sent = tensors[0].contiguous().view(ranks, only.width)
    else:
        sent = received.new_empty((ranks, sum(widths)))
        _pack(tensors, parcels, sent)
    tensors.clear()
    yield from _in_flight(getattr(transport, kind)(received, sent, axis))
    del sent
    for parcel, part in zip(parcels, received.split(widths, -1), strict=True):
        if parcel.old is None:
            tensors.append(part[: math.prod(parcel.shape)].view(parcel.shape))
        elif only and parcel.old.are_rows(parcel.shape) and _is_even(parcel.new):
            tensors.append(part.view(parcel.shape))
        else:
            tensors.append(received.new_empty(parcel.shape))
            _unpack(part, parcel.old, tensors[-1])


def _is_even(pieces: Pieces | None) -> bool:
    return pieces is None or len(set(pieces.sizes)) == 1


def _pack(tensors: list[Tensor], parcels: list[_Parcel], rows: Tensor) -> None:
    parts = rows.split([parcel.width for parcel in parcels], 1)
    for x, parcel, part in zip(tensors, parcels, parts, strict=True):
        if parcel.new and _is_even(parcel.new) and _is_even(parcel.old):
            source = _by_rank(x, parcel.new)
            part.view(source.shape).copy_(source)
            continue
        for row, piece in zip(part, parcel.new.of(x) if parcel.new else [x], strict=True):
            row[: piece.numel()].view(piece.shape).copy_(piece)


def _unpack(rows: Tensor, pieces: Pieces, whole: Tensor) -> None:
    if _is_even(pieces):
        target = _by_rank(whole, pieces)
        target.copy_(rows[:, : whole.numel() // len(rows)].view(target.shape))
        return
    for row, piece in zip(rows, pieces.of(whole), strict=True):
        piece.copy_(row[: piece.numel()].view(piece.shape))


def _by_rank(whole: Tensor, pieces: Pieces) -> Tensor:
    """A view with equal pieces along its first dimension, so that one kernel copies them all."""
    factors = (pieces.outer, len(pieces.sizes), pieces.sizes[0] * pieces.inner)
    return whole.unflatten(pieces.dim, factors).movedim(pieces.dim + 1, 0)
