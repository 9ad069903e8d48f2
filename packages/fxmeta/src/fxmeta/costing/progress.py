"""A progress bar that shows only on a terminal, and only when work takes a while."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0


# tqdm's own lock is a semaphore, which a rank that exits abruptly would leak.
_Bar.set_lock(threading.RLock())


def progress_bar(
    title: str, items: Iterable[Any] | None = None, shown: bool = True, total: int | None = None
) -> Any:
    """A `tqdm` bar. One with a `total` is of a few long tasks, so it shows before the first."""
    delay = 2 if total is None else 0
    return _Bar(items, title, total, disable=None if shown else True, delay=delay, leave=False)
