"""Runs the hooks that only look, after the graph and on its real results.

Their code is not traced, so each run checks that it did only look.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.errors import CaptureError
from fxmeta.state.holders import KEYS, StateSlot
from fxmeta.state.writes import Packed, Reference


@dataclass(eq=False)
class HookCall:
    """One call of a forward hook or pre-hook.

    Attributes:
        path: The module's name.
        arguments: Those after the module.
        is_pre: Whether it runs before the module.
        modes: Whether gradients were on there, and autocast's device type and dtype.
        overwritten: For outputs that the model later changes in place, those with the last values.
        ahead: The slots of the buffers and other tensors that forward updates after this call.
    """

    hook: Callable[..., Any]
    module: nn.Module
    path: str
    arguments: Packed
    is_pre: bool
    modes: tuple[bool, str, torch.dtype | None]
    overwritten: dict[int, int] = field(default_factory=dict)
    ahead: list[StateSlot] = field(default_factory=list)

    def run(
        self, resolve: Callable[[Reference], Any], outputs: Sequence[Any], may_draw: bool
    ) -> None:
        """Call the hook as the module would have."""
        copies = {first: outputs[first].clone() for first in self.overwritten}

        def own(reference: Reference) -> Any:
            is_copied = reference.source == "output" and reference.key in copies
            return copies[reference.key] if is_copied else resolve(reference)

        arguments = self.arguments.build(own)
        given = pytree.tree_leaves(arguments)
        tensors = [t for t in given if isinstance(t, Tensor)]
        watched = [wants_gradient(t) for t in tensors]
        grad, device, dtype = self.modes
        ahead = {holder.label(key): holder.get(key) for holder, key in self.ahead}
        spy = _Looking([*tensors, *self.module.parameters(), *self.module.buffers()], ahead)
        with torch.set_grad_enabled(grad), torch.autocast(device, dtype, dtype is not None), spy:
            result = self.hook(self.module, *arguments)
        if replaces(result, arguments, self.is_pre) or spy.has_written:
            self.refuse("changes what the module takes, gives or holds")
        if spy.read_early:
            raise CaptureError(
                f"A hook of {self.path or 'the model'} reads the value of {spy.read_early}, which "
                f"forward goes on to update.\n  at {source_of(self.hook)}\nTo go on, keep a clone "
                "of it in the hook, and read that after the call."
            )
        if not are_identical(given, pytree.tree_leaves(arguments)):
            self.refuse("changes its arguments")
        if spy.has_drawn and not may_draw:
            self.refuse("draws random numbers, and so does the model")
        if watched != [wants_gradient(t) for t in tensors]:
            self.refuse("asks for a tensor's gradient")
        for first, last in self.overwritten.items():
            copies[first].copy_(outputs[last])

    def refuse(self, problem: str) -> NoReturn:
        """Say that the hook did more than look."""
        remedy = f"pass leaves=[{self.path!r}]" if self.path else "put it on the planned module"
        raise CaptureError(
            f"A hook of {self.path or 'the model'} {problem}, which it didn't do while it was "
            f"captured, or only after reading a tensor's value.\n  at {source_of(self.hook)}\n"
            f"To go on, {remedy}, where it runs as it is."
        )


class _Looking(_torch.TorchDispatchMode):
    """Notes whether code draws, writes to some tensors, or reads others that are `ahead` of it."""

    has_written = has_drawn = False
    read_early = ""

    def __init__(self, tensors: list[Tensor], ahead: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors = tensors
        self.ahead = {
            _torch.local_storage_id(t): name for name, t in ahead.items() if isinstance(t, Tensor)
        }

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.has_drawn |= is_seeded and kwargs.get("generator") is None
        if written := _torch.written_tensors(op, args, kwargs):
            theirs = set(map(_torch.local_storage_id, self.tensors))
            self.has_written |= not theirs.isdisjoint(map(_torch.local_storage_id, written))
        for given in pytree.tree_leaves((args, kwargs)) if self.ahead else ():
            if isinstance(given, Tensor):
                self.read_early = self.ahead.get(_torch.local_storage_id(given), self.read_early)
        return op(*args, **kwargs)


def replaces(result: Any, arguments: Sequence[Any], is_pre: bool) -> bool:
    """Whether what a hook returned differs from what the module would use without it."""
    if result is None:
        return False
    same = arguments if is_pre else arguments[-1]
    return not are_identical(pytree.tree_leaves(result), pytree.tree_leaves(same))


def are_identical(ones: Sequence[Any], twos: Sequence[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(ones) == len(twos) and all(map(operator.is_, ones, twos))


def wants_gradient(tensor: Tensor) -> bool:
    """Whether a tensor has a backward hook, or retains its gradient."""
    return tensor.retains_grad or _torch.has_tensor_hooks(tensor)


def code_of(hook: Any) -> tuple[CodeType | None, int]:
    """The code that calling a hook runs, and how many arguments come before the caller's."""
    if isinstance(hook, FunctionType):
        return hook.__code__, 0
    if isinstance(hook, partial):
        inner, count = hook.func, len(hook.args)
    elif isinstance(hook, MethodType):
        inner, count = hook.__func__, 1
    elif isinstance(type(hook).__call__, FunctionType):
        inner, count = type(hook).__call__, 1
    else:
        return None, 0
    code, more = code_of(inner)
    return code, count + more


def source_of(hook: Any) -> str:
    """The file and line of a hook's code."""
    code = code_of(hook)[0]
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(hook)


class Glance:
    """What some slots have now, so as to see whether a hook changes them."""

    def __init__(self, slots: Sequence[StateSlot]) -> None:
        self.slots = slots
        self.values = [holder.get(key) for holder, key in slots]
        self.marks = list(map(_mark, self.values))

    def changed(self) -> str | None:
        """The name of the first slot that has changed since."""
        for (holder, key), old, mark in zip(self.slots, self.values, self.marks, strict=True):
            new = holder.get(key)
            is_copy = key is KEYS or holder.kind.by_value
            if not (new is old or (is_copy and new == old)) or _mark(new) != mark:
                return holder.label(key)
        return None


def _mark(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if value.is_inference() else _torch.version(value)
    return 0
