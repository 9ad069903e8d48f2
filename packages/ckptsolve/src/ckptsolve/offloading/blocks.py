"""Bytes that rest beyond a link for good, and their passing copies on the device.

All ordering goes through the computation. It waits for a write before the same bytes are fetched,
and for a fetch before it reads the copy. The link makes each copy wait for the computation so far.
"""

from __future__ import annotations

import os
import sys
import weakref

import torch

from ckptsolve.offloading.link import Copy, OffloadLink


class HostBlock:
    """A range of a link's memory, which is given back with the last reference to it.

    Attributes:
        writes: How many writes have been started.
    """

    _offset: int | None = None

    def __init__(self, link: OffloadLink, nbytes: int) -> None:
        self.link, self.nbytes, self.writes = link, nbytes, 0
        self._process = os.getpid()
        self._offset = link.extents.take(nbytes)
        self._writing: list[tuple[int, int, Copy]] = []
        self._held: weakref.ref[DeviceCopy] | None = None
        self._mapped: weakref.ref[torch.UntypedStorage] | None = None

    @property
    def held(self) -> DeviceCopy | None:
        """The copy of all its bytes, if anyone holds one. All readers and writers share it."""
        return self._held() if self._held else None

    def fetch(self, start: int, stop: int) -> DeviceCopy:
        """A copy that has at least these bytes. It may still be on its way."""
        if held := self.held:
            return held
        self._finish_writing(start, stop)
        storage = self.link.allocate(stop - start)
        return self._copy(storage, start, self._start(storage, start, outward=False))

    def store(self, storage: torch.UntypedStorage, start: int) -> DeviceCopy:
        """Start writing a storage to the bytes from `start` on. No copy of them may be held."""
        copy = self._copy(storage, start, None)
        copy.write_back()
        return copy

    def mapped(self) -> torch.UntypedStorage:
        """The bytes where they rest, as the host sees them once all writes have ended."""
        self._finish_writing(0, self.nbytes)
        if (storage := self._mapped() if self._mapped else None) is None:
            storage = self.link.mapped(self._place(0), self.nbytes, self)
            self._mapped = weakref.ref(storage)
        self.link.synchronize()
        self.link.unload()
        return storage

    def _copy(self, storage: torch.UntypedStorage, start: int, arrival: Copy | None) -> DeviceCopy:
        copy = DeviceCopy(self, storage, start, arrival)
        if storage.nbytes() == self.nbytes:
            self._held = weakref.ref(copy)
        return copy

    def _start(self, storage: torch.UntypedStorage, start: int, *, outward: bool) -> Copy:
        assert start + storage.nbytes() <= self.nbytes, "the copy would reach into another block"
        copy = self.link.copy(storage, self._place(start), outward=outward)
        if outward:
            self.writes += 1
            self._writing.append((start, start + storage.nbytes(), copy))
        return copy

    def _place(self, start: int) -> int:
        if self._process != os.getpid():
            raise RuntimeError("this tensor was offloaded before a fork, by the parent process")
        assert self._offset is not None
        return self._offset + start

    def _finish_writing(self, start: int, stop: int) -> None:
        """A write that has failed stays listed, so that its bytes are never read."""
        for entry in [e for e in self._writing if e[0] < stop and start < e[1]]:
            entry[2].wait()
            self._writing.remove(entry)

    def __del__(self) -> None:
        if self._offset is not None and not sys.is_finalizing():
            self.link.extents.give_back(self._offset, self.nbytes)


class DeviceCopy:
    """Some of a block's bytes on the device. It may be dropped at any time.

    Attributes:
        start: The first of them.
    """

    def __init__(
        self, block: HostBlock, storage: torch.UntypedStorage, start: int, arrival: Copy | None
    ) -> None:
        self.block, self.start = block, start
        self._storage, self._arrival = storage, arrival
        self._departure: Copy | None = None

    def storage(self, *, to_write: bool = False) -> torch.UntypedStorage:
        """The bytes, once they have arrived. To write them, they must also have left."""
        if self._arrival is not None:
            self._arrival.wait()
            self._arrival = None
        if to_write:
            self.finish()
        return self._storage

    def write_back(self) -> None:
        """Start copying the bytes to the block."""
        self._departure = self.block._start(self.storage(to_write=True), self.start, outward=True)

    def finish(self) -> None:
        """Wait for that, so that dropping this frees the memory at once."""
        if self._departure is not None:
            self.block._finish_writing(self.start, self.start + self._storage.nbytes())
            self._departure = None

    def __del__(self) -> None:
        if not sys.is_finalizing() and self.block._process == os.getpid():
            if self._arrival is not None:
                self._arrival.abandon()
            if self._departure is not None:
                self._departure.leave()
