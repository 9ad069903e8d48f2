"""Normalisation layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardsolve.rules.dims import names
from shardsolve.spmd import Factors, LocalContext, Operation, register_rule

aten = torch.ops.aten


@register_rule(aten.layer_norm, aten.rms_norm)
def layer_norm(op: Operation) -> Factors:
    whole = " _" * len(op["normalized_shape"])
    return op.factors(f"...{whole},{whole},{whole} -> ...{whole}", proposes=())


@register_rule(aten.group_norm)
def group_norm(op: Operation) -> Factors | None:
    groups, rest = op["num_groups"], " _" * (op["input"].ndim - 2)
    if not isinstance(groups, int):
        return None
    return op.factors(
        f"b (g _c){rest}, (g _c), (g _c) -> b (g _c){rest}",
        sizes={"g": groups},
        rewrite=lambda part: op.call(num_groups=part.scaled(groups, "g")),
    )


@register_rule(aten.instance_norm)
def instance_norm(op: Operation) -> Factors:
    # Running statistics are averaged over the batch.
    dims = ["b" if len(op.results) == 1 else None, "c", *[None] * (op["input"].ndim - 2)]
    return op.factors([dims, *[["c"]] * 4], [dims, ["c"], ["c"]], proposes=())


@register_rule(aten.batch_norm)
def batch_norm(op: Operation) -> Factors:
    ndim = op["input"].ndim
    dims = ["b", "c", *names(ndim, range(3, ndim))[2:]]
    across = [name for name in dims if name and name != "c"] if op["training"] else []
    factors = op.factors(
        [dims, *[["c"]] * 4],
        [dims, ["c"], ["c"]],
        joined=across,
        proposes=["b", "c"],
        local=_batch_norm_across_ranks,
        local_for=across,
    )
    return replace(factors, any_part=True)


def _batch_norm_across_ranks(
    context: LocalContext,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Any:
    mean, variance, count = _statistics(context, x.detach())
    wide = weight.dtype if weight is not None else torch.promote_types(x.dtype, torch.float32)
    y = _Normalize.apply(x, weight, bias, mean.to(wide), variance.to(wide), count, eps, context)
    if running_mean is None or running_var is None:
        return y
    pairs = ((running_mean, mean), (running_var, variance * count / (count - 1)))
    # A mask may have picked no rows on any rank, and those leave the statistics alone.
    return y, *(old.lerp(new.to(old.dtype), momentum).where(count > 0, old) for old, new in pairs)


def _statistics(context: LocalContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The whole batch's mean, variance and count, combined in float64 so that nothing cancels."""
    sums = x.new_zeros((3, x.shape[1]), dtype=torch.float64)
    if count := x.numel() // x.shape[1]:
        wide = x.new_ones(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
        # The fused kernel is several times faster than `var_mean` over these dimensions.
        mean, inverse = torch.native_batch_norm(x, wide, None, None, None, True, 0.0, 1e-30)[1:]
        sums[0], sums[1], sums[2] = 1, mean, inverse.double() ** -2
        sums[2] += sums[1] ** 2
    total, first, second = context.sum(sums * count, "b", "d2")
    return first / total, (second / total - (first / total) ** 2).clamp_min(0), total


class _Normalize(torch.autograd.Function):
    """Normalises by given batch statistics, with the gradient that flows through them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: Any
    ) -> Tensor:
        count, ctx.eps, ctx.context = rest
        ctx.save_for_backward(x, weight, mean, variance, count)
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, ctx.eps, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        x, weight, mean, variance, count = ctx.saved_tensors
        weight = torch.ones_like(mean) if weight is None else weight
        inverse = (variance.double() + ctx.eps).rsqrt()
        if x.numel():
            to_x, to_weight, to_bias = aten.native_batch_norm_backward(
                gradient,
                x,
                weight,
                mean,
                variance,
                mean,
                inverse.to(mean.dtype),
                False,
                ctx.eps,
                [True] * 3,
            )
        else:
            to_x, to_weight, to_bias = (torch.zeros_like(t) for t in (x, mean, mean))
        along, overall = ctx.context.sum(torch.stack([to_weight, to_bias]), "b", "d2") / count
        slope = -weight * inverse**2 * along
        shift = -weight * inverse * overall - slope * mean
        wide, shape = torch.promote_types(x.dtype, torch.float32), (-1, *[1] * (x.ndim - 2))
        to_x.addcmul_(x, slope.to(wide).view(shape)).add_(shift.to(wide).view(shape))
        needs = ctx.needs_input_grad
        return to_x, to_weight if needs[1] else None, to_bias if needs[2] else None, *[None] * 5
