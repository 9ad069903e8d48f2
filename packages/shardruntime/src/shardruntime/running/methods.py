"""Replaces a method or an attribute of one object, and leaves its class alone."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_ABSENT = object()


class WrappedMethod:
    """Calls `around(module, method, *args, **kwargs)`. A copy of the module has the bare method."""

    def __init__(self, around: Callable[..., Any], module: nn.Module, method: Any) -> None:
        self._is_bound = getattr(method, "__self__", None) is module
        # Weakly, so that deleting a model frees its weights at once.
        self._module, self._around = weakref.ref(module), around
        self._function = method.__func__ if self._is_bound else method

    @property
    def __wrapped__(self) -> Any:
        return MethodType(self._function, self._module()) if self._is_bound else self._function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._module(), self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return partial, (self._function, self._module()) if self._is_bound else (self._function,)


def wrap_method(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """Put a `WrappedMethod` in a method's place."""
    vars(module)[name] = WrappedMethod(around, module, getattr(module, name))


@contextmanager
def assigned(owner: Any, **values: Any) -> Iterator[None]:
    """Inside, an object has these attributes of its own."""
    own = vars(owner)
    before = {name: own.get(name, _ABSENT) for name in values}
    own.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value
