"""Reading a JSON file within limits, and writing a file without ever leaving a part of it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_VALUES = 1_000_000
MAX_JSON_DEPTH = 32
MAX_JSON_DIGITS = 100


def read_json(path: str | os.PathLike[str], noun: str) -> Any:
    """Read a JSON file that is meant to be a `noun`, in bounded time and memory.

    Raises:
        ValueError: If it is no JSON, or is too large or too deeply nested. It names the file.
    """
    name = os.fspath(path)
    with open(path, "rb") as file:
        content = file.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise ValueError(f"{name} is larger than a {noun} can be ({MAX_JSON_BYTES // 2**20} MiB)")
    # A value of two bytes in the file takes up to a hundred once it is parsed.
    if sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
        raise ValueError(f"{name} has more values than a {noun} can have ({MAX_JSON_VALUES:,})")
    too_deep = ValueError(f"{name} is not a {noun}: it has over {MAX_JSON_DEPTH} levels of nesting")
    try:
        data = json.loads(content, parse_int=_whole_number)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        is_begun = b"{" in content[:16]
        problem = "cut off or damaged" if is_begun else f"not a {noun}"
        raise ValueError(f"{name} is {problem}: it isn't valid JSON ({error})") from None
    level = [data]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [value for values in nested for value in values]):
            return data
    raise too_deep


def _whole_number(digits: str) -> int:
    if len(digits) > MAX_JSON_DIGITS:  # Reading one takes time by the square of its length.
        raise ValueError(f"a number has over {MAX_JSON_DIGITS} digits")
    return int(digits)


def write_atomically(path: str | os.PathLike[str], text: str, *, durable: bool = True) -> None:
    """Write a UTF-8 file so that readers see the old text or the new, never a part.

    Args:
        path: The file. A link is followed, and an existing file keeps its permissions.
        text: Its new content.
        durable: Wait for the disk, so that this also holds after a power cut.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        # A pipe or /dev/stdout must be written to, not replaced.
        Path(path).write_text(text, encoding="utf-8")
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
