"""Ops that pick elements by index."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardsolve.rules.dims import names, trailing
from shardsolve.spmd import Factors, LocalContext, Operation, register_rule

aten = torch.ops.aten


@register_rule(aten.embedding)
def embedding(op: Operation) -> Factors | None:
    if op["sparse"]:
        raise ValueError("Sparse embedding gradients can't be sharded. Pass sparse=False.")
    if op["scale_grad_by_freq"]:  # Frequencies are those of the whole batch.
        return op.factors(
            [[None, "d"], [None] * op["indices"].ndim], [[None] * op["indices"].ndim + ["d"]]
        )
    return op.factors("v d, ... -> ... d", local=_embedding_by_vocabulary, local_for=["v"])


def _embedding_by_vocabulary(
    context: LocalContext, weight: Tensor, indices: Tensor, padding_idx: int = -1, *_: Any
) -> Tensor:
    start, rows, total = context.offset("v"), len(weight), context.size("v")
    elsewhere = (indices >= 0) & (indices < total) & ((indices < start) | (indices >= start + rows))
    padding = padding_idx - start if start <= padding_idx < start + rows else -1
    # An index outside the vocabulary stays out of range, and so fails as it would on one device.
    found = aten.embedding(weight, (indices - start).masked_fill(elsewhere, 0), padding)
    return found.masked_fill_(elsewhere.unsqueeze(-1), 0)  # type: ignore[no-any-return]


@register_rule(aten.index_select)
def index_select(op: Operation) -> Factors | None:
    if op["self"].ndim == 0 or op["index"].ndim != 1:
        return None
    dims = names(op["self"].ndim, [op["dim"]])
    return op.factors([dims, ["i"]], [[name or "i" for name in dims]], proposes=())


@register_rule(aten.gather)
def gather(op: Operation) -> Factors | None:
    if op["self"].ndim == 0 or op["index"].ndim == 0:
        return None
    dims = names(op["self"].ndim)
    return op.factors([names(len(dims), [op["dim"]]), dims], [dims], proposes=())


@register_rule(aten.scatter, aten.scatter_add, aten.scatter_reduce)
def scatter(op: Operation) -> Factors | None:
    if any(x.ndim != op["self"].ndim for x in op.operands):
        return None
    is_count = op.op is aten.scatter_add.default and op["self"].ndim == 1
    if is_count and op["index"].sizes == op["src"].sizes:  # As of the tokens for each expert.
        return op.factors("_, i, i -> _", added=[0], proposes=())
    dims = names(op["self"].ndim, [op["dim"]])
    return op.factors([dims] * 3, [dims], proposes=())


@register_rule(aten.index_add, aten.index_copy)
def index_write(op: Operation) -> Factors | None:
    if op["self"].ndim == 0 or op["source"].ndim != op["self"].ndim:
        return None
    dims = names(op["self"].ndim, [op["dim"]])
    return op.factors([dims, [None] * op["index"].ndim, dims], [dims], proposes=())


@register_rule(aten.one_hot)
def one_hot(op: Operation) -> Factors:
    return op.factors("... -> ... _", proposes=())


@register_rule(aten.index.Tensor)
def index(op: Operation) -> Factors | None:
    x, indices = op["self"], op["indices"]
    used = [d for d, i in enumerate(indices) if i is not None]
    if any(indices[d].spec.dtype in (torch.bool, torch.uint8) for d in used):
        return None
    picked = [f"i{d}" for d in range(max(indices[d].ndim for d in used))]
    dims = names(x.ndim, used)
    rest = [name for name in dims if name]
    at = used[0] if used == list(range(used[0], used[-1] + 1)) else 0
    # `x[arange(n), ...]` keeps each row where it is, so `x` can be split with the index.
    shifted: list[tuple[int, str]] = []
    for d in used:
        long = [
            name
            for name, n in zip(trailing(picked, indices[d].ndim), indices[d].sizes, strict=True)
            if n != 1
        ]
        whole = [n for n in indices[d].sizes if n != 1] == [x.sizes[d]]
        if indices[d].counts and whole and long[0] not in dims:
            dims[d] = long[0]
            shifted.append((d, long[0]))
    return op.factors(
        [dims, *(trailing(picked, indices[d].ndim) for d in used)],
        [[*rest[:at], *picked, *rest[at:]]],
        broadcast=True,
        proposes=(),
        rewrite=lambda part: (
            op.target,
            (x, indices, *([tuple(shifted)] if _any(part, shifted) else [])),
            {},
        ),
        local=_index_own_rows,
        local_for=[name for _, name in shifted],
    )


def _any(part: Any, shifted: list[tuple[int, str]]) -> bool:
    return any(part.axes(name) for _, name in shifted)


def _index_own_rows(
    context: LocalContext, x: Tensor, indices: list[Any], shifted: list[Any]
) -> Tensor:
    indices = list(indices)
    for dim, name in shifted:
        indices[dim] = indices[dim] - context.offset(name)
    return aten.index.Tensor(x, indices)  # type: ignore[no-any-return]
