"""Ops that treat each element alone, and ops that make tensors."""

from __future__ import annotations

import torch

from shardsolve import _torch
from shardsolve.rules.dims import names, trailing
from shardsolve.spmd import Factors, Operation, register_rule

aten = torch.ops.aten

COPIES = (aten.clone, aten.contiguous, aten.alias, aten.neg)
CASTS = (aten.to, _torch.TO_COPY, aten.type_as)
UNTAGGED = (
    aten.__and__, aten.__or__, aten.__xor__, aten.alpha_dropout, aten.bernoulli, aten.bernoulli_,
    aten.detach, aten.dropout, aten.empty_like, aten.exponential_, aten.fill, aten.floor_divide,
    aten.full_like, aten.hardswish, aten.isclose, aten.log_sigmoid, aten.masked_fill,
    aten.max.other,
    aten.min.other, aten.native_dropout, aten.normal_, aten.ones_like, aten.rand_like,
    aten.randn_like,
    aten.relu6, aten.rsub, aten.uniform_, aten.where, aten.zero, aten.zeros_like, aten.gelu,
    aten.silu, aten.mish, aten.elu, aten.leaky_relu, aten.softplus, aten.hardtanh, aten.hardsigmoid,
    aten.real, aten.imag, aten.polar, aten.complex,
)  # fmt: skip


@register_rule(torch.Tag.pointwise, *COPIES, *CASTS, *UNTAGGED)
def pointwise(op: Operation) -> Factors | None:
    dims = names(len(op.results[0]))
    # The second tensor of a cast only gives its dtype.
    unread = [1] if op.op.overloadpacket in CASTS and len(op.operands) == 2 else []
    inputs = [[None] * x.ndim if x.index in unread else trailing(dims, x.ndim) for x in op.operands]
    outputs = [dims] * len(op.results)
    return op.factors(
        inputs, outputs, broadcast=True, linear=_linear(op), unread=unread, proposes=()
    )


def _linear(op: Operation) -> list[int]:
    kind, count = op.op.overloadpacket, len(op.operands)
    if not op.specs[0].dtype.is_floating_point or not count:
        return []
    if kind in COPIES or (kind in CASTS and op.operands[0].spec.dtype.is_floating_point):
        return [0]
    if kind is aten.dropout and (op["p"] == 0 or not op["train"]):
        return [0]
    if count == 1 and op.op in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
        return [0] if op["self"] is op.operands[0] else []
    return [0, 1] if count == 2 and op.op in (aten.add.Tensor, aten.sub.Tensor) else []


@register_rule(aten.feature_dropout)
def feature_dropout(op: Operation) -> Factors:
    dims = names(op["input"].ndim, range(2, op["input"].ndim))
    return op.factors([dims], [dims], proposes=())


@register_rule(aten.prelu)
def prelu(op: Operation) -> Factors:
    dims = names(op["self"].ndim)
    slopes = dims[1:2] if len(dims) > 1 and op["weight"].ndim else [None] * op["weight"].ndim
    return op.factors([dims, slopes], [dims], broadcast=True, proposes=())


@register_rule(aten.broadcast_tensors)
def broadcast_tensors(op: Operation) -> Factors:
    dims = names(len(op.results[0]))
    inputs = [trailing(dims, x.ndim) for x in op.operands]
    # A rank's piece of a dimension that one input has and another lacks still broadcasts.
    return op.factors(inputs, [dims] * len(op.results), broadcast=True, proposes=())


@register_rule(
    aten.zeros, aten.ones, aten.full, aten.empty, aten.rand, aten.randn, aten.randint,
    aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty,
)  # fmt: skip
def factory(op: Operation) -> Factors:
    return op.factors(
        [[None] * x.ndim for x in op.operands],
        [names(len(op.results[0]))],
        unread=range(len(op.operands)),
        proposes=(),
        rewrite=lambda part: op.call(size=part.shape()),
    )


@register_rule(aten.arange, aten.linspace, aten.eye, aten.scalar_tensor)
def sequence(op: Operation) -> Factors:
    """Small, so each rank makes all of it and takes a slice."""
    return op.factors([[None] * x.ndim for x in op.operands], [[None] * len(op.results[0])])
