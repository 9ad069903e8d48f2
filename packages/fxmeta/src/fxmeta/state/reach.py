"""Finds the modules that a user's objects and code lead to, without running any of it."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn

from fxmeta.state.bytecode import names_in
from fxmeta.state.events import is_library

CONTAINERS = (dict, list, tuple, set, deque, partial, CellType, MethodType, staticmethod, property)


def is_users(kind: type | FunctionType) -> bool:
    """Whether a class or function is the user's own, and not an installed library's."""
    name = str(kind.__module__)
    if name.partition(".")[0] in sys.stdlib_module_names:
        return kind is SimpleNamespace
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return "-packages" not in file and not is_library(file)


def modules_reached(roots: Iterable[Any], skipped: Iterable[Any] = ()) -> Iterator[nn.Module]:
    """Those in containers, attributes, closures, and the globals that the user's code names."""
    pending, seen = list(roots), set(map(id, skipped))
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            if issubclass(type(value), nn.Module):
                yield value
            pending += _leads_to(value)


def _leads_to(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        held = value.__closure__, value.__defaults__, value.__kwdefaults__
        return *held, *(_named_globals(value) if is_users(value) else ())
    if issubclass(kind, ModuleType):  # Only what code names in it counts.
        return ()
    if issubclass(kind, type):
        return [x for base in filter(is_users, value.__mro__) for x in vars(base).values()]
    if issubclass(kind, CONTAINERS) or is_users(kind):
        return gc.get_referents(value)
    # A library's object leads all over the process, so only its own modules count.
    return [x for x in getattr(value, "__dict__", {}).values() if issubclass(type(x), nn.Module)]


def _named_globals(function: FunctionType) -> Iterator[Any]:
    """Also those of the Python modules that it names, as in `models.teacher`."""
    names, scope = set(names_in(function.__code__)), function.__globals__
    imported = (vars(scope[name]) for name in names if type(scope.get(name)) is ModuleType)
    return (each[name] for each in (scope, *imported) for name in names if name in each)
