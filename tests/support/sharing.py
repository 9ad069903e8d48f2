"""Lets ranks share one GPU through gloo, which NCCL refuses to do."""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist

from shardruntime.running import transport

# Over plain "gloo", a DeviceMesh would open NCCL for CUDA tensors.
BACKEND = "cpu:gloo,cuda:gloo"


def _all_gather(mine, count, group):
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)
    parts = [torch.empty(mine.shape, dtype=mine.dtype) for _ in range(count)]
    dist.all_gather(parts, mine.cpu().contiguous(), group)
    return torch.cat(parts).to(mine.device)


def _reduce_scatter(mine, rows, group, async_op):
    total = rows.to("cpu", copy=True)
    dist.all_reduce(total, group=group)
    mine.copy_(total.view(group.size(), *mine.shape)[group.rank()])
    return SimpleNamespace(wait=lambda: None)


def _start_sends(self, sends, receives, *rest, start=transport.GroupTransport.start_sends):
    inboxes = [(peer, torch.empty_like(x, device="cpu")) for peer, x in receives]
    start(self, [(peer, x.cpu()) for peer, x in sends], inboxes, *rest)()
    for (_, x), (_, inbox) in zip(receives, inboxes, strict=True):
        x.copy_(inbox)
    return lambda: None


@functools.cache
def go_through_the_host(dispatch_key="CUDA"):
    """Replace DTensor's gather, sends, and a reduce-scatter that would copy on the device."""
    transport.GroupTransport.start_sends = _start_sends
    transport._reduce_scatter = _reduce_scatter
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", _all_gather, dispatch_key)
    return library  # It lasts as long as the cache holds it.
