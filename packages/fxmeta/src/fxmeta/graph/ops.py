"""Ops that captured graphs use beside ATen's. All but `write_back` leave their inputs alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxmeta import _torch


def op_name(op: Any) -> str:
    """A short name, such as `linear`."""
    return str(getattr(op, "__name__", type(op).__name__)).split(".")[0]


def layers(op: Any) -> list[Any]:
    """An op, what it wraps, what that wraps, and so on."""
    return [op, *layers(op.wrapped)] if hasattr(op, "wrapped") else [op]


def snapshot(buffer: Tensor) -> Tensor:
    """The value that a buffer had before this step updated it."""
    return buffer.clone()


def write_back(buffer: Tensor, value: Tensor) -> None:
    """Store a buffer's new value."""
    with torch.no_grad():
        buffer.copy_(value)


fx.node.has_side_effect(write_back)


def expect_shape(result: Tensor, shape: list[int], source: str) -> Tensor:
    """Check a shape that was found by a trial, as later nodes have it built in."""
    if list(result.shape) != list(shape):
        if isinstance(result, _torch.FakeTensor):  # Costing has tried it on other values.
            return result.sum().expand(shape).to(result.dtype)
        raise RuntimeError(
            f"{source} returned the shape {list(result.shape)}, and was planned with {list(shape)}."
            " The shapes of a leaf's results must not depend on values: pad them, or make the leaf "
            "take in the code that reads them."
        )
    return result.view_as(result)


def share_of(total: Tensor, count: Tensor) -> Tensor:
    """A sum's part of a mean. With nothing to count it is NaN, and its gradient is zero."""
    is_counted = count != 0
    return (total / count.where(is_counted, 1)).where(is_counted, torch.nan)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        return new.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """The values of `new` with the history of `old`, as a write under `no_grad` leaves it."""
    return _Overwrite.apply(old, new.detach())  # type: ignore[no-any-return]


@dataclass(frozen=True)
class WriteThrough:
    """A copy of `base` in which one view holds `value`."""

    view: Callable[..., Any]
    index: int | None
    __name__ = "write_through"

    def __call__(self, base: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base = base.clone()
        # Views that come in a list can't be written to, so go by position instead.
        positions = torch.arange(base.numel(), device=base.device).view(base.shape)
        chosen = self.view(positions, *args, **kwargs)
        chosen = chosen if self.index is None else chosen[self.index]
        return base.flatten().index_put((chosen.flatten(),), value.flatten()).view(base.shape)


@dataclass(frozen=True)
class OutOfPlace:
    """Runs an op on copies of the arguments it writes to: gives its results, then the copies."""

    wrapped: Callable[..., Any]
    written: tuple[int | str, ...]

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        values: dict[Any, Any] = dict(enumerate(args)) | kwargs  # type: ignore[operator]
        for key in self.written:
            values[key] = values[key].clone()
        result = self.wrapped(
            *(values[i] for i in range(len(args))), **{name: values[name] for name in kwargs}
        )
        results = result if isinstance(result, tuple | list) else (result,)
        return (*results, *(values[key] for key in self.written))


@dataclass(frozen=True)
class Autocast:
    """An op whose inner ops autocast, so that its casts can't be nodes of their own."""

    wrapped: Callable[..., Any]
    device_type: str
    dtype: torch.dtype

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, self.dtype, cache_enabled=False):
            return self.wrapped(*args, **kwargs)


@dataclass(frozen=True)
class AttentionKernels:
    """An op that was called under `sdpa_kernel`, with the backends in their order."""

    wrapped: Callable[..., Any]
    backends: tuple[str, ...]

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        backends = [getattr(SDPBackend, name) for name in self.backends]
        with sdpa_kernel(backends, set_priority=True):
            return self.wrapped(*args, **kwargs)


def in_context_of(op: Any, other: Callable[..., Any]) -> Callable[..., Any]:
    """Another function, under the autocast and attention kernels that an op was captured with."""
    if isinstance(op, Autocast | AttentionKernels):
        return replace(op, wrapped=in_context_of(op.wrapped, other))
    return other


def is_random(op: Any) -> bool:
    """Whether an ATen op may draw random numbers."""
    return isinstance(op, _torch.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags
