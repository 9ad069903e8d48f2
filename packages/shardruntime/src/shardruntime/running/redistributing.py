"""Redistributes real tensors from one layout to another.

Tensors that need the same collectives can share one buffer, and so one message.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxmeta import Dim
from fxmeta.graph import symbols_in
from shardsolve import Layout, Split
from shardsolve.spmd import COLLECTIVES, Cut, Frame, Redistribution, Wait, precedes, split_axes

# Yields whenever a collective is in flight, and returns the results.
PendingRedistribution = Generator[None, None, list[Tensor]]


class ShardSizes(NamedTuple):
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
class ShardSpec:
    """A `Split` by some axes, with the other cuts of its dimension before and after it."""

    split: Split
    cut: Cut
    before: tuple[Cut, ...]
    after: tuple[Cut, ...]

    @classmethod
    def of(cls, layout: Layout, axis: int, sizes: Sequence[Dim]) -> ShardSpec | None:
        """The cut that an axis makes, if it makes one."""
        split = layout[axis]
        if not isinstance(split, Split):
            return None
        cuts = {s: (s.factor(sizes), axes) for s, axes in split_axes(layout).items()}
        own = cuts.pop(split)
        before = tuple(cut for s, cut in cuts.items() if precedes(s, split, sizes))
        after = tuple(cut for s, cut in cuts.items() if precedes(split, s, sizes))
        return cls(split, own, before, after)

    def pieces(self, frame: Frame) -> ShardSizes:
        """The cut at this call's sizes."""
        outer = frame.local(self.split.outer, self.before)
        inner = frame.local(self.split.inner, self.after)
        return ShardSizes(self.split.dim, outer, frame.pieces(*self.cut)[1], inner)


@dataclass(frozen=True)
class ShardTransform:
    """A `Transform`, with the split that it undoes and the split that it makes."""

    kind: str
    axis: int
    old: ShardSpec | None
    new: ShardSpec | None

    @cached_property
    def slots(self) -> dict[Any, _BufferSlot] | None:
        """Places in a buffer that are worked out already, if no call's sizes change them."""
        specs = [spec for spec in (self.old, self.new) if spec]
        sizes = [n for s in specs for n, _ in (s.cut, *s.before, *s.after)]
        sizes += [n for s in specs for n in (s.split.outer, s.split.inner)]
        return None if symbols_in(sizes) else {}


@dataclass(frozen=True)
class Redistributor:
    """Runs a `Redistribution`. Its shard geometry is symbolic, so a call only supplies sizes."""

    steps: tuple[ShardTransform, ...]
    redistribution: Redistribution = field(compare=False, repr=False)

    @classmethod
    def of(cls, redistribution: Redistribution, sizes: Sequence[Dim]) -> Redistributor:
        """The redistributor for a tensor with these symbolic sizes."""
        steps = (
            ShardTransform(
                m.kind, m.axis, *(ShardSpec.of(x, m.axis, sizes) for x in (m.before, m.after))
            )
            for m in redistribution.transforms
        )
        return cls(tuple(steps), redistribution)

    @cached_property
    def collectives(self) -> tuple[tuple[str, int], ...]:
        """Each collective, with its axis."""
        return tuple((step.kind, step.axis) for step in self.steps if step.kind in COLLECTIVES)

    def staging_bytes(self, sizes: Sequence[Dim], frame: Frame) -> int:
        """Bytes of the packing buffer that a smaller batch needs if it splits unevenly."""
        steps = (
            s
            for s in zip(self.steps, self.redistribution.transforms, strict=True)
            if s[0].kind in COLLECTIVES
        )
        needs = [0]
        for (step, transform), message in zip(steps, self.redistribution.messages, strict=True):
            cuts, shape = (
                [c for c in (step.old, step.new) if c],
                frame.shape(sizes, transform.before),
            )
            may_vary = bool(symbols_in(spec.cut[0] for spec in cuts))
            if may_vary and any(spec.pieces(frame).are_rows(shape) for spec in cuts):
                needs.append(message.nbytes)
        return max(needs)


