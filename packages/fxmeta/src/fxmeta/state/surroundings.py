"""The Python around one graph: what must hold before a call, and what is done after it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from fxmeta._torch import pytree
from fxmeta.state.deferred import HookCall
from fxmeta.state.guards import Change, Guards
from fxmeta.state.holders import StateSlot
from fxmeta.state.numbers import Counted, Tape
from fxmeta.state.onlooking import Onlooking
from fxmeta.state.structure import Structure
from fxmeta.state.writes import Packed, Reference, Write, part_at


@dataclass(eq=False)
class Reading:
    """What one call takes from Python, beside its arguments.

    Attributes:
        results: Those of the tape.
        numbers: The graph's scheduled numbers, by symbol.
        tensors: The present tensor for each of its constants that came from a slot.
    """

    results: list[Any]
    numbers: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(eq=False)
class Surroundings:
    """All that a graph's forward did outside the graph. Its signature holds this.

    Attributes:
        structure: The model's modules, hooks and weights at capture.
        guards: On what forward read.
        constants: The slot that each of the graph's constants is read from, if any.
        tape: Arithmetic on scheduled numbers. Its sources are references, and functions of sizes.
        inputs: The tape's position and type for each number that the graph takes.
        places: For each output that is referred to, its place among the graph's.
        writes: Forward's changes to objects, in order.
        written: For each of them, the object if forward makes it, and the keys and values.
        renewed: The buffers that forward assigns anew, which the graph updates in place.
        hooks: The calls of hooks that only look.
        watched: What forward read, which those hooks must leave alone.
        draws: Whether the graph draws random numbers.
        shared: Slots that leaves read, which must be the same on all ranks.
        turns_cache_off: Capture turned off a `use_cache` that forward read.
        recapture: Captures `(model, args, kwargs)` with the same options.
        again: Captures the example once more, or `(call, answers)`, in the modes of that time.
        own: The names, as a `Change` has them, of the slots that forward writes.
        digest: Stands for the graph as captured, and is the same in every process.
        is_reusable: A plan for one graph with that digest serves any other.
    """

    structure: Structure | None = None
    guards: Guards = field(default_factory=lambda: Guards({}, ()))
    constants: dict[str, StateSlot] = field(default_factory=dict)
    tape: Tape = field(default_factory=Tape)
    inputs: dict[str, tuple[int, type]] = field(default_factory=dict)
    places: Sequence[int] = ()
    writes: Sequence[Write] = ()
    written: Packed | None = None
    renewed: Sequence[StateSlot] = ()
    hooks: Sequence[HookCall] = ()
    watched: Sequence[StateSlot] = ()
    draws: bool = False
    shared: Sequence[StateSlot] = ()
    turns_cache_off: bool = False
    recapture: Callable[..., Any] | None = None
    again: Callable[..., Any] | None = None
    own: Collection[str] = ()
    digest: str = ""
    is_reusable: bool = False

    @property
    def carried(self) -> list[str]:
        """The graph's constants that forward replaces."""
        return [name for name, (h, key) in self.constants.items() if h.label(key) in self.own]

    def carried_tensors(self) -> Iterator[tuple[str, str]]:
        """Each tensor that one call leaves for the next: its name, and where it is written."""
        for holder, key in self.guards.slots:
            if holder.label(key) in self.own and key in holder.touched:
                (path, _), line = holder.touched[key]
                leaves = pytree.tree_leaves(holder.get(key))
                if any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
                    yield holder.label(key), f"{path or 'the model'} ({line})"

    def __reduce__(self) -> Any:
        """A pickled graph is on its own, without its model's objects."""
        if self.inputs or self.carried:
            raise TypeError("A graph that keeps state in its model's attributes can't be pickled")
        return Surroundings, ()

    def effects(self) -> Any:
        """What a call leaves behind, in a form that is equal for two captures that do the same."""
        writes = [(write.holder.name, write.verb, write.hooks) for write in self.writes]
        hooks = [(hook.hook, hook.path, hook.overwritten) for hook in self.hooks]
        packs = [*filter(None, [self.written]), *(hook.arguments for hook in self.hooks)]
        return writes, hooks, self.places, [pack.outline() for pack in packs]

    def staleness(self, model: nn.Module) -> Change | None:
        """The first way in which a model differs from the captured one, short of its weights."""
        layer = self.structure and self.structure.changed_layer(Structure(model))
        return Change(layer) if layer else next(iter(self.changes()), None)

    def changes(self) -> list[Change]:
        """How what forward read differs now. The graph holds only if this is empty."""
        return self.guards.changes()

    def read(self, sizes: Mapping[str, int], call: Any) -> Reading | None:
        """A call's inputs from Python, or `None` if its numbers lead forward another way."""
        results = self.tape.run(partial(_source, sizes, call))
        if len(results) < len(self.tape.entries):
            return None
        if any(type(results[i]) is not kind for i, kind in self.inputs.values()):
            return None
        numbers = {name: results[position] for name, (position, _) in self.inputs.items()}
        tensors = {name: holder.get(key) for name, (holder, key) in self.constants.items()}
        return Reading(results, numbers, tensors)

    def misleading(self, sizes: Mapping[str, int], call: Any) -> list[Change]:
        """The scheduled numbers that lead forward another way in this call."""
        failed = len(self.tape.run(partial(_source, sizes, call)))
        keys = self.tape.sources_of(failed) if failed < len(self.tape.entries) else []
        return [
            Change(key.key[0].label(key.key[1]) if key.source == "slot" else "an argument")
            for key in keys
            if isinstance(key, Reference)
        ]

    def begin(self, reading: Reading, call: Any) -> Callable[[Sequence[Any]], None]:
        """Start a call. Gives the function that ends it, given the graph's flat outputs."""
        packs = [*filter(None, [self.written]), *(hook.arguments for hook in self.hooks)]
        given = (r for pack in packs for r in pack.references if r.source in ("slot", "argument"))
        found = {reference: _fetch(reference, call) for reference in given}

        def finish(flat: Sequence[Any]) -> None:
            outputs = [flat[place] for place in self.places]
            results = self.tape.with_counts(reading.results, outputs)

            def resolve(reference: Reference) -> Any:
                source, key = reference
                if source in ("output", "number"):
                    return (outputs if source == "output" else results)[key]
                if source == "made":
                    return found.setdefault(reference, [] if key.kind.is_sequence else {})
                return key if source == "object" else found[reference]

            values, done = self.written.build(resolve) if self.written else (), 0
            for write, (made, contents) in zip(self.writes, values, strict=True):
                self._run_hooks(self.hooks[done : write.hooks], resolve, outputs)
                write.apply(contents, made, call)
                done = write.hooks
            self._run_hooks(self.hooks[done:], resolve, outputs)

        return finish

    def renew_buffers(self) -> None:
        """The graph updates in place what forward assigns anew, and the user may hold the old."""
        for holder, key in self.renewed:
            holder.put(key, holder.get(key).clone())

    def _run_hooks(
        self, hooks: Sequence[HookCall], resolve: Callable[[Reference], Any], outputs: Sequence[Any]
    ) -> None:
        if not hooks:
            return
        onlooking = Onlooking(self.watched, outputs, may_draw=not self.draws)
        for hook in hooks:
            hook.run(resolve, outputs, onlooking)


def _source(sizes: Mapping[str, int], call: Any, key: Any) -> Any:
    if isinstance(key, Counted):
        return key.example
    return _fetch(key, call) if isinstance(key, Reference) else key(sizes)


def _fetch(reference: Reference, call: Any) -> Any:
    if reference.source == "argument":
        return part_at(call, reference.key)
    holder, key = reference.key
    return holder.get(key)
