"""RMSNorm in few kernels on either kind of device.

CUDA has kernels for it. A CPU spells it out, but has one for layer norm's backward, which with
means of zero differs from RMSNorm's by one number for each row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@dataclass(frozen=True)
class RmsNorm:
    """`aten.rms_norm` over the last dimension."""

    wrapped = aten.rms_norm.default
    __name__ = "rms_norm"

    def __call__(self, x: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Any:
        if torch.overrides.has_torch_function_unary(x):  # So that costing can pick the device.
            return torch.overrides.handle_torch_function(self, (x,), x, shape, weight, eps)
        if x.is_cpu and x.itemsize >= torch.float32.itemsize and x.numel():
            return _OnCpu.apply(x, weight, eps)
        return self.wrapped(x, shape, weight, eps)


class _OnCpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        ctx.eps, normed = eps, x * inverse
        return normed if weight is None else normed.mul_(weight)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        width, needs = x.shape[-1], ctx.needs_input_grad
        if torch.is_grad_enabled():  # The formula has a second derivative.
            inverse = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
            normed, weighed = x * inverse, gradient if weight is None else gradient * weight
            to_x = inverse * (weighed - normed * (weighed * normed).mean(-1, keepdim=True))
            return to_x, (gradient * normed).sum_to_size(width) if needs[1] else None, None
        gradient, zeros = gradient.contiguous(), torch.zeros_like(inverse)
        to_x, to_weight, _ = aten.native_layer_norm_backward(
            gradient, x.contiguous(), [width], zeros, inverse.contiguous(), weight, None,
            [*needs[:2], False],
        )  # fmt: skip
        if needs[0]:
            sums = gradient.sum(-1) if weight is None else gradient @ weight
            to_x.add_(inverse * sums.unsqueeze(-1), alpha=1 / width)
        return to_x, to_weight, None
