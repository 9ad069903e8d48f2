"""Every private name of torch that this package uses."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers, as the tables that it looks them up in."""
    return module._parameters, module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def local_tensor(parameter: DTensor) -> Tensor:
    """A parameter's piece, with no history."""
    return parameter._local_tensor


def like(parameter: DTensor, local: Tensor) -> DTensor:
    """A `DTensor` that is laid out as the parameter. `from_local` takes ten times as long."""
    return DTensor(local, parameter._spec, requires_grad=False)
