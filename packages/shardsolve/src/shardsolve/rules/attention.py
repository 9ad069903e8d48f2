"""Attention, by batch, by heads and by position.

Queries that are split by position meet either all keys, gathered, or each rank's keys in turn.
Neither makes a dense mask of a causal one. To split heads here and positions elsewhere needs no
rule: the conversion between the two is an all-to-all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxmeta.attention import Band, Keys, Mask, MaskedAttention, attend
from fxmeta.graph import assumed_case
from shardsolve.rules.dims import trailing
from shardsolve.rules.ring import Ring
from shardsolve.spmd import Factors, LocalContext, Operation, Pairing, register_rule

aten = torch.ops.aten


@register_rule(aten.scaled_dot_product_attention)
def attention(op: Operation) -> Factors | None:
    query, key, value = op.operands[:3]
    is_grouped = op["enable_gqa"] and query.sizes[-3] != key.sizes[-3]
    if is_grouped and key.sizes[-3] != value.sizes[-3]:
        return None
    # A mask that the model has made dense is split with the queries, and needs all keys.
    return _factors(op, is_grouped, _by_position, has_ring=op["attn_mask"] is None)


@register_rule(MaskedAttention)
def masked_attention(op: Operation) -> Factors:
    query, key = op.operands[:2]
    return _factors(op, query.sizes[1] != key.sizes[1], _MaskedByPosition(op.op), has_ring=True)


def _factors(op: Operation, is_grouped: bool, local: Any, has_ring: bool) -> Factors:
    batch: list[Any] = [f"b{d}" for d in range(len(op.results[0]) - 2)]
    queries, keys, sizes = [*batch, "q", None], [*batch, "k" if has_ring else None, None], {}
    if is_grouped:  # Either whole groups go to a rank, or the same part of each group.
        queries[-3], keys[-3], sizes = ("h", "g"), "h", {"h": op.operands[1].sizes[-3]}
    patterns = zip((queries, keys, keys), op.operands, strict=False)
    masks = [
        [*["b0"] * (x.ndim - 2), None, None][-x.ndim or 2 :]
        if has_ring
        else trailing(queries, x.ndim)
        for x in op.operands[3:]
    ]
    factors = op.factors(
        [*(trailing(dims, x.ndim) for dims, x in patterns), *masks],
        [queries],
        sizes=sizes,
        broadcast=True,
        proposes=[*batch, "h", "g", "q"],
        local=local,
        local_for=["q"],
    )
    pairing = Pairing("q", "k", is_partner_free=False) if has_ring else None
    return replace(factors, pairing=pairing, spare=("q", math.prod(op.specs[0].shape[:-3])))


def _keys(context: LocalContext, query: Tensor, key: Tensor, band: Band) -> Keys:
    is_costed = assumed_case(query) is not None
    if context.part.exchange_axis is not None:
        return Ring(context, band, is_costed)
    # The last queries see the most keys.
    start = context.size("q") - query.shape[2] if is_costed else context.offset("q")
    return Keys(range(start, start + query.shape[2]), range(key.shape[2]))


@dataclass(frozen=True)
class _MaskedByPosition:
    whole: MaskedAttention
    __name__ = "masked_attention_by_position"
    has_cases = True

    def __call__(
        self, context: LocalContext, query: Tensor, key: Tensor, value: Tensor, *vectors: Tensor
    ) -> Tensor:
        keys = _keys(context, query, key, self.whole.mask.band)
        return attend(query, key, value, vectors, self.whole.mask, keys, self.whole.scale)


@dataclass(frozen=True)
class _ByPosition:
    __name__ = "attention_by_position"
    has_cases = True

    def __call__(
        self,
        context: LocalContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if is_causal and attn_mask is not None:  # A CPU's kernel takes both.
            seen = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
            hidden = False if attn_mask.dtype == torch.bool else -torch.inf
            attn_mask, is_causal = attn_mask.where(seen.tril_(context.offset("q")), hidden), False
        if not is_causal and context.part.exchange_axis is None:
            return aten.scaled_dot_product_attention.default(  # type: ignore[no-any-return]
                query, key, value, attn_mask, dropout_p, scale=scale, enable_gqa=enable_gqa
            )
        ndim, tensors = max(x.ndim for x in (query, key, value)), _in_four_dims(query, key, value)
        rows = tensors[0].shape[:-3]
        query, key, value = (x.flatten(0, -4) for x in tensors)
        mask = Mask(Band(ahead=0 if is_causal else None))
        keys = _keys(context, query, key, mask.band)
        result = attend(query, key, value, (), mask, keys, scale, dropout_p).unflatten(0, rows)
        return result[(0,) * (result.ndim - ndim)]


_by_position = _ByPosition()


def _in_four_dims(*tensors: Tensor) -> list[Tensor]:
    """Or in more, with all that broadcasts expanded, but for heads that serve a whole group."""
    padded = [x[(None,) * (4 - x.ndim)] for x in tensors]
    rows = torch.broadcast_shapes(*(x.shape[:-3] for x in padded))
    keys = max(x.shape[-3] for x in padded[1:])
    heads = max(padded[0].shape[-3], keys), keys, keys
    return [x.expand(*rows, n, -1, -1) for x, n in zip(padded, heads, strict=True)]
