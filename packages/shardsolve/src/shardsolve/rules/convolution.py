"""Convolution, pooling and upsampling."""

from __future__ import annotations

import re

import torch

from shardsolve.spmd import Factors, Operation, register_rule

aten = torch.ops.aten


@register_rule(
    aten.conv1d, aten.conv2d, aten.conv3d, aten.conv_transpose1d, aten.conv_transpose2d,
    aten.conv_transpose3d, aten.convolution,
)  # fmt: skip
def convolution(op: Operation) -> Factors:
    space, groups = " _" * (op["weight"].ndim - 2), op["groups"]
    batch = "b" if op["input"].ndim == op["weight"].ndim else ""
    transposed = op.arguments.get("transposed", "transpose" in op.op.__name__)
    if groups == 1:
        weight = "i o" if transposed else "o i"
        return op.factors(f"{batch} i{space}, {weight}{space}, o -> {batch} o{space}", added=[2])
    weight = "(g _i) _" if transposed else "(g _o) _"
    return op.factors(
        f"{batch} (g _i){space}, {weight}{space}, (g _o) -> {batch} (g _o){space}",
        sizes={"g": groups},
        rewrite=lambda part: op.call(groups=part.scaled(groups, "g")),
    )


POOLS = [
    getattr(aten, name.format(n))
    for n in (1, 2, 3)
    for name in (
        "max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d", "adaptive_avg_pool{}d",
        "adaptive_max_pool{}d", "upsample_nearest{}d",
    )
]  # fmt: skip


@register_rule(
    *POOLS, aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_bicubic2d,
    aten.upsample_trilinear3d,
)  # fmt: skip
def pooling(op: Operation) -> Factors:
    dims = "..." + " _" * int(re.findall(r"(\d)d", op.op.__name__)[0])
    return op.factors(f"{dims} -> {dims}, {dims}", proposes=())
