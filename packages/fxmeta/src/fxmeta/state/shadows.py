"""What traced code gets in place of the built-ins that would see through a stand-in.

`type` and `isinstance` would tell a symbolic size from an `int`, and send forward another way.
`float` and `math.cos` would make a plain number of one that is on a schedule.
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
    if not has_schedule:
        return None
    if is_builtin_call and name in ("float", "int"):
        return _on_the_tape(getattr(builtins, name))
    if type(value) is BuiltinFunctionType and value.__self__ is math:
        return _on_the_tape(value)
    return _TapedMath() if value is math else None


def _type(value: Any, /, *rest: Any, **options: Any) -> Any:
    kind = type(value, *rest, **options)
    if kind is _torch.FakeTensor:
        return nn.Parameter if isinstance(value, nn.Parameter) else Tensor
    return type(value.value) if is_scheduled(value) else PLAIN_TYPES.get(kind, kind)


def _isinstance(value: Any, kinds: Any, /) -> bool:
    plain = PLAIN_TYPES.get(type(value))
    return isinstance(value, kinds) or (plain is not None and isinstance(plain(), kinds))


def _on_the_tape(function: Callable[..., Any]) -> Callable[..., Any]:
    def taped(*values: Any, **options: Any) -> Any:
        if options or not any(map(is_scheduled, values)):
            return function(*values, **options)
        return apply(function, values)

    return taped


class _TapedMath:
    def __getattr__(self, name: str) -> Any:
        value = getattr(math, name)
        return _on_the_tape(value) if callable(value) else value
