"""What traced code gets in place of the built-ins that would see through a stand-in.

`type` and `isinstance` would tell a symbolic size from an `int`, and send forward another way.
`float` and `math.cos` would make a plain number of one that is on a schedule, and `int` and `len`
of one that the model reads from a tensor.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.state.holders import MISSING
from fxmeta.state.numbers import apply, is_scheduled

PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def shadow_of(name: str, value: Any, is_called: bool, has_schedule: bool) -> Any:
    """What code should see in place of a global, or of a built-in if it is `MISSING`."""
    is_builtin_call = value is MISSING and is_called
    if is_builtin_call and name in ("type", "isinstance"):
        return _type if name == "type" else _isinstance
    if is_builtin_call and name == "len":
        return _len
    if is_builtin_call and name in ("float", "int"):
        return _on_the_tape(getattr(builtins, name))
    if not has_schedule:
        return None
    if type(value) is BuiltinFunctionType and value.__self__ is math:
        return _on_the_tape(value)
    return _TapedMath() if value is math else None


def _type(value: Any, /, *rest: Any, **options: Any) -> Any:
    kind = type(value, *rest, **options)
    if kind is _torch.FakeTensor:
        return nn.Parameter if isinstance(value, nn.Parameter) else Tensor
    return type(value.value) if is_scheduled(value) else PLAIN_TYPES.get(kind, kind)


def _len(value: Any, /) -> Any:
    """The number of rows that a mask picks differs in every call, so it must stay a symbol."""
    size = value.shape[0] if isinstance(value, _torch.FakeTensor) and value.ndim else None
    return size if _torch.is_count(size) else len(value)


def _isinstance(value: Any, kinds: Any, /) -> bool:
    plain = PLAIN_TYPES.get(type(value))
    return isinstance(value, kinds) or (plain is not None and isinstance(plain(), kinds))


def _count_in(value: Any) -> Any:
    """A number that is read from a tensor, as in `int(mask.sum())`, without fixing it."""
    if isinstance(value, _torch.FakeTensor):
        is_whole = not (value.is_floating_point() or value.is_complex())
        return value.item() if is_whole and value.ndim == 0 else None
    return value if _torch.is_count(value) else None


def _on_the_tape(function: Callable[..., Any]) -> Callable[..., Any]:
    def taped(*values: Any, **options: Any) -> Any:
        is_cast = function in (int, float) and len(values) == 1 and not options
        if is_cast and (number := _count_in(values[0])) is not None:
            return torch.sym_int(number) if function is int else torch.sym_float(number)
        if options or not any(map(is_scheduled, values)):
            return function(*values, **options)
        return apply(function, values)

    return taped


class _TapedMath:
    def __getattr__(self, name: str) -> Any:
        value = getattr(math, name)
        return _on_the_tape(value) if callable(value) else value
