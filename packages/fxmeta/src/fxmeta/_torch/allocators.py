"""The CPU allocator's log, and the CUDA allocator's settings."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.attention


def start_allocation_log() -> None:
    """Start logging the CPU allocator's events, and no ops."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("cannot measure CPU memory while torch.profiler is running")
    profiler: Any = torch._C._profiler
    state, extras = profiler.ProfilerState.KINETO, profiler._ExperimentalConfig()
    memory_only = profiler.ProfilerConfig(state, False, True, False, False, False, extras)
    # No scopes would mean all of them, so name one that never occurs here.
    activities, scopes = {profiler.ProfilerActivity.CPU}, {profiler.RecordScope.LITE_INTERPRETER}
    autograd: Any = torch._C._autograd
    autograd._prepare_profiler(memory_only, activities)
    autograd._enable_profiler(memory_only, activities, scopes)


def stop_allocation_log() -> list[tuple[int, int, int]]:
    """Stop logging, and give each event's address, change in bytes and new total, in order."""
    events: list[Any] = torch._C._autograd._disable_profiler().experimental_event_tree()
    for event in events:
        events.extend(event.children)
    kind = torch._C._profiler._EventType.Allocation
    ordered = sorted((e for e in events if e.tag == kind), key=lambda e: e.start_time_ns)
    fields = [event.extra_fields for event in ordered]
    return [(f.ptr, f.alloc_size, f.total_allocated) for f in fields if f.device.type == "cpu"]


@contextmanager
def count_on_every_thread() -> Iterator[None]:
    """Keep the CPU allocator's total right on threads that the profiler doesn't follow.

    Only a C++ flag does that. It also makes the allocator log, so the log level goes up with it.
    """
    flags: list[tuple[Any, int]] = []
    with suppress(OSError, ValueError, StopIteration):
        c10 = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("libc10.*"))))
        flags = [
            (ctypes.c_int.in_dll(c10, "FLAGS_caffe2_log_level"), 2),
            (ctypes.c_bool.in_dll(c10, "FLAGS_caffe2_report_cpu_memory_usage"), True),
        ]
    before = [(flag, flag.value) for flag, _ in reversed(flags)]
    for flag, value in flags:
        flag.value = value
    try:
        yield
    finally:
        for flag, value in before:
            flag.value = value


def allocator_settings() -> str:
    """The text that the CUDA allocator was last configured with."""
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
