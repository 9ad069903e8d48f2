"""Ops that rearrange elements: reshapes, transposes, slices, splits and joins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxmeta import Dim
from fxmeta.graph import expect_shape
from shardsolve.rules.dims import listed, names, trailing
from shardsolve.spmd import Factors, Operation, quotient, register_rule

aten = torch.ops.aten


@register_rule(
    aten.reshape, aten.reshape_as, aten.view.default, aten.flatten, aten.unflatten, aten.squeeze,
    aten.unsqueeze,
)  # fmt: skip
def reshape(op: Operation) -> Factors:
    before, after, sizes = _common_factors(op.operands[0].sizes, op.results[0])
    products = [dim for dim in (*before, *after) if len(dim) > 1]
    return op.factors(
        [before, *([None] * x.ndim for x in op.operands[1:])],
        [after],
        sizes=sizes,
        linear=[0],
        unread=range(1, len(op.operands)),
        proposes=[dim[0] for dim in products],
        # Also for `squeeze`: a rank's piece of a longer dimension can have size 1.
        rewrite=lambda part: (aten.reshape.default, (op.operands[0], part.shape()), {}),
    )


def _common_factors(a: Sequence[Dim], b: Sequence[Dim]) -> tuple[Any, Any, dict[str, Dim]]:
    """Each shape's dimensions as products of the factors that both share, matched from the left."""
    left, right = list(a), list(b)
    dims: tuple[list[Any], list[Any]] = ([()] * len(a), [()] * len(b))
    sizes: dict[str, Dim] = {}
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i] == 1:
            i += 1
            continue
        if right[j] == 1:
            j += 1
            continue
        size = next(
            (n for n in (left[i], right[j]) if all(quotient(m, n) for m in (left[i], right[j]))),
            None,
        )
        if size is None:
            break
        sizes[name := f"f{len(sizes)}"] = size
        left[i], right[j] = quotient(left[i], size), quotient(right[j], size)
        dims[0][i] += (name,)
        dims[1][j] += (name,)
    for side, (rest, found) in enumerate(zip((left, right), dims, strict=True)):
        for d, size in enumerate(rest):
            if size != 1:
                sizes[name := f"_{side}{d}"] = size
                found[d] += (name,)
    return *dims, sizes


@register_rule(
    aten.permute, aten.transpose, aten.swapaxes, aten.swapdims, aten.t, aten.mT, aten.numpy_T,
    aten.movedim,
)  # fmt: skip
def permute(op: Operation) -> Factors:
    ndim = op.operands[0].ndim
    # Where each dimension goes shows on a tensor whose sizes all differ.
    moved = op.op(
        torch.empty([*range(2, ndim + 2)], device="meta"), *op.args[1:], **dict(op.kwargs)
    )
    dims = names(ndim)
    return op.factors([dims], [[dims[size - 2] for size in moved.shape]], linear=[0], proposes=())


@register_rule(aten.expand, aten.expand_as, aten.broadcast_to)
def expand(op: Operation) -> Factors:
    dims = names(len(op.results[0]))
    return op.factors(
        [trailing(dims, op.operands[0].ndim), *([None] * x.ndim for x in op.operands[1:])],
        [dims],
        broadcast=True,
        unread=range(1, len(op.operands)),
        proposes=(),
        rewrite=lambda part: (aten.expand.default, (op.operands[0], part.shape()), {}),
    )


@register_rule(expect_shape)
def shape_check(op: Operation) -> Factors:
    dims, (x, _, source) = names(len(op.results[0])), op.args
    return op.factors(
        [dims],
        [dims],
        linear=[0],
        proposes=(),
        rewrite=lambda part: (op.target, (x, part.shape(), source), {}),
    )


@register_rule(aten.repeat)
def repeat(op: Operation) -> Factors:
    x, result = op["self"], op.results[0]
    padded = (1,) * (len(result) - x.ndim) + x.sizes
    dims = names(len(result), [d for d, size in enumerate(padded) if size not in (1, result[d])])

    def rewrite(part: Any) -> Any:
        triples = zip(padded, part.shape(), op["repeats"], strict=True)
        return op.call(repeats=tuple(local if size == 1 else old for size, local, old in triples))

    return op.factors(
        [trailing(dims, x.ndim)], [dims], broadcast=True, proposes=(), rewrite=rewrite
    )


@register_rule(aten.repeat_interleave.self_int)
def repeat_interleave(op: Operation) -> Factors | None:
    dim = 0 if op["self"].ndim == 1 else op["dim"]
    if dim is None or op["output_size"] is not None:
        return None
    dims = names(op["self"].ndim)
    result = [(name, "_r") if d == dim % len(dims) else name for d, name in enumerate(dims)]
    return op.factors([dims], [result], proposes=())


