"""Lists of factor names that many rules need."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def names(ndim: int, whole: Iterable[int] = ()) -> list[Any]:
    """One factor for each dimension but those in `whole`, which may count from the end."""
    kept = {d % ndim for d in whole} if ndim else set()
    return [None if d in kept else f"d{d}" for d in range(ndim)]


def trailing(dims: list[Any], ndim: int) -> list[Any]:
    """The factors of a tensor that broadcasts against `dims`."""
    return dims[len(dims) - ndim :]


def listed(dim: Any, ndim: int) -> list[int]:
    """A `dim` argument as a list; `None` and `[]` mean all."""
    dims = [dim] if isinstance(dim, int) else list(dim or range(ndim))
    return [d % ndim for d in dims] if ndim else []
