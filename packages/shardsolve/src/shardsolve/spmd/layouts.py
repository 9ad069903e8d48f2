"""How a tensor lies on a mesh: one placement for each axis."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from fxmeta import Dim
from fxmeta.graph import quotient

Mesh = tuple[int, ...]
MAX_AXES = 3


class Whole(enum.Enum):
    """Placements in which every rank of the axis has a tensor of the full shape."""

    REPLICATED = "R"
    """The same values, and the same gradient."""
    SHARED = "V"
    """The same values, put to different uses: the gradient is the sum over the ranks."""
    PARTIAL = "P"
    """The value is the sum over the ranks; the gradient is the same."""

    def __str__(self) -> str:
        return self.value


R, V, P = Whole.REPLICATED, Whole.SHARED, Whole.PARTIAL


@dataclass(frozen=True)
class Split:
    """Each rank has a piece: dimension `dim` is seen as `[outer, n, inner]`, and `n` is cut.

    Pieces are those of `torch.chunk`. Axes that cut the same `n` do so in turn, first axis first.

    Attributes:
        dim: The tensor's dimension.
        outer: The size of the part of it that lies outside `n`.
        inner: The size of the part that lies inside.
    """

    dim: int
    outer: Dim = 1
    inner: Dim = 1

    def factor(self, sizes: Sequence[Dim]) -> Dim:
        """The `n` that is cut, in a tensor of these sizes."""
        n = quotient(sizes[self.dim], times(self.outer, self.inner))
        assert n is not None
        return n

    def __str__(self) -> str:
        plain = self.outer == self.inner == 1
        return f"S{self.dim}" if plain else f"S{self.dim}({self.outer}|{self.inner})"


Placement = Whole | Split
Layout = tuple[Placement, ...]
"""How a tensor lies on a mesh: a `Split` or a `Whole` for each axis."""


def format_layout(layout: Layout) -> str:
    """Such as `S0,R`."""
    return ",".join(map(str, layout))


@lru_cache(maxsize=4096)
def times(a: Dim, b: Dim) -> Dim:
    return a * b


def gradient_layout(layout: Layout) -> Layout:
    """Where a tensor's gradient lies."""
    return tuple(P if p is V else R if p is P else p for p in layout)


def value_layout(layout: Layout) -> Layout:
    """The layout with its gradient's placement left out."""
    return tuple(R if p is V else p for p in layout)


def split_axes(layout: Layout) -> dict[Split, tuple[int, ...]]:
    """The axes that make each cut."""
    axes: dict[Split, tuple[int, ...]] = {}
    for axis, placement in enumerate(layout):
        if isinstance(placement, Split):
            axes[placement] = (*axes.get(placement, ()), axis)
    return axes


def axes_by_dim(layout: Layout, ndim: int) -> tuple[tuple[int, ...], ...]:
    """The axes that cut each dimension of a stored tensor."""
    cuts = {split.dim: axes for split, axes in split_axes(layout).items()}
    return tuple(cuts.get(dim, ()) for dim in range(ndim))


def precedes(first: Split, second: Split, sizes: Sequence[Dim]) -> bool:
    """Whether `first` cuts a factor within `second`'s outer part."""
    if first.dim != second.dim:
        return False
    return quotient(second.outer, times(first.outer, first.factor(sizes))) is not None


def is_valid(layout: Layout, sizes: Sequence[Dim]) -> bool:
    """Two cuts of one dimension must be of the same factor, or of separate ones."""
    return all(
        a.dim != b.dim or precedes(a, b, sizes) or precedes(b, a, sizes)
        for a, b in combinations(split_axes(layout), 2)
    )


def chunks(n: int, parts: int) -> list[int]:
    """The sizes of the pieces, empty ones included."""
    full = -(-n // parts)
    return [max(0, min(full, n - i * full)) for i in range(parts)]


@lru_cache(maxsize=2**16)
def canonical(layout: Layout, sizes: tuple[Dim, ...], mesh: Mesh) -> Layout:
    """One name for equal layouts: an even cut by heads is an even cut by features."""
    cuts, renamed = split_axes(layout), {}
    for split, axes in cuts.items():
        n = split.factor(sizes)
        even = isinstance(n, int) and n % math.prod(mesh[axis] for axis in axes) == 0
        if (
            even
            and isinstance(split.inner, int)
            and not any(precedes(split, s, sizes) for s in cuts)
        ):
            renamed[split] = Split(split.dim, split.outer)
    return tuple(renamed.get(p, p) if isinstance(p, Split) else p for p in layout)


def check_mesh(mesh: int | Sequence[int]) -> Mesh:
    """A mesh's shape as a tuple."""
    shape = (mesh,) if isinstance(mesh, int) else mesh
    if not isinstance(shape, tuple | list) or not all(type(n) is int and n > 0 for n in shape):
        raise ValueError(f"mesh must be a shape of positive integers, such as (2, 4), not {mesh!r}")
    if not 1 <= len(shape) <= MAX_AXES:
        raise ValueError(f"a mesh has one to {MAX_AXES} axes, and {mesh!r} has {len(shape)}")
    return tuple(shape)
