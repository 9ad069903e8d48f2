"""Counts what kernels allocate, move and compute while they run on tensors without data."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from fxmeta import _torch
from fxmeta.costing.kernel_times import kernel_cost
from fxmeta.graph import repeats, tensor_arguments
from fxmeta.hardware import Device

aten = torch.ops.aten

ALLOCATORS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
}
# The host's time for a view, over that for a kernel.
VIEW_SHARE = 0.25


class Watcher(_torch.TorchDispatchMode):
    """Totals for the kernels run inside the block, with the same fields as `Rise`."""

    def __init__(self, device: Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.flops, self.seconds, self.host_seconds = 0, 0.0, 0.0
        self.net_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.prim.device.default:
            return result
        outputs, inputs = tensor_arguments(result), tensor_arguments(args, kwargs)
        known = {_torch.storage_id(t) for t in inputs}
        new = {_torch.storage_id(t): t for t in outputs if _torch.storage_id(t) not in known}
        for tensor in new.values():
            storage = tensor.untyped_storage()
            nbytes = self.device.allocated(storage.nbytes())
            self.net_bytes += nbytes
            weakref.finalize(storage, self._freed, nbytes)
        self.peak_bytes = max(self.peak_bytes, self.net_bytes)
        if (new or _torch.schema(op).is_mutable) and op.overloadpacket not in ALLOCATORS:
            flops, seconds = kernel_cost(
                self.device, op, args, kwargs or {}, result, inputs, outputs or inputs[:1]
            )
            self.flops += round(flops * repeats())
            self.seconds += seconds * repeats()
            self.host_seconds += self.device.dispatch_seconds * repeats()
        elif op.is_view:
            self.host_seconds += VIEW_SHARE * self.device.dispatch_seconds * repeats()
        return result

    def _freed(self, nbytes: int) -> None:
        self.net_bytes -= nbytes
