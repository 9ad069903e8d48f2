"""Notes on the Python objects that one forward has touched.

A slot that is read while it has its original value becomes a guard. At the end, comparing the
objects with their notes gives the writes, and `undo` puts everything back.
"""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from fxmeta.state.bytecode import ANY, Accesses
from fxmeta.state.events import is_library
from fxmeta.state.holders import GENERATOR, KEYS, MISSING, SLOTS, Holder, Kind, StateSlot
from fxmeta.state.numbers import can_be_scheduled


@dataclass(eq=False)
class Actor:
    """Some code that ran: forward, or one trial of a hook, a leaf or a custom function.

    Attributes:
        is_traced: What it does goes into the graph. Other code runs again in every call.
        reads: The slots that it read, each with what it first found there.
        originals: Those of them that had their values from before forward.
        touched: The slots that it read or may have written. `ANY` is a key that isn't known.
        stored: The slots that it is known to have assigned.
        entry: What each holder had when this code first touched it.
        names: The attribute names that its code mentions, and how it goes on from them.
    """

    is_traced: bool = True
    reads: dict[StateSlot, Any] = field(default_factory=dict)
    originals: dict[StateSlot, None] = field(default_factory=dict)
    touched: set[StateSlot] = field(default_factory=set)
    stored: set[StateSlot] = field(default_factory=set)
    entry: dict[Holder, dict[Any, Any]] = field(default_factory=dict)
    names: dict[str, set[Accesses]] = field(default_factory=lambda: defaultdict(set))

    def enter(self, holders: Iterable[Holder]) -> None:
        """Note what some holders have, unless that is known."""
        self.entry.update((h, h.contents()) for h in holders if h not in self.entry)

    def changes(self) -> dict[StateSlot, Any]:
        """The slots that are no longer as this code found them, with what they have now."""
        found = ((holder, holder.changes_since(then)) for holder, then in self.entry.items())
        return {(holder, key): x for holder, changes in found for key, x in changes.items()}


class Ledger:
    """The holders that are known, and who did what to them.

    Attributes:
        forward: The actor for all code that has no other.
        actor: The one that is running.
        schedule: Gives the stand-in for the number in a slot, or `None` to leave it.
        maybe_stored: Slots that forward may have assigned. One that is unchanged is guarded.
        recent: The keys that it has assigned since this was emptied. `KEYS` is for `clear()`.
        generators: Python's and NumPy's shared sources of random numbers.
    """

    def __init__(self, place: Callable[[], Any]) -> None:
        self.place = place
        self.forward = self.actor = Actor()
        self.schedule: Callable[[StateSlot, Any], Any] | None = None
        self.holders: dict[tuple[int, bool], Holder] = {}
        self.maybe_stored: dict[StateSlot, None] = {}
        self.recent: dict[Holder, set[Any]] = defaultdict(set)
        self.frame: FrameType | None = None
        shared: dict[str, Any] = {"Python": random.random}
        if numpy := sys.modules.get("numpy.random"):
            shared["NumPy"] = numpy.rand
        self.generators = [
            self.holder(GENERATOR, draw.__self__, f"{name}'s generator")
            for name, draw in shared.items()
        ]

    def holder(self, kind: Kind, owner: Any, name: str, **flags: Any) -> Holder:
        """The record of a known object, made now if this is the first sight of it."""
        key = id(owner), kind is SLOTS
        if key not in self.holders:
            self.holders[key] = Holder(kind, owner, name, **flags)
        return self.holders[key]

    def lend(self, holder: Holder, key: Any, value: Any) -> None:
        """Put a value in a slot until `undo`. It is not one of forward's writes."""
        holder.lent[key] = value
        holder.put(key, value)

    def undo(self) -> None:
        """Leave every known object as it was."""
        for holder in self.holders.values():
            holder.put_back(holder.before)

    def forget(self) -> None:
        """Drop the notes, which would keep old values alive for as long as the guards."""
        for holder in self.holders.values():
            holder.before, holder.lent = {}, {}

    def use(self, value: Any, name: str, accesses: Accesses = ()) -> None:
        """Forward has a known value. With no accesses, it may do anything with it."""
        raise NotImplementedError

    def read(self, holder: Holder, key: Any, accesses: Accesses = ()) -> None:
        """Forward gets a slot's value, and goes on to use it in these ways."""
        value, actor = holder.get(key), self.actor
        self.touch(holder, key)
        actor.reads.setdefault((holder, key), value)
        if not holder.is_guarded or not holder.is_original(key, value):
            return
        actor.originals[holder, key] = None
        if key in holder.lent:
            return
        if can_be_scheduled(value):
            if self.schedule and actor.is_traced and not isinstance(holder.owner, tuple):
                stand_in = self.schedule((holder, key), value)
                if stand_in is not None:
                    self.lend(holder, key, stand_in)
        elif not holder.kind.by_value:
            self.use(value, holder.label(key), accesses)

    def read_keys(self, holder: Holder) -> None:
        """Forward sees which keys a container has, or how many items."""
        self.touch(holder, ANY)
        self.actor.reads.setdefault((holder, KEYS), MISSING)
        if holder.is_guarded and not holder.is_cleared:
            self.actor.originals[holder, KEYS] = None

    def store(self, holder: Holder, key: Any, is_sure: bool) -> None:
        """Forward assigns to a slot, or may."""
        self.touch(holder, key)
        if is_sure:
            self.actor.stored.add((holder, key))
        if not self.actor.is_traced:
            return
        if is_sure:
            holder.stored.add(key)
            self.recent[holder].add(key)
        else:
            self.maybe_stored[holder, key] = None

    def touch(self, holder: Holder, key: Any) -> None:
        """Forward is about to read or write a slot."""
        self.actor.touched.add((holder, key))
        if self.actor is not self.forward:
            self.actor.enter([holder])
        frame = self.frame
        while frame and frame.f_back and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        holder.touched.pop(key, None)
        holder.touched[key] = self.place(), line