def finish(pending: PendingRedistribution) -> list[Tensor]:
    """Run a pending redistribution to its end, and give its tensors."""
    try:
        while True:
            next(pending)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class _Abandoned(Exception):
    pass


def abandon(pending: PendingRedistribution) -> None:
    """Wait for the collective in flight, whose buffers must outlive it, and start no other."""
    with suppress(_Abandoned, RuntimeError), torch.no_grad():
        pending.throw(_Abandoned())


def _in_flight(wait: Wait) -> Generator[None]:
    try:
        yield
    except _Abandoned:
        wait()
        raise
    wait()


def redistribute(
    tensors: list[Tensor], redistributors: Sequence[Redistributor], frame: Frame, view: bool
) -> PendingRedistribution:
    """Convert tensors of one dtype. The list is overwritten, so that each input is freed early.

    With `view`, a slice may be a view. Otherwise it is copied, so that the whole can be freed.
    """
    ahead = [list(redistributor.steps) for redistributor in redistributors]
    is_own = False
    for kind, axis in redistributors[0].collectives:
        for i, steps in enumerate(ahead):
            tensors[i] = _transform_locally(tensors[i], steps, frame, view=True)
        steps = [remaining.pop(0) for remaining in ahead]
        if kind == "all_reduce":
            yield from _all_reduce(tensors, axis, frame, is_own)
        else:
            yield from _exchange_rows(tensors, steps, frame)
        is_own = True
    for i, steps in enumerate(ahead):
        tensors[i] = _transform_locally(tensors[i], steps, frame, view and not is_own)
    return tensors


def _transform_locally(x: Tensor, steps: list[ShardTransform], frame: Frame, view: bool) -> Tensor:
    """Take the steps up to the next collective off the list, and run them."""
    is_view = False
    while steps and steps[0].kind not in COLLECTIVES:
        step = steps.pop(0)
        position, is_view = frame.coordinate[step.axis], False
        if step.new is not None:
            cut = step.new.pieces(frame)
            piece, size = cut.of(x)[position], cut.sizes[position]
            while steps and steps[0].kind == "slice" and _is_finer(steps[0], step):
                finer = steps.pop(0)
                assert finer.new is not None
                sizes, position = finer.new.pieces(frame).sizes, frame.coordinate[finer.axis]
                piece, size = piece.split(sizes, cut.dim + 1)[position], sizes[position]
            if cut.outer > 1:
                piece = piece.clone(memory_format=torch.contiguous_format)
            x, is_view = piece.reshape(cut.shape(x.shape, size)), cut.outer <= 1
        elif step.old is not None:
            cut = step.old.pieces(frame)
            padded = x.new_zeros(cut.shape(x.shape, sum(cut.sizes)))
            place = cut.of(padded)[position]
            place.copy_(x.reshape(place.shape))
            x = padded
        else:
            x = x.clone() if position == 0 else torch.zeros_like(x)
    return x.clone() if is_view and not view else x


def _is_finer(step: ShardTransform, last: ShardTransform) -> bool:
    return step.new is not None and last.new is not None and step.new.split == last.new.split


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


class _BufferSlot(NamedTuple):
    """One tensor's place in a collective's buffer: `width` elements of each rank's row.

    It `is_rows` if the whole tensor is just those parts, one after another.
    """

    old: ShardSizes | None
    new: ShardSizes | None
    shape: list[int]
    width: int
    is_rows: bool

    @classmethod
    def of(cls, x: Tensor, step: ShardTransform, frame: Frame) -> _BufferSlot:
        if step.slots is None or frame.rows is not None:
            return cls._found(x, step, frame)
        if (key := (x.shape, frame.mesh, frame.coordinate)) not in step.slots:
            step.slots[key] = cls._found(x, step, frame)
        return step.slots[key]

    @classmethod
    def _found(cls, x: Tensor, step: ShardTransform, frame: Frame) -> _BufferSlot:
        old, new = (spec.pieces(frame) if spec else None for spec in (step.old, step.new))
        shape = widest = list(x.shape)
        if old:
            shape, widest = old.shape(shape, sum(old.sizes)), old.shape(widest, max(old.sizes))
        if new:
            mine = new.sizes[frame.coordinate[step.axis]]
            shape, widest = new.shape(shape, mine), new.shape(widest, max(new.sizes))
        cuts = [pieces for pieces in (old, new) if pieces]
        is_rows = len(cuts) == 1 and cuts[0].are_rows(shape) and bool(math.prod(widest))
        return cls(old, new, shape, math.prod(widest), is_rows)


