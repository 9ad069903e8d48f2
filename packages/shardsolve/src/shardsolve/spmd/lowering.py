"""What one rank runs for an op, once its factors are assigned to mesh axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fxmeta import Input, OpCall, Size, TensorSpec
from fxmeta.graph import (
    Message,
    Sizes,
    evaluate,
    has_cases,
    in_context_of,
    op_name,
    sample,
    tensors_in,
)
from shardsolve import _torch
from shardsolve.spmd.frames import Frame, logged_messages, reduced
from shardsolve.spmd.operation import Factors, LocalCall, Operand, Operation
from shardsolve.spmd.partition import Partition

FRAME, RESULT = "<frame>", "<result>"


@dataclass(frozen=True)
class LocalContext:
    """One rank's part of one op in one call, and its collectives.

    It is the first argument of the functions that a rule gives as `local` and `finish`.

    Attributes:
        part: How the op is split.
    """

    part: Partition
    frame: Frame

    def size(self, name: str) -> int:
        """The whole size of a factor."""
        return evaluate(self.part[name].size, self.frame)

    def offset(self, name: str) -> int:
        """Where this rank's piece of a factor starts."""
        factor = self.part[name]
        if not factor.cuts:
            return 0
        return self.frame.bounds(*factor.cuts[0])[0] * evaluate(factor.inner, self.frame)

    def ranges(self, name: str) -> list[range]:
        """Each rank's piece of a factor along `part.exchange_axis`, or else this rank's alone."""
        frame, axis, factor = self.frame, self.part.exchange_axis, self.part[name]
        if not factor.cuts:
            return [range(self.size(name))]
        inner = evaluate(factor.inner, frame)
        frames = [frame] if axis is None else frame.along(axis)
        bounds = (each.bounds(*factor.cuts[0]) for each in frames)
        return [range(start * inner, (start + size) * inner) for start, size in bounds]

    def sum(self, tensor: Tensor, *names: str) -> Tensor:
        """The sum over the ranks that split these factors, for each to use in its own way."""
        return _Sum.apply(tensor, self.frame, self.part.axes(*names))  # type: ignore[no-any-return]

    def max(self, tensor: Tensor, *names: str) -> Tensor:
        """The maximum over those ranks, with no gradient."""
        return reduced(tensor, self.frame, self.part.axes(*names), "max")


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, frame: Frame, axes: tuple[int, ...]) -> Tensor:
        ctx.over = frame, axes
        return reduced(tensor, frame, axes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return reduced(gradient, *ctx.over), None, None


@dataclass(frozen=True)
class LocalOp:
    """The graph op that runs a rule's own function."""

    function: Callable[..., Any]
    part: Partition

    @property
    def __name__(self) -> str:
        return op_name(self.function).lstrip("_")

    @property
    def has_cases(self) -> bool:
        return has_cases(self.function)

    def __call__(self, frame: Frame, *args: Any, **kwargs: Any) -> Any:
        return self.function(LocalContext(self.part, frame), *args, **kwargs)


def lower(operation: Operation, factors: Factors | None, part: Partition) -> list[LocalCall]:
    """The calls that a rank makes. Arguments hold `Operand`s, `Size`s, `FRAME` and `RESULT`."""
    args = tuple(FRAME if isinstance(arg, Sizes) else arg for arg in operation.args)  # For a read.
    call: LocalCall = (operation.target, args, dict(operation.kwargs))
    if factors is None:
        return [call]
    # An unread argument comes in any layout, so not even a whole op may take its shape from it.
    if factors.rewrite and (part.axes() or factors.unread):
        call = factors.rewrite(part)
    if not part.axes():
        return [call]
    if factors.local and factors.local_for and part.axes(*factors.local_for):
        local = in_context_of(call[0], LocalOp(factors.local, part))
        call = (local, (FRAME, *call[1]), call[2])
    if factors.finish and (last := factors.finish(part)):
        return [call, (LocalOp(last[0], part), (FRAME, RESULT, *last[1]), last[2])]
    return [call]


def substitute(value: Any, lookup: Callable[[Any], Any], sequence: type = list) -> Any:
    """Arguments with each stand-in replaced by what `lookup` gives for it."""
    if isinstance(value, tuple | list):
        return sequence(substitute(item, lookup, sequence) for item in value)
    stands_in = isinstance(value, Operand | Size) or value is FRAME or value is RESULT
    return lookup(value) if stands_in else value


def op_call(call: LocalCall, inputs: list[TensorSpec], frame: Frame) -> OpCall:
    """A lowered call in the form that is costed. `RESULT` is the last of `inputs`."""

    def lookup(value: Any) -> Any:
        if isinstance(value, Size):
            return value(frame)
        return (
            frame if value is FRAME else Input(len(inputs) - 1 if value is RESULT else value.index)
        )

    kwargs = tuple((name, substitute(value, lookup, tuple)) for name, value in call[2].items())
    args = substitute(call[1], lookup, tuple)
    return OpCall(call[0], args, kwargs, tuple(inputs), tuple(map(type, args)))


@lru_cache(maxsize=4096)
def traffic(call: OpCall) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    """The collectives of a per-rank op in forward and in backward, from a run on fake tensors."""
    cpu = torch.device("cpu")
    with _torch.fake_tensors(), torch.inference_mode(False), torch.enable_grad():
        inputs = [sample(spec, cpu, fill=False) for spec in call.inputs]
        with logged_messages() as forward:
            result = call.run(inputs, cpu)
        outputs = [t for t in tensors_in(result) if t.requires_grad]
        with logged_messages() as backward:
            if outputs:
                torch.autograd.backward(outputs, [torch.empty_like(t) for t in outputs])
    return tuple(forward), tuple(backward)


def communicates(target: Any) -> bool:
    """Whether a lowered call may contain collectives."""
    return isinstance(getattr(target, "wrapped", target), LocalOp)
