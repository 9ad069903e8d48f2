"""Any Python object that holds others, seen as keys and values.

Reads and writes go to the built-in type underneath, so none of the user's code runs, and a dict
that forbids updates can still be put back.
"""

from __future__ import annotations

import enum
import pickle
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from contextvars import Context, Token
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch

from fxmeta import _torch


class Marker(enum.Enum):
    """Keys and values that no user's object has."""

    MISSING = "absent"
    KEYS = "keys"

    def __repr__(self) -> str:
        return str(self.value)


MISSING, KEYS = Marker.MISSING, Marker.KEYS
ATOMS = (str, bytes, Number, type(None), enum.Enum, range, type(Ellipsis))


def is_atom(value: Any) -> bool:
    """Whether a value can't change, and holds nothing that can."""
    if type(value) in (tuple, frozenset):
        return all(map(is_atom, value))
    return issubclass(type(value), ATOMS)


class Kind:
    """How one sort of object holds its values. This one has them as attributes.

    Attributes:
        is_sequence: Keys are positions, so a change is to the whole.
        by_value: What `get` gives is a copy.
        takes_any_name: Assigning to any attribute of the object fills one of these slots.
    """

    is_sequence = by_value = takes_any_name = False

    def keys(self, owner: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def get(self, owner: Any, key: Any) -> Any:
        try:
            return object.__getattribute__(owner, key)
        except (AttributeError, ValueError):  # The second is an empty cell.
            return MISSING

    def put(self, owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            object.__setattr__(owner, key, value)
        elif self.get(owner, key) is not MISSING:
            object.__delattr__(owner, key)

    def contents(self, owner: Any) -> dict[Any, Any]:
        return {key: self.get(owner, key) for key in self.keys(owner)}

    def refill(self, owner: Any, contents: dict[Any, Any]) -> None:
        for key, value in contents.items():
            if self.get(owner, key) is not value:
                self.put(owner, key, value)

    def label(self, name: str, key: Any) -> str:
        return f"{name}.{key}" if name else str(key)


class _Slots(Kind):
    """`__slots__`, and the fields of functions, methods, cells and partials."""

    def keys(self, owner: Any) -> tuple[Any, ...]:
        descriptor = type(_Slotted.slot)  # type: ignore[misc]
        members = (vars(cls).items() for cls in type(owner).__mro__)
        found = (key for items in members for key, x in items if type(x) is descriptor)
        return tuple(key for key in found if not key.endswith("offset__"))


class _Slotted:
    __slots__ = ("slot",)
    slot: Any


class _Cell(Kind):
    def keys(self, owner: Any) -> tuple[Any, ...]:
        return ("cell_contents",)

    def label(self, name: str, key: Any) -> str:
        return name


class _Defaults(Kind):
    """A function's defaults, and its code, which a notebook's autoreload replaces."""

    def keys(self, owner: Any) -> tuple[Any, ...]:
        return "__defaults__", "__kwdefaults__", "__code__"


class _Variable(_Cell):
    """A `ContextVar`."""

    def __init__(self) -> None:
        self._tokens: dict[Any, Token[Any]] = {}

    def get(self, owner: Any, key: Any) -> Any:
        return owner.get(MISSING)

    def put(self, owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            if (token := owner.set(value)).old_value is Token.MISSING:
                self._tokens[owner] = token
        elif self.get(owner, key) is not MISSING:
            try:
                owner.reset(self._tokens.pop(owner))
            except (KeyError, ValueError):  # Only its token could unset it, so give it its default.
                with suppress(LookupError):
                    owner.set(Context().run(owner.get))


class _Entries(Kind):
    def keys(self, owner: Any) -> tuple[Any, ...]:
        return tuple(self._base(owner).keys(owner))

    def get(self, owner: Any, key: Any) -> Any:
        return dict.get(owner, key, MISSING)

    def put(self, owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            self._base(owner).__setitem__(owner, key, value)
        elif dict.__contains__(owner, key):
            self._base(owner).__delitem__(owner, key)

    def contents(self, owner: Any) -> dict[Any, Any]:
        return owner.copy() if type(owner) is dict else super().contents(owner)

    def refill(self, owner: Any, contents: dict[Any, Any]) -> None:
        self._base(owner).clear(owner)
        super().refill(owner, contents)

    def label(self, name: str, key: Any) -> str:
        return f"{name}[{key!r}]"

    def _base(self, owner: Any) -> Any:
        return OrderedDict if isinstance(owner, OrderedDict) else dict


class _Attributes(_Entries):
    """The owner is an object's `__dict__`, or a module's globals."""

    takes_any_name = True
    label = Kind.label


class _ThreadAttributes(Kind):
    """A `threading.local`, which has another `__dict__` in each thread."""

    takes_any_name = True

    def keys(self, owner: Any) -> tuple[Any, ...]:
        return tuple(self._own(owner))

    def get(self, owner: Any, key: Any) -> Any:
        return ATTRIBUTES.get(self._own(owner), key)

    def put(self, owner: Any, key: Any, value: Any) -> None:
        ATTRIBUTES.put(self._own(owner), key, value)

    def _own(self, owner: Any) -> Any:
        return threading.local.__getattribute__(owner, "__dict__")


class _ClassAttributes(Kind):
    def keys(self, owner: Any) -> tuple[Any, ...]:
        return tuple(vars(owner))

    def get(self, owner: Any, key: Any) -> Any:
        return vars(owner).get(key, MISSING)

    def put(self, owner: Any, key: Any, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(owner, key, value)
        elif key in vars(owner):
            type.__delattr__(owner, key)


class _Items(Kind):
    """A list, tuple or deque."""

    is_sequence = True
    label = _Entries.label

    def keys(self, owner: Any) -> tuple[Any, ...]:
        return tuple(range(self._base(owner).__len__(owner)))

    def get(self, owner: Any, key: Any) -> Any:
        base = self._base(owner)
        if key >= base.__len__(owner):
            return MISSING
        return base.__getitem__(owner, key)

    def put(self, owner: Any, key: Any, value: Any) -> None:
        self._base(owner).__setitem__(owner, key, value)

    def contents(self, owner: Any) -> dict[Any, Any]:
        return dict(enumerate(self._base(owner).__iter__(owner)))

    def refill(self, owner: Any, contents: dict[Any, Any]) -> None:
        self._base(owner).clear(owner)
        self.extend(owner, contents)

    def extend(self, owner: Any, contents: dict[Any, Any]) -> None:
        self._base(owner).extend(owner, contents.values())

    def _base(self, owner: Any) -> Any:
        return list if isinstance(owner, list) else tuple if isinstance(owner, tuple) else deque


class _Members(_Cell):
    """A set."""

    by_value = True

    def get(self, owner: Any, key: Any) -> Any:
        return frozenset(owner)

    def put(self, owner: Any, key: Any, value: Any) -> None:
        set.clear(owner)
        set.update(owner, value)


class _Buffer(_Members):
    """A NumPy array, or anything else that has raw bytes."""

    def get(self, owner: Any, key: Any) -> Any:
        view = memoryview(owner)
        return view.shape, view.tobytes()

    def put(self, owner: Any, key: Any, value: Any) -> None:
        if hasattr(owner, "dtype"):
            owner[...] = type(owner)(value[0], owner.dtype, value[1])
        else:
            owner[:] = type(owner)(*getattr(owner, "typecode", ""), value[1])


class _Generator(_Members):
    """A source of random numbers: Python's, NumPy's or torch's."""

    def get(self, owner: Any, key: Any) -> Any:
        if hasattr(owner, "random_raw"):
            return pickle.dumps(owner.state)
        if isinstance(owner, torch.Generator):
            with _torch.no_dispatch_modes(), _torch.no_function_modes():  # Or it would be traced.
                return pickle.dumps(owner.get_state().tolist())
        return pickle.dumps(owner.getstate() if hasattr(owner, "getstate") else owner.get_state())

    def put(self, owner: Any, key: Any, value: Any) -> None:
        state = pickle.loads(value)
        if hasattr(owner, "random_raw"):
            owner.state = state
        elif hasattr(owner, "getstate"):
            owner.setstate(state)
        elif isinstance(owner, torch.Generator):
            with _torch.no_dispatch_modes(), _torch.no_function_modes():
                owner.set_state(owner.get_state().new_tensor(state))
        else:
            owner.set_state(state)


SLOTS, CELL, DEFAULTS, VARIABLE = _Slots(), _Cell(), _Defaults(), _Variable()
ENTRIES, ATTRIBUTES, CLASS_ATTRIBUTES = _Entries(), _Attributes(), _ClassAttributes()
ITEMS, MEMBERS, BUFFER, GENERATOR = _Items(), _Members(), _Buffer(), _Generator()
THREAD_ATTRIBUTES = _ThreadAttributes()


@dataclass(eq=False)
class Holder:
    """An object that was there before forward ran, and what forward did to it.

    Attributes:
        name: The path by which it was first reached.
        before: Its contents then. Capture empties this when it ends.
        is_guarded: False where another check covers it, as for a module's parameters.
        is_shared: A class or a Python module. Only the keys that forward touched are its doing.
        is_made: Forward made it after all, so each call has its own.
        is_cleared: Forward emptied it before reading it.
        touched: For each key that forward read or wrote, the last module and line that did.
        stored: The keys that it is known to have assigned, even if to the same value.
        lent: Values that capture put in it, and takes out again.
    """

    kind: Kind
    owner: Any
    name: str
    is_guarded: bool = True
    is_shared: bool = False
    is_made: bool = False
    is_cleared: bool = False
    touched: dict[Any, Any] = field(default_factory=dict)
    stored: set[Any] = field(default_factory=set)
    lent: dict[Any, Any] = field(default_factory=dict)
    before: dict[Any, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.before = self.contents()

    def get(self, key: Any) -> Any:
        """What a slot has now."""
        return self.kind.keys(self.owner) if key is KEYS else self.kind.get(self.owner, key)

    def put(self, key: Any, value: Any) -> None:
        """Fill a slot, or with `MISSING` empty it."""
        self.kind.put(self.owner, key, value)

    def contents(self) -> dict[Any, Any]:
        """What all of its slots have now."""
        return self.kind.contents(self.owner)

    def label(self, key: Any) -> str:
        """What a message calls one of its slots."""
        return self.name if key is KEYS or self.kind.by_value else self.kind.label(self.name, key)

    def is_original(self, key: Any, value: Any) -> bool:
        """Whether a slot has what it had before forward, or what capture lent it."""
        if key in self.stored or self.is_cleared:
            return False
        return self._is_same(value, self.lent.get(key, self.before.get(key, MISSING)))

    def changes(self) -> dict[Any, Any]:
        """The slots that forward wrote, with what they have now."""
        now = self._present([*self.before, *self.stored])
        return {key: value for key, value in now.items() if not self.is_original(key, value)}

    def changes_since(self, contents: dict[Any, Any]) -> dict[Any, Any]:
        """The slots that differ from earlier contents, with what they have now."""
        now = self._present(contents)
        return {k: v for k, v in now.items() if not self._is_same(v, contents.get(k, MISSING))}

    def is_reordered(self, contents: dict[Any, Any]) -> bool:
        """Whether the keys that it had, and still has, no longer come first and in their order."""
        if self.kind is not ENTRIES:
            return False
        kept = [id(key) for key in contents if dict.__contains__(self.owner, key)]
        return kept != list(map(id, self.get(KEYS)[: len(kept)]))

    def put_back(self, contents: dict[Any, Any]) -> None:
        """Give it earlier contents again."""
        changed = self.changes_since(contents)
        if self.kind is ENTRIES or self.kind.is_sequence:
            if changed or self.is_reordered(contents):
                self.kind.refill(self.owner, contents)
        else:
            for key in changed:
                self.put(key, contents.get(key, MISSING))

    def _present(self, expected: Iterable[Any]) -> dict[Any, Any]:
        if self.is_shared:
            keys = [*self.touched, *self.lent]
            return {key: self.get(key) for key in keys if type(key) is str}
        now = self.contents()
        return now | {key: MISSING for key in expected if key not in now}

    def _is_same(self, one: Any, two: Any) -> bool:
        return bool(one == two) if self.kind.by_value else one is two


StateSlot = tuple[Holder, Any]
