"""The CUDA link on a simulated device that rejects any two accesses whose order is left open."""

import random
import weakref

import numpy as np
import pytest
import torch

from ckptsolve.offloading.cuda_link import CudaLink, _window
from ckptsolve.offloading.opening import open_link
from support.streams import Stream


class Race(AssertionError):
    pass


class Block:
    def __init__(self, size):
        self.data, self.accesses = np.zeros(size, np.uint8), {}

    def touch(self, stream, *, write):
        for (other, wrote), tick in self.accesses.items():
            if (write or wrote) and stream.clock.get(other, 0) < tick:
                raise Race("two streams use one block in no fixed order")
        stream.work()
        self.accesses[stream, write] = stream.clock[stream]
        return self.data


class Storage:
    device = torch.device("cuda", 0)

    def __init__(self, block):
        self.block = block

    def nbytes(self):
        return len(self.block.data)


class Device:
    """Like PyTorch's allocator, it gives a freed block to the same stream's next request."""

    device = Storage.device

    def __init__(self):
        self.stream, self.outward, self.inward = Stream(), Stream(), Stream()
        self.unused = [self.inward, self.outward]
        self.free, self.pinned_bytes = {}, 0

    def new_stream(self):
        return self.unused.pop()

    def current_stream(self):
        return self.stream

    def allocate(self, size):
        pool = self.free.setdefault((self.stream, size), [])
        storage = Storage(pool.pop() if pool else Block(size))
        weakref.finalize(storage, pool.append, storage.block)
        return storage

    def pin(self, storage):
        self.pinned_bytes += storage.nbytes()
        return Storage(Block(storage.nbytes()))

    def copy(self, stream, source, target, size):
        data = source[0].block.touch(stream, write=False)[source[1] : source[1] + size]
        target[0].block.touch(stream, write=True)[target[1] : target[1] + size] = data

    def compute(self, data):
        storage = self.allocate(len(data))
        storage.block.touch(self.stream, write=True)[:] = data
        return storage

    def read(self, storage):
        return storage.block.touch(self.stream, write=False)


def exercise(device, seed, calls=("release", "prefetch", "wait", "discard", "drop")):
    rng, link, live = random.Random(seed), CudaLink(device, slab_bytes=4096), []
    for _ in range(400):
        data = np.frombuffer(rng.randbytes(rng.choice([0, 100, 10_000])), np.uint8)
        if len(live) < 6:
            live.append((link.send(device.compute(data)), data))
        else:
            device.compute(data)
        handle, data = live[index := rng.randrange(len(live))]
        call = rng.choice(calls)
        if call == "wait":
            assert np.array_equal(device.read(handle.wait()), data)
        elif call != "drop":
            getattr(handle, call)()
        if call in ("discard", "drop"):
            del live[index]


@pytest.mark.parametrize("seed", range(5))
def test_every_access_is_ordered_whatever_is_called(seed):
    device = Device()
    exercise(device, seed)
    assert device.pinned_bytes <= 8 * 3 * 4096


@pytest.mark.parametrize(
    ("stream", "method", "calls"),
    [
        ("outward", "wait_stream", ["wait"]),
        ("inward", "wait_stream", ["release", "wait"]),
        ("stream", "wait_event", ["release"]),
        ("stream", "wait_event", ["drop"]),
    ],
)
def test_the_simulation_notices_a_missing_wait(stream, method, calls):
    device = Device()
    setattr(getattr(device, stream), method, lambda _: None)
    with pytest.raises(Race):
        exercise(device, 0, calls)


def test_compute_runs_beside_the_copies_until_it_needs_them():
    device = Device()

    def is_held_up():
        return all(map(device.stream.is_after, (device.outward, device.inward)))

    handle = CudaLink(device, slab_bytes=4096).send(device.compute(np.ones(50, np.uint8)))
    held_up = [is_held_up()]
    for call in (handle.release, handle.prefetch, handle.wait):
        call()
        held_up.append(is_held_up())
    assert held_up == [False, True, False, True]


def test_the_streams_that_own_and_read_a_storage_may_differ():
    device, data = Device(), np.arange(50, dtype=np.uint8)
    first, second = device.stream, Stream()
    handle = CudaLink(device, slab_bytes=4096).send(device.compute(data))
    device.stream = second
    handle.release()
    device.stream = first
    device.compute(data[::-1])
    handle.prefetch()
    device.stream = second
    assert np.array_equal(device.read(handle.wait()), data)


def test_running_out_of_pinned_memory_is_a_clear_error():
    def refuse(storage):
        raise RuntimeError("CUDA error: out of memory")

    device = Device()
    device.pin = refuse
    with pytest.raises(MemoryError, match="pinned host memory"):
        CudaLink(device).send(device.compute(np.ones(5, np.uint8)))


def test_a_window_is_a_view_of_some_bytes():
    whole = torch.zeros(6, dtype=torch.uint8)
    _window(whole.untyped_storage(), 2, 3).fill_(9)
    assert whole.tolist() == [0, 0, 9, 9, 9, 0]


@pytest.mark.cuda
def test_a_real_gpu_frees_the_memory_and_gets_the_bytes_back():
    link, count = open_link("cuda"), 50 * 2**20
    assert link.bandwidth > 0
    before = torch.cuda.memory_allocated()
    handles = []
    for value in range(4):
        handle = link.send(torch.full((count,), float(value), device="cuda").untyped_storage())
        handle.release()
        # Takes the block just freed, and would spoil a copy that was still reading it.
        torch.full((count,), -1.0, device="cuda")
        handles.append(handle)
    assert torch.cuda.memory_allocated() == before
    for value, handle in enumerate(handles):
        handle.prefetch()
        assert torch.empty(0, device="cuda").set_(handle.wait()).eq(value).all()
