"""Every private name of torch that this package uses."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import sympy
import torch
import torch.nn.attention
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxmeta._torch.allocators import (
    allocator_settings,
    count_on_every_thread,
    set_allocator_settings,
    start_allocation_log,
    stop_allocation_log,
)
from fxmeta._torch.fakes import FakeForm, FakeTensorMode, is_plain_fake
from fxmeta._torch.symbols import (
    example_value,
    expression,
    is_count,
    new_count,
    new_size,
    python_source,
    raw_expression,
    shape_environment,
    without_guards,
)

__all__ = [
    "FakeForm",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "allocator_settings",
    "count_on_every_thread",
    "enable_python_dispatcher",
    "example_value",
    "expression",
    "is_count",
    "is_plain_fake",
    "new_count",
    "new_size",
    "python_source",
    "pytree",
    "raw_expression",
    "set_allocator_settings",
    "shape_environment",
    "start_allocation_log",
    "stop_allocation_log",
    "without_guards",
]

no_dispatch_modes = _disable_current_modes
no_function_modes = torch._C.DisableTorchFunction

_AUTOGRAD_KEYS = (
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.AutogradNestedTensor,
    DispatchKey.ADInplaceOrView,
)
_AUTOCAST_KEYS = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}

aten = torch.ops.aten
SCALAR_READS = (aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default)
LOCAL_SCALAR, IS_ALL_TRUE = aten._local_scalar_dense.default, aten._is_all_true.default
UNIQUE, ASSERT_ASYNC = aten._unique2.default, aten._assert_async
NEEDS_VALUES = (
    DynamicOutputShapeException,
    DataDependentOutputException,
    GuardOnDataDependentSymNode,
)
PACK_SEQUENCE = aten._pack_padded_sequence.default
UNSAFE_VIEW = aten._unsafe_view.default
TO_COPY = aten._to_copy.default
FLASH_ATTENTION = aten._scaled_dot_product_flash_attention
EFFICIENT_ATTENTION = aten._scaled_dot_product_efficient_attention
CUDNN_ATTENTION = aten._scaled_dot_product_cudnn_attention
FLASH_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_backward
EFFICIENT_ATTENTION_BACKWARD = aten._scaled_dot_product_efficient_attention_backward
CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
CPU_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
VARLEN_ATTENTION = aten._flash_attention_forward
VARLEN_ATTENTION_BACKWARD = aten._flash_attention_backward
GROUPED_MM = aten._grouped_mm
FOREACH = "_foreach_"
FOREACH_MAX, FOREACH_NORM = aten._foreach_max, aten._foreach_norm
FUSED_OPTIMIZERS = ("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_")


@contextmanager
def autograd_dispatch(enabled: bool) -> Iterator[None]:
    """With autograd's keys off, a dispatch mode sees `linear` before it becomes `addmm`."""
    before = [torch._C._dispatch_tls_is_dispatch_key_excluded(key) for key in _AUTOGRAD_KEYS]
    for key in _AUTOGRAD_KEYS:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, not enabled)
    try:
        yield
    finally:
        for key, excluded in zip(_AUTOGRAD_KEYS, before, strict=True):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, excluded)


# A class, and a member for it to have while a model is traced.
Patch = tuple[type, str, Any]


def intercept_functions(handler: Callable[..., Any]) -> Patch:
    """Routes `Function.apply` to `handler(cls, apply, args, kwargs)`.

    Before torch 2.14, that also catches an `apply` that was bound earlier.
    """
    base: Any = torch.autograd.Function
    if isinstance(vars(base)["apply"], classmethod):
        base = torch.autograd.function._SingleLevelFunction

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        native = vars(torch._C._FunctionBase)["apply"].__get__(None, cls)
        return handler(cls, native, args, kwargs)

    return base, "apply", classmethod(apply)


def intercept_lists(handler: Callable[..., Any]) -> Patch:
    """Routes a fake tensor's `tolist` to `handler(tensor, tolist)`. No mode sees that call."""
    original = FakeTensor.tolist
    return FakeTensor, "tolist", lambda tensor: handler(tensor, original)


def skip_idle_casts() -> Patch:
    """Makes a module's `to` do nothing where it would change nothing. Torch's assigns `.data`."""
    original = nn.Module._apply

    def apply(
        module: nn.Module, function: Callable[[Tensor], Tensor], *rest: Any, **more: Any
    ) -> Any:
        is_idle = all(function(t) is t for t in (*module.parameters(), *module.buffers()))
        return module if is_idle else original(module, function, *rest, **more)  # type: ignore[no-untyped-call]

    return nn.Module, "_apply", apply


# `torch.distributions` reads its arguments' values, only to raise if they are invalid.
DISTRIBUTIONS_UNCHECKED: Patch = torch.distributions.Distribution, "_validate_args", False


