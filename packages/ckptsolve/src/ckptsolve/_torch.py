"""Every private name of torch that this package uses."""

from __future__ import annotations

from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

__all__ = ["FakeTensor", "OpOverload"]


def version(tensor: Tensor) -> int:
    """Counts the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version
