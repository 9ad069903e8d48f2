"""Attention, by batch, heads and query position."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardsolve.rules.dims import trailing
from shardsolve.spmd import Factors, LocalContext, Operation, register_rule

aten = torch.ops.aten


@register_rule(aten.scaled_dot_product_attention)
def attention(op: Operation) -> Factors | None:
    query, key, value = op.operands[:3]
    batch: list[Any] = [f"b{d}" for d in range(len(op.results[0]) - 2)]
    queries, keys, sizes = list(batch), list(batch), {}
    if op["enable_gqa"] and query.sizes[-3] != key.sizes[-3]:
        if key.sizes[-3] != value.sizes[-3]:
            return None
        # Either whole groups go to a rank, or the same part of each group.
        queries[-1], keys[-1], sizes = ("h", "g"), "h", {"h": key.sizes[-3]}
    rows, columns = [*queries, "q", None], [*keys, None, None]
    patterns = (rows, columns, columns, rows)
    return op.factors(
        [trailing(dims, x.ndim) for dims, x in zip(patterns, op.operands, strict=False)],
        [rows],
        sizes=sizes,
        broadcast=True,
        local=_attention_by_position,
        local_for=["q"],
    )


def _attention_by_position(
    context: LocalContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if is_causal:
        visible = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        attn_mask = visible.tril_(context.offset("q"))
    return aten.scaled_dot_product_attention.default(
        query, key, value, attn_mask, dropout_p, **options
    )  # type: ignore[no-any-return]
