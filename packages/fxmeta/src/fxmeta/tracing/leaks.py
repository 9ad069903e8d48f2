"""Checks that no fake tensor outlives a trace, in a place that the watch didn't see."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fxmeta.errors import CaptureError
from fxmeta.graph import origin
from fxmeta.tracing.tracer import Tracer


class Leaks:
    """The fake tensors of one trace, and the `lru_cache`s that it added to."""

    def __init__(self) -> None:
        self._tensors: list[tuple[weakref.ref[Tensor], Any]] = []
        self._caches: Mapping[Any, int] = {}

    def note(self, tracer: Tracer) -> None:
        """Remember a trace's tensors, and make the tracer let go of them."""
        values = tracer.recorder.values.values()
        self._tensors = [(weakref.ref(value.example), value.node) for value in values]
        self._caches = tracer.watch.caches
        tracer.release()

    def clear_caches(self) -> None:
        """They may hold fakes."""
        for cache, misses in self._caches.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()

    def check(self) -> None:
        """Raise if a fake is still alive. The cheap remedies come first."""
        for remedy in (self.clear_caches, gc.collect, None):
            alive = [node for tensor, node in self._tensors if tensor() is not None]
            if not alive:
                return
            if remedy:
                remedy()
        raise CaptureError(
            f"The model keeps a tensor from {origin(max(alive))} where it can't be followed, as "
            "in a function that it makes in forward or an object written in C. What is there now "
            "has no values.\nTo go on, keep it in an attribute, a list or a dict."
        )
