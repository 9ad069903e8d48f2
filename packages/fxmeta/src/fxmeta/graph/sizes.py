"""Batch and length stay symbolic: a graph's first input gives their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
import torch

from fxmeta import _torch

Dim: TypeAlias = int | sympy.Expr
"""A size: a number, or an expression in the symbols for batch and length."""


class Sizes(dict[str, int]):
    """The value of each symbol in one call."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


@lru_cache(maxsize=4096)
def compile_expression(expr: sympy.Basic) -> Callable[[Mapping[str, int]], Any]:
    """A fast function from symbol values to the value of `expr`."""
    code = compile(_torch.python_source(expr), "<size>", "eval")
    scope = {"math": math, "torch": torch}
    return lambda sizes: eval(code, scope, sizes)


def evaluate(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of a size, symbolic or not."""
    return dim if isinstance(dim, int) else compile_expression(dim)(sizes)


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
