"""Follows what one forward reads and writes among the Python objects that were there before it.

The watch starts from the model's modules, and from the globals and closures of the code that runs.
Each value that is read out of a known object becomes known too, and its contents are noted before
forward can change them. Objects that forward makes are never known, and need no watching.
"""

from __future__ import annotations

import io
import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from fxmeta.state import holders
from fxmeta.state.bytecode import (
    ANY,
    ATTRIBUTE_LOADS,
    Access,
    Accesses,
    Instruction,
    instruction_at,
)
from fxmeta.state.events import WRAPPED, Events, is_library
from fxmeta.state.holders import ATTRIBUTES, ENTRIES, ITEMS, KEYS, MISSING, Holder, is_atom
from fxmeta.state.ledger import Actor, Ledger
from fxmeta.state.numbers import is_scheduled
from fxmeta.state.objects import (
    CLOCKS,
    has_bytes,
    has_slots,
    hides_state,
    is_bounded,
    is_descriptor,
    is_ignored,
    is_random_source,
    python_classes,
)
from fxmeta.state.shadows import shadow_of

_running: ContextVar[Watch | None] = ContextVar("watch", default=None)


def running_watch() -> Watch | None:
    """The watch of the capture that the calling code is a part of, if any."""
    return _running.get()


class Watch(Ledger):
    """Fills a ledger from the events of running code.

    Args:
        place: Says which module is running.
        on_stream: Called with the name of a file or iterator before forward uses it.
        on_random: Called with a source of random numbers that forward has in hand.

    Attributes:
        instances: The objects whose attributes are reported, with their names.
        internals: For each of the model's modules, the attributes that other checks cover.
        caches: The functions under `lru_cache` that were met, with their misses then.
        doubts: The names of things that were used, and whose state can't be seen.
    """

    def __init__(
        self,
        place: Callable[[], Any],
        on_stream: Callable[[str, Any], None],
        on_random: Callable[[Holder], None] = lambda source: None,
    ) -> None:
        super().__init__(place)
        self.on_stream, self.on_random, self.events = on_stream, on_random, Events(self)
        self.instances: dict[int, tuple[Any, str]] = {}
        self.internals: dict[int, frozenset[str]] = {}
        self.caches: dict[Any, int] = {}
        self.doubts: list[str] = []
        self._whole: set[tuple[Holder, Actor]] = set()
        self._namespaces: dict[int, Holder] = {}
        self._functions: dict[CodeType, dict[int, tuple[Any, str]]] = defaultdict(dict)
        self._shadow: tuple[dict[str, Any], str, Any] | None = None

    @contextmanager
    def acting(self, actor: Actor) -> Iterator[None]:
        """Put what happens inside the block down to an actor."""
        before, self.actor = self.actor, actor
        actor.enter(self.generators)
        token = _running.set(self)
        try:
            with self.events.listening():
                yield
        finally:
            _running.reset(token)
            self._unshadow()
            self.actor, self.frame = before, None

    def undo(self) -> None:
        self.events.undo.close()
        super().undo()

    def on_call(self, code: CodeType) -> None:
        for function, name in list(self._functions.get(code, {}).values()):
            if function.__code__ is code:
                defaults = self.holder(holders.DEFAULTS, function, name)
                for key in defaults.before:
                    self.read(defaults, key)

    def on_instruction(self, frame: FrameType, instruction: Instruction) -> None:
        self._unshadow()
        self.frame, (opname, name, accesses) = frame, instruction
        if opname.endswith("GLOBAL"):
            scope = frame.f_globals
            space = self.holder(ATTRIBUTES, scope, scope.get("__name__", ""), is_shared=True)
            if opname != "LOAD_GLOBAL":
                self.store(space, name, is_sure=True)
            elif name in scope:
                self.read(space, name, accesses)
            elif name in ("print", "open"):
                self.on_stream(name, None)
            if opname == "LOAD_GLOBAL" and self.actor.is_traced:
                self._shadow_global(frame, name)
        elif opname.endswith("DEREF"):
            self._on_variable(frame.f_code, instruction)
        elif opname == "IMPORT_NAME":
            if (module := sys.modules.get(name)) is not None:
                self.use(module, name)
        elif type(name) is str:
            self._note(name, tuple(_unsure(accesses)))

    def on_get(self, instance: Any, name: str, frame: FrameType) -> None:
        if id(instance) not in self.instances or name in self.internals.get(id(instance), ()):
            return
        self.frame, code = frame, frame.f_code
        if name == "__dict__" and id(instance) in self.internals and is_library(code.co_filename):
            return
        x = instruction_at(code, frame.f_lasti)
        is_direct = x.opname in ATTRIBUTE_LOADS and x.argument == name
        self._attribute(instance, name, x.accesses if is_direct else ())

    def before_set(self, instance: Any, name: str, frame: FrameType) -> None:
        if id(instance) in self.instances:
            self.frame = frame
            for holder in self._own(instance):
                self.touch(holder, name)

    def on_set(self, instance: Any, name: str, frame: FrameType) -> None:
        if id(instance) in self.instances:
            for holder in self._own(instance):
                is_its_own = holder.kind.takes_any_name or name in holder.before
                if is_its_own and holder.get(name) is not MISSING:
                    self.store(holder, name, is_sure=True)

    def _on_variable(self, code: CodeType, instruction: Instruction) -> None:
        """A frame doesn't say which function it runs, so take every known one with its code."""
        opname, name, accesses = instruction
        cells = {}
        for function, _ in self._functions.get(code, {}).values():
            if name in (variables := function.__code__.co_freevars) and name in code.co_freevars:
                cell = function.__closure__[variables.index(name)]
                cells[id(cell)] = cell, f"{name} in {function.__name__}'s closure"
        if len(cells) > 1:
            accesses = tuple(_unsure(accesses))
        for cell, label in cells.values():
            holder = self.holder(holders.CELL, cell, label)
            if opname == "LOAD_DEREF":
                self.read(holder, "cell_contents", accesses)
            else:
                self.store(holder, "cell_contents", is_sure=len(cells) == 1)

    def _shadow_global(self, frame: FrameType, name: str) -> None:
        """Replace, for the one instruction, a function that would see through a stand-in."""
        value = frame.f_globals.get(name, MISSING)
        is_called = bool(frame.f_code.co_code[frame.f_lasti + 1] & 1)
        if (shadow := shadow_of(name, value, is_called, bool(self.schedule))) is not None:
            self._shadow = frame.f_globals, name, value
            frame.f_globals[name] = shadow

    def _unshadow(self) -> None:
        if self._shadow:
            ATTRIBUTES.put(*self._shadow)
            self._shadow = None

    def use(self, value: Any, name: str, accesses: Accesses = ()) -> None:
        kind = type(value)
        if kind is str and value.isidentifier():
            self._note(value)
        if is_atom(value) or is_scheduled(value) or issubclass(kind, Tensor):
            return
        if issubclass(kind, ModuleType | type):
            self._use_namespace(value, name, accesses)
        elif kind is FunctionType:
            self._use_function(value, name)
            if vars(value) or (accesses and accesses[0].verb.endswith("attribute")):
                self.open(self.holder(ATTRIBUTES, vars(value), name, is_shared=True))
        elif kind in (MethodType, BuiltinFunctionType) or hasattr(kind, "__func__"):
            self._use_method(value, name)
        elif not is_ignored(kind) or is_random_source(value):
            self._use_object(value, name, accesses)

    def _use_object(self, value: Any, name: str, accesses: Accesses) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._use_container(self.holder(ENTRIES, value, name), accesses)
        elif issubclass(kind, list | tuple | deque):
            self._use_container(self.holder(ITEMS, value, name), accesses)
        elif issubclass(kind, set):
            self.read(self.holder(holders.MEMBERS, value, name), "cell_contents")
        elif kind is ContextVar:
            self.read(self.holder(holders.VARIABLE, value, name), "cell_contents")
        elif issubclass(kind, weakref.ref):
            self.use(value(), f"{name}()")
        elif is_random_source(value):
            source = getattr(value, "bit_generator", value)
            self.touch(holder := self.holder(holders.GENERATOR, source, name), "cell_contents")
            self.on_random(holder)
            return
        elif issubclass(kind, io.IOBase) or hasattr(kind, "__next__"):
            self.on_stream(name, value)
            return
        elif hasattr(kind, "cache_info"):
            self.caches.setdefault(value, value.cache_info().misses)
            self.use(value.__wrapped__, name)
            return
        elif has_bytes(value):
            self.read(self.holder(holders.BUFFER, value, name), "cell_contents")
        elif not self.meet(value, name) and not self._own(value):
            self.doubts += [name] if hides_state(value) else []
        if kind.__module__ not in ("builtins", "collections") and not self.meet(value, name):
            self._use_fields(value, accesses)

    def _use_fields(self, value: Any, accesses: Accesses) -> None:
        """An object whose class is written in C, so that its reads show only in the bytecode."""
        verb, key = accesses[0] if accesses else (None, None)
        for holder in self._own(value):
            if verb == "set attribute":
                self.store(holder, key, is_sure=holder.kind.takes_any_name)
            elif verb == "attribute" and key in holder.before:
                self.read(holder, key, accesses[1:])
            else:
                self._read_whole(holder)

    def _use_container(self, holder: Holder, accesses: Accesses) -> None:
        owner, is_dict = holder.owner, isinstance(holder.owner, dict)
        verb, key = accesses[0] if accesses else (None, None)
        lookups = ("__getitem__", "__getattr__", "__missing__", "get", "append", "update")
        if any(type(getattr(type(owner), name, None)) is FunctionType for name in lookups):
            verb = None  # A subclass may do anything in these.
        if (verb, key) == ("call", "clear"):
            self.touch(holder, ANY)
            if self.actor.is_traced:
                holder.is_cleared = True
                self.recent[holder].add(KEYS)
        elif is_dict and verb == "set item":
            self.store(holder, key, is_sure=key is not ANY)
        elif is_dict and (verb, key) == ("attribute", "update"):
            self.store(holder, ANY, is_sure=False)
        elif is_dict and verb in ("item", "get") and key is not ANY and key in owner:
            self.read(holder, key, accesses[1:])
        elif is_dict and verb == "get":
            self.read(holder, key)
        elif is_dict and verb == "contains":
            self.read_keys(holder)
        elif verb == "attribute" and key in ("append", "extend") and not is_bounded(owner):
            self.touch(holder, ANY)
        elif verb == "item" and (is_dict or key is not ANY):
            self._read_whole(holder, tuple(_unsure(accesses[1:])))
        else:
            self._read_whole(holder)

    def _read_whole(self, holder: Holder, accesses: Accesses = ()) -> None:
        self.read_keys(holder)
        if (holder, self.actor) not in self._whole:
            self._whole |= set() if accesses else {(holder, self.actor)}
            for key in holder.before:
                self.read(holder, key, accesses)

    def _use_method(self, method: Any, name: str) -> None:
        owner = getattr(method, "__self__", None)
        if isinstance(owner, ModuleType):
            self.doubts += [name] if owner.__name__ in CLOCKS else []
        else:
            self.use(owner, name, (Access("attribute", getattr(method, "__name__", "")),))
            self.use(getattr(method, "__func__", None), name)

    def _use_function(self, function: Any, name: str) -> None:
        code = function.__code__
        if id(function) in self._functions[code]:
            return
        for nested in _nested(code):
            self._functions[nested][id(function)] = function, name
        if is_library(code.co_filename):  # A decorator, whose variables won't be reported.
            self.doubts += [name] if function.__module__ in CLOCKS else []
            for cell in function.__closure__ or ():
                if callable(inner := holders.CELL.get(cell, "cell_contents")):
                    self.use(inner, name)

    def lend_to_class(self, cls: type, name: str, member: Any) -> None:
        """Give a class a member until `undo`."""
        holder = self.holder(holders.CLASS_ATTRIBUTES, cls, cls.__name__, is_shared=True)
        self.lend(holder, name, member)

    def knows(self, value: Any) -> bool:
        """Whether an object was there before forward, and has been met."""
        return id(value) in self.instances or (id(value), False) in self.holders

    def meet(self, instance: Any, name: str) -> bool:
        """Know an object. Says whether reads of its attributes are reported."""
        if id(instance) not in self.instances:
            self.instances[id(instance)] = instance, name
            self._own(instance)
            self._open_class(type(instance))
        return self.events.wrap(type(instance))

    def _own(self, instance: Any) -> list[Holder]:
        name, found = self.instances[id(instance)][1], []
        kind: Any = type(instance)
        if issubclass(kind, threading.local):
            return [self.holder(holders.THREAD_ATTRIBUTES, instance, name)]
        with suppress(AttributeError):
            own = object.__getattribute__(instance, "__dict__")
            found.append(self.holder(ATTRIBUTES, own, name))
        if has_slots(kind):
            found.append(self.holder(holders.SLOTS, instance, name))
        return found

    def _attribute(self, instance: Any, name: str, accesses: Accesses) -> None:
        own = self._own(instance)
        if name == "__dict__" and own:
            self._use_container(own[0], accesses)
        elif name in ("__reduce_ex__", "__getstate__"):
            for holder in own:
                self._read_whole(holder)
        elif name not in WRAPPED:
            for holder in own:
                if holder.kind.takes_any_name or name in holder.before:
                    self.read(holder, name, accesses)
                    if holder.get(name) is not MISSING:
                        return
            if not self._class_attribute(type(instance), name, accesses):
                self._read_alias(instance, name, own)

    def _read_alias(self, instance: Any, name: str, own: list[Holder]) -> None:
        """A class's own `__getattribute__` may read another name, where no wrapper sees it."""
        spaces = (self._namespaces[id(cls)] for cls in python_classes(type(instance)))
        getters = (space.before.get("__getattribute__") for space in spaces)
        if any(type(x) is FunctionType and not is_library(x.__code__.co_filename) for x in getters):
            with suppress(AttributeError):
                value = getattr(instance, name)
                for holder in own:
                    for key in [k for k, v in holder.before.items() if v is value]:
                        self.read(holder, key)

    def _class_attribute(self, cls: type, name: str, accesses: Accesses) -> bool:
        for base in python_classes(cls):
            self.read(self._namespaces[id(base)], name, accesses)
            if name in vars(base):
                return True
        return False

    def _open_class(self, cls: type) -> None:
        for base in python_classes(cls):
            if id(base) not in self._namespaces:
                holder = self.holder(holders.CLASS_ATTRIBUTES, base, base.__name__, is_shared=True)
                self.open(holder)
                self.read(holder, "__call__")  # Python finds it without `__getattribute__`.
                for key, member in holder.before.items():
                    for field in ("__func__", "fget", "func") if is_descriptor(member) else ():
                        member = getattr(member, field, member)
                    if type(member) is FunctionType and key not in WRAPPED:
                        self._use_function(member, holder.label(key))

    def _use_namespace(self, value: Any, name: str, accesses: Accesses) -> None:
        verb, key = accesses[0] if accesses else (None, None)
        if isinstance(value, type):
            if value.__module__ in CLOCKS:
                self.doubts.append(name)
            if is_ignored(value) or not python_classes(value):
                return
            self._open_class(value)
            holder = self._namespaces[id(value)]
            if verb in ("attribute", "call"):
                self._class_attribute(value, str(key), accesses[1:])
        elif value is sys:
            return
        else:
            holder = self.holder(ATTRIBUTES, vars(value), value.__name__, is_shared=True)
            if verb not in ("attribute", "call", "set attribute"):
                self.open(holder)
            elif verb != "set attribute" and key in holder.before:  # Else it is imported lazily.
                self.read(holder, key, accesses[1:])
                if value is os and key == "getenv":
                    self.use(os.environ, "os.environ")
        if verb == "set attribute":
            self.store(holder, key, is_sure=True)

    def open(self, holder: Holder) -> None:
        """A namespace that forward has in hand: any name that its code mentions counts as read."""
        if id(holder.owner) not in self._namespaces:
            self._namespaces[id(holder.owner)] = holder
            names = self.actor.names
            for name in [name for name in holder.before if name in names]:
                for accesses in list(names[name]):
                    self.read(holder, name, accesses)

    def _note(self, name: str, accesses: Accesses = ()) -> None:
        noted = self.actor.names[name]
        if accesses not in noted and not name.startswith("__"):
            noted.add(accesses)
            for holder in [h for h in self._namespaces.values() if name in h.before]:
                self.read(holder, name, accesses)


def _unsure(accesses: Accesses) -> Iterator[Access]:
    """The accesses as they apply to a value that may not be the one that forward has."""
    for verb, key in accesses:
        if verb in ("call", "set attribute"):
            return
        yield Access(verb, ANY if verb == "set item" else key)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts if code.co_freevars else ():
        if isinstance(constant, CodeType):
            yield from _nested(constant)
