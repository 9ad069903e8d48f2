"""The pass that runs an output layer and its loss in chunks of rows, so that no logits are whole.

Each chunk's gradient is taken as soon as its loss is, so nothing is computed twice. What waits for
backward is the gradient of the layer's input and weight, which only have to be scaled.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from fxmeta.graph import arguments, copy_graph, cost_of, node_meta, reset_meta, spec_of

aten = torch.ops.aten
MEAN, SUM = 1, 2
MOST_CHUNKS = 16
ROW_OPS = (aten.reshape.default, aten.flatten.using_ints, aten.contiguous.default)
ElementOp = tuple[Any, tuple[Any, ...]]


def chunk_loss(graph: fx.GraphModule) -> fx.GraphModule:
    """Fuse each `linear` whose result goes only into a cross entropy with that loss.

    Casts, reshapes, slices of rows and scalings may lie between them. Logits that the model
    returns can't be chunked: keep only the loss with `output=`.

    Returns:
        A copy that needs annotating, or the graph itself if it has no such pair.
    """
    losses: dict[str, Any] = {"op": "call_function", "target": aten.cross_entropy_loss.default}
    if not any(map(_path_to_logits, graph.graph.find_nodes(**losses))):
        return graph
    result = copy_graph(graph)
    for loss in result.graph.find_nodes(**losses):
        if path := _path_to_logits(loss):
            _fuse(loss, path)
    result.recompile()
    return result


def has_chunked_loss(graph: fx.GraphModule) -> bool:
    """Whether `chunk_loss` has fused anything in a graph."""
    return any(isinstance(node.target, ChunkedLoss) for node in graph.graph.nodes)


def charge_at_least(chunked: fx.GraphModule, plain: fx.GraphModule) -> None:
    """Chunks are for saving memory: don't let noise in the costs make them look faster too."""
    seconds = [sum(cost_of(n).seconds for n in g.graph.nodes) for g in (plain, chunked)]
    node = next(n for n in chunked.graph.nodes if isinstance(n.target, ChunkedLoss))
    cost, extra = cost_of(node), max(0.0, seconds[0] - seconds[1])
    node_meta(node)["cost"] = replace(cost, forward_seconds=cost.forward_seconds + extra)


def _path_to_logits(loss: fx.Node) -> list[fx.Node]:
    """The nodes from a linear layer to this loss, if it can be chunked."""
    call = arguments(loss)
    node, path = call["self"], []
    shape, weight = spec_of(node).shape, call["weight"]
    if len(shape) != 2 or spec_of(call["target"]).shape != shape[:1]:
        return []
    if call["reduction"] not in (MEAN, SUM) or (weight and spec_of(weight).requires_grad):
        return []
    while node.op == "call_function" and len(node.users) == 1:
        path.append(node)
        if node.target is aten.linear.default:
            matrix, bias = spec_of(node.args[1]).shape, arguments(node)["bias"]
            is_plain = len(matrix) == 2 and (not bias or spec_of(bias).shape == matrix[:1])
            return path[::-1] if is_plain and matrix[0] == shape[1] >= matrix[1] else []
        if not (_is_elementwise(node) or _keeps_rows(node, shape[1])):
            break
        node = node.args[0]
    return []


def _is_elementwise(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    alone = node.all_input_nodes == list(node.args[:1]) and not node.kwargs
    is_constant = not any(isinstance(value, fx.Node) for value in node.args[1:])
    return (is_pointwise or node.target is aten.to.dtype) and alone and is_constant


def _keeps_rows(node: Any, classes: int) -> bool:
    if node.target is not aten.slice.Tensor and node.target not in ROW_OPS:
        return False
    before, after = spec_of(node.args[0]).shape, spec_of(node).shape
    return bool(before[-1] == after[-1] == classes)


def _fuse(loss: fx.Node, path: list[fx.Node]) -> None:
    graph, layer, call = loss.graph, arguments(path[0]), arguments(loss)
    classes, width = spec_of(layer["weight"]).shape
    chunks = min(MOST_CHUNKS, math.ceil(2 * classes / width))
    steps = tuple((n.target, tuple(n.args[1:])) for n in path[1:] if _is_elementwise(n))
    options = call["reduction"], call["ignore_index"], call["label_smoothing"]
    op = ChunkedLoss(math.ceil(spec_of(call["self"]).shape[0] / chunks), steps, *options)
    rows = layer["input"]
    # The rows go through the logits' slices and reshapes, with another last dimension.
    node: Any
    for node in path[1:]:
        if not _is_elementwise(node):
            sizes = [[*node.args[1][:-1], width]] if node.target is aten.reshape.default else None
            node.args = (rows, *(sizes or node.args[1:]))
            reset_meta(node, like=node)
            rows = node
    loss.target, loss.kwargs = op, {}
    loss.args = (rows, layer["weight"], layer["bias"], call["target"], call["weight"])
    reset_meta(loss, like=path[0])
    for node in reversed(path):
        if not node.users:
            graph.erase_node(node)


@dataclass(frozen=True)
class ChunkedLoss:
    """`cross_entropy(steps(linear(x, weight, bias)), labels)`, so many rows at a time."""

    rows: int
    steps: tuple[ElementOp, ...]
    reduction: int
    ignore_index: int
    label_smoothing: float
    __name__ = "chunked_loss"

    def __call__(self, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, scales: Any) -> Tensor:
        needs = [
            torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)
        ]
        total: Tensor = _ChunkedSum.apply(x, weight, bias, labels, scales, self, needs)
        if self.reduction == SUM:
            return total
        counted = labels != self.ignore_index
        count = counted if scales is None else scales[labels * counted] * counted
        # With no label to count, the mean is NaN and its gradient is zero.
        share = total / count.sum().where(counted.any(), 1)
        return share.to(total.dtype).where(counted.any(), math.nan)

    def summed(self, logits: Tensor, labels: Tensor, scales: Tensor | None) -> Tensor:
        """One chunk's loss."""
        for op, rest in self.steps:
            logits = op(logits, *rest)
        options = SUM, self.ignore_index, self.label_smoothing
        return aten.cross_entropy_loss(logits, labels, scales, *options)  # type: ignore[no-any-return]


class _ChunkedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        labels, scales, op, needs = rest
        to_x, to_weight, to_bias = (
            t.new_zeros(t.shape) if needed else None
            for t, needed in zip((x, weight, bias), needs, strict=True)
        )
        losses = []
        for start in range(0, max(1, len(x)), op.rows):
            rows = slice(start, start + op.rows)
            logits = torch.nn.functional.linear(x[rows], weight, bias).requires_grad_(any(needs))
            # The caller's hooks may drop what is saved, and this graph is differentiated at once.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                loss = op.summed(logits, labels[rows], scales)
            losses.append(loss.detach())
            if not any(needs):
                continue
            (gradient,) = torch.autograd.grad(loss, logits)
            del logits, loss
            if to_x is not None:
                torch.mm(gradient, weight, out=to_x[rows])
            if to_weight is not None:
                torch.addmm(to_weight, gradient.t(), x[rows], out=to_weight)
            if to_bias is not None:
                to_bias += gradient.sum(0)
            del gradient
        ctx.save_for_backward(to_x, to_weight, to_bias)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if t is None else t.mul_(scale) for t in ctx.saved_tensors), *[None] * 4
