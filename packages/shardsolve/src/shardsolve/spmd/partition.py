"""How one op's factors are cut over the mesh's axes."""

from __future__ import annotations

from dataclasses import dataclass

from fxmeta import Dim, Size
from shardsolve.spmd.frames import Cut, dim_cuts, local_size
from shardsolve.spmd.layouts import Layout


@dataclass(frozen=True)
class FactorCuts:
    """A factor's size, and how it is cut; `inner` elements follow the first cut's."""

    name: str
    size: Dim
    cuts: tuple[Cut, ...]
    inner: Dim = 1


@dataclass(frozen=True)
class Partition:
    """How an op's factors are split, as far as is known before a call.

    A rule's `rewrite` and `finish` get one, to work out the sizes among a rank's arguments.

    Attributes:
        exchange_axis: The mesh axis that cuts two factors together, if one does.
    """

    factors: tuple[FactorCuts, ...]
    results: tuple[tuple[tuple[Dim, ...], Layout], ...]
    exchange_axis: int | None = None

    def __getitem__(self, name: str) -> FactorCuts:
        return next((f for f in self.factors if f.name == name), FactorCuts(name, 1, ()))

    def axes(self, *names: str) -> tuple[int, ...]:
        """The mesh axes that split these factors, or any factor if none is named."""
        chosen = [f for f in self.factors if not names or f.name in names]
        return tuple(sorted({axis for f in chosen for _, axes in f.cuts for axis in axes}))

    def scaled(self, size: Dim, *names: str) -> int | Size:
        """A rank's part of a size that is a multiple of these factors."""
        return local_size(size, tuple(cut for name in names for cut in self[name].cuts))

    def shape(self, result: int = 0) -> tuple[int | Size, ...]:
        """A rank's shape of a result."""
        sizes, layout = self.results[result]
        return tuple(local_size(size, dim_cuts(sizes, layout, d)) for d, size in enumerate(sizes))
