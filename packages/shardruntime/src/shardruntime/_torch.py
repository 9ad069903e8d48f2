"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _pytree
from torch.utils._python_dispatch import _pop_mode_temporarily

from ckptsolve.offloading import OffloadedTensor

CHECK_AND_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
LOAD_OWN_STATE = "_load_from_state_dict"
# DDP reads this of the module that it wraps, before it touches a weight.
READ_BY_DDP = "_ddp_params_and_buffers_to_ignore"
_PIECES = (Tensor, nn.Parameter, OffloadedTensor)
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


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def refresh_flat_weights(module: nn.Module) -> None:
    """A recurrent layer keeps a list of the weights that it last saw."""
    if isinstance(module, nn.RNNBase):
        module._update_flat_weights()


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling a module runs: its hooks and its forward."""
    return module._compiled_call_impl or module._call_impl


def route_calls(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Have calls of a module go to a function. Unlike a hook, capture doesn't see that."""
    module._compiled_call_impl = call


def route_of(module: nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


@contextmanager
def without_function_mode(kind: type) -> Iterator[None]:
    """Leave the innermost `TorchFunctionMode` for a while, if it is of this kind."""
    if isinstance(torch.overrides._get_current_function_mode(), kind):
        with torch.overrides._pop_mode_temporarily():
            yield
    else:
        yield


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the backward that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_hooks(parameter: Tensor) -> bool:
    """Whether any code runs when it gets a gradient."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_accumulating_into(leaf: Tensor) -> bool:
    """Whether the running backward adds to this `.grad`, as `autograd.grad` doesn't."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined, no-any-return]
    except RuntimeError:
        return False


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def leaves_of(nested: Any) -> list[Any]:
    """The values in nested lists, tuples and dicts."""
    return _pytree.tree_leaves(nested)


def local_tensor(parameter: DTensor) -> Tensor:
    """A parameter's piece, with no history."""
    return parameter._local_tensor


def like(parameter: DTensor, local: Tensor) -> DTensor:
    """A `DTensor` that is laid out as the parameter. `from_local` takes ten times as long."""
    return DTensor.__new__(DTensor, local, parameter._spec, requires_grad=False)  # type: ignore[no-any-return]


def are_split_alike(weight: DTensor, others: Sequence[Any]) -> bool:
    """Whether all are `DTensor`s, whose pieces are ours and hold the same elements of a whole."""
    ours = weight._spec
    for tensor in (weight, *others):
        if type(tensor) is not DTensor or type(tensor._local_tensor) not in _PIECES:
            return False
        spec = tensor._spec
        if spec is not ours and (spec.placements, spec.mesh) != (ours.placements, ours.mesh):
            return False
    return not any(placement.is_partial() for placement in ours.placements)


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


def timeout_of(group: Any, device: torch.device) -> timedelta:
    """How long a process group waits for its ranks."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", torch.distributed.constants.default_pg_timeout)


def shares_storage(tensor: Tensor) -> bool:
    """Whether any other tensor has its storage."""
    storage = tensor.untyped_storage()  # This object counts as a user too.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def version(tensor: Tensor) -> int:
    """How often a tensor has been changed in place, where that is counted."""
    return 0 if tensor.is_inference() else tensor._version


without_last_mode = _pop_mode_temporarily


def mapping_loaded_files() -> Any:
    """A context in which `torch.load` maps a file, and so reads only what is used."""
    from torch.utils.serialization import config

    return config.patch("load.mmap", True)  # type: ignore[attr-defined]
