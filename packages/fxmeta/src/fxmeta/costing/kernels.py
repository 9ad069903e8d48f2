"""The kernels that a CUDA device would choose, in a form that runs on fake CPU tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch

aten = torch.ops.aten
MAX_FLASH_HEAD = 256


def _attention(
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
    fused = query.ndim == 4 and query.dtype != torch.float64
    half = query.dtype in (torch.float16, torch.bfloat16)
    flash = torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    efficient = torch.backends.cuda.mem_efficient_sdp_enabled()  # type: ignore[no-untyped-call]
    width = query.shape[-1]
    if (
        fused
        and half
        and attn_mask is None
        and width == value.shape[-1] <= MAX_FLASH_HEAD
        and flash
    ):
        return _torch.FLASH_ATTENTION(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if fused and query.shape[1] == key.shape[1] and width % (8 if half else 4) == 0 and efficient:
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return _torch.EFFICIENT_ATTENTION(
            query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
        )[0]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return aten.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """On CUDA the mask is one byte an element; on CPU it has the input's dtype."""
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 else aten.dropout(x, p, train)


CUDA_KERNELS: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
}


class CudaKernels(torch.overrides.TorchFunctionMode):
    """Swaps these ops in, also where another op calls them from Python."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return CUDA_KERNELS.get(func, func)(*args, **(kwargs or {}))
