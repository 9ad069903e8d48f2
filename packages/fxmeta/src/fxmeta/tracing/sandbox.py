"""Lends a model to the tracer, and gives it back as it was."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.state import ATTRIBUTES, ENTRIES, MEMBERS, Holder, StateSlot
from fxmeta.tracing.hints import Scope
from fxmeta.tracing.opaque import OpaqueRecorder
from fxmeta.tracing.scopes import Method, running_scopes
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


class Sandbox:
    """Puts fake weights in a model's slots, and reports its calls, until the watch is undone.

    Attributes:
        modules: Each module, with its path.
        scopes: For each module and method that capture has made a leaf of, its scope.
        inside: The modules that leaves are made of.
        tables: For each of torch's tables in a module, its name and the module's path.
        weights: The slot of each fake parameter and buffer, by the fake's id.
        caches: The slots of the `use_cache` settings that are turned off.
    """

    def __init__(self, model: nn.Module, tracer: Tracer, leaves: Leaves) -> None:
        self.tracer, self.watch = tracer, tracer.watch
        self.leaves = find_leaves(model, leaves)
        self.modules = {module: path for path, module in model.named_modules()}
        self.scopes = {
            (module, scope.method): scope
            for scope in tracer.lessons.leaves
            for module, path in self.modules.items()
            if Scope.of(path, type(module).__name__, scope.method) == scope
            if not scope.method.startswith("torch.")
        }
        self.leaves |= {self.modules[m]: m for m, method in self.scopes if not method}
        refuse_backward_hooks(model, self.leaves)
        tracer.scopes = partial(running_scopes, self.modules, _call.__code__)
        self.inside = {module for leaf in self.leaves.values() for module in leaf.modules()}
        self.tables: dict[Holder, tuple[str, nn.Module]] = {}
        self.weights: dict[int, StateSlot] = {}
        self.caches: list[StateSlot] = []

    def lend(self, opaque: OpaqueRecorder) -> None:
        """Change the model."""
        watch = self.watch
        for module, path in self.modules.items():
            watch.internals[id(module)] = _torch.MODULE_INTERNALS
            watch.meet(module, path)
            self._lend_weights(module, path)
        for module, path in self.modules.items():
            leaf = partial(opaque.leaf, module, path or "model", self.scopes.get((module, "")))
            call = partial(_call, opaque.tracer, path, module, path in self.leaves and leaf)
            fields = {_torch.COMPILED_CALL: partial(call, _torch.plain_call(module))}
            if isinstance(module, nn.RNNBase) and module not in self.inside:
                watch.internals[id(module)] |= _torch.RNN_INTERNALS
                fields |= _torch.traceable_fields(module)
            for (owner, name), scope in self.scopes.items():
                if owner is module and name:
                    label, method = f"{path}.{name}".lstrip("."), Method(module, name)
                    fields[name] = partial(_call_method, opaque, label, scope, method)
            for name, value in fields.items():
                watch.lend(watch.holder(ATTRIBUTES, vars(module), path), name, value)
            self._turn_cache_off(vars(module).get("config"), f"{path}.config".lstrip("."))
        # Torch's own layers call these, in code that the watch doesn't follow.
        functions = watch.holder(ATTRIBUTES, vars(nn.functional), "F", is_shared=True)
        for name in filter(lambda key: inspect.isroutine(functions.get(key)), functions.before):
            watch.read(functions, name)
        for kind in {type(module) for module in self.modules if module not in self.inside}:
            names = getattr(inspect.unwrap(kind.forward), "__globals__", None)
            if names is not None and "len" not in names:
                space = watch.holder(ATTRIBUTES, names, names.get("__name__", ""), is_shared=True)
                watch.lend(space, "len", _symbolic_len)

    def table(self, module: nn.Module, name: str) -> Holder:
        """One of torch's tables in a module. `Structure` guards them."""
        owner = vars(module)[name]
        kind = MEMBERS if isinstance(owner, set) else ENTRIES
        holder = self.watch.holder(kind, owner, self.modules[module], is_guarded=False)
        self.tables[holder] = name, module
        return holder

    def _lend_weights(self, module: nn.Module, path: str) -> None:
        others = (_torch.CHILDREN, _torch.UNSAVED_BUFFERS, *_torch.HOOK_OPTIONS)
        for name in (*others, *_torch.HOOK_TABLES):
            self.table(module, name)
        for table in (self.table(module, name) for name in _torch.WEIGHT_TABLES):
            for key, tensor in table.before.items():
                if tensor is not None:
                    name = f"{path}.{key}".lstrip(".")
                    fake = self.tracer.attribute(name, tensor)
                    self.weights.setdefault(id(fake), (table, key))
                    self.watch.lend(table, key, fake)
                    # Users mark weights with attributes, which forward may read.
                    vars(fake).update((k, v) for k, v in vars(tensor).items() if k[0] != "_")

    def _turn_cache_off(self, config: Any, name: str) -> None:
        """Transformers' key-value cache is for generation; in training it only holds memory."""
        is_theirs = any(c.__module__.startswith("transformers.") for c in type(config).__mro__)
        if is_theirs and getattr(config, "use_cache", None) is True:
            holder = self.watch.holder(ATTRIBUTES, vars(config), name)
            self.watch.lend(holder, "use_cache", False)
            self.caches.append((holder, "use_cache"))


def _symbolic_len(value: Any) -> Any:
    """Python's `len` makes a plain number of a size, and so would fix the batch."""
    return value.shape[0] if isinstance(value, _torch.FakeTensor) and value.ndim else len(value)


def _call(
    tracer: Tracer,
    path: str,
    module: nn.Module,
    leaf: Any,
    original: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if tracer.spy:
        return original(*args, **kwargs)
    tracer.modules.append((path, type(module).__name__))
    tracer.calls.append(object())
    try:
        return leaf(args, kwargs) if leaf else original(*args, **kwargs)
    finally:
        tracer.modules.pop()
        tracer.calls.pop()


def _call_method(
    opaque: OpaqueRecorder, name: str, scope: Scope, method: Method, /, *args: Any, **kwargs: Any
) -> Any:
    if opaque.tracer.spy:
        return method(*args, **kwargs)
    return opaque.leaf(method, name, scope, args, kwargs)
