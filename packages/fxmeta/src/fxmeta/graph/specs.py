"""What a node's value looks like, and how to read a node."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph.ops import layers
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


def tensor_specs(node: fx.Node) -> list[TensorSpec]:
    """The tensors that a node gives, in order."""
    spec = node.meta.get("spec")
    values = spec if isinstance(spec, tuple) else (spec,)
    return [value for value in values if isinstance(value, TensorSpec)]


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """The distinct nodes that give this node a tensor, in order of first use."""
    return [n for n in node.all_input_nodes if isinstance(n.meta.get("spec"), TensorSpec)]


def picked_output(node: fx.Node) -> tuple[fx.Node, int] | None:
    """For a `getitem` of a tensor: the op with several results, and which tensor of them."""
    if node.target is not operator.getitem or not isinstance(node.meta.get("spec"), TensorSpec):
        return None
    source, index = node.args
    assert isinstance(source, fx.Node) and isinstance(index, int)
    return source, sum(isinstance(spec, TensorSpec) for spec in source.meta["spec"][:index])


def operator_of(node: fx.Node) -> Any:
    """The op that a node runs, without the wrappers that capture puts around some."""
    return layers(node.target)[-1]


def origin(node: fx.Node) -> str:
    """The module and the line that a node comes from, for messages."""
    return f"{node.meta.get('module') or 'the model'} ({node.meta.get('source')})"


def tensors_in(result: Any) -> list[Tensor]:
    """The tensors that an op has returned."""
    values = result if isinstance(result, tuple | list) else [result]
    return [value for value in values if isinstance(value, Tensor)]


def bind_arguments(op: _torch.OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    bound = {}
    for position, argument in enumerate(_torch.schema(op).arguments):
        if position < len(args):
            bound[argument.name] = args[position]
        else:
            bound[argument.name] = kwargs.get(argument.name, argument.default_value)
    return bound


def arguments(node: fx.Node) -> dict[str, Any]:
    """A node's arguments by their names in the op's schema, or by position if it has none."""
    op = operator_of(node)
    if isinstance(op, _torch.OpOverload):
        return bind_arguments(op, node.args, node.kwargs)
    return {str(position): value for position, value in enumerate(node.args)} | dict(node.kwargs)


def fetch(root: Any, path: str) -> Any:
    """The attribute at a dotted path."""
    for name in path.split("."):
        root = getattr(root, name)
    return root


def storage_of(tensor: Any) -> torch.UntypedStorage | None:
    """The storage of a tensor that can be rebuilt from that and its strides, else `None`."""
    is_plain = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_conj():
        return None
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return None if is_wrapper or tensor.is_neg() else tensor.untyped_storage()
