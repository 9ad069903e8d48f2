"""Batch and length stay symbolic: a graph's first input gives their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from fxmeta import _torch

Dim: TypeAlias = int | sympy.Expr
"""A size: a number, or an expression in the symbols for batch and length."""


class RowCounts(NamedTuple):
    """How many elements a mask picks from each of so many `rows`."""

    rows: Dim
    counts: tuple[int, ...]


class Sizes(dict[str, int]):
    """The value of each symbol in one call. Its reads add theirs as the graph runs.

    Attributes:
        counts: For a symbol that counts what a mask picks, how that divides among the rows.
        answers: What the reads have found.
        unchecked: Reads that have run ahead of their turn, with what they found.
        is_limited: Whether a size beyond the planned one fails its read.
    """

    is_limited = True

    @cached_property
    def counts(self) -> dict[Any, RowCounts]:
        return {}

    @cached_property
    def answers(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def unchecked(self) -> dict[int, tuple[Any, Any]]:
        return {}

    def agreed(self, tensor: torch.Tensor) -> torch.Tensor:
        """A small tensor as all who run this call see it."""
        return tensor

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def size_symbol(name: str) -> sympy.Symbol:
    """An input's size is `n0`, a number that the model reads `v0`, and a mask's count `r0`."""
    return sympy.Symbol(
        name, integer=True, **{"positive" if name[0] == "n" else "nonnegative": True}
    )


def is_by_rows(size: Any) -> bool:
    """Whether a size is one that has `RowCounts`."""
    return isinstance(size, sympy.Symbol) and size.name[0] == "r"


def read_symbols_in(dims: Iterable[Any]) -> set[sympy.Symbol]:
    """The symbols in these sizes that are known only once a read has run."""
    found = (symbol for dim in dims for symbol in getattr(dim, "free_symbols", ()))
    return {symbol for symbol in found if symbol.name[0] in "rv"}


@lru_cache(maxsize=4096)
def compile_expression(expr: sympy.Basic) -> Callable[[Mapping[str, int]], Any]:
    """A fast function from symbol values to the value of `expr`."""
    code = compile(_torch.python_source(expr), "<size>", "eval")
    scope = {"math": math, "torch": torch}
    return lambda sizes: eval(code, scope, sizes)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of a size, symbolic or not."""
    return dim if isinstance(dim, int) else compile_expression(dim)(sizes)


@lru_cache(maxsize=4096)
def quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` if that is whole for every value of the symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    result = sympy.factor(a) / sympy.factor(b)
    if sympy.denom(result) != 1:
        return None
    return int(result) if result.is_Integer else result


def symbols_in(dims: Iterable[Dim]) -> set[str]:
    """The names of the symbols that these sizes depend on."""
    return {str(symbol) for dim in dims for symbol in getattr(dim, "free_symbols", ())}


@dataclass(frozen=True)
class Size:
    """A number that is worked out anew for each call, from its batch and length.

    In a graph it is an op on the first input. Among an op's arguments in a sharding rule, it stands
    for that op's result.

    Attributes:
        expr: The number, in terms of the graph's symbols.
    """

    expr: sympy.Basic
    __name__ = "size"

    def __call__(self, sizes: Mapping[str, int]) -> Any:
        return compile_expression(self.expr)(sizes)

    @property
    def waits_for_reads(self) -> bool:
        """Whether it is known only once a read has run."""
        return bool(read_symbols_in([self.expr]))

    def __str__(self) -> str:
        return f"size({self.expr})"


@dataclass(frozen=True)
class ScheduledNumber(Size):
    """A setting that changes between calls. A call gives its value beside its sizes.

    Attributes:
        example: Its value at capture, with which the graph is costed.
    """

    example: Any = 0

    def __call__(self, sizes: Mapping[str, int]) -> Any:
        return sizes.get(str(self.expr), self.example)
