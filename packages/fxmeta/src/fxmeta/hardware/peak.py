"""Measure how much memory real code allocates, on CPU and CUDA."""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Callable, Iterator
from typing import Self

import torch

from fxmeta import _torch


class Rise:
    """Measure how far allocated memory rises inside a `with` block.

    Kernel workspace and gloo's buffers count, as they come from PyTorch's allocator too. Blocks
    may nest. On CPU, freeing what was allocated before the block earns no credit, and
    `torch.profiler` must not be running. On CUDA, the device's peak statistics are reset.

    Attributes:
        peak_bytes: The highest rise, known once the block ends.
        net_bytes: The rise at its end.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"memory is measured on cpu and cuda, not on {self.device}")
        self.peak_bytes = self.net_bytes = 0

    def __enter__(self) -> Self:
        self._catch_up()
        self.peak_bytes = self.net_bytes = 0
        self._addresses: set[int] = set()
        self._zero: int | None = None
        self._cleanup = contextlib.ExitStack()
        if self.device.type == "cuda":
            self._zero = torch.cuda.memory_allocated(self.device)
        elif not self._peers():
            _start_log()
            self._cleanup.enter_context(_torch.count_on_every_thread())
        _open.blocks.append(self)
        _mark()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            try:
                self._catch_up(resume=len(self._peers()) > 1)
            finally:
                _open.blocks.remove(self)

    def _peers(self) -> list[Rise]:
        return [block for block in _open.blocks if block.device.type == self.device.type]

    def _catch_up(self, resume: bool = True) -> None:
        """Bring the open blocks up to date, and start the allocator's record afresh."""
        peers = self._peers()
        if self.device.type == "cuda":
            for block in peers:
                block._reach(torch.cuda.max_memory_allocated(block.device))
                block._reach(torch.cuda.memory_allocated(block.device))
            torch.cuda.reset_peak_memory_stats(self.device)
        elif peers:
            _mark()
            with _no_stderr():
                events = _torch.stop_allocation_log()
            if resume:
                _start_log()
            for block in peers:
                block._replay(events)

    def _replay(self, events: list[tuple[int, int, int]]) -> None:
        # Totals, not sums of changes: a free on one of gloo's threads moves the total unlogged.
        for address, change, total in events:
            if self._zero is None:
                self._zero = total - change
            if change == 1:
                total -= 1  # A mark is not the block's own.
            if change > 0:
                self._addresses.add(address)
            elif address in self._addresses:
                self._addresses.remove(address)
            else:
                self._zero += change
            self._reach(total)

    def _reach(self, total: int) -> None:
        self.net_bytes = total - (self._zero or 0)
        self.peak_bytes = max(self.peak_bytes, self.net_bytes)


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Rise] = []


_open = _OpenBlocks()


def _start_log() -> None:
    with _no_stderr():
        _torch.start_allocation_log()


def _mark() -> None:
    """Get the allocator's present total into the log, by allocating a byte and freeing it."""
    torch.UntypedStorage(1, device="cpu")


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    """Drop the line that the profiler's C++ code prints at every start and stop."""
    with open(os.devnull, "wb") as sink:
        stderr = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def measure_peak(step: Callable[[], object], device: torch.device | str | None = None) -> int:
    """Measure the peak memory of a real training step, to check a prediction against.

    `step` runs twice: once to warm up, which creates the optimizer's state, and once to be
    measured. The peak includes every tensor that this process already holds on the device.

    Args:
        step: Runs forward, backward and the optimizer.
        device: Where to measure: by default the current CUDA device if this process has tensors
            there, else the CPU.

    Returns:
        The peak in bytes.
    """
    if device is None:
        on_cuda = torch.cuda.is_initialized() and torch.cuda.memory_allocated() > 0
        device = "cuda" if on_cuda else "cpu"
    # One block spans both runs, so that the second gets credit for freeing what the first left.
    with Rise(device) as rise:
        step()
        resident = _resident_bytes(rise.device)
        rise._catch_up()
        rise.peak_bytes = between_steps = rise.net_bytes
        step()
    return resident + rise.peak_bytes - between_steps


def _resident_bytes(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    tensors = [obj for obj in gc.get_objects() if issubclass(type(obj), torch.Tensor)]
    # Gradients have no Python object until they are asked for.
    found = (torch.Tensor.grad.__get__(t) for t in tensors if _is_plain(t) and t.is_leaf)  # type: ignore[union-attr]
    gradients = [gradient for gradient in found if gradient is not None]
    storages = [t.untyped_storage() for t in tensors + gradients if _is_plain(t) and t.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it owns memory: a DTensor or a fake tensor doesn't, though its parts may."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not is_wrapper and tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    )
