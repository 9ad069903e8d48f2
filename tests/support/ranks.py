"""Runs a test on real ranks. The processes are started once, and reused until a test fails."""

import atexit
import collections
import contextlib
import functools
import os
import runpy
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import shardruntime
from shardsolve.spmd import COLLECTIVES
from support import sharing
from support.processes import freeze_heap, quick_context

COLLECTIVE_TIMEOUT = timedelta(seconds=120)
TEST_TIMEOUT_SECONDS = 600
_pools = {}


def on_ranks(count, backend="gloo"):
    """Run the test's body on each of `count` ranks. Its arguments must be picklable.

    The backend `"cuda"` is NCCL if each rank can have a GPU. Otherwise they share, through gloo.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            if (count, backend) not in _pools:
                _pools[count, backend] = Pool(count, backend, fresh=count == 2)
            try:
                _pools[count, backend].run(body, arguments)
            except BaseException:
                _pools.pop((count, backend)).close()
                raise

        return test

    return decorate


def parallel(example, **options):
    """`parallelize` as most tests want it: sharded weights on two ranks, and nothing measured."""
    defaults = {"mesh": 2, "measure": False, "strategy": "fsdp"}
    return shardruntime.parallelize(*example, **defaults | options)


@contextlib.contextmanager
def bytes_sent(module):
    """Counts the bytes that this rank's collectives give it in the block, by collective."""
    transport, counts = module._dispatcher.peers.transport, collections.Counter()

    def counted(name, tensor, *args):
        counts[name] += tensor.nbytes
        return getattr(type(transport), name)(transport, tensor, *args)

    vars(transport).update({name: functools.partial(counted, name) for name in COLLECTIVES})
    try:
        yield counts
    finally:
        for name in COLLECTIVES:
            delattr(transport, name)


class Pool:
    """`fresh` ranks are new interpreters, so their hash seeds differ as those of real ranks do."""

    def __init__(self, count, backend="gloo", timeout=COLLECTIVE_TIMEOUT, fresh=False):
        self.folder = tempfile.TemporaryDirectory()
        context = mp.get_context("spawn") if fresh else quick_context()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = rank, count, backend, f"{self.folder.name}/store", timeout, theirs
            self.processes.append(context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            self.pipes.append(ours)
        atexit.register(self.close)

    def start(self, body, arguments):
        for pipe in self.pipes:
            pipe.send((body.__code__.co_filename, body.__name__, arguments))

    def run(self, body, arguments):
        self.start(body, arguments)
        pending = list(self.pipes)
        while pending:
            ready = wait(pending, TEST_TIMEOUT_SECONDS)
            assert ready, "the ranks hang"
            for pipe in ready:
                failure = pipe.recv()
                assert failure is None, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
                pending.remove(pipe)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, count, backend, store, timeout, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=os.environ.get("GLOO_SOCKET_IFNAME", "lo"))
    os.environ.update(LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if backend == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        backend = "nccl"
        if count > torch.cuda.device_count():
            backend = sharing.BACKEND
            sharing.go_through_the_host()
    dist.init_process_group(
        backend, f"file://{store}", rank=rank, world_size=count, timeout=timeout
    )
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            test = load(path)[name]
            freeze_heap()
            getattr(test, "__wrapped__", test)(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
