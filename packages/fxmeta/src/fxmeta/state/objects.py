"""Tells apart the sorts of Python object that the watch treats differently."""

from __future__ import annotations

import functools
import random
from collections import deque
from typing import Any

# Their objects change all the time, and never what a model computes.
IGNORED = (
    "logging", "sympy", "typing", "pathlib", "re", "tqdm", "threading", "_thread", "torch._",
    "torch.distributed", "torch.backends", "torch.utils", "fxmeta", "ckptsolve", "shardruntime",
)  # fmt: skip
# What their functions return may differ from call to call.
CLOCKS = ("time", "datetime", "posix", "nt", "uuid", "secrets")


def python_classes(cls: type) -> list[type]:
    is_immutable = 1 << 8
    return [base for base in cls.__mro__ if not base.__flags__ & is_immutable]


@functools.lru_cache(maxsize=1024)
def has_slots(cls: type) -> bool:
    return issubclass(cls, functools.partial) or any(
        vars(base).get("__slots__") for base in cls.__mro__
    )


def is_ignored(cls: type) -> bool:
    module = str(cls.__module__)
    is_thread_state = any(base.__name__ == "_local" for base in cls.__mro__)
    return not is_thread_state and any(
        module == name or module.startswith(name if name.endswith("_") else f"{name}.")
        for name in IGNORED
    )


def is_descriptor(member: Any) -> bool:
    return isinstance(member, staticmethod | classmethod | property | functools.cached_property)


def is_bounded(owner: Any) -> bool:
    """A full deque drops an item for each that it takes, so what it had matters."""
    return isinstance(owner, dict) or (isinstance(owner, deque) and owner.maxlen is not None)


def is_random_source(value: Any) -> bool:
    names = {base.__name__ for base in type(value).__mro__}
    module = type(value).__module__.partition(".")[0]
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    return module in ("numpy", "torch") and bool(
        names & {"Generator", "RandomState", "BitGenerator"}
    )


def hides_state(value: Any) -> bool:
    """Whether an object that is written in C may change, unlike a function or a plain value."""
    kind: Any = type(value)
    is_value = callable(value) or kind.__eq__ is not object.__eq__
    return not is_value and not kind.__module__.startswith(("torch", "builtins"))


def has_bytes(value: Any) -> bool:
    try:
        return not memoryview(value).readonly
    except (TypeError, ValueError):
        return False
