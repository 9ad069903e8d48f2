"""Does again after each call what forward wrote while it was captured.

The values are pickled at capture, with references in place of whatever differs between calls or
must stay the same object: the graph's outputs, scheduled numbers, arguments and the user's objects.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from fxmeta.state.holders import ATTRIBUTES, ENTRIES, ITEMS, KEYS, Holder, Kind

Path = tuple[tuple[Kind, Any], ...]
"""The way from a call's `(args, kwargs)` to something in it."""

MAX_DEPTH = 16


class Reference(NamedTuple):
    """Where a value comes from: a position, a `StateSlot`, a `Path`, or the object itself.

    One that is `made` is a list or dict that each call makes empty, and its key is its `Holder`.
    """

    source: Literal["output", "number", "slot", "argument", "object", "made"]
    key: Any


@dataclass(frozen=True, eq=False)
class Packed:
    """A value that is built anew for each call."""

    data: bytes
    references: tuple[Reference, ...]

    @classmethod
    def of(cls, value: Any, refer: Callable[[Any], Reference | None]) -> Packed:
        """Pack a value. `refer` gives `None` for the parts that are to be copied."""
        references: list[Reference] = []

        class Packer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if (reference := refer(part)) is None:
                    return None
                references.append(reference)
                return len(references) - 1

        Packer(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        return cls(file.getvalue(), tuple(references))

    def outline(self) -> Any:
        """What it is made of, short of the objects that it refers to."""
        counted = ("output", "number")
        return self.data, [r if r.source in counted else r.source for r in self.references]

    def build(self, resolve: Callable[[Reference], Any]) -> Any:
        """The value, with what the references stand for in this call."""
        unpickler = _Unpacker(io.BytesIO(self.data))
        unpickler.parts = [resolve(reference) for reference in self.references]
        return unpickler.load()


class _Unpacker(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, position: int) -> Any:
        return self.parts[position]


Verb = Literal["put", "extend", "refill"]


class Write(NamedTuple):
    """A change to one object.

    Attributes:
        path: If given, the object is that part of the call, and not the holder's owner.
        hooks: How many calls of hooks come before it.
    """

    holder: Holder
    verb: Verb
    path: Path | None
    hooks: int

    def apply(self, contents: dict[Any, Any], made: Any, call: Any) -> None:
        """Make the change, with these keys and values. `made` is the object if forward makes it."""
        kind, owner = self.holder.kind, made if self.holder.is_made else self.holder.owner
        if self.path is not None:
            owner = part_at(call, self.path)
            owner = vars(owner) if kind is ATTRIBUTES else owner
        if self.verb == "put":
            for key, value in contents.items():
                kind.put(owner, key, value)
        else:
            getattr(kind, self.verb)(owner, contents)


def write_of(holder: Holder) -> tuple[Verb, dict[Any, Any]] | None:
    """The least change that takes a holder from what it had to what it has."""
    return _least(holder, holder.before, holder.changes(), holder.is_cleared)


def write_since(
    holder: Holder, earlier: dict[Any, Any], stored: Collection[Any]
) -> tuple[Verb, dict[Any, Any]] | None:
    """The same from earlier contents, since which some keys have been assigned."""
    changes = holder.changes_since(earlier)
    changes = {k: v for k, v in changes.items() if k not in holder.lent or v is not holder.lent[k]}
    changes |= {key: holder.get(key) for key in stored if key is not KEYS}
    return _least(holder, earlier, changes, KEYS in stored)


def _least(
    holder: Holder, earlier: dict[Any, Any], changes: dict[Any, Any], is_cleared: bool
) -> tuple[Verb, dict[Any, Any]] | None:
    if is_cleared or holder.is_reordered(earlier):
        return "refill", holder.contents()
    if not changes:
        return None
    if not holder.kind.is_sequence:
        return "put", changes
    if min(changes) >= len(earlier):
        return "extend", changes
    return "refill", holder.contents()


def parts_of(
    value: Any, leaves: Collection[int], path: Path = ()
) -> Iterator[tuple[Path, Kind | None, Any]]:
    """All that a call is made of, down to the leaves with these ids, and each container's kind."""
    kind: Kind | None = None
    if id(value) not in leaves:
        if isinstance(value, dict | list | tuple):
            kind = ENTRIES if isinstance(value, dict) else ITEMS
        elif hasattr(value, "__dict__"):
            kind = ATTRIBUTES
    yield path, kind, value
    if kind and len(path) < MAX_DEPTH:
        for key, part in kind.contents(vars(value) if kind is ATTRIBUTES else value).items():
            yield from parts_of(part, leaves, (*path, (kind, key)))


def part_at(call: Any, path: Sequence[tuple[Kind, Any]]) -> Any:
    """What a path leads to."""
    for kind, key in path:
        call = kind.get(vars(call) if kind is ATTRIBUTES else call, key)
    return call
