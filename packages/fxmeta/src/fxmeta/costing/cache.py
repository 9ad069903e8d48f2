"""A small JSON cache on disk, shared by every process of a user.

Each entry is a file of its own, replaced whole, so processes need no lock. An entry that can't
be read or written is a miss: the cache only ever saves time. So is one beyond `read_json`'s limits.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fxmeta.hardware import read_json, write_atomically


def cache_dir() -> Path:
    """The cache's folder: `$FXMETA_CACHE`, or `fxmeta` in the user's cache folder."""
    if chosen := os.environ.get("FXMETA_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fxmeta")


def load_cached(namespace: str, key: str) -> Any:
    """What was stored under `key`, as JSON gives it back (tuples are lists), or `None`."""
    try:
        entry = read_json(_entry_path(namespace, key), "cache entry")
        return entry["data"] if entry["check"] == _digest(json.dumps(entry["data"])) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def store_cached(namespace: str, key: str, data: Any) -> None:
    """Keep plain `data` under `key`, which must hold everything that the data depends on."""
    path = _entry_path(namespace, key)
    text = json.dumps({"check": _digest(json.dumps(data)), "data": data})
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text, durable=False)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _entry_path(namespace: str, key: str) -> Path:
    return cache_dir() / namespace / f"{_digest(key)}.json"
