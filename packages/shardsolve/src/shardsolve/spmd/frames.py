"""One rank's view of one call: the sizes, its place on the mesh, and its collectives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxmeta import Dim, Size
from fxmeta.graph import Message, Sizes, evaluate, repeats, symbols_in
from shardsolve.spmd.layouts import Layout, Mesh, chunks, quotient, split_axes

Cut = tuple[Dim, tuple[int, ...]]
Wait = Callable[[], object]
# In a `Message`, what goes from one rank to one other; and the same while its op computes.
SEND, OVERLAPPED_SEND = "send", "overlapped_send"
Posts = Sequence[tuple[int, Tensor]]


_logs: list[list[Message]] = []


@contextmanager
def logged_messages() -> Iterator[list[Message]]:
    """Collects what is sent through plain `Transport`s inside the block."""
    log: list[Message] = []
    _logs.append(log)
    try:
        yield log
    finally:
        _logs.pop()


class Transport:
    """Collectives on one axis. Each starts at once, and gives a function that waits for it.

    This one sends nothing: it lets per-rank code be costed with no process group.
    """

    def all_reduce(self, tensor: Tensor, axis: int, op: str = "sum") -> Wait:
        """Combine `tensor` in place, by `"sum"` or `"max"`."""
        return self._note("all_reduce", tensor, axis)

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> Wait:
        """Fill `rows[i]` with rank i's `mine`."""
        rows.zero_()
        return self._note("all_gather", rows, axis)

    def reduce_scatter(self, mine: Tensor, rows: Tensor, axis: int) -> Wait:
        """Fill rank i's `mine` with the sum of all ranks' `rows[i]`, which may be overwritten."""
        mine.copy_(rows[0])
        return self._note("reduce_scatter", rows, axis)

    def all_to_all(self, received: Tensor, rows: Tensor, axis: int) -> Wait:
        """Fill rank i's `received[j]` with rank j's `rows[i]`."""
        received.copy_(rows)
        return self._note("all_to_all", rows, axis)

    def all_to_all_uneven(
        self,
        received: Tensor,
        received_rows: list[int],
        sent: Tensor,
        sent_rows: list[int],
        axis: int,
    ) -> None:
        """The same with a number of rows from and for each rank. It waits for them."""
        received.zero_()
        self._note("all_to_all", max(received, sent, key=len), axis)

    def send_and_receive(self, sends: Posts, receives: Posts, axis: int) -> None:
        """`start_sends`, and wait for all of them."""
        self.start_sends(sends, receives, axis)()

    def start_sends(self, sends: Posts, receives: Posts, axis: int, kind: str = SEND) -> Wait:
        """Post messages to and from places on an axis together. `kind` is for their cost.

        Those between two ranks arrive in the order in which they are posted.
        """
        for _, inbox in receives:
            inbox.zero_()
        nbytes = max(sum(x.nbytes for _, x in posts) for posts in (sends, receives))
        for log in _logs:
            log += [Message(kind, nbytes, axis)] * round(repeats()) * bool(sends or receives)
        return lambda: None

    def _note(self, collective: str, tensor: Tensor, axis: int) -> Wait:
        for log in _logs:
            log.append(Message(collective, tensor.numel() * tensor.element_size(), axis))
        return lambda: None


@dataclass(frozen=True)
class RankBatches:
    """Local batches that differ between ranks.

    Attributes:
        batch: The graph's sizes that are the whole batch's number of rows.
        rows: Each rank's rows, in the mesh's shape.
        sizes: If lengths differ, each rank's values of the symbols, in the mesh's order.
    """

    batch: frozenset[Dim]
    rows: Tensor
    sizes: Sequence[Mapping[str, int]] = ()


def is_count(size: Dim, batch: Iterable[Dim]) -> bool:
    """Whether a size is the batch times lengths, and so a sum with a term for each row."""
    rows = symbols_in(batch)
    if not (rows & symbols_in([size]) and symbols_in([size]) - rows):
        return False
    each = (quotient(size, n) for n in batch)
    return any(n is not None and not rows & symbols_in([n]) for n in each)


