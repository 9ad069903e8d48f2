"""Keeps Python's cycle collector from taking a large share of planning time."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

THRESHOLDS = (100_000, 100, 1000)


@contextmanager
def rare_full_collections() -> Iterator[None]:
    """Graphs are many long-lived objects, which each full collection would walk again."""
    before = gc.get_threshold()
    gc.set_threshold(
        *(max(old, new) if old else 0 for old, new in zip(before, THRESHOLDS, strict=True))
    )
    try:
        yield
    finally:
        gc.set_threshold(*before)
