"""Reports the globals, closure variables and attributes that running code loads and stores.

A trace function sees the instructions of all code but the libraries' below. Attributes are seen by
wrapping `__getattribute__` and `__setattr__`, which is exact even for `getattr(x, name)`.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Protocol

from fxmeta.state.bytecode import ATTRIBUTE_LOADS, Instruction, instruction_at
from fxmeta.state.holders import CLASS_ATTRIBUTES

LIBRARIES = (
    "torch", "sympy", "mpmath", "numpy", "fxmeta", "ckptsolve", "shardsolve", "shardruntime",
)  # fmt: skip
WRAPPED = ("__getattribute__", "__setattr__")


class Listener(Protocol):
    """What is told of the events."""

    def on_call(self, code: CodeType) -> None: ...

    def on_instruction(self, frame: FrameType, instruction: Instruction) -> None: ...

    def on_get(self, instance: Any, name: str, frame: FrameType) -> None: ...

    def before_set(self, instance: Any, name: str, frame: FrameType) -> None: ...

    def on_set(self, instance: Any, name: str, frame: FrameType) -> None: ...


@lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    """Whether a file's globals and closures hold no setting of a model."""
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in LIBRARIES)
    if filename.startswith(("<frozen", *(f"{p}{os.sep}" for paths in packages for p in paths))):
        return True
    return filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename


class Events:
    """The events of one thread, while it is `listening`."""

    INSTRUCTIONS = frozenset((
        "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF",
        *ATTRIBUTE_LOADS, "STORE_ATTR", "DELETE_ATTR", "LOAD_CONST", "IMPORT_NAME", "IMPORT_FROM",
    ))  # fmt: skip

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.thread: int | None = None
        self.wrapped: dict[type, bool] = {}
        self.undo = ExitStack()
        self.was_cut = False  # By a debugger, or an error of the listener's that was caught.

    @contextmanager
    def listening(self, is_on: bool = True) -> Iterator[None]:
        """Report events inside the block, or with `is_on` false don't."""
        before = self.thread, sys.gettrace()
        self.thread = threading.get_ident() if is_on else None
        # Python 3.12 reports instructions only if a frame asked for them before `settrace`.
        sys._getframe().f_trace_opcodes = is_on
        sys.settrace(self._on_call if is_on else None)
        try:
            yield
            self.was_cut |= is_on and sys.gettrace() != self._on_call
        finally:
            self.thread = before[0]
            sys.settrace(before[1])

    def wrap(self, cls: type) -> bool:
        """Report the attributes of a class's instances until `undo` closes, if it is Python's."""
        if cls not in self.wrapped:
            try:
                for name, method in zip(WRAPPED, self._wrappers(cls), strict=True):
                    before = CLASS_ATTRIBUTES.get(cls, name)
                    CLASS_ATTRIBUTES.put(cls, name, method)
                    self.undo.callback(CLASS_ATTRIBUTES.put, cls, name, before)
                self.wrapped[cls] = True
            except TypeError:
                self.wrapped[cls] = False
        return self.wrapped[cls]

    def _wrappers(self, cls: Any) -> tuple[Any, Any]:
        get, put = cls.__getattribute__, cls.__setattr__

        def getattribute(instance: Any, name: str) -> Any:
            if type(instance) is cls and self.thread == threading.get_ident():
                self._tell(self.listener.on_get, instance, name, sys._getframe(1))
            return get(instance, name)

        def setattribute(instance: Any, name: str, value: Any) -> None:
            is_told = type(instance) is cls and self.thread == threading.get_ident()
            if is_told:
                self._tell(self.listener.before_set, instance, name, sys._getframe(1))
            put(instance, name, value)
            if is_told:
                self._tell(self.listener.on_set, instance, name, sys._getframe(1))

        return getattribute, setattribute

    def _tell(self, method: Any, *arguments: Any) -> None:
        thread, self.thread = self.thread, None
        try:
            method(*arguments)
        finally:
            self.thread = thread

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self.thread is None:
            return None
        if frame.f_code.co_name == "_find_and_load":  # What an import does is not forward's doing.
            self.thread = None
            return self._on_import
        if is_library(frame.f_code.co_filename):
            return None
        self._tell(self.listener.on_call, frame.f_code)
        frame.f_trace = self._on_instruction
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return self._on_instruction

    def _on_import(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self.thread = threading.get_ident()
        return self._on_import

    def _on_instruction(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode" and self.thread is not None:
            instruction = instruction_at(frame.f_code, frame.f_lasti)
            if instruction.opname in self.INSTRUCTIONS:
                self._tell(self.listener.on_instruction, frame, instruction)
        return self._on_instruction
