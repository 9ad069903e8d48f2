"""What a function does next with a value that it has just loaded.

`self.log.append(x)` loads a list and never looks inside it, and `self.weights["main"]` reads one
key. Both show in the instructions after the load. Anything that isn't recognised ends the steps,
and what they have reached by then counts as read whole.
"""

from __future__ import annotations

import bisect
import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

ANY: Any = type("AnyKey", (), {})()
"""A key that only the running code knows."""

ENDINGS = ("RAISE", "RETURN", "YIELD")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
PLAIN_LOADS = (*CONSTANT_LOADS, "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
CALLS = ("PRECALL", "CALL")


class Access(NamedTuple):
    """One step from a value to a part of it. `call` is a method call with no arguments."""

    verb: Literal["attribute", "set attribute", "call", "item", "get", "set item", "contains"]
    key: Any


Accesses = tuple[Access, ...]


class Instruction(NamedTuple):
    """An instruction, and how the value that it loads is used."""

    opname: str
    argument: Any
    accesses: Accesses


def instruction_at(code: CodeType, offset: int) -> Instruction:
    """The instruction that a frame's `f_lasti` points into."""
    offsets, instructions = _decoded(code)
    return instructions[bisect.bisect_right(offsets, offset) - 1]


@lru_cache(maxsize=4096)
def _decoded(code: CodeType) -> tuple[list[int], list[Instruction]]:
    offsets, found, start = [], [], None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            offsets.append(start)
            found.append(instruction)
            start = None
    followed = (*ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_DEREF")
    return offsets, [
        Instruction(x.opname, x.argval, _accesses(found, i + 1) if x.opname in followed else ())
        for i, x in enumerate(found)
    ]


def _accesses(code: Sequence[dis.Instruction], start: int) -> Accesses:
    first, ahead = code[start], [x.opname for x in code[start + 1 : start + 4]]
    if first.opname in ATTRIBUTE_LOADS[:2]:
        if ahead[0] in CALLS and code[start + 1].arg == 0:
            return (Access("call", first.argval),)
        if first.argval == "get" and ahead[0] in CONSTANT_LOADS:
            has_default = ahead[1] in PLAIN_LOADS
            call = code[start + 2 + has_default]
            if call.opname in CALLS and call.arg == 1 + has_default:
                return (Access("get", code[start + 1].argval),)
        return Access("attribute", first.argval), *_accesses(code, start + 1)
    if first.opname == "STORE_ATTR":
        return (Access("set attribute", first.argval),)
    if first.opname == "CONTAINS_OP":
        return (Access("contains", ANY),)
    return _subscript(code, start) if first.opname.startswith(PLAIN_LOADS) else ()


def _subscript(code: Sequence[dis.Instruction], start: int) -> Accesses:
    """Follow the stack past the key, to the instruction that takes the value."""
    above = 0
    for index in range(start, len(code)):
        x = code[index]
        if above == 1:
            is_constant = index == start + 1 and code[start].opname in CONSTANT_LOADS
            key = code[start].argval if is_constant else ANY
            if x.opname == "BINARY_SUBSCR" or (x.opname, x.argrepr) == ("BINARY_OP", "[]"):
                return Access("item", key), *_accesses(code, index + 1)
            if x.opname == "STORE_SUBSCR":
                return (Access("set item", key),)
        if x.opcode in dis.hasjrel or x.opname.startswith(("COPY", "SWAP", "RETURN", "STORE")):
            break
        above += dis.stack_effect(x.opcode, x.arg)
        if above <= 0:
            break
    return ()


def mentions(code: CodeType, variable: str) -> bool:
    """Whether the code can get at one of its arguments."""
    if variable in code.co_cellvars or {"locals", "vars", "_getframe"} & {*code.co_names}:
        return True
    loads = (x.argval for x in dis.get_instructions(code) if "FAST" in x.opname)
    return any(variable in (name if isinstance(name, tuple) else (name,)) for name in loads)


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that code names, also in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def is_about_to_raise(frame: FrameType | None) -> bool:
    """Whether a frame goes on to a `raise` without any jump, as while it words the message."""
    for instruction in dis.get_instructions(frame.f_code) if frame else ():
        is_last = instruction.opcode in dis.hasjrel or instruction.opname.startswith(ENDINGS)
        if frame and instruction.offset > frame.f_lasti and is_last:
            return instruction.opname == "RAISE_VARARGS"
    return False
