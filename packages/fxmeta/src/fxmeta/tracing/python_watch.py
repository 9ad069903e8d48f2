"""Sees the calls of a traced model that never reach the dispatcher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxmeta.graph import autocast_state
from fxmeta.tracing.tracer import Tracer

aten = torch.ops.aten


class PythonWatch(TorchFunctionMode):
    """Refuses hooks, `.data = ...` and the like, and tells the tracer the autocast state."""

    REFUSED = {  # noqa: RUF012
        Tensor.register_hook: "registers a backward hook on a tensor",
        Tensor.retain_grad: "calls retain_grad",
        Tensor.backward: "runs a backward inside forward",
        torch.autograd.grad: "takes a gradient inside forward",
        torch.autograd.backward: "runs a backward inside forward",
        Tensor.data.__set__: "assigns to a tensor's .data",  # type: ignore[attr-defined]
        Tensor.numpy: "reads a tensor's values with NumPy",
        Tensor.__array__: "reads a tensor's values with NumPy",
        Tensor.data_ptr: "takes a tensor's address, as launching a Triton or C kernel does",
        Tensor.tolist: "reads a tensor's values as a list",
    }

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self.tracer
        if not tracer.spy:
            if func in self.REFUSED:
                tracer.refuse(self.REFUSED[func])
            tracer.autocast = autocast_state(tracer.device.type)
            if func is Tensor.contiguous:  # The method returns early if it has nothing to do.
                func = aten.contiguous.default
        return func(*args, **(kwargs or {}))
