"""Answers the model when it reads a tensor's values, or finds that it needs a leaf there.

The answer is the example's real one where that can be had, and else a guess. A flag or a list is
then a constant, and a whole number a symbol; `guarding.py` makes the graph check them. That suits
checks, switches and sizes. Code whose answers would differ in every call is real control flow:

- it tosses a coin, or computes with a real number from the inputs or weights;
- it reads a list that depends on weights, or makes a plain number of such a size;
- it reads what depends on weights in a loop, and is more than a check.
"""

from __future__ import annotations

import enum
import inspect
import math
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import Question, Size, as_answer, node_meta, total
from fxmeta.state import is_about_to_raise, is_library
from fxmeta.tracing.evaluation import Evaluator
from fxmeta.tracing.hints import Lessons, Retrace, Scope
from fxmeta.tracing.recorder import example_shape
from fxmeta.tracing.tracer import Tracer

aten = torch.ops.aten
BRANCHES = "branches on a tensor's value, or reads it as a number"


class Depends(enum.Flag):
    """What a value is computed from, beside sizes, buffers and constants."""

    NOTHING = 0
    INPUTS = enum.auto()
    WEIGHTS = enum.auto()
    DRAWS = enum.auto()


@dataclass
class Asked:
    """One read of a trace.

    Attributes:
        question: Where it is.
        node: The node that will check it.
        answer: What it was taken to find.
        is_early: It depends on no weight.
        scopes: The code around it, the innermost first.
        is_guess: There were no values to tell the answer from.
        size: The symbolic number that the model was given, if it was given one.
        bound: The most that the number can be, where that is known.
        rows: For a count of each row, the number of rows.
    """

    question: Question
    node: fx.Node
    answer: Any
    is_early: bool
    scopes: list[Scope]
    is_guess: bool = False
    size: Any = None
    bound: Any = None
    rows: Any = None