class Frame(Sizes):
    """The first input of a per-rank graph.

    By default it is rank 0's, whose pieces are the largest, and it sends nothing.

    Attributes:
        mesh: The mesh's shape.
        coordinate: This rank's place on it.
        transport: Its collectives.
        rows: The ranks' local batches, if they differ.
        seed: Seeds this call's random ops; the same on all ranks.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        mesh: Mesh,
        coordinate: Sequence[int] | None = None,
        transport: Transport | None = None,
        rows: RankBatches | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(sizes)
        self.mesh, self.coordinate = mesh, tuple(coordinate or (0,) * len(mesh))
        self.transport, self.rows, self.seed = transport or Transport(), rows, seed
        self._pieces: dict[Cut, tuple[int, list[int]]] = {}
        self.counts.update(sizes.counts if isinstance(sizes, Sizes) else {})

    def __repr__(self) -> str:
        return f"Frame({dict(self)}, {self.mesh}, {self.coordinate})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash((super().__hash__(), self.mesh))

    def along(self, axis: int) -> list[Frame]:
        """The frames of the ranks that differ from this one only on an axis, to ask for sizes."""
        before, after = self.coordinate[:axis], self.coordinate[axis + 1 :]
        places = ((*before, place, *after) for place in range(self.mesh[axis]))
        return [Frame(self, self.mesh, place, rows=self.rows) for place in places]

    def pieces(self, n: Dim, axes: tuple[int, ...]) -> tuple[int, list[int]]:
        """How the last of `axes` cuts what the others leave this rank: its start, and the sizes."""
        if (n, axes) not in self._pieces:
            start, size = self.bounds(n, axes[:-1])
            leading = tuple(a for a in range(axes[-1] + 1) if self.mesh[a] > 1)
            if n in self.counts:  # What a mask picks stays with the rows that it is from.
                rows, counts = self.counts[n]
                first, lengths = self.pieces(rows, axes)
                edges = itertools.accumulate(lengths, initial=first)
                sizes = [sum(counts[a:b]) for a, b in itertools.pairwise(edges)]
            elif self.rows and n in self.rows.batch and axes == leading:
                below = self.rows.rows[self.coordinate[: axes[-1]]]
                sizes = below.reshape(len(below), -1).sum(1).tolist()
            else:
                sizes = chunks(size, self.mesh[axes[-1]])
            self._pieces[n, axes] = start, sizes
        return self._pieces[n, axes]

    def bounds(self, n: Dim, axes: tuple[int, ...]) -> tuple[int, int]:
        """The start and size of this rank's piece of `n`."""
        if not axes:
            return 0, evaluate(n, self)
        start, sizes = self.pieces(n, axes)
        position = self.coordinate[axes[-1]]
        return start + sum(sizes[:position]), sizes[position]

    def count(self, size: Dim) -> int:
        """The value of a size. Batch times length counts each row at its own rank's length."""
        if not (self.rows and self.rows.sizes and is_count(size, self.rows.batch)):
            return evaluate(size, self)
        rows = self.rows.rows.flatten().tolist()
        terms = zip(rows, self.rows.sizes, strict=True)
        return int(sum(n * evaluate(size, {**self, **sizes}) for n, sizes in terms) // sum(rows))

    def local(self, size: Dim, cuts: Sequence[Cut]) -> int:
        """What is left to this rank of a size whose factors are cut."""
        whole = math.prod(evaluate(n, self) for n, _ in cuts)
        return whole and evaluate(size, self) // whole * math.prod(
            self.bounds(*cut)[1] for cut in cuts
        )

    def shape(self, sizes: Sequence[Dim], layout: Layout) -> tuple[int, ...]:
        """This rank's shape of a tensor."""
        return tuple(self.local(size, dim_cuts(sizes, layout, d)) for d, size in enumerate(sizes))


def dim_cuts(sizes: Sequence[Dim], layout: Layout, dim: int) -> tuple[Cut, ...]:
    """The factors of one dimension that a layout cuts, each with its axes."""
    return tuple((s.factor(sizes), axes) for s, axes in split_axes(layout).items() if s.dim == dim)


@dataclass(frozen=True)
class LocalSize(Size):
    """The graph op that gives this rank's part of a size."""

    cuts: tuple[Cut, ...] = ()
    __name__ = "local_size"

    def __call__(self, frame: Any) -> int:
        return frame.local(self.expr, self.cuts)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class WholeCount(Size):
    """The graph op that gives a number of elements of the whole batch, such as `x.numel()`."""

    def __call__(self, frame: Any) -> int:
        return frame.count(self.expr)  # type: ignore[no-any-return]


def local_size(size: Dim, cuts: tuple[Cut, ...]) -> int | Size:
    """An argument for an op: a plain number where every rank and call has the same."""
    return LocalSize(size, cuts) if cuts else size if isinstance(size, int) else Size(size)


def reduced(tensor: Tensor, frame: Frame, axes: Sequence[int], op: str = "sum") -> Tensor:
    """A copy of `tensor`, combined over these axes."""
    result = tensor.detach().clone(memory_format=torch.contiguous_format)
    for axis in axes:
        frame.transport.all_reduce(result, axis, op)()
    return result
