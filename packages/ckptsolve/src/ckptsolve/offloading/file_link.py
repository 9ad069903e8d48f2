"""The CPU's link: one nameless file, written and read by a background thread.

The file has no name, so no other user can open it and the system reclaims it however the process
ends. Bytes go straight between the storage and the kernel, with the GIL released. They may stay in
the page cache, which the kernel writes out and drops when it needs the memory.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ckptsolve.offloading.link import Copy, OffloadLink

_MOUNTS = Path("/proc/self/mounts")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FileLink(OffloadLink):
    """Keeps CPU storages in a file in `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self.folder = default_folder() if folder is None else folder
        self._open()
        if held_in_memory(self.folder):
            warnings.warn(
                f"the scratch folder {self.folder} is held in memory, so offloading to it frees "
                "none for the machine; set scratch_dir to a folder on a disk",
                RuntimeWarning,
                stacklevel=2,
            )

    def _open(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self.folder)  # noqa: SIM115
        except OSError as error:
            raise self._explained(error) from None
        weakref.finalize(self, self._file.close)
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ckptsolve-link")
        self._process = os.getpid()
        self._maps: list[mmap.mmap] = []
        self._claimed_bytes = 0

    def reserve(self, size: int) -> None:
        if size <= self._claimed_bytes:
            return
        taken = max(self.reserved_bytes, self._claimed_bytes)
        if size > taken + shutil.disk_usage(self.folder).free or not self._claim(size):
            raise OSError(
                errno.ENOSPC,
                f"the scratch folder {self.folder} is too full for the {size:,} bytes that the "
                "plan offloads; free some space, set scratch_dir, or lower host_budget",
            )

    def _claim(self, size: int) -> bool:
        """Take the disk's blocks now, so that other ranks and programs can't."""
        try:
            if sys.platform == "linux" and self._process == os.getpid():
                os.posix_fallocate(self._file.fileno(), 0, size)
                self._claimed_bytes = size
        except OSError as error:
            return error.errno not in _NO_ROOM
        return True

    def mapped(self, offset: int, size: int, owner: object) -> torch.UntypedStorage:
        storage: Any = super().mapped(offset, size, owner)

        def nbytes() -> int:
            self.unload()
            return size

        # `torch.save` asks before it reads each storage, so only one at a time is in memory.
        storage.nbytes = nbytes
        return storage  # type: ignore[no-any-return]

    def unload(self) -> None:
        for memory in self._maps:
            memory.madvise(mmap.MADV_DONTNEED)

    def _memory(self, size: int) -> mmap.mmap:
        if not self._maps or len(self._maps[-1]) < size:
            self._maps.append(mmap.mmap(self._file.fileno(), 0))
        return self._maps[-1]

    def allocate(self, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device="cpu")

    def copy(self, storage: torch.UntypedStorage, offset: int, *, outward: bool) -> Copy:
        # A forked child has no thread, and must not write to its parent's file.
        if self._process != os.getpid():
            self._open()
        self.unload()
        return _FileCopy(self._worker, storage, lambda view: self._move(view, offset, outward))

    def synchronize(self) -> None:
        """Waiting for a copy already blocks."""

    def _move(self, view: memoryview, offset: int, outward: bool) -> None:
        try:
            self._file.seek(offset)
            # One call moves 2 GiB at most.
            while view:
                done = self._file.write(view) if outward else self._file.readinto(view)
                if not done:
                    raise OSError(errno.EIO, "the scratch file ended early")
                view = view[done:]
        except OSError as error:
            raise self._explained(error) from None

    def _explained(self, error: OSError) -> OSError:
        if error.errno in _NO_ROOM:
            problem = (
                f"the scratch folder {self.folder} is full ({error.strerror}) and offloading needs "
                f"at least {self.reserved_bytes:,} bytes there; free some space, set scratch_dir, "
                'or use solver="rotor"'
            )
        else:
            problem = f"cannot offload to the scratch folder {self.folder}: {error.strerror}"
        return OSError(error.errno, problem)


class _FileCopy:
    def __init__(
        self,
        worker: ThreadPoolExecutor,
        storage: torch.UntypedStorage,
        move: Callable[[memoryview], None],
    ) -> None:
        self._held = [storage]
        self._future = worker.submit(self._run, self._held, move)

    @staticmethod
    def _run(held: list[torch.UntypedStorage], move: Callable[[memoryview], None]) -> None:
        """Own the storage while it moves, and let go before anyone hears that it has."""
        try:
            if size := held[0].nbytes():
                move(memoryview((ctypes.c_char * size).from_address(held[0].data_ptr())))
        finally:
            held.clear()

    def wait(self) -> None:
        self._future.result()

    def abandon(self) -> None:
        if self._future.cancel():
            self._held.clear()

    def leave(self) -> None:
        """The worker holds the storage."""


def held_in_memory(folder: Path) -> bool:
    """Whether the folder is on a tmpfs or ramfs. False where the system does not say."""
    try:
        mounts = [line.split() for line in _MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    folder, depth, kind = folder.resolve(), 0, ""
    for _, escaped, filesystem, *_ in mounts:
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if folder.is_relative_to(point) and len(point.parts) >= depth:
            depth, kind = len(point.parts), filesystem
    return kind in ("tmpfs", "ramfs")


def default_folder() -> Path:
    """The temporary folder, unless that is held in memory and another is not."""
    usual, lasting = Path(tempfile.gettempdir()), Path("/var/tmp")
    if held_in_memory(usual) and os.access(lasting, os.W_OK) and not held_in_memory(lasting):
        return lasting
    return usual
