"""Undoes what a leaf or custom function writes while it is costed, in its backward too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.state.bytecode import Accesses
from fxmeta.state.holders import Holder
from fxmeta.state.kept import KeptState
from fxmeta.state.watch import Watch

# Statistics are small. A copy of a large table would take memory that the budget doesn't have.
MOST_SAVED_ELEMENTS = 2**20


class Rehearsal(Watch):
    """A watch that only remembers what objects had, and holds none of the code's tensors."""

    def __init__(self, code: Any, kept: KeptState) -> None:
        super().__init__(lambda: None, lambda name, stream: None)
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        for holder in kept.holders:
            self.holder(holder.kind, holder.owner, holder.name, is_shared=holder.is_shared)
        modules = list(code.modules()) if isinstance(code, nn.Module) else []
        self.internals = dict.fromkeys(map(id, modules), _torch.MODULE_INTERNALS)
        tables = (vars(module)[name] for module in modules for name in _torch.HOOK_TABLES)
        for value in (code, *modules, *(hook for table in tables for hook in table.values())):
            self.use(value, "")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Learn which objects the code touches. Later runs are quicker, and undone as well."""
        try:
            with torch.autograd.set_multithreading_enabled(False), self.acting(self.forward):
                yield
        finally:
            self.events.undo.close()

    def use(self, value: Any, name: str, accesses: Accesses = ()) -> None:
        is_small = type(value) is Tensor and value.numel() <= MOST_SAVED_ELEMENTS
        if is_small and id(value) not in self._copies and not value.is_inference():
            with _torch.no_dispatch_modes(), _torch.no_function_modes():
                self._copies[id(value)] = value, _torch.version(value), value.detach().clone()
        super().use(value, name, accesses)

    def read(self, holder: Holder, key: Any, accesses: Accesses = ()) -> None:
        super().read(holder, key, accesses)
        self.actor.reads.clear()

    @property
    def frame(self) -> None:  # type: ignore[override]
        return None

    @frame.setter
    def frame(self, _: Any) -> None:
        """A frame would keep its tensors alive."""

    def undo(self) -> None:
        super().undo()
        with _torch.no_dispatch_modes():
            for tensor, version, value in self._copies.values():
                if _torch.version(tensor) != version:
                    tensor.data.copy_(value)
