"""Builds a graph of pure ops from a trace that has views and in-place writes.

Tensors that share a storage form a tree of views under one root. A write to any of them becomes a
new value for the root, and the others are derived from that again when next read.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import (
    SYMBOLIC,
    NodeMeta,
    ScheduledNumber,
    Size,
    WriteThrough,
    node_meta,
    op_name,
    overwrite,
)
from fxmeta.state import is_scheduled

aten = torch.ops.aten

RESHAPES = {
    aten.reshape, aten.reshape_as, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze,
    aten.alias, aten.contiguous,
}  # fmt: skip
SCATTERS = {aten.slice: aten.slice_scatter.default, aten.select: aten.select_scatter.default}
SELF_INVERSE = {aten.transpose, aten.t, aten.swapaxes, aten.mT, aten.numpy_T}


@dataclass(eq=False)
class TracedValue:
    """The node that holds a traced tensor's current value.

    For a view, `op`, `args`, `kwargs` and `index` say how it comes from `parent`.
    """

    node: fx.Node
    example: Tensor
    parent: TracedValue | None = None
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    index: int | None = None
    writes: int = 0

    @property
    def root(self) -> TracedValue:
        return self.parent.root if self.parent else self

    @property
    def has_own_history(self) -> bool:
        """A detached tensor shares its parent's values, but not what a write makes it depend on.

        Every tensor from a factory such as `torch.zeros` reaches the model detached.
        """
        return self.op is aten.detach.default and self.example.requires_grad


class Recorder:
    """Adds nodes to a graph, and knows which node each traced tensor stands for."""

    def __init__(self, locate: Callable[[], NodeMeta], refuse: Callable[..., Any]) -> None:
        self.graph = fx.Graph()
        self.sizes = self.graph.placeholder("sizes")
        self.values: dict[int, TracedValue] = {}
        self.locate, self.refuse = locate, refuse
        # For each number on a schedule, by its place on the tape.
        self.scheduled: dict[int, fx.Node] = {}
        self.write_count = 0
        self._numbers: dict[Any, fx.Node] = {}

    def emit(self, op: Any, args: Any, kwargs: Any, example: Any) -> fx.Node:
        """A node that calls `op`. Traced tensors among the arguments become their nodes."""
        args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), self.argument)  # type: ignore[misc]
        node = self.graph.create_node("call_function", op, args, kwargs, op_name(op))
        node_meta(node).update(self.locate() | {"example": _frozen(example)})
        return node

    def argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.read(self.values[id(value)])
        if is_scheduled(value):
            return self._scheduled(value)
        if not isinstance(value, SYMBOLIC):
            return value
        expr = _torch.expression(value)
        if not expr.free_symbols:
            return _torch.example_value(value)
        if expr not in self._numbers:
            self._numbers[expr] = self.emit(Size(expr), (self.sizes,), {}, value)
        return self._numbers[expr]

    def _scheduled(self, number: Any) -> fx.Node:
        if number.position not in self.scheduled:
            op = ScheduledNumber(sympy.Symbol(f"s{len(self.scheduled)}"), number.value)
            self.scheduled[number.position] = node = self.emit(op, (self.sizes,), {}, number.value)
            # Before every op, as one that was recorded with the plain value may be given it.
            self.graph.find_nodes(op="placeholder")[-1].append(node)
        return self.scheduled[number.position]

    def nodes_after(self, last: fx.Node) -> list[fx.Node]:
        """The nodes that were added since that one was the last."""
        return list(itertools.takewhile(lambda node: node is not last, reversed(self.graph.nodes)))

    def pick(self, node: fx.Node, index: int, example: Any) -> fx.Node:
        return self.emit(operator.getitem, (node, index), {}, example)

    def bind(self, tensor: Tensor, node: fx.Node) -> TracedValue:
        """Make `tensor`, which has a storage of its own, stand for `node`."""
        self.values[id(tensor)] = value = TracedValue(node, tensor)
        return value

    def bind_view(
        self,
        tensor: Tensor,
        node: fx.Node,
        parent: TracedValue,
        call: fx.Node | None,
        index: int | None,
    ) -> None:
        """Make `tensor` a view of `parent`; `call` is `None` if it can't be derived again."""
        value = TracedValue(node, tensor, parent, index=index, writes=parent.root.writes)
        if call:
            value.op, value.args, value.kwargs = call.target, call.args[1:], dict(call.kwargs)
        self.values[id(tensor)] = value

    def read(self, value: TracedValue) -> fx.Node:
        if value.parent and value.writes != value.root.writes:
            if value.op is None:
                self.refuse("writes in place to a tensor that a custom function or leaf returned")
            args = (self.read(value.parent), *value.args)
            if value.has_own_history:
                value.node = self.emit(overwrite, (value.node, args[0]), {}, value.example)
            elif value.index is None:
                value.node = self.emit(value.op, args, value.kwargs, value.example)
            else:
                pieces = value.op(value.parent.example, *_examples(value.args), **value.kwargs)
                whole = self.emit(value.op, args, value.kwargs, pieces)
                value.node = self.pick(whole, value.index, value.example)
            value.writes = value.root.writes
        return value.node

    def write(self, tensor: Tensor, new: fx.Node) -> None:
        """Record that `tensor` now holds `new`."""
        value = self.values[id(tensor)]
        self.write_count += 1
        if tensor.requires_grad and not torch.is_grad_enabled():
            new = self.emit(overwrite, (self.read(value), new), {}, tensor)
        while value.parent:
            held, new = new, self._scatter(value, value.parent, new)
            if value.has_own_history:
                value.node, value.writes = held, value.root.writes + 1
            value = value.parent
        value.node = new
        value.writes += 1

    def _scatter(self, view: TracedValue, parent: TracedValue, new: fx.Node) -> fx.Node:
        """The parent's value once its view holds `new`."""
        kind: Any = getattr(view.op, "overloadpacket", None)
        like = parent.example
        if kind is None:
            self.refuse("writes in place to a tensor that a custom function or leaf returned")
        if kind in (aten.as_strided, aten.view, aten.view_as_real, aten.view_as_complex):
            self.refuse(f"writes in place through {kind}", "compute a new tensor instead")
        if kind is aten.detach:
            if not like.requires_grad:
                return self.emit(aten.detach.default, (new,), {}, like)
            return self.emit(overwrite, (self.read(parent), new), {}, like)
        if kind in RESHAPES:
            return self.emit(aten.reshape.default, (new, list(like.shape)), {}, like)
        if kind in SELF_INVERSE:
            return self.emit(view.op, (new, *view.args), view.kwargs, like)
        scatter = SCATTERS.get(kind) or WriteThrough(view.op, view.index)
        return self.emit(scatter, (self.read(parent), new, *view.args), view.kwargs, like)


@dataclass(frozen=True)
class TensorMetadata:
    """A traced tensor's metadata as it was when its node was made."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool
    device: torch.device

    @classmethod
    def of(cls, t: Tensor) -> TensorMetadata:
        return cls(tuple(t.shape), t.stride(), t.dtype, t.requires_grad, t.device)


def example_shape(tensor: Tensor | TensorMetadata) -> tuple[int, ...]:
    """A traced tensor's shape at the example's sizes."""
    return tuple(_torch.example_value(n) if isinstance(n, SYMBOLIC) else n for n in tensor.shape)


def _frozen(example: Any) -> Any:
    if isinstance(example, tuple | list):
        return tuple(map(_frozen, example))
    return TensorMetadata.of(example) if isinstance(example, Tensor) else example


def _examples(args: Any) -> Any:
    return fx.node.map_arg(args, lambda node: node_meta(node)["example"])
