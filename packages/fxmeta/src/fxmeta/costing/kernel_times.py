"""The FLOPs and the time of one kernel on a described device."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fxmeta import _torch
from fxmeta.graph import bind_arguments
from fxmeta.hardware import Device, attention_share, product_share, strided_seconds

aten = torch.ops.aten

# They read only the elements that they give.
GATHERS = {aten.embedding, aten.index_select, aten.index, aten.gather, aten.nll_loss_forward}
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, _torch.GROUPED_MM: 0}
NORMS = {
    aten.native_layer_norm, aten.native_layer_norm_backward, aten.native_batch_norm,
    aten.native_batch_norm_backward, aten.native_group_norm, aten.native_group_norm_backward,
}  # fmt: skip
# The longest row that a softmax keeps in the cache between its passes.
CACHED_ROW = 2**14
CPU_KEY_BLOCK = 512
VARLEN = {_torch.VARLEN_ATTENTION, _torch.VARLEN_ATTENTION_BACKWARD}
COPIES = {aten.copy_, aten.clone, aten.cat, _torch.TO_COPY.overloadpacket}


def kernel_cost(
    device: Device, op: Any, args: Any, kwargs: Any, result: Any, inputs: list[Tensor],
    outputs: list[Tensor],
) -> tuple[int, float]:  # fmt: skip
    """Its FLOPs, and its seconds."""
    flops = _flops(op, args, kwargs, result)
    read = outputs if op.overloadpacket in GATHERS else inputs
    moved = sum(map(_distinct_bytes, [*read, *outputs]))
    dtype = next((t.dtype for t in inputs if t.is_floating_point()), torch.float32)
    if device.kind != "cuda":
        return flops, device.seconds(flops * _met_on_cpu(op, args, kwargs), moved, dtype)
    if flops:
        return flops, device.seconds(flops / _share(device, op, args, kwargs, dtype), moved, dtype)
    moved += _reread_bytes(op, args, inputs)
    elements = outputs[0].numel() if _is_strided(op, inputs, outputs) else 0
    least = device.launch_seconds + strided_seconds(device, elements)
    return 0, max(least, device.seconds(0, moved, dtype))


def _met_on_cpu(op: Any, args: Any, kwargs: Any) -> float:
    """The share of causal attention that isn't skipped, which happens a block of keys at a time."""
    if "scaled_dot_product" not in op.__name__:
        return 1.0
    call = bind_arguments(op, args, kwargs)
    keys = max(call["key"].shape[-2], CPU_KEY_BLOCK)
    return (1 + CPU_KEY_BLOCK / keys) / 2 if call.get("is_causal") else 1.0


def _varlen_keys(call: dict[str, Any]) -> float:
    """How many keys a query meets, on average, in causal documents of the greatest length."""
    length, window = call["max_k"], call["window_size_left"]
    seen = length if window < 0 else min(length, window + 1)
    return float(seen * (1 - seen / length / 2))


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.element_size()


def _reread_bytes(op: Any, args: Any, inputs: list[Tensor]) -> int:
    """Kernels that need a statistic of a whole row pass over it for that, and again to use it."""
    if op.overloadpacket in NORMS:
        return sum(map(_distinct_bytes, inputs))
    if "softmax" in op.__name__ and args[0].ndim and args[0].shape[-1] > CACHED_ROW:
        return (1 if "backward" in op.__name__ else 2) * _distinct_bytes(args[0])
    return 0


def _is_strided(op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """Only tensors that are alike in all but their values are read several elements at a time."""
    if not outputs or not (torch.Tag.pointwise in op.tags or op.overloadpacket in COPIES):
        return False
    tensors = [t for t in (*inputs, *outputs) if t.ndim]
    if op.overloadpacket is aten.cat:
        return not all(t.is_contiguous() for t in tensors)
    steps = {tuple(s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1) for t in tensors}
    # Narrowing a whole tensor from float32 has a kernel of its own.
    narrows = op is _torch.TO_COPY and inputs[0].dtype == torch.float32
    return len(steps) > 1 or (len({t.dtype for t in tensors}) > 1 and not narrows)


def _share(device: Device, op: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> float:
    """The rate of a kernel's counted FLOPs, over that of a large product."""
    packet = op.overloadpacket
    if "scaled_dot_product" in op.__name__:
        call = bind_arguments(op, args, kwargs)
        *heads, queries, width = call["query"].shape
        met = 0.5 if call.get("is_causal") else 1.0  # The masked half is skipped.
        share = attention_share(
            device, math.prod(heads), queries, met * call["key"].shape[-2], width,
            backward="backward" in op.__name__, masked=call.get("attn_bias") is not None,
            fallback="efficient" in op.__name__ and dtype.itemsize == 2,
        )  # fmt: skip
        return share / met
    if packet in VARLEN:
        call = bind_arguments(op, args, kwargs)
        queries, heads, width = call["query"].shape
        return attention_share(
            device, heads, queries, _varlen_keys(call), width,
            backward="backward" in op.__name__, masked=False, fallback=False,
        )  # fmt: skip
    if packet in PRODUCTS:
        left, right = args[PRODUCTS[packet] :][:2]
        (m, k), n = left.shape[-2:], right.shape[-1]
        batch = len(left) if left.ndim == 3 else 1
        if packet is _torch.GROUPED_MM and left.ndim == right.ndim == 2:
            batch = len(bind_arguments(op, args, kwargs)["offs"])
            k = -(-k // batch)
        return product_share(device, dtype, m, n, k, batch)
    if packet in (aten.convolution, aten.convolution_backward):
        call = bind_arguments(op, args, kwargs)
        x, weight = call["input"], call["weight"]
        if call["groups"] == 1:
            positions = x.numel() // x.shape[1] // math.prod(call["stride"])
            return product_share(device, dtype, positions, len(weight), math.prod(weight.shape[1:]))
    return 1.0


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """FLOPs of matrix products, convolutions and attention. Other ops are bound by memory."""
    packet = op.overloadpacket
    if "scaled_dot_product" in op.__name__:
        call = bind_arguments(op, args, kwargs)
        pairs = math.prod(call["query"].shape[:-1]) * call["key"].shape[-2]
        scores, mix = 2 * pairs * call["query"].shape[-1], 2 * pairs * call["value"].shape[-1]
        return int(3 * scores + 2 * mix if "backward" in op.__name__ else scores + mix)
    if packet in VARLEN:
        call = bind_arguments(op, args, kwargs)
        products = 5 if "backward" in op.__name__ else 2
        return int(2 * products * call["query"].numel() * _varlen_keys(call))
    if packet is _torch.GROUPED_MM:
        left, right = args[:2]
        return int(
            2 * left.numel() * right.shape[-1] // (right.shape[0] if left.ndim > right.ndim else 1)
        )
    if packet in (aten.mv, aten.dot):
        return int(2 * args[0].numel())
    if packet in flop_registry:
        return int(flop_registry[packet](*args, **kwargs, out_val=result))
    return 0
