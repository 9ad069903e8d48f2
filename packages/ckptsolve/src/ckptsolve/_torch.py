"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import Variable
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes

from fxmeta._torch import FakeTensorMode

__all__ = ["FakeTensor", "FakeTensorMode", "OpOverload", "no_dispatch_modes"]

# What a wrapper shares with a module so that both have the same weights and state dict.
SHARED_TABLES = (
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# Methods that a model may override to change its state dict or how it moves between devices.
DELEGATED_METHODS = ("_save_to_state_dict", "_load_from_state_dict")


def version(tensor: Tensor) -> int:
    """Counts the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the backward that is now running ends."""
    Variable._execution_engine.queue_callback(callback)
