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

from fxmeta.state.holders import ATTRIBUTES, ENTRIES, ITEMS, Holder, Kind

Path = tuple[tuple[Kind, Any], ...]
"""The way from a call's `(args, kwargs)` to something in it."""

MAX_DEPTH = 16


class Reference(NamedTuple):
    """Where a value comes from: a position, a `StateSlot`, a `Path`, or the object itself."""

    source: Literal["output", "number", "slot", "argument", "object"]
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


class Write(NamedTuple):
    """A change to one object. With a `path` that is a part of the call, not the holder's owner."""

    holder: Holder
    verb: Literal["put", "extend", "refill"]
    path: Path | None = None

    def apply(self, contents: dict[Any, Any], call: Any) -> None:
        """Make the change, with these keys and values."""
        kind = self.holder.kind
        owner = self.holder.owner if self.path is None else part_at(call, self.path)
        owner = vars(owner) if self.path is not None and kind is ATTRIBUTES else owner
        if self.verb == "put":
            for key, value in contents.items():
                kind.put(owner, key, value)
        else:
            getattr(kind, self.verb)(owner, contents)


def write_of(holder: Holder) -> tuple[Literal["put", "extend", "refill"], dict[Any, Any]] | None:
    """The least change that takes a holder from what it had to what it has."""
    changes = holder.changes()
    if holder.is_cleared or holder.is_reordered(holder.before):
        return "refill", holder.contents()
    if not changes:
        return None
    if not holder.kind.is_sequence:
        return "put", changes
    if min(changes) >= len(holder.before):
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
