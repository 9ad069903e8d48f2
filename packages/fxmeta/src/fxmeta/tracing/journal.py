"""Puts forward's writes in order with the hooks that run after the graph.

What such a hook does on real values, or in a later call, isn't known. So before each of its calls
the writes so far are cut off, and a real call does those first. The hook then finds what it would
have found in the middle of forward, and its entries in a shared log land between forward's.
"""

from __future__ import annotations

from typing import Any

from fxmeta.state import ENTRIES, GENERATOR, ITEMS, Holder, Write, write_of, write_since
from fxmeta.tracing.escapes import Escapes


class Journal:
    """The writes of one trace, in order.

    Attributes:
        writes: Each with its keys and values.
    """

    def __init__(self, escapes: Escapes) -> None:
        self.escapes, self.watch = escapes, escapes.tracer.watch
        self.writes: list[tuple[Write, dict[Any, Any]]] = []
        self._earlier: dict[Holder, dict[Any, Any]] = {}

    def cut(self, hooks: int, is_last: bool = False) -> None:
        """Take the writes since the last cut, which come after this many calls of hooks."""
        escapes, start = self.escapes, len(self.writes)
        for holder in list(self.watch.holders.values()):
            is_torchs = holder in escapes.sandbox.tables or holder.kind is GENERATOR
            if is_last or not is_torchs:
                self._take(holder, hooks)
        for holder in list(escapes.made.values()):
            self._take(holder, hooks)
        while not is_last and start < len(self.writes):  # It grows.
            for value in self.writes[start][1].values():
                self._follow(value, hooks)
            start += 1
        self.watch.recent.clear()

    def _take(self, holder: Holder, hooks: int) -> None:
        if holder in self._earlier:
            found = write_since(holder, self._earlier[holder], self.watch.recent.get(holder, ()))
        else:
            found = write_of(holder)
        if found:
            path = self.escapes.containers.get(holder)
            self.writes.append((Write(holder, found[0], path, hooks), found[1]))
            self._earlier[holder] = holder.contents()

    def _follow(self, value: Any, hooks: int) -> None:
        """A list or dict that forward has made starts empty, and is filled by writes of its own."""
        if type(value) in (list, dict) and self.escapes.is_new(value):
            holder = Holder(ITEMS if type(value) is list else ENTRIES, value, "", is_made=True)
            self.escapes.made[id(value)], holder.before = holder, {}
            self._take(holder, hooks)