def _exchange_rows(
    tensors: list[Tensor], steps: list[ShardTransform], frame: Frame
) -> Generator[None]:
    """An all-gather, reduce-scatter or all-to-all, over a buffer with one row for each rank."""
    kind, axis, transport = steps[0].kind, steps[0].axis, frame.transport
    ranks, position = frame.mesh[axis], frame.coordinate[axis]
    slots = [_BufferSlot.of(x, step, frame) for x, step in zip(tensors, steps, strict=True)]
    widths, only = [slot.width for slot in slots], slots[0] if len(steps) == 1 else None
    received = tensors[0].new_empty((ranks, sum(widths)) if steps[0].old else (sum(widths),))
    if kind == "all_gather":
        sent = received[position]
        _pack(tensors, slots, sent.unsqueeze(0))
    elif only and only.new and only.new.are_rows(tensors[0].shape) and _is_even(only.old):
        sent = tensors[0].contiguous().view(ranks, only.width)
    else:
        sent = received.new_empty((ranks, sum(widths)))
        _pack(tensors, slots, sent)
    tensors.clear()
    yield from _in_flight(getattr(transport, kind)(received, sent, axis))
    del sent
    if kind == "all_gather" and not only and all(slot.is_rows for slot in slots):
        tensors += [received.new_empty(slot.shape) for slot in slots]
        torch.split_with_sizes_copy(received, widths, 1, out=[x.view(ranks, -1) for x in tensors])
        return
    for slot, part in zip(slots, received.split(widths, -1), strict=True):
        if slot.old is None:
            tensors.append(
                (part if slot.is_rows else part[: math.prod(slot.shape)]).view(slot.shape)
            )
        elif only and slot.old.are_rows(slot.shape) and _is_even(slot.new):
            tensors.append(part.view(slot.shape))
        else:
            tensors.append(received.new_empty(slot.shape))
            _unpack(part, slot.old, tensors[-1])


def _is_even(pieces: ShardSizes | None) -> bool:
    return pieces is None or len(set(pieces.sizes)) == 1


def _pack(tensors: list[Tensor], slots: list[_BufferSlot], rows: Tensor) -> None:
    if all(slot.is_rows and x.is_contiguous() for x, slot in zip(tensors, slots, strict=True)):
        torch.cat([x.view(len(rows), -1) for x in tensors], 1, out=rows)  # One kernel for all.
        return
    parts = rows.split([slot.width for slot in slots], 1)
    for x, slot, part in zip(tensors, slots, parts, strict=True):
        if slot.new and _is_even(slot.new) and _is_even(slot.old):
            source = _by_rank(x, slot.new)
            part.view(source.shape).copy_(source)
            continue
        for row, piece in zip(part, slot.new.of(x) if slot.new else [x], strict=True):
            row[: piece.numel()].view(piece.shape).copy_(piece)


def _unpack(rows: Tensor, pieces: ShardSizes, whole: Tensor) -> None:
    if _is_even(pieces):
        target = _by_rank(whole, pieces)
        target.copy_(rows[:, : whole.numel() // len(rows)].view(target.shape))
        return
    for row, piece in zip(rows, pieces.of(whole), strict=True):
        piece.copy_(row[: piece.numel()].view(piece.shape))


def _by_rank(whole: Tensor, pieces: ShardSizes) -> Tensor:
    """A view with equal pieces along its first dimension, so that one kernel copies them all."""
    factors = (pieces.outer, len(pieces.sizes), pieces.sizes[0] * pieces.inner)
    return whole.unflatten(pieces.dim, factors).movedim(pieces.dim + 1, 0)
