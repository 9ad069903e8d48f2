"""Steps PyTorch's elementwise optimizers on each rank's own pieces.

An op on a `DTensor` costs tens of microseconds, and a step has several for each weight. These
optimizers treat every element alone, so for one step they are shown plain tensors that share the
pieces' memory. Between steps their weights and state are `DTensor`s, as checkpoints need.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor, Replicate

from ckptsolve.offloading import showing
from ckptsolve.placing import ELEMENTWISE_OPTIMIZERS
from shardruntime import _torch

# Their state that is one number for a whole weight.
SCALAR_STATE = frozenset({"step", "eta", "mu", "mu_product"})


@torch.no_grad()
def align_state(optimizer: optim.Optimizer) -> None:
    """Split state that was loaded whole, or replaced, as its weight is.

    `DTensor` would refuse the first, and have a fused step update a copy of the second.
    """
    for weight, state in optimizer.state.items():
        if not isinstance(weight, DTensor) or not _torch.are_split_alike(weight, []):
            continue
        mesh = weight.device_mesh
        for key, value in state.items():
            if key in SCALAR_STATE or not isinstance(value, Tensor) or value.shape != weight.shape:
                continue
            if not isinstance(value, DTensor):
                value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
            elif _torch.are_split_alike(weight, [value]):
                continue
            state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def can_step_locally(optimizer: optim.Optimizer) -> bool:
    """Whether it is elementwise, and each weight's gradient and state are split as that is."""
    if type(optimizer) not in ELEMENTWISE_OPTIMIZERS or optimizer.defaults.get("differentiable"):
        return False
    if torch.compiler.is_compiling():
        return False
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if isinstance(weight, DTensor) and (gradient := weight.grad) is not None:
                state = optimizer.state.get(weight, {})
                beside = [
                    x for key, x in state.items() if key not in SCALAR_STATE and x is not None
                ]
                if not _torch.are_split_alike(weight, [gradient, *beside]):
                    return False
    return True


@contextmanager
def on_pieces(optimizer: optim.Optimizer) -> Iterator[None]:
    """Have the optimizer hold this rank's pieces of its weights, gradients and state."""
    state, groups = optimizer.state, enumerate(optimizer.param_groups)
    stepped = [(i, w) for i, group in groups for w in group["params"] if w.grad is not None]
    pieces = {weight: _piece(weight) for _, weight in stepped}
    local: defaultdict[Tensor, Any] = defaultdict(dict)
    for weight, piece in pieces.items():
        if weight in state:
            local[piece] = {key: _local(value) for key, value in state[weight].items()}
    try:
        with showing(optimizer, [(group, pieces[weight]) for group, weight in stepped], local):
            yield
    finally:
        for weight, piece in pieces.items():
            if piece in local:
                _store(weight, local[piece], state[weight])
        # A graph that still needs the old values must notice.
        torch.autograd.graph.increment_version([w for w in pieces if pieces[w] is not w])


def _piece(weight: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return weight
    piece = _torch.local_tensor(weight).detach()
    piece.grad = _local(weight.grad)
    return piece


def _local(value: Any) -> Any:
    return _torch.local_tensor(value) if isinstance(value, DTensor) else value


def _store(weight: Tensor, local: dict[str, Any], state: dict[str, Any]) -> None:
    """Keep what the step has added to a weight's state, or replaced in it."""
    for key, value in local.items():
        if key not in state or _local(state[key]) is not value:
            is_piece = isinstance(value, Tensor) and key not in SCALAR_STATE
            state[key] = (
                _torch.like(weight, value) if is_piece and isinstance(weight, DTensor) else value
            )
