"""Move storages off a device and back, beside the computation."""

from __future__ import annotations

import abc
import collections
import ctypes
import math
import mmap
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from fxmeta.costing import spare_bytes

_PROBE_BYTES = {"cpu": 2**24, "cuda": 2**26}
PROBE_TRIPS = 4
_PAGE_BYTES = 4096


class Copy(Protocol):
    """A copy that a link has started."""

    def wait(self) -> None:
        """Make what the caller does next come after the copy. Raises if the copy failed."""

    def abandon(self) -> None:
        """Make it safe to drop the device storage. Never blocks: a finalizer may call it."""

    def leave(self) -> None:
        """The same, and the copy still happens."""


class OffloadLink(abc.ABC):
    """A place to keep a device's storages, with queues of copies to and from it.

    The place is one range of addresses, handed out first-fit. Copies out run in the order asked,
    and after any copy back that has been waited for or abandoned. So a range can be given out again
    while a copy for its last owner is still queued.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.extents = _Extents()
        self._bandwidth = 0.0
        self._probed_bytes: float = 0

    def send(self, storage: torch.UntypedStorage) -> OffloadHandle:
        """Start copying a storage out. It may be read meanwhile, but not written or resized."""
        if storage.device != self.device:
            raise ValueError(f"this link serves {self.device}, not {storage.device}")
        return OffloadHandle(self, storage)

    @property
    def reserved_bytes(self) -> int:
        """How much file or pinned memory the link has taken. Later steps reuse it."""
        return self.extents.high_water

    @abc.abstractmethod
    def reserve(self, size: int) -> None:
        """See to it now that this many bytes can be sent, or raise."""

    @property
    def bandwidth(self) -> float:
        """Bytes per second. It is measured on first use, and again if there is far more room."""
        if (size := self._probe_bytes()) > 2 * self._probed_bytes:
            self._bandwidth, self._probed_bytes = self._measure(size, lambda: None), size
        return self._bandwidth

    @bandwidth.setter
    def bandwidth(self, rate: float) -> None:
        self._bandwidth, self._probed_bytes = rate, math.inf

    def shared_bandwidth(self, meet: Callable[[], object]) -> float:
        """The rate while other processes copy too. Each calls `meet` before each of its trips."""
        return self._measure(self._probe_bytes(), meet)

    def _probe_bytes(self) -> int:
        return max(1, min(_PROBE_BYTES[self.device.type], spare_bytes(self.device) // 2))

    def _measure(self, size: int, meet: Callable[[], object]) -> float:
        """The median of three round trips."""
        seconds = []
        for _ in range(PROBE_TRIPS):
            storage = torch.ones(size, dtype=torch.uint8, device=self.device).untyped_storage()
            self.synchronize()
            meet()
            start = time.perf_counter()
            handle = self.send(storage)
            del storage
            handle.release()
            handle.wait()
            self.synchronize()
            seconds.append(time.perf_counter() - start)
            handle.discard()
        # The first trip also pays for making room on the far side.
        return 2 * size / statistics.median(seconds[1:])

    def mapped(self, offset: int, size: int, owner: object) -> torch.UntypedStorage:
        """A CPU storage that is some of the place's own bytes. It keeps their `owner` alive."""
        window: Any = (ctypes.c_char * size).from_buffer(self._memory(offset + size), offset)
        window.owner = owner
        return torch.frombuffer(window, dtype=torch.uint8).untyped_storage()

    def unload(self) -> None:  # noqa: B027
        """Free whatever reading such storages has brought to the device."""

    @abc.abstractmethod
    def _memory(self, size: int) -> mmap.mmap:
        """At least this much of the place, as the host's memory."""

    @abc.abstractmethod
    def allocate(self, size: int) -> torch.UntypedStorage:
        """A storage on the device."""

    @abc.abstractmethod
    def copy(self, storage: torch.UntypedStorage, offset: int, *, outward: bool) -> Copy:
        """Start a copy, which comes after the computation so far."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Block until every copy that has been waited for is really over."""


class OffloadHandle:
    """A storage on its way out and back: `release`, `prefetch`, then `wait`.

    Each call may be repeated or left out. Dropping the handle discards it.
    """

    _offset: int | None = None
    _copy: Copy | None = None

    def __init__(self, link: OffloadLink, storage: torch.UntypedStorage) -> None:
        self.nbytes = storage.nbytes()
        self._link = link
        self._process = os.getpid()
        self._storage: torch.UntypedStorage | None = storage
        self._sending = True
        self._offset = link.extents.take(self.nbytes)
        self._copy = link.copy(storage, self._offset, outward=True)

    def release(self) -> None:
        """Wait for the copy out, then let go of the storage.

        Raises:
            OSError: If the copy failed. Nothing is lost: `wait` still returns the storage.
        """
        self._check_process()
        if self._sending and self._copy is not None:
            self._copy.wait()
            self._storage, self._copy, self._sending = None, None, False

    def prefetch(self) -> None:
        """Allocate a new storage and start copying back into it, if the old one was released."""
        self._check_process()
        if self._storage is None and self._offset is not None:
            storage = self._link.allocate(self.nbytes)
            self._copy = self._link.copy(storage, self._offset, outward=False)
            self._storage = storage

    def wait(self) -> torch.UntypedStorage:
        """Return a storage with the bytes that were sent. The handle holds it until discarded."""
        self.prefetch()
        if self._storage is None:
            raise RuntimeError("this handle was discarded")
        if not self._sending and self._copy is not None:
            self._copy.wait()
            self._copy = None
            self._give_back()
        return self._storage

    def discard(self) -> None:
        """Give everything up. Safe at any time: a copy in flight keeps its memory until it ends."""
        if self._copy is not None and self._process == os.getpid():
            self._copy.abandon()
        self._storage = self._copy = None
        self._give_back()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.discard()

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError("this storage was offloaded before a fork, by the parent process")

    def _give_back(self) -> None:
        offset, self._offset = self._offset, None
        if offset is not None:
            self._link.extents.give_back(offset, self.nbytes)


class _Extents:
    def __init__(self) -> None:
        self.high_water = 0
        self._end = 0
        self._holes: list[tuple[int, int]] = []
        # The garbage collector may return a range in the middle of `take`, so returns only queue.
        self._returned: collections.deque[tuple[int, int]] = collections.deque()
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        with self._lock:
            self._merge_returned()
            return self._end - sum(stop - start for start, stop in self._holes)

    def give_back(self, offset: int, size: int) -> None:
        self._returned.append((offset, offset + _whole_pages(size)))

    def take(self, size: int) -> int:
        size = _whole_pages(size)
        with self._lock:
            self._merge_returned()
            for index, (start, stop) in enumerate(self._holes):
                if stop - start >= size:
                    self._holes[index] = (start + size, stop)
                    return start
            self._end += size
            self.high_water = max(self.high_water, self._end)
            return self._end - size

    def _merge_returned(self) -> None:
        while self._returned:
            self._holes.append(self._returned.popleft())
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(self._holes):
            if merged and merged[-1][1] == start:
                merged[-1] = (merged[-1][0], stop)
            elif start < stop:
                merged.append((start, stop))
        if merged and merged[-1][1] == self._end:
            self._end = merged.pop()[0]
        self._holes = merged


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
