"""Rewrites ops whose plain form hides that they work row by row. The graph's numbers stay.

- A mean over rows becomes a sum, divided by a count that the whole batch gives.
- An op that takes only a shape or a dtype from a tensor no longer reads that tensor.
- `x[arange(batch), ...]` gets row numbers of its own, which start anew in each micro-batch.
- `squeeze` names its result's shape, as a micro-batch may have a single row. So does a reshape
  that was given the batch's size as a plain number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ckptsolve.batching.rows import (
    CLASS_LOSSES,
    LOSSES,
    RowTracker,
    aten_arguments,
    aten_name,
    reduced_dims,
)
from fxmeta import Dim, Size, TensorSpec
from fxmeta.graph import evaluate, node_meta, reset_meta, share_of, signature_of, spec_of

aten = torch.ops.aten
NONE, MEAN, SUM = 0, 1, 2
RESHAPES = {"squeeze": aten.reshape.default, "reshape_as": aten.reshape.default}
RESHAPES |= {"expand_as": aten.expand.default, "broadcast_to": aten.expand.default}
FACTORIES = {
    "new_zeros": aten.zeros.default, "new_ones": aten.ones.default, "new_full": aten.full.default,
    "new_empty": aten.empty.memory_format,
}  # fmt: skip


class NodeMaker:
    """Adds nodes with their specs to a captured graph, before the node `at`."""

    def __init__(self, graph: fx.GraphModule, at: fx.Node) -> None:
        self.graph, self.at, self.example = graph.graph, at, signature_of(graph).example

    def size(self, size: Dim) -> Any:
        """An argument for a size."""
        if isinstance(size, int):
            return size
        node = self._node(Size(size), (next(iter(self.graph.nodes)),), {})
        node_meta(node)["spec"] = evaluate(size, self.example)
        return node

    def call(
        self, op: Any, args: Any, sizes: Sequence[Dim], dtype: torch.dtype, /, **kwargs: Any
    ) -> fx.Node:
        """A node that gives a dense tensor."""
        node, shape = self._node(op, args, kwargs), tuple(evaluate(n, self.example) for n in sizes)
        specs = [node_meta(source)["spec"] for source in node.all_input_nodes]
        tensors = [spec for spec in specs if isinstance(spec, TensorSpec)]
        is_real = dtype.is_floating_point or dtype.is_complex
        node_meta(node)["spec"] = TensorSpec(
            shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), dtype,
            is_real and any(spec.requires_grad for spec in tensors),
            tensors[0].device if tensors else kwargs["device"], tuple(sizes),
        )  # fmt: skip
        return node

    def reshaped(self, x: fx.Node, sizes: Sequence[Dim]) -> fx.Node:
        """`x` in another shape."""
        args = x, [self.size(size) for size in sizes]
        return self.call(aten.reshape.default, args, sizes, spec_of(x).dtype)

    def _node(self, op: Any, args: Any, kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(self.at):
            name = str(getattr(op, "__name__", "op")).partition(".")[0]
            node = self.graph.create_node("call_function", op, tuple(args), kwargs, name)
        reset_meta(node, like=self.at)
        return node


def expose_rows(graph: fx.GraphModule, rows: RowTracker) -> None:
    """Rewrite a graph in place, and tell `rows` of the new row numbers."""
    for node in list(graph.graph.nodes):
        name = aten_name(node) if node.op == "call_function" else ""
        if not name or not rows.touches(node):
            continue
        make, spec = NodeMaker(graph, node), node_meta(node)["spec"]
        if not isinstance(spec, TensorSpec):
            continue
        if name in RESHAPES or (name in ("reshape", "unflatten") and _fixes_rows(node, rows)):
            node.target, node.kwargs = RESHAPES.get(name, aten.reshape.default), {}
            node.args = node.args[0], [make.size(size) for size in spec.sizes]
        elif name in FACTORIES:
            node.target, node.args = FACTORIES[name], node.args[1:]
            node.kwargs = {"dtype": spec.dtype, "device": spec.device}
        elif name == "type_as" or node.target is aten.to.other:
            node.target, node.kwargs = aten.to.device, {}
            node.args = node.args[0], spec.device, spec.dtype
        elif name == "index":
            _number_rows(node, make, rows)
        elif name == "div":
            _divide_by_count(node, make, rows)
        elif rows.gives_batch(node):
            continue
        elif name == "mean":
            _mean(node, make)
        elif name in LOSSES | CLASS_LOSSES and aten_arguments(node)["reduction"] == MEAN:
            _mean_loss(node, make)


def _fixes_rows(node: fx.Node, rows: RowTracker) -> bool:
    """Whether a size that follows the batch's is given as a plain number."""
    given, sizes = aten_arguments(node), spec_of(node).sizes
    numbers = next(value for value in given.values() if isinstance(value, list | tuple))
    first = given["dim"] % len(spec_of(given["self"]).shape) if "dim" in given else 0
    pairs = zip(numbers, sizes[first:], strict=False)
    return any(isinstance(n, int) and n != -1 and rows.varies([size]) for n, size in pairs)


