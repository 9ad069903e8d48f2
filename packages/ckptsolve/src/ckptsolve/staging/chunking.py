"""The pass that runs an output layer and its loss in chunks of rows, so that no logits are whole.

Each chunk's gradient is taken as soon as its loss is, so nothing is computed twice. What waits for
backward is the gradient of the layer's input and weight, which only have to be scaled.

Not so in float16, where a gradient is only in range once it has the loss's scale, which backward
brings. There backward makes each chunk's logits again.

A 16-bit weight's gradient is summed in float32. Adding to that sum is slow, so the gradients of a
group of chunks are collected for one product. If all make one group, there is no sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from fxmeta.graph import Autocast, arguments, copy_graph, cost_of, node_meta, reset_meta, spec_of

aten = torch.ops.aten
NONE, MEAN, SUM = 0, 1, 2
MOST_CHUNKS = 16
WIDENED_PARTS = 4
ROW_OPS = (aten.reshape.default, aten.flatten.using_ints, aten.contiguous.default)
ElementOp = tuple[Any, tuple[Any, ...]]


def chunk_loss(graph: fx.GraphModule) -> fx.GraphModule:
    """Fuse each `linear` whose result goes only into a cross entropy with that loss.

    Casts, reshapes, slices of rows and scalings may lie between them. Logits that the model
    returns can't be chunked: keep only the loss with `output=`.

    Returns:
        A copy that needs annotating, or the graph itself if it has no such pair.
    """
    if not any(map(_path_to_logits, _losses(graph))):
        return graph
    result = copy_graph(graph)
    for loss in _losses(result):
        if path := _path_to_logits(loss):
            _fuse(loss, path)
    result.recompile()
    return result


def _losses(graph: fx.GraphModule) -> list[fx.Node]:
    """Under CUDA's autocast the op is wrapped, as it casts inside."""
    ops = (
        (n, n.target.wrapped if isinstance(n.target, Autocast) else n.target)
        for n in graph.graph.nodes
    )
    return [node for node, op in ops if op is aten.cross_entropy_loss.default]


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
    if isinstance(loss.target, Autocast):  # Its loss is taken in float32.
        steps += ((aten.to.dtype, (spec_of(loss).dtype,)),)
    options = call["reduction"], call["ignore_index"], call["label_smoothing"]
    needs_scale = any(spec_of(node).dtype == torch.float16 for node in path)
    count = spec_of(call["self"]).shape[0]
    size = group = math.ceil(count / chunks)
    matrix = spec_of(layer["weight"])
    if matrix.requires_grad and matrix.dtype != _wide(matrix.dtype):
        # The gradient of `2 * width` rows of logits takes as much memory as the float32 sum.
        group = count if count <= 2 * width else size * max(1, width // size)
    op = ChunkedLoss(size, group, steps, *options, spec_of(loss).dtype, needs_scale)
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
    """`cross_entropy(steps(linear(x, weight, bias)), labels)`, so many rows at a time.

    Attributes:
        rows: The rows of a chunk.
        group: The rows that go into one product for the weight's gradient.
        dtype: The loss's.
        needs_scale: Whether no gradient can be taken before backward.
    """

    rows: int
    group: int
    steps: tuple[ElementOp, ...]
    reduction: int
    ignore_index: int
    label_smoothing: float
    dtype: torch.dtype
    needs_scale: bool
    __name__ = "chunked_loss"

    def __call__(self, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, scales: Any) -> Tensor:
        scales = None if scales is None else scales.to(self.dtype)
        needs = [
            torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, weight, bias)
        ]
        total: Tensor = _ChunkedSum.apply(self, needs, x, weight, bias, labels, scales)
        if self.reduction == SUM:
            return total.to(self.dtype)
        counted = labels != self.ignore_index
        count = counted.sum()
        if scales is not None:
            count = (scales[labels * counted] * counted).sum(dtype=total.dtype)
        # With no label to count, the mean is NaN and its gradient is zero.
        share = total / count.where(counted.any(), 1)
        return share.to(self.dtype).where(counted.any(), math.nan)

    def sweep(
        self, inputs: Sequence[Any], needs: Sequence[bool], scale: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The summed loss, and its gradients times `scale` for the inputs that need one."""
        x, weight, bias = inputs[:3]
        starts = range(0, max(1, len(x)), self.group)
        to_x = x.new_empty(x.shape) if needs[0] else None
        to_weight = to_bias = None
        if needs[1] and len(starts) > 1:
            to_weight = weight.new_zeros(weight.shape, dtype=_wide(weight.dtype))
        if needs[2]:
            to_bias = bias.new_zeros(bias.shape, dtype=_wide(bias.dtype))
        losses: list[Tensor] = []
        for start in starts:
            rows = slice(start, start + self.group)
            gradient = self._group(inputs, rows, any(needs), scale, losses)
            if gradient is None:
                continue
            if to_x is not None:
                torch.mm(gradient, weight, out=to_x[rows])
            if to_weight is not None:
                _add_product(to_weight, gradient.t(), x[rows])
            elif needs[1]:
                to_weight = gradient.t() @ x[rows]
            if to_bias is not None:
                to_bias += gradient.sum(0).to(to_bias.dtype)
            del gradient
        return torch.stack(losses).sum(), [to_x, to_weight, to_bias]

    def _group(
        self, inputs: Sequence[Any], rows: slice, trains: bool, scale: Any, losses: list[Tensor]
    ) -> Tensor | None:
        """Add these rows' losses to the list, and give the gradient of their logits."""
        x, weight, bias, labels, scales = inputs
        x, labels = x[rows], labels[rows]
        whole = x.new_empty(len(x), len(weight)) if trains and len(x) > self.rows else None
        for start in range(0, max(1, len(x)), self.rows):
            chunk = slice(start, start + self.rows)
            logits = torch.nn.functional.linear(x[chunk], weight, bias).requires_grad_(trains)
            # The caller's hooks may drop what is saved, and this graph is differentiated at once.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                loss = self._summed(logits, labels[chunk], scales)
            losses.append(loss.detach())
            if whole is not None:
                whole[chunk] = torch.autograd.grad(loss, logits, scale)[0]
            elif trains:
                return torch.autograd.grad(loss, logits, scale)[0]
            del logits, loss
        return whole

    def _summed(self, logits: Tensor, labels: Tensor, scales: Tensor | None) -> Tensor:
        for op, rest in self.steps:
            logits = op(logits, *rest)
        options = NONE, self.ignore_index, self.label_smoothing
        losses: Tensor = aten.cross_entropy_loss(logits, labels, scales, *options)
        return losses.sum(dtype=_wide(self.dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
        return
    # In parts, so that the product and its widened copy take less than the finished gradient.
    for part, rows in zip(total.chunk(WIDENED_PARTS), left.chunk(WIDENED_PARTS), strict=True):
        # A GPU widens as it adds. A CPU would make this copy itself, where no prediction sees it.
        part += rows @ right if part.is_cuda else (rows @ right).to(part.dtype)


class _ChunkedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: ChunkedLoss, needs: list[bool], *inputs: Any) -> Tensor:
        ctx.op, ctx.needs, ctx.dtype = op, needs, inputs[0].dtype
        total, gradients = op.sweep(inputs, [False] * 3 if op.needs_scale else needs)
        ctx.save_for_backward(*(inputs if op.needs_scale else gradients))
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.op.needs_scale:
            gradients = ctx.op.sweep(ctx.saved_tensors, ctx.needs, scale)[1]
        else:
            gradients = [None if t is None else t.mul_(scale) for t in ctx.saved_tensors]
        return None, None, *(None if t is None else t.to(ctx.dtype) for t in gradients), None, None
