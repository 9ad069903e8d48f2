"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

__all__ = ["FakeTensor", "OpOverload"]

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# What marks a tensor of a subclass as a parameter.
IS_PARAMETER = "_is_param"
TO_COPY = torch.ops.aten._to_copy.default
WITH_PACKED_NUMBERS = tuple(
    getattr(torch.ops.aten, f"_foreach_{name}")
    for name in ("addcdiv", "addcdiv_", "addcmul", "addcmul_")
)


def version(tensor: Tensor) -> int:
    """Counts the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def without_saving_hooks() -> AbstractContextManager[Any]:
    """Inside, autograd keeps what it saves, whatever hooks a caller like `checkpoint` has set."""
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    return hooks if is_hooked else nullcontext()


def wrapper_tensor(cls: type, like: Tensor, offset: Any, device: torch.device) -> Any:
    """A tensor with no memory. Code that reaches for its memory in C++ raises."""
    tensor: Tensor = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return with_signs_of(like, tensor)


def with_signs_of(like: Tensor, tensor: Tensor) -> Tensor:
    """A new tensor, made a conjugate or negative view if the other is one."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


def is_view(tensor: Tensor) -> bool:
    """Whether it was made as a view of another tensor."""
    return tensor._is_view()


def become(tensor: Tensor, other: Tensor) -> None:
    """Make a leaf the other tensor, of any class. It keeps its identity, gradient and hooks.

    `swap_tensors` would refuse one that has a weak reference.
    """
    is_parameter, gradient = isinstance(tensor, nn.Parameter), tensor.grad
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    other = nn.Parameter(other, tensor.requires_grad) if is_parameter else other
    other.requires_grad_(tensor.requires_grad)
    kept = {k: v for k, v in vars(tensor).items() if k not in ("backing", IS_PARAMETER)}
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = kept | vars(other), vars(tensor)
    torch._C._swap_tensor_impl(tensor, other)
    if gradient is not None and (gradient.shape, gradient.device) == (tensor.shape, tensor.device):
        tensor.grad, other.grad = gradient, None
    if hooks[0]:
        tensor._backward_hooks = hooks[0]
    if hooks[1]:
        tensor._post_accumulate_grad_hooks = hooks[1]


def hook_once_accumulated(weight: Tensor, hook: Callable[[Tensor], None]) -> None:
    """`register_post_accumulate_grad_hook`, unless the weight has that hook."""
    if hook not in (weight._post_accumulate_grad_hooks or {}).values():
        weight.register_post_accumulate_grad_hook(hook)


def local_tensor(tensor: Tensor) -> Tensor:
    """A `DTensor`'s piece, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_tensor(tensor: Tensor, piece: Tensor) -> Tensor:
    """A `DTensor`, which has this piece from now on; for any other tensor, the piece."""
    if not hasattr(tensor, "_local_tensor"):
        return piece
    tensor._local_tensor = piece
    return tensor


def is_composite(op: OpOverload) -> bool:
    """Whether an op is only a formula of other ops."""
    return op.namespace == "aten" and op._can_decompose()


def works_item_by_item(op: OpOverload) -> bool:
    """Whether an op on lists does for each index what it does on lists of that one item."""
    return op.__name__.startswith(("_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd"))


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """Those that an op may change. The schemas of collectives don't say."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return [
        given.get(each.name)
        for each in op._schema.arguments
        if op.namespace == "c10d" or (each.alias_info and each.alias_info.is_write)
    ]


def wait_for_collective(op: OpOverload, result: Any) -> None:
    """If an op has started a collective that writes to its operands, wait for its end."""
    if op.namespace == "c10d":
        work = result[-1] if isinstance(result, tuple) else result
        if (work := torch.distributed.Work.unbox(work)) is not None:
            work.wait()
    elif op.namespace == "_c10d_functional" and op._schema.is_mutable:
        for tensor in result if isinstance(result, list) else [result]:
            torch.ops._c10d_functional.wait_tensor(tensor)


def wrap_steps(optimizer: type, wrap: Callable[[Any], Any]) -> None:
    """Wrap a class's `step` inside the function that runs its hooks, once.

    That function is changed in place, as a scheduler holds on to it and it may be running.
    """
    for cls in optimizer.__mro__:
        step: Any = vars(cls).get("step")
        while hasattr(step, "__wrapped__") and hasattr(step, "__code__"):
            if "_optimizer_step_pre_hooks" in step.__code__.co_names:
                cell = step.__closure__[step.__code__.co_freevars.index("func")]
                if wrap not in (applied := getattr(cell.cell_contents, "applied", ())):
                    cell.cell_contents = wrap(cell.cell_contents)
                    cell.cell_contents.applied = (*applied, wrap)
            step = step.__wrapped__


def wrap_state_loading(wrap: Callable[[Any], Any]) -> None:
    """Wrap what `Optimizer.load_state_dict` calls with each weight and each of its tensors."""
    cast = wrap(torch.optim.Optimizer._process_value_according_to_param_policy)
    torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(cast)  # type: ignore[method-assign]


def wrap_state_making(wrap: Callable[[Any], Any]) -> None:
    """Wrap what distributed checkpoints call to step a new optimizer with gradients of zero."""
    if torch.distributed.is_available():
        from torch.distributed.checkpoint import state_dict

        state_dict._init_optim_state = wrap(state_dict._init_optim_state)
