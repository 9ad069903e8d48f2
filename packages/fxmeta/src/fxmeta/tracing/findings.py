"""Turns the notes of one trace into the guards, inputs and writes that each call goes through."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import is_constant, node_meta
from fxmeta.state import (
    ANY,
    GENERATOR,
    KEYS,
    MISSING,
    Form,
    Guards,
    Holder,
    StateSlot,
    Surroundings,
    Write,
    can_be_scheduled,
    is_atom,
    keys_name,
    write_of,
)
from fxmeta.tracing.escapes import Escapes
from fxmeta.tracing.opaque_state import StateTrial


class Findings:
    """What forward did in Python, worked out before the watch undoes it.

    Args:
        escapes: Packs what forward wrote.
        trials: Those of the leaves and custom functions.
        changing: The names of the numbers that are known to change between calls.

    Attributes:
        python: The result.
        numbers: The names of the numbers that should be inputs of the graph.
    """

    def __init__(
        self, escapes: Escapes, trials: Sequence[StateTrial], changing: Collection[str]
    ) -> None:
        self.escapes, self.trials, self.changing = escapes, trials, changing
        self.tracer, self.sandbox = escapes.tracer, escapes.sandbox
        self.watch, self.python = self.tracer.watch, Surroundings()
        self.numbers: set[str] = set()

    def assigned_buffers(self) -> list[tuple[Tensor, Tensor]]:
        """The buffers that forward replaced by one like them. The graph updates those itself."""
        found, renewed = [], []
        for table, (name, _) in self.sandbox.tables.items():
            for key, old in table.lent.items() if name == _torch.BUFFERS else ():
                new = table.get(key)
                if new is not old and isinstance(new, Tensor) and _are_alike(old, new):
                    found.append((old, new))
                    renewed.append((table, key))
                    table.put(key, old)
        self.python.renewed = renewed
        return found

    def find_writes(self) -> None:
        """Pack all that forward changed."""
        for trial in self.trials:
            trial.check_apart(self.watch.forward)
        writes, values = [], []
        for holder in list(self.watch.holders.values()):
            if found := write_of(holder):
                self._check_write(holder, found[1])
                writes.append(Write(holder, found[0], self.escapes.containers.get(holder)))
                values.append(found[1])
        try:
            self.python.written = self.escapes.pack(values) if writes else None
        except CaptureError:
            raise
        except Exception:
            for write, contents in zip(writes, values, strict=True):
                self._check_copyable(write.holder, contents)
            raise
        self.python.writes = writes
        self.python.own = {w.holder.label(key) for w in writes for key in w.holder.changes()}
        self.python.own |= {keys_name(write.holder) for write in writes}

    def _check_write(self, holder: Holder, contents: dict[Any, Any]) -> None:
        name, module = self.sandbox.tables.get(holder, ("", None))
        key = next(iter(contents), None)
        if holder.kind is GENERATOR:
            problem = f"draws random numbers from {holder.name} in forward"
            self.tracer.refuse(problem, "use torch.rand", self._place(holder, key))
        if module is not None and name in (_torch.CHILDREN, _torch.WEIGHT_TABLES[0]):
            at = self._place(self.watch.holders[id(vars(module)), False], key)
            problem = f"changes its layer or parameter {key!r} in forward"
            self.tracer.refuse(problem, "do that before planning, or between calls", at, False)

    def _check_copyable(self, holder: Holder, contents: dict[Any, Any]) -> None:
        for key, value in contents.items():
            try:
                self.escapes.pack(value)
            except Exception as error:
                problem = f"leaves an object that can't be copied ({error}) in {holder.label(key)}"
                self.tracer.refuse(problem, "make it before planning", self._place(holder, key))

    def _place(self, holder: Holder, key: Any) -> Any:
        return holder.touched.get(key) or next(reversed(holder.touched.values()), None)

    def find_guards(self, pinned: Sequence[Any]) -> None:
        """Guard all that forward read. `pinned` are objects that the graph itself refers to."""
        watch, scheduled = self.watch, self.escapes.scheduler.slots
        weights = {id(t) for name, t in self.tracer.attributes.items() if not is_constant(name)}

        def expect(holder: Holder, key: Any, any_number: bool = False) -> Any:
            value = tuple(holder.before) if key is KEYS else holder.before.get(key, MISSING)
            is_input = isinstance(value, Tensor) and id(value) not in weights
            return Form.of(value) if is_input or (any_number and can_be_scheduled(value)) else value

        expected = {slot: expect(*slot) for slot in self._assigned_again()}
        own = {s for t in self.trials for s in (*t.written, *t.exports)}
        whole = {
            holder for holder, key in own if holder.kind.is_sequence or key not in holder.before
        }
        shared = {
            (holder, key): None
            for trial in self.trials
            for holder, key in trial.actor.originals
            if (holder, key) not in own and not (key is KEYS and holder in whole)
        }
        expected |= {(h, key): expect(h, key, h.label(key) in self.changing) for h, key in shared}
        for holder, key in watch.forward.originals:
            value = expected[holder, key] = expect(holder, key, (holder, key) in scheduled)
            if can_be_scheduled(value) and not isinstance(holder.owner, tuple):
                is_counter = not holder.is_original(key, holder.get(key))
                if is_counter or holder.label(key) in self.changing:
                    self.numbers.add(holder.label(key))
        known = [holder for holder in watch.holders.values() if holder.is_guarded]
        self.python.guards = Guards(expected, known, [*pinned, *self.escapes.pinned])
        self.python.watched = [s for s in watch.forward.originals if not _is_code(expected[s])]
        self.python.shared = [s for s in shared if not _is_code(expected[s])]
        self.python.shared += [slot for slot in own if slot[0].kind is GENERATOR]
        self.python.turns_cache_off = any(s in watch.forward.reads for s in self.sandbox.caches)

    def _assigned_again(self) -> list[StateSlot]:
        """Slots that forward may have given the value that they had, so that no write shows."""
        return [
            (holder, each)
            for holder, key in self.watch.maybe_stored
            for each in (holder.before if key is ANY else [key])
            if holder.is_guarded and each in holder.before
            if holder.is_original(each, holder.get(each))
            and not isinstance(holder.before[each], Tensor)
            and not (type(holder.before[each]) is float and holder.label(each) in self.changing)
        ]

    def check_buffers(self) -> None:
        """A graph takes buffers for values, and would lose a gradient that flows back to one."""
        for node in self.tracer.recorder.graph.find_nodes(op="get_attr"):
            real = self.tracer.attributes[node.target]
            if node.users and real.requires_grad and not isinstance(real, nn.Parameter):
                meta = node_meta(min(node.users))
                self.tracer.refuse(
                    f"reads the buffer {node.target}, which needs a gradient",
                    "detach it, or register it as a parameter",
                    ((meta.get("module", ""), "module"), meta.get("source")),
                    leaf=False,
                )


def _are_alike(old: Tensor, new: Tensor) -> bool:
    return not new.requires_grad and (new.dtype, new.shape) == (old.dtype, old.shape)


def _is_code(value: Any) -> bool:
    """Functions, classes and modules, which are most of what forward reads."""
    return not is_atom(value) and (callable(value) or type(value).__name__ == "module")
