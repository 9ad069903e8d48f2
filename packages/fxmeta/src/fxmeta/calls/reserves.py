"""Lets a caller, such as a trainer, keep a part of the budget for what it holds beside a plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import fx

from fxmeta.errors import BudgetError
from fxmeta.hardware import format_bytes

Reserve = Callable[[fx.GraphModule], int]
_reserve: ContextVar[Reserve | None] = ContextVar("reserve", default=None)


@contextmanager
def reserving(reserve: Reserve) -> Iterator[None]:
    """Inside, each plan that is made leaves the bytes that `reserve` gives for its graph."""
    token = _reserve.set(reserve)
    try:
        yield
    finally:
        _reserve.reset(token)


@contextmanager
def beside_reserve(graph: fx.GraphModule, budget: int) -> Iterator[int]:
    """Gives the budget to plan a graph in. A `BudgetError` then counts the reserve too."""
    held = reserve(graph) if (reserve := _reserve.get()) else 0
    try:
        yield max(1, budget - held) if held else budget
    except BudgetError as error:
        if not held:
            raise
        least = error.minimum_bytes + held
        raise BudgetError(
            f"{error}\nThe caller holds another {format_bytes(held)} of the {format_bytes(budget)} "
            f"beside this plan, so in all it needs budget={least} ({format_bytes(least)}).",
            least,
        ) from None
