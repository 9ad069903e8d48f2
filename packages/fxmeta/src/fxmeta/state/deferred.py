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
from fxmeta.state.holders import StateSlot
from fxmeta.state.onlooking import Onlooking
from fxmeta.state.writes import Packed, Reference


@dataclass(eq=False)
class HookCall:
    """One call of a forward hook or pre-hook.

    Attributes:
        path: The module's name.
        arguments: Those after the module.
        is_pre: Whether it runs before the module.
        modes: Whether gradients were on there, and autocast's device type and dtype.
        obstacle: What keeps it out of the graph, if anything does.
        overwritten: For outputs that the model later changes in place, those with the last values.
        ahead: The slots of the buffers and other tensors that forward updates after this call.
    """

    hook: Callable[..., Any]
    module: nn.Module
    path: str
    arguments: Packed
    is_pre: bool
    modes: tuple[bool, str, torch.dtype | None]
    obstacle: str = ""
    overwritten: dict[int, int] = field(default_factory=dict)
    ahead: list[StateSlot] = field(default_factory=list)

    def run(
        self, resolve: Callable[[Reference], Any], outputs: Sequence[Any], onlooking: Onlooking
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
        with (
            torch.set_grad_enabled(grad),
            torch.autocast(device, dtype, dtype is not None),
            onlooking.hook(tensors, self.ahead, self.refuse),
        ):
            result = self.hook(self.module, *arguments)
        if replaces(result, arguments, self.is_pre):
            self.refuse("changes what the module takes or gives", "")
        if not are_identical(given, pytree.tree_leaves(arguments)):
            self.refuse("changes its arguments", "")
        if watched != [wants_gradient(t) for t in tensors]:
            self.refuse("asks for a tensor's gradient", "")
        for first, last in self.overwritten.items():
            copies[first].copy_(outputs[last])

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        """Say that the hook did more than look. Without a remedy, a leaf is one."""
        place = f"pass leaves=[{self.path!r}]" if self.path else "put it on the planned module"
        why = self.obstacle or "only looked while the model was captured"
        raise CaptureError(
            f"A hook of {self.path or 'the model'} {problem}. It runs after forward, too late for "
            f"that, because it {why}.\n  at {source_of(self.hook)}\n"
            f"To go on, {remedy or f'{place}, where it runs as it is'}."
        )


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
