"""Whole values of sharded tensors, for code that runs outside the plan.

Nothing says that ranks run the same code there. So before each collective they tell each other what
they are about to do, in as many numbers as a planned call begins with. Ranks that differ all raise,
where they would otherwise hang or swap the wrong weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardruntime import _torch
from shardruntime.running.batches import FAILED
from shardruntime.running.dtensors import strided_as
from shardruntime.running.peers import Peers, number_for

Pause = Callable[[], AbstractContextManager[Any]]
_pauses: list[Pause] = []
# Whether the backward that is running has averaged a gradient.
_is_averaging = False


class Errand(IntEnum):
    """What a rank is about to do."""

    GATHER_A_WEIGHT = 1
    GATHER_A_TENSOR_MADE_FROM_WEIGHTS = 2
    END_ITS_CALL = 3
    AVERAGE_A_GRADIENT = 4
    END_ITS_BACKWARD = 5
    GATHER_ALL_WEIGHTS = 6
    KEEP_CHANGED_WEIGHTS = 7
    SAVE = 8


class OutOfStep(RuntimeError):
    """Ranks do different things with a sharded model. It is raised on all of them."""

    @classmethod
    def among(cls, errands: list[str]) -> OutOfStep:
        other = next((rank for rank, each in enumerate(errands) if each != errands[0]), 0)
        if other:
            cause = f"Rank 0 is about to {errands[0]}, and rank {other} to {errands[other]}."
        else:
            cause = f"Ranks are about to {errands[0]}, and not all for the same weight."
        return cls(
            f"{cause} Every rank must use a sharded model alike: generate, save and call methods "
            "on all of them. Inside `with shardruntime.gathered(model):` each may go its own way."
        )


def announce(peers: Peers, errand: Errand, subject: int = 0, index: int = 0) -> list[list[int]]:
    """Every rank's errand, subject and index. A rank in a planned call takes it for a failure."""
    rows = peers.gather_numbers([FAILED, errand, subject, index])
    if any(first != FAILED or kind == FAILED for first, kind, *_ in rows):
        error = OutOfStep.among([_words(k if first == FAILED else FAILED) for first, k, *_ in rows])
        peers.share_failure(error)
        raise error
    return [row[1:] for row in rows]


def meet(peers: Peers, errand: Errand, subject: int = 0) -> None:
    """Raise unless all ranks are about to do this."""
    rows = announce(peers, errand, subject)
    if any(row != rows[0] for row in rows):
        raise disagreement(rows)


def disagreement(rows: list[list[int]]) -> OutOfStep:
    """The error for what `announce` gave."""
    return OutOfStep.among([_words(row[0]) for row in rows])


def _words(errand: int) -> str:
    return "run the plan" if errand == FAILED else Errand(errand).name.lower().replace("_", " ")


def is_split(tensor: DTensor) -> bool:
    """Whether this rank lacks any of it."""
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return any(size > 1 and not placement.is_replicate() for placement, size in axes)


def whole_value(tensor: DTensor) -> Tensor:
    """All of a tensor's values, with no history. If it isn't split, that is its own memory."""
    if not is_split(tensor):
        return _torch.local_tensor(tensor).detach()
    with torch.inference_mode(False), torch.no_grad():
        return tensor.full_tensor().detach().contiguous()


def own_part(whole: Tensor, like: DTensor) -> Tensor:
    """A view of the part of `whole` that this rank has of `like`."""
    mesh = like.device_mesh
    for axis, placement in enumerate(like.placements):
        if isinstance(placement, Shard):
            total = whole.shape[placement.dim]
            size = -(-total // mesh.size(axis))
            start = min(total, size * mesh.get_local_rank(axis))
            whole = whole.narrow(placement.dim, start, min(size, total - start))
    return whole


def sharded_like(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's part of `whole`, in memory of its own, laid out as `like`."""
    local = _torch.local_tensor(like)
    piece = own_part(whole.detach(), like).to(local.device, copy=True)
    piece = strided_as(local, piece)
    return _torch.laid_out(piece, like.device_mesh, like.placements, like.shape, like.stride())


def replicated_like(whole: Tensor, like: DTensor) -> DTensor:
    """A tensor that all ranks have, on the mesh of `like`."""
    mesh, whole = like.device_mesh, whole.to(like.device)
    return _torch.laid_out(whole, mesh, [Replicate()] * mesh.ndim, whole.shape, whole.stride())


def averaged(peers: Peers, tensor: Tensor) -> Tensor:
    """The mean of the ranks' tensors."""
    total = tensor.to_dense() if tensor.is_sparse else tensor
    total = (total / peers.mesh.size()).contiguous()
    for group in peers.groups.values():
        dist.all_reduce(total, group=group)
    return total


def with_gradient(tensor: DTensor, whole: Tensor, label: Any, share: float = 1.0) -> Tensor:
    """`whole`, made to send its gradient to `tensor`, averaged over ranks as with DDP.

    Args:
        tensor: A sharded tensor.
        whole: Its `whole_value`.
        label: Tells it from other tensors, on all ranks alike.
        share: What a rank's use of that gradient counts for in a second derivative.
    """
    return _WholeValue.apply(tensor, whole, number_for(label), share)  # type: ignore[no-any-return]


class _WholeValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, whole: Tensor, subject: int, share: float) -> Tensor:
        ctx.rest = tensor, subject, share
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _MeanShard.apply(gradient, ctx.rest), None, None, None


class _MeanShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, rest: tuple[DTensor, int, float]) -> DTensor:
        global _is_averaging
        like, ctx.subject, ctx.share = rest
        peers, _is_averaging = Peers(like.device_mesh), True
        meet(peers, Errand.AVERAGE_A_GRADIENT, ctx.subject)
        _torch.after_backward(lambda: _end_backward(peers))
        return sharded_like(averaged(peers, gradient), like)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None]:
        # No mean here: what each rank makes of this is averaged when it reaches the weights.
        whole = with_gradient(gradient, whole_value(gradient), ctx.subject, ctx.share)
        return whole * ctx.share, None


def _end_backward(peers: Peers) -> None:
    global _is_averaging
    if _is_averaging:
        _is_averaging = False
        meet(peers, Errand.END_ITS_BACKWARD)


@contextmanager
def paused_for_plans(pause: Pause) -> Iterator[None]:
    """Inside, a planned call first enters `pause`, which must give the model its shards back."""
    _pauses.append(pause)
    try:
        yield
    finally:
        _pauses.remove(pause)


@contextmanager
def stored_weights() -> Iterator[None]:
    """Inside, models have their weights as they are stored, whatever has gathered them."""
    waiting, _pauses[:] = list(_pauses), []
    try:
        with ExitStack() as stack:
            for pause in reversed(waiting):
                stack.enter_context(pause())
            yield
    finally:
        _pauses[:] = waiting
