"""What a node's value looks like."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxmeta.graph.sizes import Dim


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its data.

    `node.meta["spec"]` is one of these, a tuple of them for an op with several results, or the
    example value itself for a node that isn't a tensor.

    Attributes:
        shape: Its shape at the example's sizes.
        stride: Its strides there.
        dtype: Its element type.
        requires_grad: Whether a gradient flows to it.
        device: The device it was captured on.
        sizes: Its shape in terms of the graph's symbols.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    sizes: tuple[Dim, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, tensor: Tensor) -> TensorSpec:
        """The spec of a tensor with concrete sizes."""
        shape = tuple(tensor.shape)
        return cls(shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.device, shape)

    def resized(self, shape: tuple[int, ...]) -> TensorSpec:
        """A dense tensor of another shape, with dimensions in the same order in memory."""
        order = sorted(range(len(shape)), key=lambda d: (self.stride[d] or math.inf, -d))
        stride, step = [0] * len(shape), 1
        for dim in order:
            stride[dim], step = step, step * max(1, shape[dim])
        return TensorSpec(shape, tuple(stride), self.dtype, self.requires_grad, self.device, shape)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that a dense copy takes."""
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.sizes))}]"


def tensors_in(result: Any) -> list[Tensor]:
    """The tensors that an op has returned."""
    values = result if isinstance(result, tuple | list) else [result]
    return [value for value in values if isinstance(value, Tensor)]


def tensor_arguments(*values: Any) -> list[Tensor]:
    """The tensors among an op's arguments. Going through `pytree` takes longer than most ops."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list | dict):
            found += tensor_arguments(*(value.values() if isinstance(value, dict) else value))
    return found


def is_offloaded(tensor: Tensor) -> bool:
    """Whether it has no memory on its device. Its `fetched()` then gives its values there."""
    return getattr(tensor, "is_offloaded", False)


def storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """The storage of a tensor that can be rebuilt from that and its strides, else `None`."""
    is_plain = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_conj():
        return None
    is_wrapper = hasattr(tensor, "__tensor_flatten__") or is_offloaded(tensor)
    return None if is_wrapper or tensor.is_neg() else tensor.untyped_storage()
