"""With `batch="local"`: the gradients of a rank's own rows.

Outputs' gradients count for a rank's share, and the plan sums over ranks. So an input gets its rows
of one process's gradient, and that is not yet a share for whatever made the input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from fxmeta.calls import PLAINLY
from shardruntime.running.batches import WholeBatch
from shardruntime.running.gathering import whole_value, with_gradient
from shardruntime.running.peers import Peers


def with_scaled_gradient(value: Any, factor: float) -> Any:
    """The same value, whose gradient is multiplied on its way back."""
    needs_gradient = isinstance(value, Tensor) and value.requires_grad
    return _ScaledGradient.apply(value, factor) if needs_gradient else value


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: float) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.factor = factor
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else gradient * ctx.factor, None


def _tensor_dims(batch: WholeBatch) -> list[int | None]:
    return [dim for x, dim in zip(batch.leaves, batch.dims, strict=True) if isinstance(x, Tensor)]


def inputs_averaged_later(batch: WholeBatch) -> list[int]:
    """The inputs with rows that were computed from weights, as by another planned module or DDP.

    Those average over ranks again, so they need the gradient of this rank's loss alone.
    """
    pairs = enumerate(zip(batch.tensors, _tensor_dims(batch), strict=True))
    return [index for index, (x, dim) in pairs if dim is not None and _comes_from_weights(x)]


def _comes_from_weights(tensor: Tensor) -> bool:
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return True
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return False


def joined_rows(batch: WholeBatch, tensors: Sequence[Tensor], peers: Peers) -> list[Tensor]:
    """The whole batch's inputs from this rank's, with derivatives of any order."""
    if not batch.is_even or batch.by_rank or inputs_averaged_later(batch):
        raise RuntimeError(
            "With batch='local', create_graph=True needs batches of one shape on all ranks, and "
            f"inputs that aren't computed from other weights. {PLAINLY}"
        )
    joined, mesh = [], peers.mesh
    for index, (x, dim) in enumerate(zip(tensors, _tensor_dims(batch), strict=True)):
        if dim is not None:
            rows = _OwnRows.apply(x, mesh, dim)
            x = with_gradient(rows, whole_value(rows), index, 1 / mesh.size())
        joined.append(x)
    return joined


class _OwnRows(torch.autograd.Function):
    """`DTensor.from_local`, whose backward has a derivative in every version of torch."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, mesh: Any, dim: int) -> Tensor:
        return DTensor.from_local(own.detach().contiguous(), mesh, [Shard(dim)] * mesh.ndim)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None]:
        return gradient.to_local(), None, None
