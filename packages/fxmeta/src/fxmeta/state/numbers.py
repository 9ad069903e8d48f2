"""Numbers that change between calls, as inputs of a graph.

While forward is traced, such a number is a `Scheduled` stand-in. It notes on a tape the arithmetic
that is done with it, and each time that Python looks at its value. Before a call the tape is run on
the present numbers. The graph holds if Python would see the same, and gets the results as inputs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, Protocol


def can_be_scheduled(value: Any) -> bool:
    """Whether a value is a plain number of Python's or NumPy's."""
    kind = type(value)
    return kind in (int, float) or (kind.__module__ == "numpy" and isinstance(value, Real))


class Result(NamedTuple):
    """An earlier entry of the tape, as an operand."""

    position: int


class Counted(NamedTuple):
    """As a source of the tape, a number that the graph finds, and gives as one of its outputs."""

    output: int
    example: Any


@dataclass
class Tape:
    """Arithmetic on the scheduled numbers.

    Attributes:
        entries: Functions with their operands. A function of `None` reads the source so named.
        expected: The results that Python looked at.
    """

    entries: list[tuple[Callable[..., Any] | None, tuple[Any, ...]]] = field(default_factory=list)
    expected: dict[int, Any] = field(default_factory=dict)

    def run(self, source: Callable[[Any], Any]) -> list[Any]:
        """The entries' results, short of the first at which forward would now do something else."""
        results: list[Any] = []
        for position, (function, operands) in enumerate(self.entries):
            values = [results[x.position] if type(x) is Result else x for x in operands]
            try:
                result = function(*values) if function else source(values[0])
            except (ArithmeticError, ValueError):  # Capturing again raises it from the right line.
                break
            if position in self.expected and result != self.expected[position]:
                break
            results.append(result)
        return results

    def with_counts(self, before: list[Any], outputs: Sequence[Any]) -> list[Any]:
        """A run's results again, once the graph has given the numbers that it finds."""
        results = list(before)
        for position, (function, operands) in enumerate(self.entries):
            if function:
                values = (results[x.position] if type(x) is Result else x for x in operands)
                results[position] = function(*values)
            elif type(operands[0]) is Counted:
                results[position] = outputs[operands[0].output]
        return results

    def sources_of(self, position: int) -> list[Any]:
        """What an entry is computed from."""
        found, wanted = [], {position}
        for index in range(position, -1, -1):
            function, operands = self.entries[index]
            if index in wanted:
                wanted.update(x.position for x in operands if type(x) is Result)
                found += [] if function else [operands[0]]
        return found


class NumberUser(Protocol):
    """The tracer, as a scheduled number sees it."""

    tape: Tape

    def call_with_numbers(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Call a function of torch that has scheduled numbers among its arguments."""

    def operand(self, value: Any) -> tuple[Any, Any] | None:
        """A symbolic size as an operand of the tape, and its example value."""

    def is_frozen(self) -> bool:
        """Whether the code that is running is part of the trace, and so won't run again."""


class Scheduled:
    """Stands in for a number. Whatever needs the plain value gets it, and guards it."""

    __slots__ = ("position", "user", "value")

    def __init__(
        self, user: NumberUser, value: Any, function: Any, operands: tuple[Any, ...]
    ) -> None:
        self.user, self.value, self.position = user, value, len(user.tape.entries)
        user.tape.entries.append((function, operands))

    def __deepcopy__(self, memo: Any) -> Scheduled:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        """The plain value, which the graph then holds only for."""
        if self.user.is_frozen():
            self.user.tape.expected[self.position] = self.value
        return self.value

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking for what a number lacks fixes nothing.
        if name == "item":
            return lambda: apply(operator.methodcaller("item"), [self])
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        return bool(apply(bool, [self]))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(map(_is_number, inputs)):
            return apply(ufunc, inputs)
        return getattr(ufunc, method)(*map(fixed, inputs), **options)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _first([args, kwargs]).user.call_with_numbers(func, args, kwargs or {})


def is_scheduled(value: Any) -> bool:
    """Whether a value is such a stand-in, which `isinstance` can't always tell."""
    return type(value) is Scheduled


def fixed(value: Any) -> Any:
    """A value, or the plain one behind a stand-in."""
    return value.fixed() if is_scheduled(value) else value


def apply(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`function(*values)` on the tape. A result that isn't a number is looked at."""
    user = _first(values).user
    operands = [
        (Result(x.position), x.value)
        if is_scheduled(x)
        else (x, x)
        if isinstance(x, Real)
        else user.operand(x)
        for x in values
    ]
    if None in operands:
        return function(*map(fixed, values))
    noted, plain = zip(*operands, strict=True)
    result = Scheduled(user, function(*plain), function, noted)
    return result if can_be_scheduled(result.value) else result.fixed()


def _is_number(value: Any) -> bool:
    return isinstance(value, Real)


def _first(values: Any) -> Any:
    for value in values.values() if isinstance(values, dict) else values:
        found = _first(value) if isinstance(value, list | tuple | dict) else value
        if is_scheduled(found):
            return found
    return None


def _binary(function: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Scheduled, other: Any) -> Any:
        operands = [other, self] if is_reflected else [self, other]
        if hasattr(other, "untyped_storage"):  # A tensor.
            return self.user.call_with_numbers(function, operands, {})
        if other is None or isinstance(other, str):
            return NotImplemented
        return apply(function, operands)

    return method


def _unary(function: Callable[..., Any], is_plain: bool) -> Callable[..., Any]:
    def method(self: Scheduled, *rest: Any) -> Any:
        result = apply(function, [self, *rest])
        return fixed(result) if is_plain else result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    for _prefix in ("", "r"):
        _function = getattr(operator, f"__{_name}__")
        setattr(Scheduled, f"__{_prefix}{_name}__", _binary(_function, bool(_prefix)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Scheduled, f"__{_name}__", _binary(getattr(operator, _name), False))
for _function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
    setattr(Scheduled, f"__{_function.__name__}__", _unary(_function, False))
for _function in (float, int, complex, operator.index, hash, str, repr, format):
    setattr(Scheduled, f"__{_function.__name__}__", _unary(_function, True))