@register_rule(aten.slice, aten.narrow.default, aten.slice_scatter)
def slice_(op: Operation) -> Factors:
    dims = names(op["self"].ndim, [op["dim"]])
    return op.factors([dims, dims], [dims], linear=range(len(op.operands)), proposes=())


@register_rule(aten.select, aten.unbind, aten.select_scatter)
def select(op: Operation) -> Factors:
    dims = names(op["self"].ndim, [op["dim"]])
    rest = [name for name in dims if name]
    outputs = [dims] if len(op.operands) == 2 else [rest] * len(op.results)
    return op.factors([dims, rest], outputs, linear=range(len(op.operands)), proposes=())


@register_rule(
    aten.split,
    aten.split_with_sizes,
    aten.chunk,
    aten.tensor_split.sections,
    aten.tensor_split.indices,
)
def split(op: Operation) -> Factors:
    x, dim = op["self"], op["dim"] % op["self"].ndim
    lengths = [sizes[dim] for sizes in op.results]
    if len(set(lengths)) > 1 or len(lengths) == 1:
        dims = names(x.ndim, [dim])
        return op.factors([dims], [dims] * len(lengths), linear=[0], proposes=())
    # Equal pieces, as of a fused QKV: a rank takes the same part of each.
    dims = names(x.ndim)
    return op.factors(
        [[("_piece", name) if d == dim else name for d, name in enumerate(dims)]],
        [dims] * len(lengths),
        sizes={"_piece": len(lengths)},
        linear=[0],
        proposes=[dims[dim]],
        rewrite=lambda part: (
            aten.split_with_sizes.default,
            (x, (part.shape()[dim],) * len(lengths), dim),
            {},
        ),
    )


@register_rule(aten.cat, aten.concat, aten.concatenate)
def cat(op: Operation) -> Factors | None:
    ndim = len(op.results[0])
    dim, dims = op["dim"] % ndim, names(ndim, [op["dim"]])
    # An empty tensor of one dimension may be joined to anything.
    inputs = [dims if x.ndim == ndim else [None] for x in op.operands]
    if any(x.ndim != ndim and x.sizes != (0,) for x in op.operands):
        return None
    if len({x.sizes for x in op.operands}) > 1:
        return op.factors(inputs, [dims], proposes=())
    dims = names(ndim)
    joined = [("_piece", name) if d == dim else name for d, name in enumerate(dims)]
    return op.factors([dims] * len(inputs), [joined], sizes={"_piece": len(inputs)}, proposes=())


@register_rule(aten.stack)
def stack(op: Operation) -> Factors:
    dims = names(len(op.results[0]), [op["dim"]])
    return op.factors([[name for name in dims if name]] * len(op.operands), [dims], proposes=())


@register_rule(aten.pad, aten.constant_pad_nd)
def pad(op: Operation) -> Factors:
    ndim, widths = op["self"].ndim, op["pad"]
    dims = names(ndim, [-1 - i // 2 for i, width in enumerate(widths) if width != 0])
    if op.arguments.get("mode", "constant") != "constant":
        dims = names(ndim, range(1, ndim)) if ndim == len(widths) // 2 + 2 else [None] * ndim
    return op.factors([dims], [dims], proposes=())


@register_rule(aten.flip, aten.roll)
def along_dims(op: Operation) -> Factors:
    dims = names(op["self"].ndim, listed(op["dims"], op["self"].ndim))
    return op.factors([dims], [dims], linear=[0], proposes=())


@register_rule(aten.tril, aten.triu)
def triangle(op: Operation) -> Factors:
    return op.factors("... _ _ -> ... _ _", proposes=())


@register_rule(aten.pixel_shuffle, aten.pixel_unshuffle)
def pixel_shuffle(op: Operation) -> Factors:
    return op.factors("... _ _ _ -> ... _ _ _", proposes=())


@register_rule(aten.unfold)
def windows(op: Operation) -> Factors | None:
    dims = names(op["self"].ndim, [op["dimension"]])
    return op.factors([dims], [[*dims, None]], linear=[0], proposes=()) if dims else None


@register_rule(aten.im2col)
def patches(op: Operation) -> Factors:
    return op.factors("... c _ _ -> ... (c _k) _", proposes=())


@register_rule(aten.view_as_real, aten.view_as_complex)
def complex_pairs(op: Operation) -> Factors:
    is_to_real = op.op is aten.view_as_real.default
    return op.factors("... -> ... _" if is_to_real else "... _ -> ...", proposes=())
