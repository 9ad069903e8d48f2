"""A stand-in for CUDA under the real link, which runs every copy as late as its order allows."""

import collections
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ckptsolve.offloading.cuda_link import _window


class LateStream:
    def __init__(self):
        self.queue, self.done = collections.deque(), 0

    def record_event(self):
        return self, self.done + len(self.queue)

    def wait_event(self, event):
        stream, count = event
        while stream.done < count:
            stream.done += 1
            stream.queue.popleft()()

    def wait_stream(self, other):
        """The computation runs at once, so it is never behind."""

    def synchronize(self):
        pass


class LateDevice(TorchDispatchMode):
    """New memory is NaN, and a copy's two ends must live and stay as they are until it has run.

    Attributes:
        overlaps: For each direction, the products that ran during each copy, if it is entered.
    """

    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        self.stream, self.products, self.races = LateStream(), 0, []
        self.overlaps, self.pinned = {"in": [], "out": []}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.products += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return op(*args, **(kwargs or {}))

    def new_stream(self):
        return LateStream()

    def current_stream(self):
        return self.stream

    def allocate(self, size):
        return torch.full((size,), 255, dtype=torch.uint8).untyped_storage()

    def pin(self, storage):
        self.pinned.append(storage)
        return storage

    def copy(self, stream, source, target, size):
        ends = [(weakref.ref(storage), offset) for storage, offset in (source, target)]
        way, start = "in" if any(source[0] is x for x in self.pinned) else "out", self.products
        with _disable_current_modes():
            before = _window(*source, size).numpy().tobytes()

        def run():
            if any(storage() is None for storage, _ in ends):
                self.races.append("memory was freed during its copy")
                return
            with _disable_current_modes():
                given, taken = (_window(storage(), offset, size) for storage, offset in ends)
                if given.numpy().tobytes() != before:
                    self.races.append("memory was written during its copy")
                taken.copy_(given)
            self.overlaps[way].append(self.products - start)

        stream.queue.append(run)
