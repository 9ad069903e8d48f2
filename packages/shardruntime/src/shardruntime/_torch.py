"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

CHECK_AND_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
ITEM = torch.ops.aten._local_scalar_dense.default


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


def reconnect_gradient_hooks(parameter: Tensor) -> None:
    """`Module.to` swaps a `DTensor` for a new one, whose hooks are listed but never run."""
    if parameter._backward_hooks:
        parameter._backward_hooks = parameter._backward_hooks
    if parameter._post_accumulate_grad_hooks:
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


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


def laid_out(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: torch.Size,
    stride: tuple[int, ...],
) -> DTensor:
    """As `from_local`, but on the piece's own device and unseen by autograd."""
    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def take_piece(tensor: DTensor, source: DTensor) -> None:
    """Give a `DTensor` the piece and the layout of another."""
    tensor._local_tensor, tensor._spec = source._local_tensor, source._spec


def handle_op(op: Any, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """Have `DTensor` call `handler(op, args, kwargs)` in place of its own rule for an op."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    handlers[op] = handler


def version(tensor: Tensor) -> int:
    """How often a tensor has been changed in place, where that is counted."""
    return 0 if tensor.is_inference() else tensor._version
