"""The kernels that a CUDA device would choose, in a form that runs on fake CPU tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.attention import MAX_FLASH_HEAD, device_kind
from fxmeta.graph import RmsNorm
from fxmeta.hardware import Device

aten = torch.ops.aten
MAX_CUDNN_HEAD = 128


def _attention(
    device: Device,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Each kernel has its own speed, and its own order of the result's dimensions in memory."""
    allowed, width = _torch.attention_backends(), query.shape[-1]
    fused = query.ndim == 4 and query.dtype != torch.float64
    half = fused and query.dtype in (torch.float16, torch.bfloat16)
    flash = half and attn_mask is None and width == value.shape[-1] <= MAX_FLASH_HEAD
    flash &= "FLASH_ATTENTION" in allowed
    cudnn = half and "CUDNN_ATTENTION" in allowed and width % 8 == 0 and width <= MAX_CUDNN_HEAD
    cudnn &= attn_mask is None or not attn_mask.requires_grad
    efficient = fused and query.shape[1] == key.shape[1] and width % (8 if half else 4) == 0
    efficient &= "EFFICIENT_ATTENTION" in allowed
    if cudnn and (device.cudnn_attention or not (flash or efficient)):
        bias = _additive(attn_mask, query.dtype)
        return _torch.CUDNN_ATTENTION(
            query, key, value, bias, True, dropout_p, is_causal, scale=scale
        )[0]
    if flash:
        return _torch.FLASH_ATTENTION(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if efficient:
        if (bias := _additive(attn_mask, query.dtype)) is not None:
            bias = bias.expand(*query.shape[:-1], key.shape[-2])
        return _torch.EFFICIENT_ATTENTION(
            query, key, value, bias, True, dropout_p, is_causal, scale=scale
        )[0]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return aten.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    is_boolean = mask is not None and mask.dtype == torch.bool
    return torch.zeros_like(mask, dtype=dtype) if mask is not None and is_boolean else mask


def _dropout(device: Device, x: Tensor, p: float, train: bool) -> Any:
    """On CUDA the mask is one byte an element; on CPU it has the input's dtype."""
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 else aten.dropout(x, p, train)


def _rms_norm(
    device: Device, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None
) -> Any:
    """CUDA has layer norm's kernels for it, unless dtypes are mixed. A CPU spells it out."""
    if x.is_complex() or (weight is not None and weight.dtype != x.dtype):
        return aten.rms_norm(x, shape, weight, eps)
    return aten.layer_norm(x, shape, weight)


CUDA_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    RmsNorm(): _rms_norm,
    device_kind: lambda device, x: "cuda",
}


class CudaKernels(torch.overrides.TorchFunctionMode):
    """Swaps these ops in, also where another op calls them from Python."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CUDA_KERNELS:
            return CUDA_KERNELS[func](self.device, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
