"""Gives each device its one offload link."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import torch

from ckptsolve.running.cuda_link import CudaLink, CudaRuntime
from ckptsolve.running.file_link import FileLink
from ckptsolve.running.link import OffloadLink


def open_link(
    device: torch.device | str, scratch_dir: str | os.PathLike[str] | None = None
) -> OffloadLink:
    """Return this process's link for a device: pinned host memory for CUDA, a file for the CPU.

    Args:
        device: Where the storages live.
        scratch_dir: For the CPU, the folder whose disk takes the bytes. By default the temporary
            folder, or `/var/tmp` where that one is held in memory.

    Raises:
        ValueError: If the device is of another kind.
        OSError: If no file can be made in the folder.
    """
    device = torch.device(device)
    if device.type == "cpu":
        folder = None if scratch_dir is None else Path(scratch_dir).resolve()
        return _shared_link(torch.device("cpu"), folder)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return _shared_link(torch.device("cuda", index), None)
    raise ValueError(f"offloading works on cpu and cuda devices, not on {device}")


@functools.cache
def _shared_link(device: torch.device, folder: Path | None) -> OffloadLink:

    return FileLink(folder) if device.type == "cpu" else CudaLink(CudaRuntime(device))
