"""Packs the values that outlive forward. Each tensor among them becomes an output of the graph."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import SYMBOLIC, is_dynamic
from fxmeta.state import (
    ATTRIBUTES,
    CELL,
    Holder,
    Packed,
    Path,
    Reference,
    StateSlot,
    is_atom,
    is_scheduled,
    parts_of,
)
from fxmeta.tracing.sandbox import Sandbox
from fxmeta.tracing.scheduling import Scheduler

UNCOPIED = (type, FunctionType, BuiltinFunctionType, ModuleType, enum.Enum)


class Escapes:
    """Knows where each value of a trace will come from in a real call.

    Attributes:
        nodes: The further outputs, each with its place among them.
        containers: The lists, dicts and objects of the call, which forward gets as copies.
        stand_ins: The real object for each that capture lent, by the id of the lent one.
        made: The lists and dicts that forward made and that its writes fill, by their ids.
        pinned: The user's objects that are referred to as themselves.
    """

    def __init__(self, sandbox: Sandbox, scheduler: Scheduler) -> None:
        self.sandbox, self.scheduler, self.tracer = sandbox, scheduler, sandbox.tracer
        self.nodes: dict[fx.Node, int] = {}
        self.containers: dict[Holder, Path] = {}
        self.stand_ins: dict[int, Any] = {}
        self.made: dict[int, Holder] = {}
        self.pinned: list[Any] = []
        self._arguments: dict[int, Path] = {}
        self._sources: dict[int, StateSlot] = {}
        self._reads_seen = 0
        scheduler.output = self.output

    def know_call(self, call: Any, leaves: Sequence[Any], names: Sequence[str]) -> None:
        """Watch the arguments that forward is about to get."""
        watch = self.tracer.watch
        for name, leaf in zip(names, leaves, strict=True):
            if not is_dynamic(leaf):
                watch.use(leaf, name)
        for path, kind, part in parts_of(call, set(map(id, leaves))):
            if kind and len(path) > 1:
                owner = vars(part) if kind is ATTRIBUTES else part
                holder = watch.holder(kind, owner, "an argument", is_guarded=False)
                self.containers[holder], self._arguments[id(part)] = path, path

    def source_of(self, value: Any) -> StateSlot | None:
        """The slot that forward read an object from, if it did."""
        reads = self.tracer.watch.forward.originals
        if len(reads) != self._reads_seen:
            for holder, key in list(reads)[self._reads_seen :]:
                if key in holder.before:
                    self._sources.setdefault(id(holder.before[key]), (holder, key))
            self._reads_seen = len(reads)
        return self._sources.get(id(value))

    def is_new(self, value: Any) -> bool:
        """Whether forward made a container, which hasn't been met since."""
        return self._refer(value) is None

    def output(self, value: Any) -> int:
        """The place among the further outputs of a number, or of a tensor's present value."""
        value = self.tracer.adopt(value) if isinstance(value, Tensor) else value
        node = self.tracer.recorder.argument(value)
        return self.nodes.setdefault(node, len(self.nodes))

    def pack(self, value: Any, seen: dict[int, Tensor] | None = None) -> Packed:
        """Pack a value as it is now. `seen` is filled with the traced tensors, by output."""

        def refer(part: Any) -> Reference | None:
            reference = self._refer(part)
            if (
                reference
                and reference.source == "output"
                and seen is not None
                and isinstance(part, Tensor)
            ):
                seen[reference.key] = part
            return reference

        with self.tracer.paused():
            return Packed.of(value, refer)

    def _refer(self, part: Any) -> Reference | None:
        watch = self.tracer.watch
        if is_scheduled(part):
            return Reference("number", part.position)
        if isinstance(part, SYMBOLIC):
            if _torch.expression(part).free_symbols & self.tracer.read_symbols:
                return Reference("output", self.output(part))
            operand: Any = self.scheduler.operand(part)
            return Reference("number", operand[0].position)
        if id(part) in self.sandbox.weights:
            return Reference("slot", self.sandbox.weights[id(part)])
        if isinstance(part, _torch.FakeTensor):
            return Reference("output", self.output(part))
        if type(part) is FunctionType and id(part) not in self.stand_ins and _is_tied(part):
            raise TypeError("a function over the values of one call")
        if isinstance(part, UNCOPIED) or id(part) in self.stand_ins:
            return Reference("object", self.stand_ins.get(id(part), part))
        if is_atom(part) and type(part) is not tuple:
            return None
        if id(part) in self.made:
            return Reference("made", self.made[id(part)])
        if id(part) in self._arguments:
            return Reference("argument", self._arguments[id(part)])
        if slot := self.source_of(part):
            return Reference("slot", slot)
        if isinstance(part, Tensor) or watch.knows(part):
            self.pinned.append(part)
            return Reference("object", part)
        return None


def _is_tied(function: FunctionType) -> bool:
    """Whether a function holds a stand-in, as one that forward has made may."""
    cells = (CELL.get(cell, "cell_contents") for cell in function.__closure__ or ())
    held = (*cells, *(function.__defaults__ or ()))
    return any(is_scheduled(x) or isinstance(x, (_torch.FakeTensor, *SYMBOLIC)) for x in held)
