"""A gloo group beside NCCL's, for the small messages that a step starts with.

Sent through a GPU, they would queue behind the last step's kernels, and the host would wait for all
of those before it could launch any of this step's.
"""

from __future__ import annotations

import pickle
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardruntime import _torch

CONNECT_TIMEOUT = timedelta(seconds=60)

_opened: weakref.WeakKeyDictionary[Any, SideGroup | None] = weakref.WeakKeyDictionary()


class SideGroup:
    """The ranks of a process group, connected host to host. It has that group's timeout."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.timeout = _torch.timeout_of(group, device)
        store = dist.PrefixStore("shardruntime-side", group.get_group_store())
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, CONNECT_TIMEOUT)

    def all_gather(self, mine: Tensor) -> Tensor:
        """A row for each rank. What a rank has doubles each round, where a ring would add one."""
        rows, known = mine.new_empty((self.size, len(mine))), 1
        rows[0] = mine
        while known < self.size:
            count = min(known, self.size - known)
            works = [
                self._gloo.recv([rows[known : known + count]], (self.rank + known) % self.size, 0),
                self._gloo.send([rows[:count]], (self.rank - known) % self.size, 0),
            ]
            for work in works:
                work.wait(self.timeout)
            known += count
        return rows.roll(self.rank, 0)

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Every rank's value, as `all_gather_object` gives them."""
        data = pickle.dumps(value)
        longest = int(self.all_gather(torch.tensor([len(data)], device="cpu")).max())
        mine = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(row.numpy().tobytes()) for row in self.all_gather(mine)]


def side_group(group: dist.ProcessGroup, device: torch.device) -> SideGroup | None:
    """On all its ranks together: a group's side group, or `None` if gloo can't connect them."""
    if group not in _opened:
        _on_any_rank(False, group, device)  # Ranks may arrive further apart than connecting waits.
        try:
            found = SideGroup(group, device)
        except RuntimeError:
            found = None
        _opened[group] = None if _on_any_rank(found is None, group, device) else found
        if _opened[group] is None:
            warnings.warn(
                "gloo can't connect the ranks, so each step starts by waiting for the GPU. Set "
                "GLOO_SOCKET_IFNAME to the network interface that they share.",
                stacklevel=1,
            )
    return _opened[group]


def _on_any_rank(flag: bool, group: dist.ProcessGroup, device: torch.device) -> bool:
    count = torch.tensor([int(flag)], device=device)
    dist.all_reduce(count, group=group)
    return bool(count.item())
