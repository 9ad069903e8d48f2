"""Measure how much memory real code allocates, on CPU and CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Self

import torch


def start_allocation_log() -> None:
    """Start logging the CPU allocator's events.

    The legacy profiler does it: Kineto writes to stderr at every start and stop.
    """
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("cannot measure CPU memory while torch.profiler is running")
    state = torch._C._profiler.ProfilerState.CPU
    extras = torch._C._profiler._ExperimentalConfig()
    config = torch._C._profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    torch._C._autograd._enable_profiler_legacy(config)


def stop_allocation_log() -> list[int]:
    """Stop logging, and give the sizes allocated (positive) and freed (negative), in order."""
    threads = torch._C._autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]


def swap_cpp_log_level(level: int) -> int:
    """Set the least severity that PyTorch's C++ code logs, if possible, and give the old one."""
    with contextlib.suppress(OSError, ValueError, StopIteration):
        library = next(Path(torch.__file__).with_name("lib").glob("libc10.*"))
        flag = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
        flag.value, level = level, flag.value
    return level


_LOG_ERRORS_ONLY = 2


class _OpenBlocks(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Rise] = []


_open = _OpenBlocks()


class Rise:
    """Measure how far allocated memory rises inside a `with` block.

    Kernel workspace counts, as it comes from PyTorch's allocator too. Blocks may nest. On CPU,
    only this thread and the work it hands on are watched, and freeing what was allocated before
    the block earns no credit. On CUDA, the device's peak statistics are reset.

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
        if self.device.type == "cuda":
            self._start_bytes = torch.cuda.memory_allocated(self.device)
        else:
            self._live_sizes: Counter[int] = Counter()
            if not self._peers():
                start_allocation_log()
            # The allocator logs a warning on freeing a block that it did not see allocated.
            self._log_level = swap_cpp_log_level(_LOG_ERRORS_ONLY)
        _open.blocks.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._catch_up()
        _open.blocks.remove(self)
        if self.device.type == "cpu":
            swap_cpp_log_level(self._log_level)
            if not self._peers():
                stop_allocation_log()

    def _peers(self) -> list[Rise]:
        return [block for block in _open.blocks if block.device.type == self.device.type]

    def _catch_up(self) -> None:
        """Bring the open blocks up to date, and start the allocator's record afresh."""
        peers = self._peers()
        if self.device.type == "cuda":
            for block in peers:
                highest = torch.cuda.max_memory_allocated(block.device) - block._start_bytes
                block.peak_bytes = max(block.peak_bytes, highest)
                block.net_bytes = torch.cuda.memory_allocated(block.device) - block._start_bytes
            torch.cuda.reset_peak_memory_stats(self.device)
        elif peers:
            changes = stop_allocation_log()
            start_allocation_log()
            for block in peers:
                block._replay(changes)

    def _replay(self, changes: list[int]) -> None:
        for change in changes:
            # An older block's free can be reported, with a stale size; it matches nothing here.
            if change > 0 or self._live_sizes[-change]:
                self._live_sizes[abs(change)] += 1 if change > 0 else -1
                self.net_bytes += change
                self.peak_bytes = max(self.peak_bytes, self.net_bytes)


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
    gradients = [t.grad for t in tensors if _is_plain(t) and t.is_leaf and t.grad is not None]
    storages = [t.untyped_storage() for t in tensors + gradients if _is_plain(t) and t.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it owns memory: a DTensor or a fake tensor doesn't, though its parts may."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not is_wrapper and tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor)
    )
