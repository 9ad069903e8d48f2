"""The GPU's link: pinned host memory, and a side stream each way. The host never waits.

PyTorch's allocator gives a freed block to the next request on the same stream at once, whether or
not other streams are done with it. Two rules therefore order everything:

1. Before a copy, its side stream waits for the compute stream. Going out, the bytes must have been
   written. Coming back, the new block's previous owner must have finished with it.
2. Before a storage is read or dropped, the compute stream waits for the copy. `record_stream`
   would also make dropping safe, but frees the block at an unknown later time, and so breaks the
   budget.

A copy back starts only once the compute stream has waited for the copy out, and the reverse. So the
same rules order the two side streams' use of the pinned memory.
"""

from __future__ import annotations

import mmap
import weakref

import torch

from ckptsolve.offloading.link import Copy, OffloadLink
from fxmeta.hardware import free_bytes, host_bytes

# Memory is pinned in slabs as it is needed. No copy may span two.
SLAB_BYTES = 64 * 2**20


class CudaRuntime:
    """All that the link asks of CUDA, apart from the methods of its streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    def allocate(self, size: int) -> torch.UntypedStorage:
        return torch.empty(size, dtype=torch.uint8, device=self.device).untyped_storage()

    def pin(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Page-lock the host's memory where it is. PyTorch's pinned blocks don't lie together."""
        api, address = torch.cuda.cudart(), storage.data_ptr()  # type: ignore[no-untyped-call]
        with torch.cuda.device(self.device):
            torch.cuda.check_error(api.cudaHostRegister(address, storage.nbytes(), 0))
        weakref.finalize(storage, api.cudaHostUnregister, address).atexit = False
        return storage

    def copy(
        self,
        stream: torch.cuda.Stream,
        source: tuple[torch.UntypedStorage, int],
        target: tuple[torch.UntypedStorage, int],
        size: int,
    ) -> None:
        """Queue a copy between two (storage, offset) places."""
        with torch.cuda.stream(stream):
            _window(*target, size).copy_(_window(*source, size), non_blocking=True)


def _window(storage: torch.UntypedStorage, offset: int, size: int) -> torch.Tensor:
    window = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return window.set_(storage, offset, (size,), (1,))


class CudaLink(OffloadLink):
    """Keeps a GPU's storages in pinned host memory.

    A storage must be sent from the stream that it was allocated on.
    """

    def __init__(self, runtime: CudaRuntime, slab_bytes: int = SLAB_BYTES) -> None:
        super().__init__(runtime.device)
        self._runtime = runtime
        self._outward, self._inward = runtime.new_stream(), runtime.new_stream()
        # Only addresses: pages are taken as they are pinned.
        self._addresses = mmap.mmap(-1, host_bytes())
        self._slab_bytes = slab_bytes
        self._slabs: list[torch.UntypedStorage] = []

    def _memory(self, size: int) -> mmap.mmap:
        return self._addresses

    def allocate(self, size: int) -> torch.UntypedStorage:
        return self._runtime.allocate(size)

    def copy(self, storage: torch.UntypedStorage, offset: int, *, outward: bool) -> Copy:
        size, done = storage.nbytes(), 0
        # Before anything is queued, so that a failure leaves no copy in flight.
        self.reserve(offset + size)
        owner, side = self._runtime.current_stream(), self._outward if outward else self._inward
        side.wait_stream(owner)
        while done < size:
            slab, start = divmod(offset + done, self._slab_bytes)
            piece = min(size - done, self._slab_bytes - start)
            near, far = (storage, done), (self._slabs[slab], start)
            source, target = (near, far) if outward else (far, near)
            self._runtime.copy(side, source, target, piece)
            done += piece
        return _StreamCopy(self._runtime, owner, side.record_event())

    def synchronize(self) -> None:
        self._runtime.current_stream().synchronize()

    def reserve(self, size: int) -> None:
        """Pinning takes far longer than a copy, and may fail."""
        while (pinned := len(self._slabs) * self._slab_bytes) < size:
            try:
                # The system would kill the process, and not refuse.
                if size - pinned > free_bytes(torch.device("cpu")):
                    raise RuntimeError("the host has too little free memory")
                self._slabs.append(self._runtime.pin(self.mapped(pinned, self._slab_bytes, None)))
            except (RuntimeError, ValueError) as error:
                raise MemoryError(
                    f"offloading needs at least {size:,} bytes of pinned host memory and cannot "
                    'get them; raise the budget, lower host_budget or use solver="rotor"'
                ) from error


class _StreamCopy:
    def __init__(
        self, runtime: CudaRuntime, owner: torch.cuda.Stream, done: torch.cuda.Event
    ) -> None:
        self._runtime, self._owner, self._done = runtime, owner, done

    def wait(self) -> None:
        self._owner.wait_event(self._done)
        reader = self._runtime.current_stream()
        if reader != self._owner:
            reader.wait_event(self._done)

    def abandon(self) -> None:
        self._owner.wait_event(self._done)

    leave = abandon
