"""Finds which attributes and dict entries may have changed, quickly enough for every call.

A large model has thousands, so they are read with `map` over built-in functions, not a Python loop.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, repeat
from types import MappingProxyType
from typing import Any

from fxmeta.state import holders
from fxmeta.state.holders import KEYS, MISSING, StateSlot


class Glance:
    """Compares `slots`, by identity, with the `values` that they held."""

    def __init__(self, slots: Sequence[StateSlot], values: Sequence[Any]) -> None:
        self._slow: list[int] = []
        rows = defaultdict(list)
        for index, (slot, value) in enumerate(zip(slots, values, strict=True)):
            if found := _getter(slot, value):
                rows[found[0]].append((index, found[1], slot[1], value))
            else:
                self._slow.append(index)
        self._groups = {get: list(zip(*group, strict=True)) for get, group in rows.items()}

    def suspects(self) -> list[int]:
        """The indices of the slots that differ, and of those that the caller must compare."""
        found = list(self._slow)
        for get, (indices, owners, keys, values) in self._groups.items():
            try:
                found += compress(indices, _differences(get, owners, keys, values))
            except ValueError:  # An empty cell.
                found += indices
        return found


def _differences(get: Any, owners: Any, keys: Any, values: Any) -> Iterator[bool]:
    if get is tuple:
        return map(operator.ne, map(tuple, owners), values)
    return map(operator.is_not, map(get, owners, keys, repeat(MISSING)), values)


def _getter(slot: StateSlot, value: Any) -> tuple[Callable[..., Any], Any] | None:
    """A built-in function that reads a slot, and what to apply it to."""
    kind, owner, key = slot[0].kind, slot[0].owner, slot[1]
    if key is KEYS:
        is_plain = type(owner) in (dict, OrderedDict) and {str, bytes}.issuperset(map(type, value))
        return (tuple, owner) if is_plain else None
    if kind is holders.ENTRIES or kind is holders.ATTRIBUTES:
        return dict.get, owner
    if kind is holders.CLASS_ATTRIBUTES:
        return MappingProxyType.get, vars(owner)
    return (getattr, owner) if kind is holders.DEFAULTS or kind is holders.CELL else None
