"""A small JSON cache on disk, shared by every process of a user.

Each entry is a file of its own, replaced whole, so processes need no lock. An entry that can't
be read or written is a miss: the cache only ever saves time.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any


def cache_dir() -> Path:
    """The cache's folder: `$FXMETA_CACHE`, or `fxmeta` in the user's cache folder."""
    if chosen := os.environ.get("FXMETA_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fxmeta")


def load(namespace: str, key: str) -> Any:
    """What was stored under `key`, as JSON gives it back (tuples are lists), or `None`."""
    try:
        entry = json.loads(_entry_path(namespace, key).read_bytes())
        return entry["data"] if entry["check"] == _digest(json.dumps(entry["data"])) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def store(namespace: str, key: str, data: Any) -> None:
    """Keep plain `data` under `key`, which must hold everything that the data depends on."""
    path = _entry_path(namespace, key)
    text = json.dumps({"check": _digest(json.dumps(data)), "data": data})
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text, durable=False)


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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _entry_path(namespace: str, key: str) -> Path:
    return cache_dir() / namespace / f"{_digest(key)}.json"
