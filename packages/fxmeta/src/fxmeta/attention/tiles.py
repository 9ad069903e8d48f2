"""Covers what some queries see of some keys with tiles, and leaves out what they don't."""

from __future__ import annotations

import enum
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fxmeta.attention.documents import documents_in
from fxmeta.attention.formulas import Interval, MaskFormula, as_rows
from fxmeta.graph import Case

# Keys are judged in blocks of this share of a tile's queries, and a dense tile has at most so many.
KEY_BLOCKS, MOST_DENSE_BLOCKS = 4, 8
ALL_ROWS = slice(None)


class TileKind(enum.Enum):
    """What a tile hides."""

    OPEN = "nothing"
    CAUSAL = "later keys, in a square"
    DOCUMENTS = "those too, and other documents and keys beyond the window"
    DENSE = "whatever the formula says"


class Tile(NamedTuple):
    """Queries and keys by their positions, for some of the rows."""

    kind: TileKind
    queries: range
    keys: range
    rows: slice = ALL_ROWS
    edges: tuple[int, ...] = ()
    window: int | None = None


class Band(NamedTuple):
    """How many keys a query usually sees behind it, and ahead; `None` for all.

    With `has_documents`, rows are usually what `documents_in` looks for.
    """

    behind: int | None = None
    ahead: int | None = None
    has_documents: bool = False


@dataclass(frozen=True)
class Mask:
    """What queries see. Without a formula that is everything, or with `ahead=0` no later key.

    Attributes:
        band: With a formula, it only serves to predict the time and to balance the work.
        formula: The mask, if it is more than that.
        tile: The queries in one of its tiles.
    """

    band: Band
    formula: MaskFormula | None = None
    tile: int = 0


