"""Lends a model to the tracer, and gives it back as it was."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.tracing.opaque import OpaqueRecorder
from fxmeta.tracing.tracer import Tracer

Leaves = Sequence[str | type[nn.Module]]


def find_leaves(model: nn.Module, leaves: Leaves) -> dict[str, nn.Module]:
    """The submodules that `leaves` names, by path, pattern or class."""
    found: dict[str, nn.Module] = {}
    for leaf in [leaves] if isinstance(leaves, str | type) else leaves:
        matches = {
            path: module
            for path, module in model.named_modules()
            if path
            and (fnmatchcase(path, leaf) if isinstance(leaf, str) else isinstance(module, leaf))
        }
        if not matches:
            raise ValueError(f"leaves: {leaf!r} matches no submodule of {type(model).__name__}")
        found |= matches
    return found


def refuse_backward_hooks(model: nn.Module, leaves: dict[str, nn.Module]) -> None:
    inside = {module for leaf in leaves.values() for module in leaf.modules()}
    for path, module in model.named_modules():
        if _torch.has_backward_hooks(module) and module not in inside:
            remedy = f", or pass leaves=[{path!r}], which then runs as it is" if path else ""
            raise CaptureError(
                f"{path or 'The model'} ({type(module).__name__}) has a backward hook, which a "
                f"graph can't reproduce.\nTo go on, remove the hook{remedy}."
            )


@contextmanager
def lent(
    model: nn.Module, tracer: Tracer, opaque: OpaqueRecorder, leaves: Leaves
) -> Iterator[None]:
    """Fake weights in the model's slots, and its calls reported to the tracer."""
    chosen = find_leaves(model, leaves)
    refuse_backward_hooks(model, chosen)
    modules = dict(model.named_modules())
    with ExitStack() as stack:
        for module in modules.values():
            stack.callback(_restore, module, dict(vars(module)), _containers(module))
        for path, module in modules.items():
            for table in (_torch.parameters_of(module), _torch.buffers_of(module)):
                for name, tensor in table.items():
                    if tensor is not None:
                        table[name] = tracer.attribute(f"{path}.{name}".lstrip("."), tensor)
        inside = {module for leaf in chosen.values() for module in leaf.modules()}
        for path, module in modules.items():
            if module not in inside:
                _torch.repair_rnn(module)
            # A key-value cache is for generation; in training it would only hold memory.
            if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False  # type: ignore[union-attr]
            call = partial(_call, tracer, opaque, path, module, path in chosen)
            stack.enter_context(_torch.calls_routed(module, call))
        for kind in {type(module) for module in modules.values() if module not in inside}:
            names = getattr(inspect.unwrap(kind.forward), "__globals__", None)
            if names is not None and "len" not in names:
                stack.callback(names.pop, "len")
                names["len"] = _symbolic_len
        yield


def _symbolic_len(value: Any) -> Any:
    """Python's `len` makes a plain number of a size, and so would fix the batch."""
    return value.shape[0] if isinstance(value, _torch.FakeTensor) and value.ndim else len(value)


def _call(
    tracer: Tracer,
    opaque: OpaqueRecorder,
    path: str,
    module: nn.Module,
    is_leaf: bool,
    original: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if tracer.spy:
        return original(*args, **kwargs)
    tracer.modules.append((path, type(module).__name__))
    try:
        return opaque.leaf(module, args, kwargs) if is_leaf else original(*args, **kwargs)
    finally:
        tracer.modules.pop()


def _containers(module: nn.Module) -> list[tuple[Any, Any]]:
    return [(v, copy.copy(v)) for v in vars(module).values() if isinstance(v, dict | list | set)]


def _restore(module: nn.Module, fields: dict[str, Any], containers: list[tuple[Any, Any]]) -> None:
    vars(module).clear()
    vars(module).update(fields)
    for container, content in containers:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)


def python_state(model: nn.Module, leaves: Leaves) -> dict[tuple[str, str], Any]:
    """The numbers and tensors that modules keep in plain attributes, by module and name."""
    inside = {m for leaf in find_leaves(model, leaves).values() for m in leaf.modules()}
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if module not in inside and isinstance(value, int | float | Tensor)
    }
