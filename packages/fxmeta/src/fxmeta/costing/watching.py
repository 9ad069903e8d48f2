"""Counts what kernels allocate, move and compute while they run on tensors without data."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.graph import bind_arguments
from fxmeta.hardware import Device

aten = torch.ops.aten

ALLOCATORS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
# They read only the elements that they give.
GATHERS = {aten.embedding, aten.index_select, aten.index, aten.gather, aten.nll_loss_forward}


class Watcher(_torch.TorchDispatchMode):
    """Totals for the kernels run inside the block, with the same fields as `Rise`."""

    def __init__(self, device: Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.flops, self.seconds = 0, 0.0
        self.net_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        outputs = [t for t in pytree.tree_leaves(result) if isinstance(t, Tensor)]
        inputs = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        known = {_torch.storage_id(t) for t in inputs}
        new = {_torch.storage_id(t): t for t in outputs if _torch.storage_id(t) not in known}
        for tensor in new.values():
            storage = tensor.untyped_storage()
            nbytes = self.device.allocated(storage.nbytes())
            self.net_bytes += nbytes
            weakref.finalize(storage, self._freed, nbytes)
        self.peak_bytes = max(self.peak_bytes, self.net_bytes)
        if (new or _torch.schema(op).is_mutable) and op.overloadpacket not in ALLOCATORS:
            self._count(op, args, kwargs or {}, result, inputs, outputs or inputs[:1])
        return result

    def _freed(self, nbytes: int) -> None:
        self.net_bytes -= nbytes

    def _count(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        flops = _flops(op, args, kwargs, result)
        read = outputs if op.overloadpacket in GATHERS else inputs
        moved = sum(map(_distinct_bytes, [*read, *outputs]))
        # Fused attention on CUDA skips the masked half.
        causal = (
            flops
            and self.device.kind == "cuda"
            and bind_arguments(op, args, kwargs).get("is_causal")
        )
        dtype = next((t.dtype for t in inputs if t.is_floating_point()), torch.float32)
        self.flops += flops
        self.seconds += self.device.seconds(flops / 2 if causal else flops, moved, dtype)


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(sizes) * tensor.element_size()


def _flops(op: Any, args: Any, kwargs: Any, result: Any) -> int:
    """FLOPs of matrix products, convolutions and attention. Other ops are bound by memory."""
    packet = op.overloadpacket
    if "scaled_dot_product" in op.__name__:
        call = bind_arguments(op, args, kwargs)
        pairs = math.prod(call["query"].shape[:-1]) * call["key"].shape[-2]
        scores, mix = 2 * pairs * call["query"].shape[-1], 2 * pairs * call["value"].shape[-1]
        return int(3 * scores + 2 * mix if "backward" in op.__name__ else scores + mix)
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
