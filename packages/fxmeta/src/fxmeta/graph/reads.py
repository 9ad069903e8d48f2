"""The op by which a graph checks a value that the model's code looked at.

Where forward reads a tensor as a Python value, capture gives it the example's and leaves a `Read`.
A whole number may become a symbol instead, which its `Read` adds to the call's `Sizes`. So a graph
is right for every call that passes its reads, however the answers at capture were found. A call
that fails one raises `Diverged`, with the answers so far, before the graph has changed anything.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph.ops import expect_shape
from fxmeta.graph.sizes import Dim, RowCounts, Sizes, compile_expression, evaluate, is_by_rows
from fxmeta.state import visiting


class Question(NamedTuple):
    """Tells one read from all others, in any capture that gets as far.

    Attributes:
        module: The path of the module that was running.
        source: The file and line.
        earlier: How often that module has read there before.
    """

    module: str
    source: str
    earlier: int

    @property
    def is_of_mask(self) -> bool:
        """Whether capture has asked it, to leave a mask out. `source` is then the input's name."""
        return self.earlier < 0

    def __str__(self) -> str:
        if self.is_of_mask:
            return f"whether {self.source} is all ones"
        return f"{self.module or 'the model'} ({self.source})"


Answers = Mapping[Question, Any]


class Diverged(Exception):
    """A call's values lead forward another way than its graph goes.

    Attributes:
        answers: What the reads have found, up to the one that failed.
        question: That one, unless it has only outgrown the plan.
        leaf: Or the scope of a leaf that capture has made, and whose results don't suit the graph.
        trained: Or the path of a leaf that has given a gradient which the graph would lose.
    """

    def __init__(
        self,
        text: str,
        answers: Answers,
        question: Question | None = None,
        leaf: Any = None,
        trained: str = "",
    ) -> None:
        super().__init__(text)
        self.answers, self.question, self.leaf = dict(answers), question, leaf
        self.trained = trained


@dataclass(frozen=True)
class Read:
    """Reads a tensor, and raises `Diverged` unless the graph holds for what it finds.

    Attributes:
        question: Where the model reads it.
        index: Its place among the graph's reads, in the model's order.
        answer: The value at capture, with tuples for lists.
        size: For a number that may vary, what the graph takes it for: mostly a new symbol.
        rows: If the tensor has a count for each row and `size` is their sum, the number of rows.
        guards: Conditions on the symbols that the model's code relied on.
        limits: Those that keep every tensor within the size that is planned for.
        is_early: It needs no parameter, so it runs before the rest of the graph.
    """

    question: Question = field(compare=False, repr=False)
    index: int
    answer: Any = field(compare=False, repr=False)
    size: Dim | None = None
    rows: Dim | None = None
    guards: tuple[sympy.Basic, ...] = ()
    limits: tuple[sympy.Basic, ...] = field(default=(), compare=False)
    is_early: bool = True
    expected: str = ""
    __name__ = "read"

    def __str__(self) -> str:
        return f"read({self.expected or self.size}, {self.rows}, {self.guards}, {self.limits})"

    @property
    def label(self) -> str:
        """What the printed graph calls it."""
        return f"read[{self.expected or self.size!s:.40}]"

    def __call__(self, sizes: Sizes, tensor: Tensor) -> None:
        if isinstance(tensor, _torch.FakeTensor):
            return
        value = as_answer(tensor if self.is_early else sizes.agreed(tensor))
        sizes.unchecked[self.index] = self, value
        self._define(sizes, value)
        # An early read counts only once those that the model makes before it have passed.
        while found := sizes.unchecked.pop(len(sizes.answers), None):
            found[0].check(sizes, found[1])

    def check(self, sizes: Sizes, value: Any) -> None:
        """Note an answer, and raise `Diverged` unless the graph holds for it."""
        self._define(sizes, value)
        sizes.answers[self.question] = value
        if not self._holds(sizes, value):
            raise Diverged(f"{self.question} read {value!r:.80}", sizes.answers, self.question)
        if sizes.is_limited and not all(compile_expression(x)(sizes) for x in self.limits):
            raise Diverged(f"a size from {self.question} is larger than planned", sizes.answers)

    def _define(self, sizes: Sizes, value: Any) -> None:
        if isinstance(self.size, sympy.Symbol) and self.size.name not in sizes:
            sizes[self.size.name] = total(value)
            if self.rows is not None and is_by_rows(self.size):
                sizes.counts[self.size] = RowCounts(self.rows, value)

    def _holds(self, sizes: Sizes, value: Any) -> bool:
        if self.size is None:
            return repr(value) == self.expected
        if is_by_rows(self.size) and sizes.counts[self.size].counts != value:
            return False
        is_equal = total(value) == evaluate(self.size, sizes)
        return is_equal and all(compile_expression(guard)(sizes) for guard in self.guards)


@dataclass(frozen=True)
class LeafShape:
    """As `expect_shape`, for the result of a leaf that can give way to the code around it."""

    leaf: Any
    __name__ = "expect_shape"

    def __call__(self, result: Tensor, shape: list[int], source: str) -> Tensor:
        try:
            return expect_shape(result, shape, source)
        except RuntimeError:
            text = f"{source} gave the shape {list(result.shape)}"
            raise Diverged(text, {}, leaf=self.leaf) from None


@contextmanager
def real_call() -> Iterator[None]:
    """Run a graph for a call. If that diverges, its leaves' state is put back."""
    visits: dict[Any, Any] = {}
    try:
        with visiting(visits):
            yield
    except Diverged:
        for kept, snapshot in reversed(visits.items()):
            kept.load(snapshot)
        raise


def as_answer(tensor: Tensor) -> Any:
    """A tensor's values as a number, or as nested tuples."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozen(tensor.tolist())


def total(answer: Any) -> int:
    """The number that an answer stands for, which is the sum if it has one for each row."""
    return sum(answer) if isinstance(answer, tuple) else answer  # type: ignore[no-any-return]


def reads_of(graph: fx.GraphModule) -> list[Read]:
    """A graph's reads, in the model's order."""
    found = (node.target for node in graph.graph.nodes if isinstance(node.target, Read))
    return sorted(found, key=lambda read: read.index)
