"""Finds the Python state of a leaf or custom function, by watching its trials and undoing them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import flatten
from fxmeta.state import (
    ANY,
    ATTRIBUTES,
    ENTRIES,
    GENERATOR,
    KEYS,
    MISSING,
    Actor,
    Holder,
    KeptState,
    StateSlot,
    fixed,
    has_history,
    is_atom,
)
from fxmeta.tracing.hints import Scope
from fxmeta.tracing.scopes import Method
from fxmeta.tracing.tracer import Tracer


class StateTrial(KeptState):
    """Takes the place of one call's `KeptState` while it is tried.

    Attributes:
        actor: What the code read.
        at: Where it is called.
        scope: For a leaf that capture has made by itself, what it stands for.
    """

    def __init__(self, tracer: Tracer, code: Any, name: str, scope: Scope | None) -> None:
        super().__init__(name)
        self.is_leaf, self.scope = isinstance(code, nn.Module), scope
        self.tracer, self.code, self.actor = tracer, code, Actor(is_traced=False)
        self.at = tracer.place(), tracer.locate()["source"]
        self._changed: dict[StateSlot, None] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._has_run = False

    @contextmanager
    def as_a_leaf(self) -> Iterator[None]:
        """If the block refuses a leaf that capture has made, try the code around that instead."""
        try:
            yield
        except CaptureError as error:
            if self.scope is None:
                raise
            self.tracer.lessons.reject(self.scope, str(error))

    @contextmanager
    def running(self) -> Iterator[list[Any]]:
        watch, actor = self.tracer.watch, self.actor
        modules = self.code.modules() if self.is_leaf else ()
        for module in [self.code.owner] if isinstance(self.code, Method) else modules:
            # Recomputation runs the hooks that forward ran, even if they are gone by then.
            names = (_torch.BUFFERS, *_torch.HOOK_TABLES, *_torch.HOOK_OPTIONS)
            tables = [(ATTRIBUTES, vars(module)), *((ENTRIES, vars(module)[n]) for n in names)]
            tables += [(ENTRIES, _torch.global_hook_table(n)) for n in _torch.FORWARD_HOOK_TABLES]
            actor.enter(watch.holder(kind, owner, "") for kind, owner in tables)
        try:
            with watch.acting(actor):
                if not self.is_leaf:
                    with watch.events.listening(False):
                        watch.use(self.code, self.name)
                yield (exported := [])
            changes = actor.changes()
            self._changed |= dict.fromkeys([*changes, *actor.stored])
            if not self._has_run:
                self.exports, self._has_run = self._exports(changes), True
            exported += [
                list(h.changes_since(actor.entry[h]).values()) if key is ANY else h.get(key)
                for h, key in self.exports
            ]
        finally:
            for holder, contents in actor.entry.items():
                holder.put_back(contents)
            with _torch.no_dispatch_modes(), torch.no_grad():
                while self._copies:
                    tensor, value = self._copies.pop()
                    tensor.data.copy_(value)

    def before_writing(self, tensors: list[Tensor]) -> None:
        """Save the user's tensors that the code is about to change in place."""
        storages = set(map(_torch.local_storage_id, tensors))
        for slot, value in self.actor.reads.items() if storages else ():
            is_real = isinstance(value, Tensor) and not isinstance(value, _torch.FakeTensor)
            if is_real and _torch.local_storage_id(value) in storages:
                self.tensors += [] if slot in self.tensors else [slot]
                with _torch.no_dispatch_modes():
                    self._copies.append((value, value.detach().clone()))

    def _exports(self, changes: dict[StateSlot, Any]) -> list[StateSlot]:
        """The slots whose tensors go through the graph. The code's own carried state doesn't."""
        found: dict[StateSlot, None] = {}
        for (holder, key), value in changes.items():
            if not any(isinstance(leaf, Tensor) for leaf in flatten(value)[0]):
                continue
            if not holder.kind.is_sequence:
                if has_history(value) or (holder, key) not in self.actor.originals:
                    found[holder, key] = None
            elif key >= len(self.actor.entry[holder]):
                is_forwards = (holder, ANY) in self.tracer.watch.forward.touched
                if has_history(value) or is_forwards:
                    found[holder, ANY] = None
        return list(found)

    def conclude(self, exported: list[Any]) -> KeptState:
        """Leave the traced exports where the code put them, and give the state for real calls."""
        watch, actor = self.tracer.watch, self.actor
        with self.tracer.paused():
            self._find_presets()
            for (holder, key), value in zip(self.exports, exported, strict=True):
                if key is ANY:
                    watch.touch(holder, key)
                    holder.kind.extend(holder.owner, dict(enumerate(value)))  # type: ignore[attr-defined]
                else:
                    watch.store(holder, key, is_sure=True)
                    holder.put(key, value)
        self.written = [
            (holder, key)
            for holder, key in self._changed
            if {(holder, key), (holder, ANY)}.isdisjoint(self.exports)
        ]
        kept = {holder for holder, _ in self._changed}
        kept |= {holder for (holder, _), value in actor.reads.items() if is_atom(value)}
        # On other values a leaf may write what its trial didn't.
        holders = [h for h in actor.entry if h in kept or (self.is_leaf and not h.is_shared)]
        return KeptState(self.name, holders, self.tensors, self.written, self.presets, self.exports)

    def _find_presets(self) -> None:
        """Forward's writes are done again only after the graph, too late for this code."""
        for (holder, key), value in self.actor.reads.items():
            if not holder.is_guarded or holder.kind is GENERATOR:
                continue
            if key is KEYS:
                if holder.get(KEYS) != tuple(holder.before):
                    self._refuse_shared(holder, key)
            elif not holder.is_original(key, now := holder.get(key)):
                leaves = flatten(now)[0]
                if (holder, key) in self._changed and value is not now:
                    continue  # It read its own write.
                if any(isinstance(x, Tensor | torch.SymInt | torch.SymFloat) for x in leaves):
                    self._refuse_shared(holder, key)
                self.presets[holder, key] = fixed(now)

    def check_apart(self, forward: Actor) -> None:
        """At the end of the trace: forward must not use what this code changes as it runs."""
        for holder, key in (*self.written, *self.tensors):
            is_used = not {(holder, key), (holder, ANY)}.isdisjoint(forward.touched)
            if is_used and holder.kind is not GENERATOR:
                self._refuse_shared(holder, key)

    def _refuse_shared(self, holder: Holder, key: Any) -> None:
        label = holder.name if key is MISSING or holder.kind.is_sequence else holder.label(key)
        self.tracer.refuse(
            f"shares {label} between {'the leaf' if self.is_leaf else self.name} and the code "
            "around it, and changes it in forward",
            "pass it as an argument or a result, or keep it in a buffer",
            self.at,
            leaf=False,
        )
