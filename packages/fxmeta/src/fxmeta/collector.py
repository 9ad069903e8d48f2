"""Keeps Python's cycle collector from taking a large share of planning time."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 1000


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Graphs are many long-lived objects, which each full collection would walk again."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], max(before[2], RARELY))
    try:
        yield
    finally:
        gc.set_threshold(*before)
