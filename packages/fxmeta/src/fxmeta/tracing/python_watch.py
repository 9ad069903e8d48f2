"""Sees the calls of a traced model that never reach the dispatcher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxmeta import _torch
from fxmeta.graph import autocast_state
from fxmeta.tracing.reading import Reader
from fxmeta.tracing.scheduling import Scheduler

aten = torch.ops.aten
SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


class PythonWatch(TorchFunctionMode):
    """Refuses hooks, `.data = ...` and the like, and tells the tracer the autocast state."""

    REFUSED = {  # noqa: RUF012
        Tensor.register_hook: "registers a backward hook on a tensor",
        Tensor.retain_grad: "calls retain_grad",
        Tensor.backward: "runs a backward inside forward",
        torch.autograd.grad: "takes a gradient inside forward",
        torch.autograd.backward: "runs a backward inside forward",
        Tensor.data.__set__: "assigns to a tensor's .data",  # type: ignore[attr-defined]
        Tensor.data_ptr: "takes a tensor's address, as launching a Triton or C kernel does",
    }

    # These on a parameter, whose stand-in neither has the real one's state nor hands it on.
    REFUSED_ON_WEIGHTS = {  # noqa: RUF012
        **dict.fromkeys(SETS_REQUIRES_GRAD, "freezes or unfreezes a parameter"),
        Tensor.grad.__get__: "reads a parameter's gradient",  # type: ignore[union-attr]
        Tensor.grad.__set__: "sets a parameter's gradient",  # type: ignore[union-attr]
    }

    def __init__(self, reader: Reader, scheduler: Scheduler, shows_values: bool) -> None:
        super().__init__()
        self.reader, self.tracer, self.scheduler = reader, reader.tracer, scheduler
        self.shows_values = shows_values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self.tracer, kwargs or {}
        if not tracer.spy:
            if func in self.REFUSED:
                tracer.refuse(self.REFUSED[func])
            if func in (Tensor.numpy, Tensor.__array__):
                tracer.make_leaf("reads a tensor's values with NumPy")
            if isinstance(kwargs.get("generator"), torch.Generator):
                tracer.make_leaf("draws random numbers from a generator of its own")
            if func is Tensor.tolist:
                return self.reader.tolist(args[0], func)
            if self.shows_values and func in (Tensor.__format__, Tensor.__repr__):
                return self._shown(func, args, kwargs)
            if func in self.REFUSED_ON_WEIGHTS and isinstance(args[0], torch.nn.Parameter):
                return self._on_weight(func, args, kwargs)
            # A hook that does this is a part of forward, as one that writes to a tensor is.
            tracer.recorder.write_count += func in SETS_REQUIRES_GRAD
            tracer.autocast = autocast_state(tracer.device.type)
            if func is Tensor.contiguous:  # The method returns early if it has nothing to do.
                func = aten.contiguous.default
        if self.scheduler.takes(func, args, kwargs):
            return self.scheduler.call_with_numbers(func, args, kwargs)
        return func(*args, **kwargs)

    def _shown(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A tensor in the message of an error."""
        tracer = self.tracer
        real = self.reader.evaluator.value(tracer.recorder.argument(tracer.adopt(args[0])))
        with tracer.paused(), _torch.no_dispatch_modes():
            return func(args[0] if real is None else real, *args[1:], **kwargs)

    def _on_weight(self, func: Any, args: Any, kwargs: Any) -> Any:
        problem, before = self.REFUSED_ON_WEIGHTS[func], args[0].requires_grad
        if isinstance(args[0], _torch.FakeTensor) and func in SETS_REQUIRES_GRAD:
            result = func(*args, **kwargs)
            if args[0].requires_grad == before:
                return result
        self.tracer.refuse(f"{problem} in forward", "do that between calls", leaf=False)
