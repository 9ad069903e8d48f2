"""Starts processes without paying again for imports, which take seconds in each."""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

PRELOADED = [
    "pytest",
    "shardruntime",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "support.ranks",
]
TIMEOUT_SECONDS = 600


def quick_context():
    """Forks of one process that has only imported. They share its hash seed."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def freeze_heap():
    """Hide from the collector what imports and earlier tests left, as in torch's caches.

    Captures and `measure_peak` collect, and would walk all of it each time. `measure_peak` doesn't
    see a frozen tensor, so a test makes the model that it measures.
    """
    gc.collect()
    gc.freeze()


def run_script(path, *arguments, ranks=0):
    """Run a script on the CPU, alone or as `torchrun` would, and give what it printed."""
    settings = [{}]
    if ranks:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        world = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=store.port, WORLD_SIZE=ranks)
        world |= dict(LOCAL_WORLD_SIZE=ranks, TORCHELASTIC_USE_AGENT_STORE=True)
        world |= dict(GROUP_RANK=0, TORCHELASTIC_RUN_ID="test")
        settings = [world | dict(RANK=rank, LOCAL_RANK=rank) for rank in range(ranks)]
    with tempfile.TemporaryDirectory() as folder:
        command, start = list(map(str, (path, *arguments))), quick_context().Process
        processes = [start(target=_run, args=(command, each, folder)) for each in settings]
        try:
            for process in processes:
                process.start()
            while pending := [p.sentinel for p in processes if p.exitcode is None]:
                assert wait(pending, TIMEOUT_SECONDS), "the script hangs"
                assert not any(p.exitcode for p in processes), _errors(folder)
            assert not any(p.exitcode for p in processes), _errors(folder)
        finally:
            for process in filter(lambda p: p.is_alive(), processes):
                process.kill()
        return Path(folder, "1").read_text()


def _errors(folder):
    return Path(folder, "2").read_text()[-3000:]


def _run(command, settings, folder):
    os.environ.update({name: str(value) for name, value in settings.items()})
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
