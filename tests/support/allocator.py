"""A model of CUDA's caching allocator, and the allocations of a plan's steps to replay on it."""

import itertools
import weakref
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20


class Allocations(TorchDispatchMode):
    """Lists `(key, bytes)` for each new storage, and `(key, 0)` when it goes."""

    def __init__(self):
        super().__init__()
        self.events, self.known, self.keys = [], weakref.WeakSet(), itertools.count()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
            if storage not in self.known and storage.nbytes():
                self.known.add(storage)
                self.events.append((key := next(self.keys), storage.nbytes()))
                weakref.finalize(storage, self.events.append, (key, 0))
        return result


@dataclass(eq=False)
class Block:
    start: int
    size: int
    is_small: bool
    before: "Block | None" = None
    after: "Block | None" = None


def rounded_up(size, step):
    return size + -size % step


class CachingAllocator:
    """Best fit among free blocks, which are split and merged within their segment.

    When the device is full, fixed segments that are wholly free are given back. An expandable
    segment is one endless range for each pool, of which any free page is given back.
    """

    def __init__(self, capacity, expandable):
        self.capacity, self.expandable = capacity, expandable
        self.free, self.live, self.reserved = set(), {}, 0
        if expandable:
            self.free = {Block(0, 2**50, is_small) for is_small in (False, True)}

    def replay(self, events):
        """Whether all requests are met."""
        for key, size in events:
            if not size:
                self._release(self.live.pop(key))
            elif not self._allocate(key, rounded_up(size, 512)):
                return False
        return True

    def _allocate(self, key, size):
        is_small = size <= MIB
        fitting = (b for b in self.free if b.is_small == is_small and b.size >= size)
        block = min(fitting, key=lambda b: (b.size, b.start), default=None)
        if block is None and (block := self._new_segment(size, is_small)) is None:
            return False
        self.free.discard(block)
        if block.size - size > (0 if is_small or self.expandable else MIB):
            rest = Block(block.start + size, block.size - size, is_small, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self.free.add(rest)
        self.live[key] = block
        return not self.expandable or self._mapped_bytes() <= self.capacity

    def _mapped_bytes(self):
        if sum(block.size for block in self.live.values()) < 0.9 * self.capacity:
            return 0
        total = 0
        for is_small, page in ((True, 2 * MIB), (False, 20 * MIB)):
            blocks = (b for b in self.live.values() if b.is_small == is_small)
            spans = (range(b.start // page, (b.start + b.size - 1) // page + 1) for b in blocks)
            total += page * len(set().union(*spans))
        return total

    def _new_segment(self, size, is_small):
        size = 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else rounded_up(size, 2 * MIB)
        if self.reserved + size > self.capacity:
            for block in [b for b in self.free if not (b.before or b.after)]:
                self.free.remove(block)
                self.reserved -= block.size
        if self.reserved + size > self.capacity:
            return None
        self.reserved += size
        return Block(self.reserved * 2**20, size, is_small)

    def _release(self, block):
        self.free.add(block)
        for first in (block, block.before):
            if first in self.free and (second := first.after) in self.free:
                self.free.remove(second)
                first.size, first.after = first.size + second.size, second.after
                if first.after:
                    first.after.before = first
