"""Collectives between real ranks, along the axes of a `DeviceMesh`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardsolve.frames import Message, Transport, Wait

REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
GLOO_SEGMENTS_BYTES = 2 * 2**20

# Torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def open_transport(mesh: DeviceMesh) -> GroupTransport:
    """The transport that suits a mesh's backend."""
    is_gloo = mesh.device_type == "cpu" and "gloo" in dist.get_backend_config(mesh.get_group(0))
    return PairwiseTransport(mesh) if is_gloo else GroupTransport(mesh)


def workspace_bytes(messages: Sequence[Message], mesh: Sequence[int], device_kind: str) -> int:
    """What the backend allocates for itself during any one of these collectives."""
    needs = [0]
    for collective, nbytes, axis in messages if device_kind == "cpu" else ():
        if collective == "all_reduce":
            needs.append(min(nbytes // mesh[axis], GLOO_SEGMENTS_BYTES))
        elif collective == "reduce_scatter":
            needs.append(nbytes // mesh[axis] * (mesh[axis] - 2))
    return max(needs)


class GroupTransport(Transport):
    """The backend's own collectives. On NCCL a wait holds up the stream, and not the host."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]

    def all_reduce(self, tensor: Tensor, axis: int, op: str = "sum") -> Wait:
        return _waiting(dist.all_reduce(tensor, REDUCTIONS[op], self.groups[axis], async_op=True))

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> Wait:
        return _waiting(_all_gather(rows.view(-1), mine, group=self.groups[axis], async_op=True))

    def reduce_scatter(self, mine: Tensor, rows: Tensor, axis: int) -> Wait:
        group = self.groups[axis]
        return _waiting(_reduce_scatter(mine, rows.view(-1), group=group, async_op=True))

    def all_to_all(self, received: Tensor, rows: Tensor, axis: int) -> Wait:
        group = self.groups[axis]
        return _waiting(dist.all_to_all_single(received, rows, group=group, async_op=True))


class PairwiseTransport(GroupTransport):
    """Sends and receives in place of gloo's collectives, which take 2 to 3 times the memory."""

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> Wait:
        wait = self._swap([mine] * len(rows), rows.unbind(), axis)
        rows[self.groups[axis].rank()].copy_(mine)
        return wait

    def reduce_scatter(self, mine: Tensor, rows: Tensor, axis: int) -> Wait:
        rank = self.groups[axis].rank()
        others = [torch.empty_like(mine) for _ in range(len(rows) - 2)]
        inbox = [mine, *others]
        inbox.insert(rank, mine)
        arrived = self._swap(rows.unbind(), inbox, axis)

        def wait() -> None:
            arrived()
            for part in (*others, rows[rank]):
                mine.add_(part)

        return wait

    def all_to_all(self, received: Tensor, rows: Tensor, axis: int) -> Wait:
        wait, rank = self._swap(rows.unbind(), received.unbind(), axis), self.groups[axis].rank()
        received[rank].copy_(rows[rank])
        return wait

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], axis: int) -> Wait:
        group = self.groups[axis]
        rank, size = group.rank(), group.size()
        peers = [(rank + step) % size for step in range(1, size) if outgoing[0].numel()]
        works = [group.recv([incoming[peer]], peer, 0) for peer in peers]
        return _waiting(*works, *(group.send([outgoing[peer]], peer, 0) for peer in peers))


def _waiting(*works: Any) -> Wait:
    pending = list(works)

    def wait() -> None:
        # A finished work still holds its tensors, so let go of each.
        while pending:
            pending.pop().wait()

    return wait
