"""Whose code an op runs. A user's can change under the same name, so its costs aren't kept."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from fxmeta import _torch
from fxmeta.tracing import Opaque

OWN_PACKAGES = ("fxmeta", "ckptsolve", "shardsolve", "shardruntime")
FIXED_PACKAGES = ("torch", "builtins", "_operator", "math")


def runs_users_code(op: Any) -> bool:
    """Whether a node's target runs any code beside PyTorch's and this library's."""
    return any(map(_is_users, _callables(op)))


def code_version(op: Any) -> list[int]:
    """Changes when this library's part of an op does, or the way it is measured."""
    modules = ["fxmeta.costing.probing", *map(_module_of, _callables(op))]
    return [_modified(name) for name in modules if name.partition(".")[0] in OWN_PACKAGES]


def _callables(value: Any) -> Iterator[Any]:
    """An op, and all that it is made from."""
    if callable(value):
        yield value
    if isinstance(value, tuple):
        for part in value:
            yield from _callables(part)
    elif callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, Opaque):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        yield from _callables(tuple(getattr(value, name, None) for name in fields))


def _is_users(code: Any) -> bool:
    if isinstance(code, _torch.OpOverload):
        return code.namespace != "aten"
    package = _module_of(code).partition(".")[0]
    return isinstance(code, Opaque) or package not in OWN_PACKAGES + FIXED_PACKAGES


def _module_of(code: Any) -> str:
    return getattr(code, "__module__", None) or type(code).__module__


@cache
def _modified(module: str) -> int:
    try:
        return os.stat(sys.modules[module].__file__ or "").st_mtime_ns
    except OSError:  # It is in an archive.
        return 0