class Tiler:
    """The tiles of one call.

    Args:
        mask: The mask.
        vectors: Its formula's, in any shape.
        case: What to assume in place of their values, if anything.
        square: The length, if all keys are at hand and a kernel for documents is too.
    """

    def __init__(
        self, mask: Mask, vectors: Sequence[Tensor], case: Case | None, square: int | None
    ) -> None:
        self.mask, self.vectors, self.case, self.square = mask, vectors, case, square

    def __call__(self, queries: range, keys: range) -> list[Tile]:
        mask = self.mask
        if not (queries and keys):
            return []
        if mask.formula is None:
            is_causal = mask.band.ahead == 0
            return (
                _causal_tiles(queries, keys) if is_causal else [Tile(TileKind.OPEN, queries, keys)]
            )
        if self.case is None:
            return self._documents() or _valued_tiles(mask, self._on_host, queries, keys)
        documents = []
        if self.square and (mask.band.has_documents or self.case is Case.WORST):
            documents = [self._document_tile(row, (0, self.square)) for row in range(self._rows)]
        if self.case is Case.USUAL:
            return documents or list(_tiles(mask.tile, queries, keys, self._banded(queries, keys)))
        most = keys[: mask.tile // KEY_BLOCKS * MOST_DENSE_BLOCKS]
        first = queries[: mask.tile]
        return [Tile(TileKind.OPEN, first, keys), Tile(TileKind.DENSE, first, most), *documents[:1]]

    @cached_property
    def _on_host(self) -> list[Tensor]:
        return [as_rows(x).cpu() for x in self.vectors]

    @property
    def _rows(self) -> int:
        return next((n for x in self.vectors if (n := len(as_rows(x))) != 1), 1)

    def _documents(self) -> list[Tile]:
        if not self.square:
            return []
        tiles = []
        for row in range(self._rows):
            vectors = [x[row % len(x)] for x in self._on_host]
            if (edges := _remembered_documents(self.mask, vectors, self.square)) is None:
                return []
            tiles.append(self._document_tile(row, edges))
        return tiles

    def _document_tile(self, row: int, edges: Sequence[int]) -> Tile:
        whole, rows = range(edges[-1]), slice(row, row + 1) if self._rows > 1 else ALL_ROWS
        return Tile(TileKind.DOCUMENTS, whole, whole, rows, tuple(edges), self.mask.band.behind)

    def _banded(self, queries: range, keys: range) -> list[list[int]]:
        behind, ahead = (2**62 if n is None else n for n in self.mask.band[:2])

        def seen(ours: range, theirs: range) -> int:
            least, most = ours[0] - theirs[-1], ours[-1] - theirs[0]
            return (-ahead <= least and most <= behind) + (-ahead <= most and least <= behind)

        blocks = _blocks(keys, self.mask.tile // KEY_BLOCKS)
        return [[seen(ours, x) for x in blocks] for ours in _blocks(queries, self.mask.tile)]


_known_documents: dict[object, list[int] | None] = {}
MOST_REMEMBERED = 64


def _remembered_documents(mask: Mask, vectors: list[Tensor], length: int) -> list[int] | None:
    """Every layer asks about the same rows."""
    assert mask.formula
    key = mask, length, *((x.shape, _digest(x)) for x in vectors)
    if key not in _known_documents:
        if len(_known_documents) == MOST_REMEMBERED:
            del _known_documents[next(iter(_known_documents))]
        _known_documents[key] = documents_in(mask.formula, vectors, length, mask.band.behind)
    return _known_documents[key]


def _digest(vector: Tensor) -> bytes:
    data = bytearray(vector.nbytes)
    torch.frombuffer(data, dtype=vector.dtype).copy_(vector.flatten())
    return hashlib.sha256(data).digest()


def _causal_tiles(queries: range, keys: range) -> list[Tile]:
    """The keys before all queries, the square where both meet, and the queries after that."""
    both = range(max(queries.start, keys.start), min(queries.stop, keys.stop))
    before = range(keys.start, min(queries.start, keys.stop))
    after = range(max(queries.start, keys.stop), queries.stop)
    tiles = (
        Tile(TileKind.OPEN, queries, before),
        Tile(TileKind.CAUSAL, both, both),
        Tile(TileKind.OPEN, after, both),
    )
    return [tile for tile in tiles if tile.queries and tile.keys]


def _valued_tiles(mask: Mask, vectors: Sequence[Tensor], queries: range, keys: range) -> list[Tile]:
    """The tiles for vectors on the CPU that `as_rows` has shaped. Alike rows share them."""
    assert mask.formula
    sides = (queries, 2, mask.tile), (keys, 3, mask.tile // KEY_BLOCKS)

    def bounds(x: Tensor) -> Interval:
        span, dim, size = sides[x.shape[3] > 1]
        return (
            _block_bounds(x.narrow(dim, span.start, len(span)), dim, size)
            if x.shape[dim] > 1
            else (x, x)
        )

    places = [torch.arange(span.start, span.stop, device="cpu") for span in (queries, keys)]
    every, some = mask.formula.bounds(
        [bounds(x) for x in vectors],
        _block_bounds(places[0].view(1, 1, -1, 1), *sides[0][1:]),
        _block_bounds(places[1].view(1, 1, 1, -1), *sides[1][1:]),
    )
    shape = [len(_blocks(span, size)) for span, _, size in sides]
    table = (every.int() + some.int()).expand(-1, 1, *shape)[:, 0]
    if (table == table[:1]).all():
        return [
            tile for seen in table[:1].tolist() for tile in _tiles(mask.tile, queries, keys, seen)
        ]
    return [
        tile._replace(rows=slice(row, row + 1))
        for row, seen in enumerate(table.tolist())
        for tile in _tiles(mask.tile, queries, keys, seen)
    ]


def _blocks(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]


def _block_bounds(x: Tensor, dim: int, size: int) -> Interval:
    length = x.shape[dim]
    padded = torch.arange(length + -length % size, device="cpu").clamp(max=length - 1)
    blocks = x.index_select(dim, padded).unflatten(dim, (len(padded) // size, size))
    return blocks.amin(dim + 1), blocks.amax(dim + 1)


def _tiles(size: int, queries: range, keys: range, table: list[list[int]]) -> Iterator[Tile]:
    """From a table by blocks, with 0 where nothing is seen, 2 where all is, and else 1."""
    step = size // KEY_BLOCKS
    for ours, line in zip(_blocks(queries, size), table, strict=True):
        start = 0
        for seen, run in itertools.groupby(line):
            theirs = keys[start : (start := start + step * len(list(run)))]
            if seen == 2:
                yield Tile(TileKind.OPEN, ours, theirs)
            elif seen:
                parts = _blocks(theirs, step * MOST_DENSE_BLOCKS)
                yield from (Tile(TileKind.DENSE, ours, part) for part in parts)
