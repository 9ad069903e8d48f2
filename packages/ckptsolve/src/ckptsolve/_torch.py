"""Every private name of torch that this package uses."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

__all__ = ["FakeTensor", "OpOverload"]


def version(tensor: Tensor) -> int:
    """Counts the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def without_saving_hooks() -> AbstractContextManager[Any]:
    """Inside, autograd keeps what it saves, whatever hooks a caller like `checkpoint` has set."""
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    return hooks if is_hooked else nullcontext()
