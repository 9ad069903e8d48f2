"""Ops whose work depends on values, as that of experts does on the routing.

Such an op has a true `has_cases`, and is costed twice without looking at its values: its time is
that of the usual case, and its memory the larger of that and the worst case.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxmeta import _torch
from fxmeta.graph.ops import layers, op_name


class Case(enum.Enum):
    """What an op takes its values to be while it is costed."""

    USUAL = "usual"
    WORST = "worst"


_assumed: ContextVar[Case | None] = ContextVar("case", default=None)


def assumed_case(tensor: Tensor) -> Case | None:
    """For an op's forward to ask; `None` in a real step."""
    return _assumed.get() or (Case.USUAL if isinstance(tensor, _torch.FakeTensor) else None)


_repeats: ContextVar[float] = ContextVar("repeats", default=1)


@contextmanager
def repeated(times: float) -> Iterator[None]:
    """On fake tensors, the block's kernels and messages stand for so many like them."""
    token = _repeats.set(repeats() * times)
    try:
        yield
    finally:
        _repeats.reset(token)


def repeats() -> float:
    """How many times what runs now is to be counted."""
    return _repeats.get()


def has_cases(op: Any) -> bool:
    """Whether an op's costs depend on values that it hasn't been told to assume."""
    return not isinstance(op, InCase) and any(
        getattr(each, "has_cases", False) is True for each in layers(op)
    )


@dataclass(frozen=True)
class InCase:
    """An op that assumes a case."""

    wrapped: Callable[..., Any]
    case: Case

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        token = _assumed.set(self.case)
        try:
            return self.wrapped(*args, **kwargs)
        finally:
            _assumed.reset(token)
