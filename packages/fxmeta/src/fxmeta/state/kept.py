"""The Python state of code that runs as it is: a leaf, or a custom function.

Such code runs more often than the model is called. It is costed on made-up values, and recomputed
in backward. Only its first run in a real call may leave anything behind, and a later one must see
what the first saw.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.state.bytecode import ANY
from fxmeta.state.holders import Holder, StateSlot

Snapshot = tuple[list[dict[Any, Any]], list[tuple[Tensor, Tensor]]]
Visits = dict["KeptState", Snapshot]
"""For one real call, what each piece of such code saw when it first ran."""

_visits: ContextVar[Visits | None] = ContextVar("visits", default=None)


def current_visits() -> Visits | None:
    """Those of the real call that is running, if one is."""
    return _visits.get()


@contextmanager
def visiting(visits: Visits | None) -> Iterator[None]:
    """Run a part of a real call, or with `None` a trial."""
    token = _visits.set(visits)
    try:
        yield
    finally:
        _visits.reset(token)


@dataclass(eq=False)
class KeptState:
    """What one piece of such code touches.

    Attributes:
        name: What a message calls the code.
        holders: The objects that it reads or writes.
        tensors: The slots whose tensors it writes in place.
        written: The slots that it writes, and that nothing else reads.
        presets: What forward had put in slots that it reads.
        exports: Slots in which it leaves tensors, which become results of its node. For `ANY`
            they are what it appends.
    """

    name: str = ""
    holders: list[Holder] = field(default_factory=list)
    tensors: list[StateSlot] = field(default_factory=list)
    written: list[StateSlot] = field(default_factory=list)
    presets: dict[StateSlot, Any] = field(default_factory=dict)
    exports: list[StateSlot] = field(default_factory=list)

    def save(self) -> Snapshot:
        """The present state."""
        with _torch.no_dispatch_modes():
            found = (holder.get(key) for holder, key in self.tensors)
            copies = [(t, t.detach().clone()) for t in found if isinstance(t, Tensor)]
        return [_contents(holder) for holder in self.holders], copies

    def load(self, snapshot: Snapshot) -> None:
        """Go back to a saved state."""
        for holder, contents in zip(self.holders, snapshot[0], strict=True):
            holder.put_back(contents)
        with _torch.no_dispatch_modes(), torch.no_grad():
            for tensor, value in snapshot[1]:
                tensor.data.copy_(value)

    @contextmanager
    def running(self) -> Iterator[list[Any]]:
        """Run the code inside. The list is then filled with the values of the exports."""
        visits, now = current_visits(), self.save()
        is_first = visits is not None and visits.setdefault(self, now) is now
        if visits is not None and not is_first:
            self.load(visits[self])
        lent = {(h, key): h.get(key) for h, key in (*self.presets, *self.exports) if key is not ANY}
        lists = {holder: holder.contents() for holder, key in self.exports if key is ANY}
        for (holder, key), value in self.presets.items():
            holder.put(key, value)
        try:
            yield (exported := [])
            exported += [
                list(h.changes_since(lists[h]).values()) if key is ANY else h.get(key)
                for h, key in self.exports
            ]
            if is_first:
                self._refuse_new_history(now)
        finally:
            # The graph's own writes fill these slots, after the call.
            for (holder, key), value in lent.items():
                holder.put(key, value)
            for holder, contents in lists.items():
                holder.put_back(contents)
            if not is_first:
                self.load(now)

    def _refuse_new_history(self, snapshot: Snapshot) -> None:
        """A gradient from a tensor that the graph doesn't know of would be lost."""
        for holder, contents in zip(self.holders, snapshot[0], strict=True):
            for key, value in holder.changes_since(contents).items():
                is_known = not {(holder, key), (holder, ANY)}.isdisjoint(self.exports)
                if not is_known and has_history(value):
                    raise CaptureError(
                        f"{self.name} left a tensor that needs a gradient in {holder.label(key)}, "
                        "which it didn't do on the values that it was planned with.\nTo go on, "
                        "set it in every call, return it, or detach it."
                    )


def has_history(value: Any) -> bool:
    """Whether a gradient could flow back through anything in a nested value."""
    leaves = _torch.pytree.tree_leaves(value)
    return any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in leaves)


def _contents(holder: Holder) -> dict[Any, Any]:
    if holder.is_shared:
        return {key: holder.get(key) for key in (*holder.touched, *holder.lent) if type(key) is str}
    return holder.contents()
