"""Has an optimizer's step on sharded weights compute what it does on whole ones.

`DTensor` leaves sums and norms partial, and refuses plain tensors as operands. So in a step, ops
follow the rules of `ShardwiseOps` instead. All ranks step together, so they may communicate there.
A closure and step hooks are the user's code, and stay outside. PyTorch's elementwise optimizers
need no rules: see `local_steps.py`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptsolve.offloading import wrap_steps
from ckptsolve.placing import ELEMENTWISE_OPTIMIZERS
from fxmeta.costing import LocalPart, ShardwiseOps, SplitAxes
from shardruntime import _torch
from shardruntime.running.deferring import settle
from shardruntime.running.local_steps import (
    align_state,
    can_step_locally,
    on_pieces,
)
from shardruntime.running.peers import Peers

# `DTensor`'s own rules are right for these, also for layouts that ours don't know.
NATIVE_OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class _ActiveRules(threading.local):
    rules: RankOps | None = None


_stepping = _ActiveRules()


@functools.cache
def repair_optimizer_steps() -> None:
    """From now on, optimizers of `DTensor`s follow the rules. Others are left as they are."""
    register_optimizer_step_pre_hook(_before_step)


def split_axes_of(tensor: DTensor) -> SplitAxes | None:
    """The mesh axes that split each dimension; `None` unless it is only split or replicated."""
    return _axes(tensor.placements, tensor.ndim)


@functools.lru_cache(maxsize=1024)
def _axes(placements: tuple[Placement, ...], ndim: int) -> SplitAxes | None:
    if any(type(placement) not in (Shard, Replicate) for placement in placements):
        return None
    return tuple(tuple(a for a, p in enumerate(placements) if p.is_shard(d)) for d in range(ndim))


class RankOps(ShardwiseOps):
    """The rules for the `DTensor`s of one mesh."""

    def __init__(self, peers: Peers) -> None:
        super().__init__(tuple(peers.mesh.shape), peers.coordinate)
        self.peers = peers

    def unwrap(self, tensor: Tensor) -> LocalPart | None:
        if not isinstance(tensor, DTensor):
            return LocalPart.whole(tensor) if type(tensor) in (Tensor, torch.nn.Parameter) else None
        axes, mesh = split_axes_of(tensor), tensor.device_mesh
        if axes is None or (mesh is not self.peers.mesh and mesh != self.peers.mesh):
            return None
        return LocalPart(_torch.local_tensor(tensor), tuple(tensor.shape), tensor.stride(), axes)

    def wrap(self, part: LocalPart) -> Tensor:
        placements: list[Placement] = [Replicate()] * len(self.mesh)
        for dim, axes in enumerate(part.axes):
            for axis in axes:
                placements[axis] = Shard(dim)
        shape = torch.Size(part.shape)
        return _torch.laid_out(part.local, self.peers.mesh, placements, shape, part.stride)

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> None:
        # As bytes, which every backend can send.
        on = self.peers.device
        received = rows.view(torch.uint8).to(on)
        self.peers.transport.all_gather(received, mine.view(torch.uint8).to(on), axis)()
        if rows.device != received.device:
            rows.view(torch.uint8).copy_(received)

    def share(self, drawn: Tensor) -> None:
        # An optimizer that knows about shards draws for its own, which may have another size.
        if len({size for (size,) in self.peers.gather_numbers([drawn.nbytes])}) == 1:
            drawn.copy_(self.peers.overwrite(drawn.to(self.peers.device)))


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _mesh_of(optimizer) is not None:
        settle(p for group in optimizer.param_groups for p in group["params"])
        wrap_steps(optimizer, _shardwise)


def _mesh_of(optimizer: Optimizer) -> DeviceMesh | None:
    weights = (p for group in optimizer.param_groups for p in group["params"])
    return next((p.device_mesh for p in weights if isinstance(p, DTensor)), None)


def _shardwise(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def shardwise(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        mesh = _mesh_of(optimizer)
        if mesh is None or _stepping.rules is not None:
            return step(optimizer, *args, **kwargs)
        if type(optimizer) in ELEMENTWISE_OPTIMIZERS:
            return _step_elementwise(step, mesh, optimizer, *args, **kwargs)
        args = tuple(map(_outside, args))
        kwargs = {name: _outside(value) for name, value in kwargs.items()}
        with _following(RankOps(Peers(mesh))):
            return step(optimizer, *args, **kwargs)

    return shardwise


def _step_elementwise(
    step: Callable[..., Any], mesh: DeviceMesh, optimizer: Optimizer, closure: Any = None
) -> Any:
    # The closure makes the gradients, so it comes before they are looked at.
    with torch.enable_grad():
        loss = None if closure is None else closure()
    rules: AbstractContextManager[None] = nullcontext()
    if not (is_local := can_step_locally(optimizer)) and not torch.compiler.is_compiling():
        align_state(optimizer)
        is_local = can_step_locally(optimizer)
    if is_local:
        rules = on_pieces(optimizer)
    elif type(optimizer) not in NATIVE_OPTIMIZERS:
        rules = _following(RankOps(Peers(mesh)))
    with rules:
        step(optimizer)
    return loss


def _outside(closure: Any) -> Any:
    if not callable(closure) or isinstance(closure, torch.nn.Module):
        return closure

    @functools.wraps(closure)
    def call(*args: Any, **kwargs: Any) -> Any:
        rules, _stepping.rules = _stepping.rules, None
        try:
            with _torch.without_last_mode():
                return closure(*args, **kwargs)
        finally:
            _stepping.rules = rules

    return call


@contextmanager
def _following(rules: RankOps) -> Iterator[None]:
    _stepping.rules = rules
    try:
        with rules:
            yield
    finally:
        _stepping.rules = None