def _number_rows(node: fx.Node, make: NodeMaker, rows: RowTracker) -> None:
    x, indices = aten_arguments(node)["self"], list(aten_arguments(node)["indices"])
    for dim, index in enumerate(indices):
        if index is None or spec_of(x).sizes[dim] != rows.batch or not _counts(index, rows.batch):
            continue
        size, device = make.size(rows.batch), spec_of(index).device
        counter = make.call(aten.arange.default, [size], [rows.batch], torch.long, device=device)
        indices[dim] = make.reshaped(counter, spec_of(index).sizes)
        rows.counters.update((counter, indices[dim]))
    node.args = x, indices


def _counts(node: Any, batch: Dim) -> bool:
    """Whether a node is `arange(batch)`, in any shape."""
    while aten_name(node) in ("unsqueeze", "reshape") or (
        node.target is aten.add.Tensor and node.args[1] == 0
    ):
        node = node.args[0]
    return node.target is aten.arange.default and spec_of(node).sizes == (batch,)


def _divide_by_count(node: fx.Node, make: NodeMaker, rows: RowTracker) -> None:
    x, by = node.args[:2]
    if not (isinstance(x, fx.Node) and isinstance(by, fx.Node) and isinstance(by.target, Size)):
        return
    is_plain = node.target is aten.div.Tensor and type(node_meta(by)["spec"]) is int
    if is_plain and rows.gives_batch(by) and spec_of(x).dtype.is_floating_point:
        sizes, wide = spec_of(x).sizes, _wide(spec_of(x).dtype)
        total = x if wide == spec_of(x).dtype else make.call(aten.to.dtype, (x, wide), sizes, wide)
        _replace_by_share(node, make, total, _count(make, by.target.expr, x))


def _mean(node: fx.Node, make: NodeMaker) -> None:
    given, spec, dims = aten_arguments(node), spec_of(node), reduced_dims(node)
    x, wide = given["self"], _wide(spec.dtype)
    args = x, dims, bool(given.get("keepdim"))
    total = make.call(aten.sum.dim_IntList, args, spec.sizes, wide, dtype=wide)
    count = _count(make, math.prod(spec_of(x).sizes[dim] for dim in dims), x)
    _replace_by_share(node, make, total, count)


def _mean_loss(node: fx.Node, make: NodeMaker) -> None:
    given, dtype = aten_arguments(node), spec_of(node).dtype
    x, target = given["self"], given["target"]
    terms = spec_of(x).sizes
    if aten_name(node) in LOSSES:
        if spec_of(target).shape != spec_of(x).shape:
            return
        count = _count(make, math.prod(terms), x)
    elif len(terms) < 2:
        return
    else:
        terms = (terms[0], *terms[2:])
        is_by_label = len(spec_of(target).shape) == len(terms)
        count = _labels(make, given) if is_by_label else _count(make, math.prod(terms), x)
    # A 16-bit sum of many terms would lose them, or overflow.
    is_narrow = dtype != _wide(dtype)
    args = list((given | {"reduction": NONE if is_narrow else SUM}).items())
    by_keyword = {name: args.pop()[1] for name in ["log_target"] if name in given}
    sizes = terms if is_narrow else ()
    total = make.call(node.target, [value for _, value in args], sizes, dtype, **by_keyword)
    if is_narrow:
        total = make.call(aten.sum.default, [total], (), _wide(dtype), dtype=_wide(dtype))
    _replace_by_share(node, make, total, count)


def _labels(make: NodeMaker, given: dict[str, Any]) -> fx.Node:
    """The number of labels that count, or the sum of their classes' weights."""
    target, weight = given["target"], given["weight"]
    sizes, dtype = spec_of(target).sizes, torch.long
    counted = make.call(aten.ne.Scalar, (target, given["ignore_index"]), sizes, torch.bool)
    if weight is not None:
        labels = make.call(aten.mul.Tensor, (target, counted), sizes, spec_of(target).dtype)
        weights = make.call(aten.index.Tensor, (weight, [labels]), sizes, spec_of(weight).dtype)
        counted = make.call(aten.mul.Tensor, (weights, counted), sizes, spec_of(weight).dtype)
        dtype = _wide(spec_of(weight).dtype)
    return make.call(aten.sum.default, [counted], (), dtype, dtype=dtype)


def _count(make: NodeMaker, size: Dim, beside: fx.Node) -> fx.Node:
    args, device = [make.size(size)], spec_of(beside).device
    return make.call(
        aten.scalar_tensor.default, args, (), torch.long, dtype=torch.long, device=device
    )


def _replace_by_share(node: fx.Node, make: NodeMaker, total: fx.Node, count: fx.Node) -> None:
    spec, wide = spec_of(node), spec_of(total).dtype
    new = make.call(share_of, (total, count), spec.sizes, wide)
    if wide != spec.dtype:
        new = make.call(aten.to.dtype, (new, spec.dtype), spec.sizes, spec.dtype)
    node_meta(new)["spec"] = replace(spec_of(new), requires_grad=spec.requires_grad)
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
