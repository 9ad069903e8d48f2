"""The GPU's link: pinned host memory, and copies on a side stream. The host never waits.

PyTorch's allocator gives a freed block to the next request on the same stream at once, whether or
not other streams are done with it. Two rules therefore order everything:

1. Before a copy, the side stream waits for the compute stream. Going out, the bytes must have been
   written. Coming back, the new block's previous owner must have finished with it.
2. Before a storage is read or dropped, the compute stream waits for the copy. `record_stream`
   would also make dropping safe, but frees the block at an unknown later time, and so breaks the
   budget.

Only the side stream touches the pinned memory, so reusing that needs no ordering of its own.
"""

from __future__ import annotations

import torch

from ckptsolve.running.link import Copy, OffloadLink

# PyTorch rounds pinned blocks up to a power of two. Slabs of one such size waste nothing.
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

    def allocate_pinned(self, size: int) -> torch.UntypedStorage:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()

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
        self._side = runtime.new_stream()
        self._slab_bytes = slab_bytes
        self._slabs: list[torch.UntypedStorage] = []

    def _allocate(self, size: int) -> torch.UntypedStorage:
        return self._runtime.allocate(size)

    def _copy(self, storage: torch.UntypedStorage, offset: int, *, outward: bool) -> Copy:
        size, done = storage.nbytes(), 0
        # Before anything is queued, so that a failure leaves no copy in flight.
        self.reserve(offset + size)
        owner = self._runtime.current_stream()
        self._side.wait_stream(owner)
        while done < size:
            slab, start = divmod(offset + done, self._slab_bytes)
            piece = min(size - done, self._slab_bytes - start)
            near, far = (storage, done), (self._slabs[slab], start)
            source, target = (near, far) if outward else (far, near)
            self._runtime.copy(self._side, source, target, piece)
            done += piece
        return _StreamCopy(self._runtime, owner, self._side.record_event())

    def _synchronize(self) -> None:
        self._runtime.current_stream().synchronize()

    def reserve(self, size: int) -> None:
        """Pinning takes far longer than a copy, and may fail."""
        while len(self._slabs) * self._slab_bytes < size:
            try:
                self._slabs.append(self._runtime.allocate_pinned(self._slab_bytes))
            except RuntimeError as error:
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
