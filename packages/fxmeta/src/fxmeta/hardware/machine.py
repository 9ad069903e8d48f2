"""Facts about the devices that this process really has: their memory, clock and settings."""

from __future__ import annotations

import contextlib
import os
import platform
import time
from pathlib import Path

import torch


def free_bytes(device: torch.device) -> int:
    """Bytes that this process can still allocate on `device`, beyond what it holds now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        raise ValueError(f"cannot tell what is free on {device}; give a budget")
    free = host_bytes()
    with contextlib.suppress(OSError, ValueError, KeyError):
        free = min(free, _counters("/proc/meminfo")["MemAvailable:"] * 1024)
    with contextlib.suppress(OSError, ValueError, KeyError):
        free = min(free, host_bytes() - _counters("/sys/fs/cgroup/memory.stat")["anon"])
    return max(0, free)


def available_bytes(device: torch.device, model: torch.nn.Module, is_given: bool = False) -> int:
    """The largest budget for a model: what is free on `device`, and what it has there already.

    A budget that `is_given` may be meant to cover all that the process has on a GPU, such as the
    optimizer's state or a second model.
    """
    if is_given and device.type == "cuda":
        return free_bytes(device) + torch.cuda.memory_allocated(device)
    tensors = (t for t in (*model.parameters(), *model.buffers()) if not hasattr(t, "is_offloaded"))
    return free_bytes(device) + sum(t.nbytes for t in tensors if t.device == device)


def _counters(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}


def host_bytes() -> int:
    """The machine's memory, or its container's limit; 16 GiB where the system tells neither."""
    total = 16 * 2**30
    with contextlib.suppress(AttributeError, OSError, ValueError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def machine_name(device: torch.device) -> str:
    """All that measurements on a device depend on, with the switches that choose its kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    facts: list[object] = [torch.__version__, torch.are_deterministic_algorithms_enabled()]
    facts += [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()]
    if device.type == "cuda":
        # Not `allow_tf32`, which raises once a script has set one of these.
        facts += [cuda.matmul.fp32_precision, cudnn.conv.fp32_precision]  # type: ignore[attr-defined]
        facts += [cudnn.enabled, cudnn.benchmark, cudnn.deterministic]
        return f"{torch.cuda.get_device_name(device)} {facts}"
    facts += [torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    return f"{platform.node()} {facts}"


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has finished all that was asked of it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
