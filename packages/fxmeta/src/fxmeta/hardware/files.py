"""Writing a file without ever leaving a part of it."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path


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
