"""Collectives between real ranks, along the axes of a `DeviceMesh`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fxmeta.graph import Message
from shardsolve.spmd import SEND, Posts, Transport, Wait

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
    """The backend's own collectives. On NCCL a wait holds up the stream, and not the host.

    PyTorch asks that NCCL communicators, of which each axis has one, never run at the same time,
    or they may deadlock. So a collective queues behind one that is in flight on another axis.
    NCCL can see to that itself and let them overlap, if it is told to.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self.groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
        self.takes_turns = os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1"
        self._streams = torch.get_device_module(mesh.device_type)
        self._side = self._streams.Stream()
        self._latest: tuple[int, list[Any]] = 0, []

    def all_reduce(self, tensor: Tensor, axis: int, op: str = "sum") -> Wait:
        return self._start(axis, dist.all_reduce, tensor, REDUCTIONS[op])

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> Wait:
        return self._start(axis, _all_gather, rows.view(-1), mine)

    def reduce_scatter(self, mine: Tensor, rows: Tensor, axis: int) -> Wait:
        return self._start(axis, _reduce_scatter, _as_real(mine), _as_real(rows.view(-1)))

    def all_to_all(self, received: Tensor, rows: Tensor, axis: int) -> Wait:
        return self._start(axis, dist.all_to_all_single, received, rows)

    def all_to_all_uneven(
        self,
        received: Tensor,
        received_rows: list[int],
        sent: Tensor,
        sent_rows: list[int],
        axis: int,
    ) -> None:
        self._start(axis, dist.all_to_all_single, received, sent, received_rows, sent_rows)()

    def start_sends(self, sends: Posts, receives: Posts, axis: int, kind: str = SEND) -> Wait:
        inboxes = [x if x.is_contiguous() else x.new_empty(x.shape) for _, x in receives]
        posts: list[Any] = [
            (dist.irecv, peer, x) for (peer, _), x in zip(receives, inboxes, strict=True)
        ]
        posts += [(dist.isend, peer, x.resolve_conj().contiguous()) for peer, x in sends]
        ops = [
            dist.P2POp(op, _as_real(x), group=self.groups[axis], group_peer=peer)
            for op, peer, x in posts
            if x.numel()
        ]
        works = []
        if ops:
            # As one batch, which NCCL runs in any order that lets it go on.
            with self._turn(axis):
                works = dist.batch_isend_irecv(ops)
            self._latest = axis, works
        copies = [(x, box) for (_, x), box in zip(receives, inboxes, strict=True) if x is not box]

        def wait() -> None:
            _wait_for(works)
            while copies:
                Tensor.copy_(*copies.pop())

        return wait

    def _start(self, axis: int, collective: Callable[..., Any], *args: Any) -> Wait:
        with self._turn(axis):
            works = [collective(*args, group=self.groups[axis], async_op=True)]
        self._latest = axis, works
        return partial(_wait_for, works)

    @contextmanager
    def _turn(self, axis: int) -> Iterator[None]:
        """Each collective comes after the one before, so waiting for the latest is enough."""
        latest_axis, in_flight = self._latest
        if not (self.takes_turns and in_flight and latest_axis != axis):
            yield
            return
        # A side stream does the waiting, so that computation goes on.
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            in_flight[0].wait()
            yield


class PairwiseTransport(GroupTransport):
    """Sends and receives in place of gloo's collectives, which take 2 to 3 times the memory."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__(mesh)
        self.takes_turns = False

    def all_reduce(self, tensor: Tensor, axis: int, op: str = "sum") -> Wait:
        # Gloo's thread holds what it is given for a moment after the wait. Emptying an alias
        # leaves it no memory to hold.
        alias = _as_real(tensor).data
        reduced = super().all_reduce(alias, axis, op)

        def wait() -> None:
            reduced()
            alias.data = alias.new_empty(0)

        return wait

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

    def all_to_all_uneven(
        self,
        received: Tensor,
        received_rows: list[int],
        sent: Tensor,
        sent_rows: list[int],
        axis: int,
    ) -> None:
        outgoing, incoming = sent.split(sent_rows), received.split(received_rows)
        wait, rank = self._swap(outgoing, incoming, axis), self.groups[axis].rank()
        incoming[rank].copy_(outgoing[rank])
        wait()

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], axis: int) -> Wait:
        group = self.groups[axis]
        rank, size = group.rank(), group.size()
        peers = [(rank + step) % size for step in range(1, size)]
        works = [group.recv([incoming[peer]], peer, 0) for peer in peers if incoming[peer].numel()]
        works += [group.send([outgoing[peer]], peer, 0) for peer in peers if outgoing[peer].numel()]
        return partial(_wait_for, works)


def _as_real(tensor: Tensor) -> Tensor:
    """Unlike the other collectives, torch's reduce-scatter doesn't do this itself."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _wait_for(works: list[Any]) -> None:
    # A finished work still holds its tensors, so let go of each.
    while works:
        works.pop().wait()
