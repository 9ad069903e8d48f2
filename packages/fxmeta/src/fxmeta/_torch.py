"""Every private name of torch that this package uses."""

from __future__ import annotations

import ctypes
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.attention
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    unset_fake_temporarily,
)
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "ShapeEnv",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "pytree",
    "unset_fake_temporarily",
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
GROUPED_MM = aten._grouped_mm
# Ops whose results have the same form on every device, each with the op that makes it.
PLAIN_OPS = {UNSAFE_VIEW: aten.view.default} | {
    op: op
    for op in (
        aten.view.default, aten.t.default, aten.transpose.int, aten.detach.default,
        aten.unsqueeze.default, aten.expand.default, aten.permute.default, aten.mm.default,
    )
}  # fmt: skip
FOREACH = "_foreach_"
FOREACH_MAX, FOREACH_NORM = aten._foreach_max, aten._foreach_norm
FUSED_OPTIMIZERS = ("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_")


class FakeTensorMode(fake_tensor.FakeTensorMode):
    """Torch's, made safe for users' kernels, and with a fix for grouped products."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Or a Triton or C kernel would be launched on null pointers, and end the process.
        self._allow_unsafe_data_ptr_access = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Most calls are of these, and with fixed sizes they need none of torch's checks.
        if func in PLAIN_OPS and self.shape_env is None and _are_plain(args):
            with fake_tensor.in_kernel_invocation_manager(self):
                meta = PLAIN_OPS[func](*args, **kwargs or {})
            return FakeTensor(self, meta, args[0].fake_device)
        if func is not GROUPED_MM.default:
            return super().dispatch(func, types, args, kwargs or {})
        # Torch's stand-in for a grouped product refuses dtypes that the kernel takes.
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        left, right = args[:2]
        groups = ()
        if left.ndim == right.ndim:
            groups = given["offs"].shape if left.ndim == 2 else left.shape[:1]
        with self:
            return left.new_empty(
                (*groups, left.shape[-2], right.shape[-1]), dtype=given.get("out_dtype")
            )

    def view_of(self, base: Tensor | None, form: FakeForm) -> Tensor:
        """A fake tensor on `base`'s storage, or on a new one. It works out no size."""
        with fake_tensor.in_kernel_invocation_manager(self):
            if base is None:
                base = torch.empty((form.elements,), dtype=form.dtype, device="meta")
            meta = base.as_strided(form.shape, form.stride, form.offset)
        return FakeTensor(self, meta, form.device)


class FakeForm(NamedTuple):
    """All of a plain fake tensor but its storage, of which it has the number of `elements`."""

    shape: Any
    stride: Any
    offset: Any
    elements: Any
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, fake: Any) -> FakeForm:
        elements = fake.untyped_storage().nbytes() // fake.dtype.itemsize
        return cls(
            fake.shape, fake.stride(), fake.storage_offset(), elements, fake.dtype, fake.fake_device
        )


def is_plain_fake(value: Any) -> bool:
    """Whether it is a dense fake tensor with no known value, and no flags."""
    if type(value) is not FakeTensor or value.constant is not None:
        return False
    return value.layout is torch.strided and not (value.is_conj() or value.is_neg())


def _are_plain(args: Any) -> bool:
    tensors: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    return all(is_plain_fake(x) and x.fake_device == args[0].fake_device for x in tensors)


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


def new_size(env: ShapeEnv, name: str, example: int) -> torch.SymInt:
    """A symbolic size that is `example` for now."""
    from torch._dynamo.source import LocalSource

    source = LocalSource(name)
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)  # type: ignore[return-value]


def new_count(env: ShapeEnv, name: str, example: int) -> torch.SymInt:
    """The same for one that may be 0, so that Python's tests of that aren't simplified away."""
    from torch._dynamo.source import LocalSource

    source = LocalSource(name)
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC, positive=None)
    env.var_to_range[symbol] = env._default_value_range()
    return env.create_symintnode(symbol, hint=example, source=source)  # type: ignore[return-value]


def is_count(size: Any) -> bool:
    """Whether a size has a symbol from `new_count`."""
    symbols = (
        expression(size).free_symbols if isinstance(size, torch.SymInt | torch.SymFloat) else ()
    )
    return any(not symbol.is_positive for symbol in symbols)


def expression(value: Any) -> Any:
    """The sympy expression of a symbolic number, with what is known by now substituted."""
    return value.node.expr


def raw_expression(value: Any) -> Any:
    """The same as it was made, which is quicker to get."""
    return value.node._expr


def example_value(value: Any) -> Any:
    return value.node.hint


def python_source(expr: sympy.Basic) -> str:
    return PythonPrinter().doprint(expr)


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


@contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[list[Any]]:
    """Inside, code sees the example's sizes unguarded. Gives those that it makes plain numbers."""
    env: Any = mode.shape_env
    evaluate, fixed = env.evaluate_expr, []

    def noting(expression: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(expression, "is_integer", False) and expression.free_symbols:
            fixed.append(expression)
        return evaluate(expression, *args, **kwargs)

    # A cached result would later skip its guards too.
    was_caching, mode.cache_enabled, env.evaluate_expr = mode.cache_enabled, False, noting
    try:
        with env.suppress_guards():
            yield fixed
    finally:
        mode.cache_enabled = was_caching
        del env.evaluate_expr


def shape_environment() -> ShapeEnv:
    """Symbolic sizes, none of which may depend on a tensor's values."""
    return ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )


def start_allocation_log() -> None:
    """Start logging the CPU allocator's events, and no ops."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("cannot measure CPU memory while torch.profiler is running")
    profiler: Any = torch._C._profiler
    state, extras = profiler.ProfilerState.KINETO, profiler._ExperimentalConfig()
    memory_only = profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    # No scopes would mean all of them, so name one that never occurs here.
    activities, scopes = {profiler.ProfilerActivity.CPU}, {profiler.RecordScope.LITE_INTERPRETER}
    autograd: Any = torch._C._autograd
    autograd._prepare_profiler(memory_only, activities)
    autograd._enable_profiler(memory_only, activities, scopes)


def stop_allocation_log() -> list[tuple[int, int, int]]:
    """Stop logging, and give each event's address, change in bytes and new total, in order."""
    events: list[Any] = torch._C._autograd._disable_profiler().experimental_event_tree()
    for event in events:
        events.extend(event.children)
    kind = torch._C._profiler._EventType.Allocation
    ordered = sorted((e for e in events if e.tag == kind), key=lambda e: e.start_time_ns)
    fields = [event.extra_fields for event in ordered]
    return [(f.ptr, f.alloc_size, f.total_allocated) for f in fields if f.device.type == "cpu"]


@contextmanager
def count_on_every_thread() -> Iterator[None]:
    """Keep the CPU allocator's total right on threads that the profiler doesn't follow.

    Only a C++ flag does that. It also makes the allocator log, so the log level goes up with it.
    """
    flags: list[tuple[Any, int]] = []
    with suppress(OSError, ValueError, StopIteration):
        c10 = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("libc10.*"))))
        flags = [
            (ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level"), 2),
            (ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage"), True),
        ]
    before = [(flag, flag.value) for flag, _ in reversed(flags)]
    for flag, value in flags:
        flag.value = value
    try:
        yield
    finally:
        for flag, value in before:
            flag.value = value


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


def allocator_settings() -> str:
    """The text that the CUDA allocator was last configured with."""
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
