"""Turns the notes of one trace into the guards, inputs and writes that each call goes through."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import is_constant, node_meta, origin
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
    can_be_scheduled,
    is_atom,
    keys_name,
)
from fxmeta.tracing.hooks import Deferred
from fxmeta.tracing.journal import Journal
from fxmeta.tracing.opaque_state import StateTrial


class Findings:
    """What forward did in Python, worked out before the watch undoes it.

    Args:
        journal: Has what forward wrote.
        trials: Those of the leaves and custom functions.
        changing: The names of the numbers that are known to change between calls.

    Attributes:
        python: The result.
        numbers: The names of the numbers that should be inputs of the graph.
    """

    def __init__(
        self, journal: Journal, trials: Sequence[StateTrial], changing: Collection[str]
    ) -> None:
        self.journal, self.trials, self.changing = journal, trials, changing
        self.escapes = escapes = journal.escapes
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

    def find_writes(self, hooks: int) -> None:
        """Pack all that forward changed, given how many calls of hooks it left for later."""
        for trial in self.trials:
            with trial.as_a_leaf():
                trial.check_apart(self.watch.forward)
        self.journal.cut(hooks, is_last=True)
        writes = self.journal.writes
        for write, contents in writes:
            self._check_write(write.holder, contents)
        values = [(w.holder.owner if w.holder.is_made else None, new) for w, new in writes]
        try:
            self.python.written = self.escapes.pack(values) if writes else None
        except CaptureError:
            raise
        except Exception:
            for write, contents in writes:
                self._check_copyable(write.holder, contents)
            raise
        self.python.writes = [write for write, _ in writes]
        holders = {write.holder for write, _ in writes if not write.holder.is_made}
        self.python.own = {holder.label(key) for holder in holders for key in holder.changes()}
        self.python.own |= set(map(keys_name, holders))

    def _check_write(self, holder: Holder, contents: dict[Any, Any]) -> None:
        name, module = self.sandbox.tables.get(holder, ("", None))
        key = next(iter(contents), None)
        if holder.kind is GENERATOR:
            problem = f"draws random numbers from {holder.name} in forward"
            self.tracer.refuse(problem, "use torch.rand", self._place(holder, key))
        if module is not None and name in (_torch.CHILDREN, _torch.WEIGHT_TABLES[0]):
            at = self._place(self.watch.holders[id(vars(module)), False], key)
            problem = f"changes its layer or parameter {key!r} in forward"
            advice = "do that between calls; if it happens once, call the model before planning"
            self.tracer.refuse(problem, advice, at, False)

    def _check_copyable(self, holder: Holder, contents: dict[Any, Any]) -> None:
        for key, value in contents.items():
            try:
                self.escapes.pack(value)
            except Exception as error:
                problem = f"leaves an object that can't be copied ({error}) in {holder.label(key)}"
                self.tracer.refuse(problem, "make it before planning", self._place(holder, key))

    def _place(self, holder: Holder, key: Any) -> Any:
        return holder.touched.get(key) or next(reversed(holder.touched.values()), None)

    def find_guards(self, pinned: Sequence[Any], hooks: Deferred) -> None:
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
        for hook in hooks.values():
            expected |= hook.switches
        known = [holder for holder in watch.holders.values() if holder.is_guarded]
        self.python.guards = Guards(expected, known, [*pinned, *self.escapes.pinned])
        reads = watch.forward.reads.items()
        self.python.watched = [s for s, value in reads if s[0].is_guarded and not _is_code(value)]
        used = {id(value.example) for node, value in self.tracer.roots.items() if node.users}
        self.python.watched += [slot for key, slot in self.sandbox.weights.items() if key in used]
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

    def check_outputs(self, outputs: Sequence[Any]) -> None:
        """A tensor that forward makes a leaf of autograd is no leaf outside the graph."""
        for value in self.tracer.recorder.values.values():
            fake, node = value.example, value.node
            # Views first: `is_leaf` raises for one made under no_grad whose base has changed since.
            is_made_leaf = not _torch.is_view(fake) and fake.requires_grad and fake.is_leaf
            if is_made_leaf and node.op == "call_function" and node in outputs:
                warnings.warn(
                    f"A tensor from {origin(node)} is made to need a gradient during forward, and "
                    "is kept or returned. Its .grad stays None.\nTo get it, make that tensor an "
                    "input of the model.",
                    stacklevel=1,
                )


def _are_alike(old: Tensor, new: Tensor) -> bool:
    return not new.requires_grad and (new.dtype, new.shape) == (old.dtype, old.shape)


def _is_code(value: Any) -> bool:
    """Functions, classes and modules, which are most of what forward reads."""
    return not is_atom(value) and (callable(value) or type(value).__name__ == "module")
