"""What a capture is told beyond the call, and what its traces learn from each other."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from fxmeta.graph import Answers, Question


class Scope(NamedTuple):
    """Code that can be a leaf: a module, or a method or op of it, in every repeated block."""

    pattern: str
    kind: str
    method: str = ""

    @classmethod
    def of(cls, path: str, kind: str, method: str = "") -> Scope:
        """The scope of the module at a path."""
        return cls(re.sub(r"(?<![^.])\d+(?![^.])", "*", path), kind, method)


@dataclass(frozen=True)
class Hints:
    """What earlier calls have shown. None of it can make a graph wrong, as reads are checked.

    Attributes:
        changing: The names of the numbers to make inputs of the graph.
        answers: What this very call has found at some reads.
        guesses: What an earlier one did, for reads that can't be worked out.
        tensors: The real inputs by name, where the call has stand-ins.
        repeated: For those of them that have only some of the rows, the dimension.
        room: Gives the bytes that working out values may take.
        unfit: Code that a call has shown not to work as a leaf.
        trained: The leaves that it has shown to give gradients, where their trials gave none.
        restless: The lines whose answers keep changing.
        switches_masks: Whether an all-ones mask may be guarded and left out.
        reads_long_masks: Whether a mask that is too large to compute is judged by its formula.
        is_as_released: Capture as release 9f75222 did, for the sake of its plan files.
        runs: Whether the graph itself will be called. If not, no code is generated for it.
    """

    changing: Collection[str] = ()
    answers: Answers = field(default_factory=dict)
    guesses: Answers = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    repeated: Mapping[str, int | None] = field(default_factory=dict)
    room: Callable[[], float] = lambda: math.inf
    unfit: Collection[Scope] = ()
    trained: Collection[str] = ()
    restless: Collection[str] = ()
    switches_masks: bool = False
    reads_long_masks: bool = True
    is_as_released: bool = False
    runs: bool = True


_hints: ContextVar[Hints | None] = ContextVar("hints", default=None)


def current_hints() -> Hints:
    """Those that a capture would get now."""
    return _hints.get() or Hints()


@contextmanager
def hinting(**changes: Any) -> Iterator[None]:
    """Inside the block, capture gets these `Hints`, beside any that it would get outside."""
    token = _hints.set(replace(current_hints(), **changes))
    try:
        yield
    finally:
        _hints.reset(token)


@dataclass
class Lessons:
    """What the traces of one capture have found out.

    Attributes:
        hints: The capture's.
        leaves: The code that needs a leaf, each with the cause.
        unfit: The code that doesn't work as one.
        failure: Why the last of that didn't.
        checks: The lines at which the other answer raises.
        failed_at: For each line after whose first guess the model raised, how far it had got.
        flipped: Those of them that get the other guess.
        exact: The reads whose numbers can't be symbols.
        has_read: Whether a trace has read a value.
        has_sides: Whether one had symbols for an image's sides.
    """

    hints: Hints
    leaves: dict[Scope, str] = field(default_factory=dict)
    unfit: set[Scope] = field(default_factory=set)
    failure: str = ""
    checks: set[str] = field(default_factory=set)
    failed_at: dict[str, int] = field(default_factory=dict)
    flipped: set[str] = field(default_factory=set)
    exact: set[Question] = field(default_factory=set)
    has_read: bool = False
    has_sides: bool = False

    def __post_init__(self) -> None:
        self.unfit.update(self.hints.unfit)

    def reject(self, scope: Scope, failure: str) -> NoReturn:
        """Trace again, with the code around a leaf that doesn't work in its place."""
        del self.leaves[scope]
        self.unfit.add(scope)
        self.failure = failure
        raise Retrace from None


class Retrace(BaseException):
    """Ends a trace that has added to the `Lessons`. No `except Exception` in a model stops it."""
