"""Losses. Each rank sums its part, and a mean divides by the count over all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmeta.graph import share_of
from shardsolve.rules.dims import names, trailing
from shardsolve.rules.reductions import log_softmax_by_class
from shardsolve.spmd import (
    Factors,
    LocalCall,
    LocalContext,
    Operand,
    Operation,
    Partition,
    register_rule,
)

aten = torch.ops.aten
NONE, MEAN, SUM = 0, 1, 2


def _summing(op: Operation) -> LocalCall:
    return op.call(reduction=SUM) if op["reduction"] == MEAN else op.call()


@register_rule(
    aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss, aten.kl_div,
    aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits, aten.soft_margin_loss,
)  # fmt: skip
def elementwise_loss(op: Operation) -> Factors | None:
    x = op["self"]
    if any(other.ndim > x.ndim for other in op.operands) or op["target"].sizes != x.sizes:
        return None
    dims = names(x.ndim)
    return op.factors(
        [trailing(dims, other.ndim) for other in op.operands],
        [dims if op["reduction"] == NONE else []],
        broadcast=True,
        joined=dims if op["reduction"] == MEAN else (),
        proposes=(),
        rewrite=lambda part: _summing(op),
        finish=lambda part: (_mean_of_elements, (x, 1), {}) if op["reduction"] == MEAN else None,
    )


def _mean_of_elements(context: LocalContext, total: Tensor, x: Tensor, group: int) -> Tensor:
    # Counted, not computed from sizes: ranks' sequences may differ in length.
    count = torch.full((), x.numel() // group, device=total.device)
    return _Mean.apply(total, count, context)  # type: ignore[no-any-return]


@register_rule(aten.cross_entropy_loss, aten.nll_loss_nd, aten.nll_loss)
def cross_entropy(op: Operation) -> Factors | None:
    x, target = op["self"], op["target"]
    if x.ndim < 2:
        return None
    dims = names(x.ndim, [1])
    rows = [name for name in dims if name]
    result = rows if op["reduction"] == NONE else []
    by_probability = target.ndim == x.ndim
    classes = None if by_probability or op.op is not aten.cross_entropy_loss.default else "c"
    dims[1] = classes

    def finish(part: Partition) -> LocalCall | None:
        if op["reduction"] != MEAN:
            return None
        if by_probability:
            return _mean_of_elements, (target, part.scaled(x.sizes[1])), {}
        return _mean_of_labels, (target, op["weight"], op["ignore_index"]), {}

    weights = [[classes]] if isinstance(op["weight"], Operand) else []
    return op.factors(
        [dims, dims if by_probability else rows, *weights],
        [result],
        joined=[*rows, "c"] if op["reduction"] == MEAN else (),
        rewrite=lambda part: _summing(op),
        local=_cross_entropy_by_class,
        local_for=["c"],
        finish=finish,
    )


def _own_labels(context: LocalContext, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Labels within this rank's classes, and which of them count here."""
    counted = target != ignore_index
    if not context.part.axes("c"):
        return target, counted
    start, size = (
        context.offset("c"),
        context.frame.local(context.part["c"].size, context.part["c"].cuts),
    )
    # A label that is no class stays out of range, and so fails as it would on one device.
    valid = (target >= 0) & (target < context.size("c"))
    return target - start, counted & ~(valid & ((target < start) | (target >= start + size)))


def _mean_of_labels(
    context: LocalContext, total: Tensor, target: Tensor, weight: Any, ignore_index: int
) -> Tensor:
    labels, counted = _own_labels(context, target, ignore_index)
    count = counted if weight is None else weight[labels * counted] * counted
    return _Mean.apply(total, count.sum(), context)  # type: ignore[no-any-return]


class _Mean(torch.autograd.Function):
    """The ranks' totals over their counts, in one collective. Every rank gets the same."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, count: Tensor, context: LocalContext) -> Tensor:
        whole, ctx.count = context.sum(torch.stack([total.double(), count.double()]))
        return (whole / ctx.count).to(total.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # With nothing to count, the mean is NaN and its gradient is zero.
        return (gradient / ctx.count).where(ctx.count != 0, 0).to(gradient.dtype), None, None


def _cross_entropy_by_class(
    context: LocalContext,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    logs = log_softmax_by_class(context, x, 1)
    labels, counted = _own_labels(context, target, ignore_index)
    skipped = -(2**30)
    loss: Tensor = aten.nll_loss_nd(
        logs, labels.masked_fill(~counted, skipped), weight, reduction, skipped
    )
    if not label_smoothing:
        return loss
    weighted = logs if weight is None else logs * weight.view(-1, *[1] * (x.ndim - 2))
    smooth = -weighted.sum(1).masked_fill(target == ignore_index, 0)
    smooth = smooth if reduction == NONE else smooth.sum()
    return (1 - label_smoothing) * loss + label_smoothing / context.size("c") * smooth


@register_rule(share_of)
def share(op: Operation) -> Factors:
    dims = names(len(op.results[0]))
    return op.factors([dims, []], [dims], linear=[0], proposes=())
