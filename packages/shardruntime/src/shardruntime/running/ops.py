"""The ops that the comm-apply pass adds to a graph. Each takes the rank's `Frame` first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ckptsolve.offloading import fetched
from fxmeta.graph import op_name
from shardruntime.running.redistributing import (
    PendingRedistribution,
    Redistributor,
    finish,
    redistribute,
)
from shardsolve.spmd import Frame, reduced


class WeightExchange(Protocol):
    """Moves weights and their gradients in buckets, in place of their own nodes."""

    def take_value(self, node: str) -> Tensor | None:
        """The weight that was gathered ahead for this node, if it was."""

    def keep_gradient(self, node: str, gradient: Tensor) -> bool:
        """Whether a bucket takes over this node's gradient."""

    def with_earlier(self, node: str, gradient: Tensor) -> Tensor:
        """This node's gradient, with any earlier ones that wait to be reduced."""


class StepFrame(Frame):
    """The frame of a real call, in which an exchange may move the weights ahead of time."""

    exchange: WeightExchange | None = None
    device: torch.device
    deferral: Any = None
    has_drawn = False

    def agreed(self, tensor: Tensor) -> Tensor:
        """Replicas may differ in the last bit, and all ranks must still go one way."""
        axes = [axis for axis, ranks in enumerate(self.mesh) if ranks > 1]
        return reduced(tensor.to(self.device, torch.long), self, axes, "max").to(tensor.dtype)


@dataclass(frozen=True)
class Convert:
    """Changes a tensor's layout in forward, and its gradient's in backward.

    Attributes:
        forward: Redistributes the value.
        backward: Redistributes the gradient.
        dtypes: The tensor's dtype, and the one in which it travels and arrives.
        view: Whether the input lives through the step anyway, so that a slice can be a view.
        node: The name of its node.
    """

    forward: Redistributor
    backward: Redistributor
    dtypes: tuple[torch.dtype, torch.dtype]
    view: bool
    node: str = field(default="", compare=False, repr=False)
    __name__ = "convert"

    @property
    def label(self) -> str:
        """What the printed graph calls it."""
        return "+".join(f"{step.kind}[{step.axis}]" for step in self.forward.steps) or "convert"

    def __call__(self, frame: Frame, x: Tensor) -> Tensor:
        return _Converted.apply(x, self, frame)  # type: ignore[no-any-return]


def redistribute_values(
    converts: Sequence[Convert], tensors: list[Tensor], frame: Frame
) -> PendingRedistribution:
    """The forward of conversions that share their collectives and dtypes."""
    tensors[:] = [_as(fetched(x).detach(), converts[0].dtypes[1]) for x in tensors]
    view = converts[0].view and len(set(converts[0].dtypes)) == 1
    return redistribute(tensors, [convert.forward for convert in converts], frame, view)


def redistribute_gradients(
    converts: Sequence[Convert], tensors: list[Tensor], frame: Frame
) -> PendingRedistribution:
    """Their backward."""
    yield from redistribute(tensors, [convert.backward for convert in converts], frame, view=False)
    return [_as(x, converts[0].dtypes[0]) for x in tensors]


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


class _Converted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convert: Convert, frame: Frame) -> Tensor:
        ctx.convert, ctx.frame = convert, frame
        exchange = getattr(frame, "exchange", None)
        ready = exchange.take_value(convert.node) if exchange else None
        return finish(redistribute_values([convert], [x], frame))[0] if ready is None else ready

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        exchange = getattr(ctx.frame, "exchange", None)
        gradient = exchange.with_earlier(ctx.convert.node, gradient) if exchange else gradient
        if exchange and exchange.keep_gradient(ctx.convert.node, gradient):
            return None, None, None
        return finish(redistribute_gradients([ctx.convert], [gradient], ctx.frame))[0], None, None


@dataclass(frozen=True)
class Seeded:
    """A random op whose numbers depend on the call's seed, its node, and which piece a rank has.

    So replicas draw the same, shards draw different ones, and recomputation repeats them.

    Attributes:
        wrapped: The op.
        device: Where it draws.
        axes: The mesh axes that split its work.
        index: Tells it from the graph's other random ops.
    """

    wrapped: Callable[..., Any]
    device: torch.device
    axes: tuple[int, ...] = field(compare=False, repr=False)
    index: int = field(compare=False, repr=False)

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def __call__(self, frame: Frame, *args: Any, **kwargs: Any) -> Any:
        generators = [g for g in (*args, *kwargs.values()) if isinstance(g, torch.Generator)]
        generators.append(torch.default_generator)
        if self.device.type == "cuda":
            generators.append(torch.cuda.default_generators[self.device.index])
        states: list[Any] = [generator.get_state() for generator in generators]
        # The hash of a tuple of integers is the same in every process.
        seed = hash((frame.seed, self.index, *(frame.coordinate[axis] for axis in self.axes)))
        try:
            for offset, generator in enumerate(generators):
                generator.manual_seed((seed + offset) % 2**63)
            if not isinstance(frame, StepFrame) or frame.has_drawn:
                return self.wrapped(*args, **kwargs)
            # Any leaf may draw, and most don't. Arrays take none of the budget.
            states = [state.numpy().copy() for state in states]
            seeded = [generator.get_state().numpy().tobytes() for generator in generators]
            result = self.wrapped(*args, **kwargs)
            frame.has_drawn = seeded != [g.get_state().numpy().tobytes() for g in generators]
            return result
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state if isinstance(state, Tensor) else torch.from_numpy(state))