class Reader:
    """The reads of one trace.

    Args:
        tracer: The trace's.
        lessons: From the traces before.
        are_exact: Whether all numbers are given as plain ones.

    Attributes:
        asked: The reads so far.
        probe: A read that was given the other answer, to see whether the model then raises.
    """

    def __init__(self, tracer: Tracer, lessons: Lessons, are_exact: bool) -> None:
        self.tracer, self.lessons, self.are_exact = tracer, lessons, are_exact
        self.evaluator = Evaluator(tracer, lessons.hints)
        self.asked: list[Asked] = []
        self.probe: Asked | None = None
        self._counts: Counter[Any] = Counter()
        self._sizes: dict[fx.Node, Any] = {}
        self._depends: dict[fx.Node, Depends] = {}
        self._late_symbols: set[sympy.Basic] = set()

    def item(self, tensor: Tensor) -> Any:
        """What `tensor.item()` gives."""
        if tensor.numel() != 1:
            raise RuntimeError(
                f"a Tensor with {tensor.numel()} elements cannot be converted to Scalar"
            )
        is_for_error = is_about_to_raise(self.tracer.frame())
        if not is_for_error and (mask := self._counted_by(tensor)) is not None:
            return self.count(mask)
        tensor = tensor.reshape(())
        if tensor.dtype is torch.bool:
            return self.flag(tensor)
        is_whole = not (tensor.is_floating_point() or tensor.is_complex())
        is_size = is_whole and not is_for_error
        return self.number(tensor) if is_size else self.constant(tensor)

    def tolist(self, tensor: Tensor, native: Callable[[Tensor], Any]) -> Any:
        """What `tensor.tolist()` gives. A list is one read, however long it is."""
        tracer = self.tracer
        if tracer.spy or tracer.inside_op:
            return native(tensor)
        with tracer.watch.events.listening(False):
            tensor = tracer.adopt(tensor)
            return self.constant(tensor) if tensor.ndim else tensor.item()

    def _counted_by(self, tensor: Tensor) -> Tensor | None:
        """The mask whose sum a tensor is. That number is the size of what the mask picks."""
        node = self.tracer.recorder.argument(tensor)
        if node.target is not aten.sum.default or tensor.dtype is not torch.long:
            return None
        mask = self.tracer.tensor_of(node.args[0])
        return mask if mask is not None and mask.ndim and mask.dtype is torch.bool else None

    def flag(self, tensor: Tensor) -> bool:
        """The value of a boolean without dimensions."""
        self.end_probe()
        asked, is_in_loop = self._ask(tensor, is_flag=True)
        if is_in_loop and not asked.is_early and asked.question.source not in self.lessons.checks:
            self.probe = asked
            return not asked.answer
        return bool(asked.answer)

    def constant(self, tensor: Tensor) -> Any:
        """A tensor's values, as plain numbers."""
        depends = self.depends(self.tracer.recorder.argument(tensor))
        is_real = tensor.is_floating_point() or tensor.is_complex()
        if is_about_to_raise(self.tracer.frame()):
            real = self.evaluator.value(self.tracer.recorder.argument(tensor))
            return _Unseen("nan") if real is None else _listed(_answer_of(real))
        if not self.probe and (Depends.WEIGHTS in depends or (is_real and depends)):
            self.tracer.make_leaf(BRANCHES)
        for size in tensor.shape:
            int(size)
        return _listed(self._ask(tensor)[0].answer)

    def number(self, tensor: Tensor, bound: Any = None, row_size: Any = None) -> Any:
        """A whole number, as a symbol if it can be one.

        With `row_size`, the tensor has a count of at most that for each row, and this is their sum.
        """
        asked, _ = self._ask(tensor, most=bound if row_size is None else row_size)
        value = total(asked.answer)
        asked.bound, asked.rows = bound, None if row_size is None else tensor.shape[0]
        # Torch takes a symbol to be at least 2. A size may be less, unless the model can tell.
        can_vary = value >= 2 or (bound is not None and _example(bound) >= 2)
        if self.are_exact or asked.question in self.lessons.exact or not can_vary:
            asked.size = value
            return value
        asked.size = _torch.new_count(self.tracer.env, f"v{len(self.asked)}", max(value, 2))
        symbol = _torch.expression(asked.size)
        self.tracer.example_sizes[symbol], self.evaluator.numbers[symbol] = max(value, 2), value
        self._late_symbols |= set() if asked.is_early else {symbol}
        self.tracer.read_symbols.add(symbol)
        if bound is None:
            self.tracer.branches.add(symbol >= 2)
        return asked.size

    def count(self, mask: Tensor) -> Any:
        """How many elements of a boolean tensor are set."""
        node = self.tracer.recorder.argument(mask)
        if node not in self._sizes:
            mask = self.by_batch(mask)
            rows = mask.unsqueeze(-1).sum(list(range(1, mask.ndim + 1)))
            self._sizes[node] = self.number(rows, mask.numel(), math.prod(mask.shape[1:]))
        return self._sizes[node]

    def by_batch(self, x: Tensor) -> Tensor:
        """Undo a flattening of batch and length, so that a rank can count and pick its own rows."""
        size = x.shape[0]
        if isinstance(size, torch.SymInt) and (product := _torch.expression(size)).is_Mul:
            for node in self.evaluator.inputs:
                for rows in node_meta(node)["example"].shape[:1]:
                    if isinstance(rows, torch.SymInt) and _torch.expression(rows) in product.args:
                        return x.unflatten(0, (rows, size // rows))
        return x

    def end_probe(self) -> None:
        """Forward has gone on after the other answer, so that read is no check."""
        if self.probe:
            self.need_leaf(self.probe)

    def need_leaf(self, asked: Asked) -> NoReturn:
        """Make a leaf of the code around a read."""
        self.tracer.make_leaf(BRANCHES, asked.scopes, asked.question.source)

    def learn_from_error(self, error: Exception) -> None:
        """The model has raised. Trace again if that may come of an answer that isn't real."""
        lessons, progress = self.lessons, len(self.tracer.recorder.graph.nodes)
        if self.probe:
            lessons.checks.add(self.probe.question.source)
            raise Retrace
        guessed = (asked.question.source for asked in reversed(self.asked) if asked.is_guess)
        if (line := next(guessed, None)) and not isinstance(error, CaptureError):
            if line not in lessons.failed_at:
                lessons.failed_at[line] = progress
                lessons.flipped.add(line)
                raise Retrace
            if line in lessons.flipped and progress <= lessons.failed_at[line]:
                lessons.flipped.remove(line)  # That got no further, so the fault is elsewhere.
                raise Retrace
        self.fix_small_sizes()
        numbers = [x for x in self.asked if x.is_guess and not isinstance(x.answer, bool)]
        if numbers and lessons.hints.answers and not isinstance(error, CaptureError):
            self.need_leaf(numbers[-1])  # That guess may be at odds with what the call has found.

    def fix_small_sizes(self) -> None:
        """Trace again with plain numbers, if a size of 0 or 1 has been taken for 2."""
        small = (x for x in self.asked if isinstance(x.size, torch.SymInt) and total(x.answer) < 2)
        if questions := {asked.question for asked in small}:
            self.lessons.exact |= questions
            raise Retrace

    def assumptions(self) -> list[str]:
        """The guesses that a plan rests on, one for each line. A size at its bound is none."""
        guessed = (x for x in self.asked if x.is_guess and x.bound is None)
        return list(
            {x.question.source: f"{x.question} reads {x.answer!r:.60}" for x in guessed}.values()
        )

    def depends(self, last: fx.Node) -> Depends:
        """What a node's value is computed from."""
        known, pending = self._depends, [last]
        while pending:
            node = pending[-1]
            if unknown := [source for source in node.all_input_nodes if source not in known]:
                pending += unknown
                continue
            known[pending.pop()] = self._depends_itself(node)
            for source in node.all_input_nodes:
                known[node] |= known[source]
        return known[last]

    def _depends_itself(self, node: fx.Node) -> Depends:
        if node in self.evaluator.inputs:
            return Depends.INPUTS
        if type(node.target) is Size:
            symbols = node.target.expr.free_symbols
            if symbols & self._late_symbols:
                return Depends.WEIGHTS
            return Depends.INPUTS if symbols & self.tracer.read_symbols else Depends.NOTHING
        if self.tracer.is_weight(node):
            return Depends.WEIGHTS
        return Depends.DRAWS if node_meta(node).get("random") else Depends.NOTHING

    def _ask(self, tensor: Tensor, is_flag: bool = False, most: Any = None) -> tuple[Asked, bool]:
        """A new read, and whether this call of the module has come the same way before."""
        tracer, lessons = self.tracer, self.lessons
        if tracer.in_hook_trial:
            tracer.refuse(BRANCHES)
        source, where = tracer.recorder.argument(tensor), tracer.locate()
        lessons.has_read = True
        place, depends = (where["module"], where["source"]), self.depends(source)
        question = Question(*place, self._counts[place])
        frames = traceback.walk_stack(inspect.currentframe())
        stack = (
            tracer.calls[-1],
            *(
                line if is_library(frame.f_code.co_filename) else frame.f_lasti
                for frame, line in frames
            ),
        )
        is_in_loop = self._counts[stack] > 0
        self._counts.update([place, stack])
        node = tracer.recorder.emit(as_answer, (tracer.recorder.sizes, source), {}, None)
        node_meta(node)["once"] = True
        is_early = Depends.WEIGHTS not in depends and Depends.DRAWS not in depends
        asked = Asked(question, node, None, is_early, tracer.scopes())
        is_restless = question.source in lessons.hints.restless
        if not self.probe:
            if depends is Depends.DRAWS and most is None:
                tracer.make_leaf("branches on a random number")
            if not is_early and (is_restless or (is_in_loop and not is_flag)):
                self.need_leaf(asked)
            if is_restless or (is_in_loop and not is_flag and depends):
                self._try_leaf(asked, is_restless and (most is not None or not tensor.ndim))
        self._answer(asked, source, tensor, most)
        self.asked.append(asked)
        return asked, is_in_loop

    def _try_leaf(self, asked: Asked, may_be_module: bool) -> None:
        """For work on the inputs alone, a leaf is worth it if it can be small."""
        is_in_method = any(s.method and s not in self.lessons.unfit for s in asked.scopes[:1])
        if is_in_method or may_be_module:
            self.need_leaf(asked)

    def _answer(self, asked: Asked, source: fx.Node, tensor: Tensor, most: Any) -> None:
        hints, shape = self.lessons.hints, example_shape(tensor)
        if _fits(known := hints.answers.get(asked.question), shape):
            asked.answer = known
            return
        real = self.evaluator.value(source)
        if real is not None and not self.evaluator.is_partial(source):
            asked.answer = _answer_of(real)
            return
        asked.is_guess, is_flipped = True, asked.question.source in self.lessons.flipped
        guess = hints.guesses.get(asked.question) if real is None else _answer_of(real)
        if not _fits(guess, shape):
            guess = None
            if most is not None:
                guess = _filled(shape, _example(most))
            elif asked.is_early and (real := self.evaluator.value(source, True)) is not None:
                guess = _answer_of(real)
        if tensor.dtype is torch.bool and not shape:
            guess = bool(guess) != is_flipped
        elif most is not None and is_flipped:  # As for "all rows have the same".
            guess = (1, *[0] * (shape[0] - 1)) if shape else 1
        elif guess is None and self.probe:
            guess = _filled(shape, 0)
        elif guess is None:
            self.need_leaf(asked)
        asked.answer = guess


class _Unseen(float):
    """In the message of an error, a value that no one rank can work out."""

    def __format__(self, spec: str = "") -> str:
        return "<a value of the whole batch>"

    __repr__ = __str__ = __format__


def _answer_of(real: Tensor) -> Any:
    with _torch.no_dispatch_modes(), _torch.no_function_modes():
        return as_answer(real)


def _example(size: Any) -> int:
    return _torch.example_value(size) if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def _fits(answer: Any, shape: tuple[int, ...]) -> bool:
    if not shape:
        return answer is not None and not isinstance(answer, tuple)
    is_long = isinstance(answer, tuple) and len(answer) == shape[0]
    return is_long and all(_fits(part, shape[1:]) for part in answer[:1])


def _filled(shape: tuple[int, ...], value: int) -> Any:
    return (_filled(shape[1:], value),) * shape[0] if shape else value


def _listed(answer: Any) -> Any:
    return list(map(_listed, answer)) if isinstance(answer, tuple) else answer
