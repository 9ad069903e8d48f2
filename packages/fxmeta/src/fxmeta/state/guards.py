"""Checks before each call that what forward read is still the same.

Nearly always each slot holds the very object that it held at capture, which one pass of C code
shows. Tensors and scheduled numbers are inputs of the graph, so only their form is guarded. An
object that was replaced by another of its class passes if its guarded slots are the same, and the
guards then follow the new one.
"""

from __future__ import annotations

import operator
import reprlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from fxmeta.state.glance import Glance
from fxmeta.state.holders import KEYS, MISSING, Holder, StateSlot, is_atom
from fxmeta.state.numbers import can_be_scheduled
from fxmeta.state.objects import python_classes

# All the state of these is in slots that the watch sees.
TRANSPARENT = {object, SimpleNamespace, dict, OrderedDict, list, tuple, deque, set}


class Change(NamedTuple):
    """A slot that no longer has what forward read."""

    name: str
    old: Any = MISSING
    new: Any = MISSING

    @property
    def is_of_number(self) -> bool:
        """Whether the number could be an input of the graph."""
        return can_be_scheduled(self.old) and can_be_scheduled(self.new)

    def __str__(self) -> str:
        if self.old is self.new is MISSING:
            return f"{self.name} changed"
        return f"{self.name} changed from {shown(self.old)} to {shown(self.new)}"


def keys_name(holder: Holder) -> str:
    """What a `Change` calls the keys of a container."""
    return f"the {'length' if holder.kind.is_sequence else 'keys'} of {holder.name}"


def shown(value: Any) -> str:
    """A short text for a value, which is the same in every process."""
    if isinstance(value, Tensor):
        return str(Form.of(value))
    if is_atom(value):
        return reprlib.repr(value)
    if isinstance(value, Form):
        return str(value)
    return str(getattr(value, "__qualname__", None) or f"a {type(value).__name__}")


@dataclass(frozen=True)
class Form:
    """Stands for any number of one type, or any tensor of one shape and dtype."""

    kind: type
    details: tuple[Any, ...] = ()

    @classmethod
    def of(cls, value: Any) -> Form:
        """The form of a value."""
        if not isinstance(value, Tensor):
            return cls(type(value))
        return cls(type(value), (value.dtype, value.shape, value.requires_grad, value.device))

    def __str__(self) -> str:
        if not self.details:
            return f"any {self.kind.__name__}"
        dtype, shape, requires_grad, device = self.details
        return f"{dtype}{list(shape)} on {device.type}{' with a gradient' * requires_grad}"


def is_same(old: Any, new: Any) -> bool:
    """Whether forward could not tell two values apart."""
    if old is new or type(old) is not type(new):
        return old is new
    if is_atom(old):  # `==` would miss 1 against 1.0 in a tuple, and NaN.
        return is_atom(new) and repr(old) == repr(new)
    by_value = type(old) in (MethodType, BuiltinFunctionType) or type(old).__module__ == "torch"
    return by_value and not isinstance(old, Tensor) and bool(old == new)


class Guards:
    """What some slots must hold.

    Args:
        expected: For each slot, its value or a `Form`.
        holders: All that are known, guarded or not.
        pinned: Objects that are used for their identity, so that no other can stand in.
    """

    def __init__(
        self,
        expected: Mapping[StateSlot, Any],
        holders: Iterable[Holder],
        pinned: Iterable[Any] = (),
    ) -> None:
        self.slots, self.expected = list(expected), list(expected.values())
        self._glance: Glance | None = None
        self._indices: dict[Holder, list[int]] = defaultdict(list)
        for index, (holder, _) in enumerate(self.slots):
            self._indices[holder].append(index)
        self._owned: dict[int, list[Holder]] = defaultdict(list)
        for holder in holders:
            self._owned[id(holder.owner)].append(holder)
        self._pinned = list(pinned)
        keys = (key for (_, k), x in expected.items() for key in (x if k is KEYS else (k,)))
        self._parents = Counter(map(id, (*self.expected, *self._pinned * 2, *keys)))
        self._tensors = [
            slot for slot, x in expected.items() if type(x) is Form and issubclass(x.kind, Tensor)
        ]
        self._ties = self._present_ties()

    def changes(self) -> list[Change]:
        """The slots that fail, if any."""
        self._glance = self._glance or Glance(self.slots, self.expected)
        pending = self._glance.suspects()
        failed: dict[int, Any] = {}
        for index in pending:  # It grows when an object is replaced.
            holder, key = self.slots[index]
            old, new = self.expected[index], holder.get(key)
            if old is new or self._passes(index, old, new, pending):
                failed.pop(index, None)
            else:
                failed[index] = new
        found = [self._change(index, new) for index, new in failed.items()]
        if not found and (ties := self._present_ties()) != self._ties:
            holder, key = self._tensors[list(map(operator.eq, ties, self._ties)).index(False)]
            found.append(Change(f"what {holder.label(key)} is tied to"))
        return found

    def accept_tensors(self) -> None:
        """Take the tensors that are in the slots now for those that were captured."""
        for index, (holder, key) in enumerate(self.slots):
            old, new = self.expected[index], holder.get(key)
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                self.expected[index], self._glance = new, None

    def settings(self) -> dict[str, str]:
        """What each slot has now, by name, as text."""
        named = ((holder.label(key), holder.get(key)) for holder, key in self.slots)
        return {name: shown(value) for name, value in named}

    def _present_ties(self) -> list[int]:
        first: dict[int, int] = {}
        ids = (id(holder.get(key)) for holder, key in self._tensors)
        return [first.setdefault(each, index) for index, each in enumerate(ids)]

    def _change(self, index: int, new: Any) -> Change:
        (holder, key), old = self.slots[index], self.expected[index]
        if key is KEYS and holder.kind.is_sequence:
            return Change(keys_name(holder), len(old), len(new))
        if key is KEYS:
            return Change(keys_name(holder), old, new)
        if holder.kind.by_value:
            return Change(holder.name)
        return Change(holder.label(key), old, new)

    def _passes(self, index: int, old: Any, new: Any, pending: list[int]) -> bool:
        holder, key = self.slots[index]
        if type(old) is Form:
            return old == Form.of(new)
        if key is KEYS:
            return len(old) == len(new) and all(map(is_same, old, new))
        if holder.kind.by_value:
            return bool(old == new)
        if not is_same(old, new) and not self._follow(old, new, pending):
            return False
        self._parents[id(old)] -= 1
        self._parents[id(new)] += 1
        if not self._parents[id(old)]:
            del self._parents[id(old)]
        self.expected[index] = new
        return True

    def _follow(self, old: Any, new: Any, pending: list[int]) -> bool:
        """Move the guards on one object's slots to the object that replaced it."""
        kind = type(old)
        if kind is not type(new) or callable(old) or is_atom(old) or isinstance(old, Tensor):
            return False
        if not TRANSPARENT.issuperset(set(kind.__mro__).difference(python_classes(kind))):
            return False
        is_alone = self._parents[id(old)] == 1 and id(new) not in self._parents
        pairs = [(old, new), *([(vars(old), vars(new))] if hasattr(old, "__dict__") else [])]
        if not is_alone or any(id(two) in self._owned for _, two in pairs):
            return False
        if not any(id(one) in self._owned for one, _ in pairs):
            return False
        if isinstance(old, deque) and old.maxlen != new.maxlen:
            return False
        for one, two in pairs:
            for holder in self._owned.pop(id(one), []):
                holder.owner = two
                self._owned[id(two)].append(holder)
                pending += self._indices.get(holder, ())
        self._glance = None
        return True