def inside_custom_function() -> bool:
    """Its forward runs with both kinds of gradient off, which `no_grad` doesn't do."""
    is_off = not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())
    return is_off and not torch.is_inference_mode_enabled()


def outside_custom_function() -> AbstractContextManager[Any]:
    """Hides one that the caller is in, as under a reentrant `checkpoint`."""
    is_inside = inside_custom_function()
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True) if is_inside else nullcontext()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return _has_kernel(op, DispatchKey.CompositeImplicitAutograd)


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return device_type in _AUTOCAST_KEYS and _has_kernel(op, _AUTOCAST_KEYS[device_type])


def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def storage_id(tensor: Tensor) -> int:
    """Identifies a storage while it lives, fake ones too."""
    return tensor.untyped_storage()._cdata


def local_storage_id(tensor: Tensor) -> int:
    """The same for this rank's piece of a tensor, and for one that has no storage."""
    local = getattr(tensor, "_local_tensor", tensor)
    return storage_id(local) if torch._C._has_storage(local) else id(local)


def written_tensors(op: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an op's schema says it writes to."""
    found = (
        args[i] if i < len(args) else kwargs.get(a.name)
        for i, a in enumerate(op._schema.arguments)
        if a.alias_info and a.alias_info.is_write
    )
    return [t for t in pytree.tree_leaves(list(found)) if isinstance(t, Tensor)]


def wrapper_tensor(cls: Any, shape: Any, stride: Any, like: Tensor) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, stride, dtype=like.dtype, device=like.device)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """What holds the values of a sparse tensor or a wrapper subclass; nothing for any other."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_tensor_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


CHILDREN, BUFFERS, UNSAVED_BUFFERS = "_modules", "_buffers", "_non_persistent_buffers_set"
WEIGHT_TABLES = ("_parameters", BUFFERS)
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = (*FORWARD_HOOK_TABLES, "_backward_pre_hooks", "_backward_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
COMPILED_CALL = "_compiled_call_impl"
UNHASHABLE_SIZE = "unhashable type: non-nested SymInt"
# What every module has, but its mode.
MODULE_INTERNALS = frozenset({*vars(nn.Module()), COMPILED_CALL, "_call_impl"} - {"training"})
RNN_INTERNALS = frozenset(
    {"_flat_weights", "_flat_weight_refs", "_update_flat_weights", "flatten_parameters"}
)


def global_hook_table(name: str) -> dict[int, Any]:
    """The hooks of one of the `HOOK_TABLES` that every module has."""
    return getattr(nn.modules.module, f"_global{name}")  # type: ignore[no-any-return]


def global_hooks() -> tuple[int, ...]:
    """The ids of the hooks that every module has, but for torch's own, as of its FLOP counter."""
    hooks = (item for name in HOOK_TABLES for item in global_hook_table(name).items())
    return tuple(key for key, hook in hooks if not str(hook.__module__).startswith("torch."))


def attention_backends() -> tuple[str, ...]:
    """The kernels that attention may use, the preferred one first."""
    return tuple(each.name for each in nn.attention._cur_sdpa_kernel_backends(with_priority=True))


def allows_all_attention(backends: tuple[str, ...]) -> bool:
    return len(backends) == len(nn.attention._backend_names)


def traceable_fields(module: nn.RNNBase) -> dict[str, Any]:
    """Recurrent layers cache their weights in a list, and flatten them in place on CUDA."""
    return {
        "_flat_weights": [getattr(module, name, None) for name in module._flat_weights_names],
        "_update_flat_weights": lambda: None,
        "flatten_parameters": lambda: None,
    }


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """What runs a module with its hooks, unless its `COMPILED_CALL` is set."""
    return module._call_impl


def watch_branches(handler: Callable[[sympy.Basic, bool], None]) -> list[Patch]:
    """Reports each test of a symbolic size in Python or by `torch._check`, and its outcome."""
    original, expect_true = torch.SymBool.__bool__, SymNode.expect_true

    def decide(condition: torch.SymBool) -> bool:
        taken = original(condition)
        handler(expression(condition), taken)
        return bool(taken)

    def expect(node: SymNode, *where: Any) -> bool:
        taken = expect_true(node, *where)
        handler(node.expr, taken)
        return bool(taken)

    return [(torch.SymBool, "__bool__", decide), (SymNode, "expect_true", expect)]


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


def differentiated_inputs() -> list[Any]:
    """The inputs of the calls of `torch.autograd.grad` that are running.

    Only their frames tell. A GPU's backward runs in another thread than its caller.
    """
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    frames = (f for stack in stacks for f, _ in stack if f.f_code is torch.autograd.grad.__code__)
    return pytree.tree_leaves([frame.f_locals["inputs"] for frame in frames])


def keeps_graph() -> bool:
    """Whether the backward that is now running was told to retain its graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, without importing the compiler until it is called."""
    return torch._disable_dynamo(function)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the backward that is now running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
