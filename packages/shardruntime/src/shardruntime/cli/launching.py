"""Runs a command's work on real ranks: those that `torchrun` started, or else its own."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from shardruntime.running import join_world, portable

TIMEOUT = timedelta(minutes=10)
MOST_OWN_RANKS = 64


def launched_ranks() -> int | None:
    """How many ranks a launcher started, if one did."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ else None


def on_ranks(count: int, work: Callable[..., Any], *args: Any) -> Any:
    """Call `work(*args)` on each rank, and give rank 0's result; `None` on torchrun's others."""
    if launched_ranks():
        join_world()
        result, is_first = work(*args), dist.get_rank() == 0
        dist.barrier()
        dist.destroy_process_group()
        return result if is_first else None
    if count > MOST_OWN_RANKS:
        raise ValueError(
            f"this command starts at most {MOST_OWN_RANKS} ranks; use torchrun for {count}"
        )
    if 0 < torch.cuda.device_count() < count:
        raise ValueError(f"the mesh needs {count} GPUs, and there are {torch.cuda.device_count()}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            mp.spawn(_rank, (count, folder, work, args), count)
        except mp.ProcessExitedException as exit:
            failures = sorted(
                Path(folder).glob("error-*"), key=lambda path: path.stat().st_mtime_ns
            )
            raise pickle.loads(failures[0].read_bytes()) if failures else exit from None
        return pickle.loads(Path(folder, "result").read_bytes())


def _rank(rank: int, count: int, folder: str, work: Callable[..., Any], args: Any) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    status = 0
    try:
        if torch.cuda.is_available():
            torch.cuda.set_device(rank)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        store = Path(folder, "store").as_uri()
        dist.init_process_group(backend, store, TIMEOUT, count, rank)
        result = work(*args)
        if rank == 0:
            Path(folder, "result").write_bytes(pickle.dumps(result))
        dist.barrier()
    except Exception as error:
        if os.environ.get("FXMETA_TRACEBACK"):
            raise
        Path(folder, f"draft-{rank}").write_bytes(pickle.dumps(portable(error)))
        Path(folder, f"draft-{rank}").rename(Path(folder, f"error-{rank}"))
        status = 1
    sys.stdout.flush()
    os._exit(status)  # gloo can abort while the interpreter shuts down.
