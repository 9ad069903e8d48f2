"""Decides which forward hooks go into the graph, and which run after it on real tensors.

The first trace tries every hook. One that changes what the model computes, or shares state with
forward, is a part of forward. The others only look: the next trace packs their arguments.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.errors import CaptureError
from fxmeta.graph import autocast_state, node_meta
from fxmeta.state import (
    ANY,
    ENTRIES,
    KEYS,
    MISSING,
    Actor,
    Holder,
    HookCall,
    StateSlot,
    are_identical,
    code_of,
    mentions,
    replaces,
    source_of,
)
from fxmeta.tracing.journal import Journal

# A module's path, and the id of one of its hooks.
HookKey = tuple[str, int]
# In the refusals that running after the graph would not avoid.
ABOUT_GRADIENTS = ("backward hook", "retain_grad")


class Onlooker(NamedTuple):
    """What the trial of a hook that only looks has shown.

    Attributes:
        switches: The flags and `None`s that it read. With other values it may do more than look.
        obstacle: What stopped it, if anything.
    """

    switches: dict[StateSlot, bool | None]
    obstacle: str


Deferred = Mapping[HookKey, Onlooker]


@dataclass
class _HookTrial:
    """All calls of one hook of one module.

    Attributes:
        acts: It changes the model's tensors, draws, or computes with weights.
        obstacle: Why it was stopped, as when it reads a value, prints or fails.
    """

    actor: Actor = field(default_factory=Actor)
    written: set[StateSlot] = field(default_factory=set)
    acts: bool = False
    obstacle: str = ""


class HookRecorder:
    """Stands between the modules of one trace and their hooks.

    Args:
        journal: Orders forward's writes with the hooks' calls.
        deferred: The hooks that only look, or `None` to try them all.

    Attributes:
        calls: The calls of those hooks, in order.
    """

    def __init__(self, journal: Journal, deferred: Deferred | None) -> None:
        self.journal, escapes = journal, journal.escapes
        self.escapes, self.sandbox, self.tracer = escapes, escapes.sandbox, escapes.tracer
        self.deferred = deferred
        self.calls: list[HookCall] = []
        self._shown: list[dict[int, Tensor]] = []
        self._versions: list[dict[fx.Node, int]] = []
        self._trials: dict[HookKey, _HookTrial] = defaultdict(_HookTrial)

    def lend(self) -> None:
        """Wrap the hooks that are there. Any that forward adds are a part of it."""
        watch, everywhere = self.tracer.watch, _torch.global_hooks()
        for name, is_pre in zip(_torch.FORWARD_HOOK_TABLES, (True, False), strict=True):
            table = _torch.global_hook_table(name)
            shared = watch.holder(ENTRIES, table, "the global hooks", is_guarded=False)
            own = [self.sandbox.table(module, name) for module in self.sandbox.modules]
            for holder in (shared, *own):
                for key, hook in holder.before.items():
                    if holder is not shared or key in everywhere:
                        watch.lend(holder, key, wrapper := partial(self._call, key, hook, is_pre))
                        self.escapes.stand_ins[id(wrapper)] = hook

    def finish(self, assigned: Sequence[Tensor]) -> None:
        """Note the tensors that change after each call: in place, or as these buffers do."""
        tracer, updated = self.tracer, {}
        for node, value in tracer.roots.items():
            writes = value.writes or -any(value.example is old for old in assigned)
            if writes and node.op == "get_attr":
                slot = self.sandbox.weights.get(id(value.example))
                updated[node] = (
                    writes,
                    slot or self.escapes.source_of(tracer.attributes[str(node.target)]),
                )
        for call, shown, then in zip(self.calls, self._shown, self._versions, strict=True):
            last = {first: self.escapes.output(tensor) for first, tensor in shown.items()}
            call.overwritten.update((a, b) for a, b in last.items() if a != b)
            call.ahead += [s for node, (n, s) in updated.items() if s and then.get(node, 0) != n]

    def _call(self, key: int, hook: Any, is_pre: bool, module: nn.Module, *arguments: Any) -> Any:
        path = self.sandbox.modules.get(module)
        if path is None or self.tracer.spy or self.tracer.in_hook_trial:
            return self._run(hook, module, arguments)
        if self.deferred is None:
            return self._try(self._trials[path, key], hook, is_pre, module, arguments)
        if (path, key) not in self.deferred:
            return self._run(hook, module, arguments)
        shown: dict[int, Tensor] = {}
        self._shown.append(shown)
        self._versions.append({node: x.writes for node, x in self.tracer.roots.items() if x.writes})
        with self.tracer.paused():
            self.journal.cut(len(self.calls))
        kind = self.tracer.device.type
        modes = torch.is_grad_enabled(), kind, autocast_state(kind)
        try:
            packed = self.escapes.pack(_mentioned(hook, arguments), shown)
        except Exception as error:
            at = self.tracer.place(), source_of(hook)
            self.tracer.refuse(f"gives its hook what can't be copied ({error})", at=at)
        obstacle = self.deferred[path, key].obstacle
        self.calls.append(HookCall(hook, module, path, packed, is_pre, modes, obstacle))
        return None

    def _run(self, hook: Any, module: nn.Module, arguments: tuple[Any, ...]) -> Any:
        with self.tracer.watch.events.listening(False):
            path = self.sandbox.modules.get(module) or "the model"
            self.tracer.watch.use(hook, f"the hook of {path}")
        return hook(module, *arguments)

    def _try(
        self, trial: _HookTrial, hook: Any, is_pre: bool, module: nn.Module, arguments: Any
    ) -> Any:
        tracer, watch, recorder = self.tracer, self.tracer.watch, self.tracer.recorder
        actor = Actor()
        last, writes = next(iter(reversed(recorder.graph.nodes))), recorder.write_count
        given, refusal, result = pytree.tree_leaves(arguments), tracer.refusal, None
        tables = [self.sandbox.table(module, name) for name in _torch.FORWARD_HOOK_TABLES]
        tables += [self.sandbox.table(module, _torch.BUFFERS)]
        actor.enter(tables)
        tracer.refusal, tracer.in_hook_trial = None, True
        try:
            with warnings.catch_warnings(action="ignore"), watch.acting(actor):
                result = self._run(hook, module, arguments)
        except Exception as error:
            trial.obstacle = f"raises {type(error).__name__} on tensors without values"
        finally:
            stopped, tracer.refusal, tracer.in_hook_trial = tracer.refusal, refusal, False
        if stopped and any(words in stopped for words in ABOUT_GRADIENTS):
            raise CaptureError(stopped)
        with tracer.paused():
            new, changes = recorder.nodes_after(last), actor.changes()
            trial.obstacle = tracer.problem if stopped else trial.obstacle
            trial.acts |= (
                replaces(result, arguments, is_pre)
                or recorder.write_count != writes
                or not are_identical(given, pytree.tree_leaves(arguments))
                or any(holder in tables for holder, _ in changes)
                or any(node_meta(node).get("random") for node in new)
                or any(tracer.is_weight(source) for n in new for source in n.all_input_nodes)
            )
        trial.written |= changes.keys() | actor.stored
        trial.actor.touched |= actor.touched
        trial.actor.originals |= actor.originals
        trial.actor.reads |= actor.reads
        return result

    def decide(self) -> Deferred:
        """After a trace: the hooks that only look. What the others read, forward has read."""
        if self.deferred is not None:
            return self.deferred
        forward, waiting = self.tracer.watch.forward, dict(self._trials)
        while True:
            touched = _Touched(forward.touched)
            joining = [
                key
                for key, trial in waiting.items()
                if not trial.obstacle and (trial.acts or _shares_state(trial, touched))
            ]
            if not joining:
                break
            for actor in (waiting.pop(key).actor for key in joining):
                forward.touched |= actor.touched
                forward.originals |= actor.originals
                forward.reads |= actor.reads
        return {key: Onlooker(_switches(x.actor), x.obstacle) for key, x in waiting.items()}


def _switches(actor: Actor) -> dict[StateSlot, bool | None]:
    found = {(holder, key): holder.before.get(key, MISSING) for holder, key in actor.originals}
    return {slot: value for slot, value in found.items() if value is None or type(value) is bool}


class _Touched:
    """Slots, where a whole container stands for each of its slots."""

    def __init__(self, slots: set[StateSlot]) -> None:
        self.slots, self.holders = slots, {holder for holder, _ in slots}

    def __contains__(self, slot: StateSlot) -> bool:
        if slot[1] is KEYS or slot[1] is ANY:
            return slot[0] in self.holders
        return slot in self.slots or (slot[0], ANY) in self.slots


def _shares_state(trial: _HookTrial, forward: _Touched) -> bool:
    """Whether both use a slot that one of them writes."""
    read = (slot for slot in trial.actor.reads if slot in forward)
    return any(slot in forward for slot in trial.written) or any(
        slot not in trial.actor.originals or _has_changed(*slot) for slot in read
    )


def _has_changed(holder: Holder, key: Any) -> bool:
    return bool(holder.changes()) if key is KEYS else not holder.is_original(key, holder.get(key))


def _mentioned(hook: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook's arguments, less those that it never names, which needn't be kept for it."""
    code, skipped = code_of(hook)
    names = code.co_varnames[skipped + 1 : code.co_argcount] if code else ()
    unused = {i for i, name in enumerate(names) if code and not mentions(code, name)}
    return tuple(None if i in unused else value for i, value in enumerate(arguments))
