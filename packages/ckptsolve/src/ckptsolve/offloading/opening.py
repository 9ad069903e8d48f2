"""Gives each device its one offload link."""

from __future__ import annotations

import functools
import os
import shutil
from pathlib import Path

import torch

from ckptsolve.offloading.cuda_link import CudaLink, CudaRuntime
from ckptsolve.offloading.file_link import FileLink, default_folder
from ckptsolve.offloading.link import OffloadLink
from fxmeta.hardware import free_bytes

# The rest is left to data loaders, checkpoints and other programs.
HOST_SHARE = 0.75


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


def default_host_budget(
    device: torch.device, scratch_dir: str | os.PathLike[str] | None = None, sharers: int = 1
) -> int:
    """One process's share of the free host memory, or for a CPU of the free scratch space.

    It is rounded down, so that a repeated run finds its cached plan.
    """
    if device.type == "cuda":
        free = free_bytes(torch.device("cpu"))
    else:
        folder = default_folder() if scratch_dir is None else Path(scratch_dir).resolve()
        # A folder that isn't there is reported when something is to go in it.
        free = shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).free
    share = int(HOST_SHARE * free / sharers)
    return share - share % (1 << max(0, share.bit_length() - 3))


@functools.cache
def _shared_link(device: torch.device, folder: Path | None) -> OffloadLink:
    return FileLink(folder) if device.type == "cpu" else CudaLink(CudaRuntime(device))
