"""Ops that work along some dimensions: sums, extremes, scans and softmax."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardsolve.rules.dims import listed, names, trailing
from shardsolve.spmd import Factors, LocalContext, Operation, register_rule

aten = torch.ops.aten


def _reduced(op: Operation) -> tuple[list[int], list[Any]]:
    """The dimensions that go, and the result's factors."""
    ndim = op.operands[0].ndim
    gone = listed(op.arguments.get("dim"), ndim)
    dims = names(ndim, gone)
    return gone, dims if len(op.results[0]) == ndim else [name for name in dims if name]


@register_rule(aten.sum, aten.mean)
def total(op: Operation) -> Factors:
    x, (gone, result) = op["self"], _reduced(op)
    is_mean = op.op.overloadpacket is aten.mean
    summed = [f"d{d}" for d in gone]
    factors = op.factors(
        [names(x.ndim)],
        [result],
        linear=[0]
        if x.spec.dtype.is_floating_point and op.specs[0].dtype.is_floating_point
        else [],
        proposes=(),
        rewrite=lambda part: (
            (op.target, (x, gone, len(result) == x.ndim, op["dtype"]), {})
            if is_mean and summed and part.axes(*summed)
            else op.call()
        ),
        local=_share_of_mean if is_mean else None,
        local_for=summed,
    )
    return replace(factors, any_part=True)


def _share_of_mean(
    context: LocalContext, x: Tensor, dims: list[int], keepdim: bool, dtype: Any
) -> Tensor:
    count = context.frame.count(math.prod(context.part[f"d{d}"].size for d in dims))
    wide = torch.promote_types(dtype or x.dtype, torch.float32)
    return (x.sum(dims, keepdim, dtype=wide) / count).to(dtype or x.dtype)


@register_rule(
    aten.amax, aten.amin, aten.max.dim, aten.min.dim, aten.argmax, aten.argmin, aten.any, aten.all,
    aten.logsumexp, aten.var, aten.std, aten.var_mean, aten.std_mean, aten.prod, aten.norm,
    aten.linalg_vector_norm,
)  # fmt: skip
def reduction(op: Operation) -> Factors:
    gone, result = _reduced(op)
    return op.factors([names(op.operands[0].ndim, gone)], [result] * len(op.results), proposes=())


@register_rule(aten.any.default, aten.all.default, aten.max.default, aten.min.default)
def extreme(op: Operation) -> Factors:
    """Of a whole tensor, as checks take. Ranks exchange their own, if it is of whole numbers."""
    dims = names(op["self"].ndim)
    if op.specs[0].dtype.is_floating_point or op.specs[0].dtype.is_complex:
        return op.factors([[None] * len(dims)], [[]])
    is_least = op.op in (aten.all.default, aten.min.default)
    factors = op.factors(
        [dims],
        [[]],
        joined=dims,
        proposes=(),
        rewrite=lambda part: (op.target, (op["self"], op.op, is_least), {}),
        local=_extreme_of_ranks,
    )
    return replace(factors, any_part=True)


def _extreme_of_ranks(context: LocalContext, x: Tensor, op: Any, is_least: bool) -> Tensor:
    sign, is_test = -1 if is_least else 1, op in (aten.any.default, aten.all.default)
    # A rank without rows has no extreme of its own.
    own = (
        sign * op(x).long() if is_test or x.numel() else x.new_full((), -(2**62), dtype=torch.long)
    )
    dtype = torch.bool if is_test and x.dtype is not torch.uint8 else x.dtype
    return (sign * context.max(own)).to(dtype)  # type: ignore[no-any-return]


@register_rule(
    aten.cumsum,
    aten.cumprod,
    aten.logcumsumexp,
    aten.sort,
    aten.argsort,
    aten.topk,
    aten.glu,
    aten.diff,
)
def scan(op: Operation) -> Factors:
    dims = names(op["self"].ndim, [op["dim"]])
    return op.factors([dims] * len(op.operands), [dims] * len(op.results), proposes=())


@register_rule(aten.cosine_similarity)
def similarity(op: Operation) -> Factors:
    dims = names(len(op.results[0]) + 1, [op["dim"]])
    inputs = [trailing(dims, x.ndim) for x in op.operands]
    return op.factors(inputs, [[name for name in dims if name]], broadcast=True, proposes=())


@register_rule(aten.softmax, aten.log_softmax)
def softmax(op: Operation) -> Factors | None:
    dims = names(op["self"].ndim)
    if not dims:
        return None
    dims[op["dim"]] = "c"
    local = _softmax if op.op.overloadpacket is aten.softmax else log_softmax_by_class
    return op.factors([dims], [dims], proposes=(), local=local, local_for=["c"])


def log_softmax_by_class(context: LocalContext, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _Softmax.apply(x.to(dtype or x.dtype), dim, context, True)  # type: ignore[no-any-return]


def _softmax(context: LocalContext, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return _Softmax.apply(x.to(dtype or x.dtype), dim, context, False)  # type: ignore[no-any-return]


class _Softmax(torch.autograd.Function):
    """Softmax or its logarithm over the factor `c`, keeping only the result, like the op."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, context: LocalContext, log: bool) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        if x.shape[dim]:
            top = x.amax(dim, keepdim=True).to(wide)
        else:
            top = torch.full_like(x.sum(dim, keepdim=True, dtype=wide), -math.inf)
        top = context.max(top, "c")
        result = (x - top).exp_()
        total = context.sum(result.sum(dim, keepdim=True), "c")
        result = torch.sub(x, top, out=result).sub_(total.log_()) if log else result.div_(total)
        result = result.to(x.dtype)
        ctx.save_for_backward(result)
        ctx.how = dim, context, log, wide
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (result,), (dim, context, log, wide) = ctx.saved_tensors, ctx.how
        if log:
            total = context.sum(gradient.sum(dim, keepdim=True, dtype=wide), "c")
            return result.exp().mul_(-total).add_(gradient), None, None, None
        scaled = gradient * result
        total = context.sum(scaled.sum(dim, keepdim=True, dtype=wide), "c")
        return scaled.addcmul_(result, total, value=-1), None, None, None
