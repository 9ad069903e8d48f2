"""Repairs what `DTensor` gets wrong with no message.

- `tensor.data = value` replaces only the wrapper, and leaves the old piece in it.
- `GradScaler`'s overflow flag is reduced only over the axes that split the first gradient.
- `view_as_real` of an unevenly split last dimension is a copy, which optimizers then update.
- `.item()` of a sum, norm or maximum over shards is this rank's part. That only gets a warning: a
  collective would hang a script that logs on one rank. `optimizer_steps.py` sees to optimizers.

A subclass can't do this: gradients and optimizer state are plain `DTensor`s, and torch chooses its
fast paths by the exact type. So the repairs hold for every `DTensor` of the process.
"""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from ckptsolve.offloading import OffloadedTensor, can_offload, memory_of, moved_out
from shardruntime import _torch
from shardruntime.running.optimizer_steps import repair_optimizer_steps
from shardruntime.running.peers import Peers

_DATA: Any = Tensor.data
# The storages of values that `.data =` had to copy. Only one that lives on can show that it did.
_copied: weakref.WeakSet[Any] = weakref.WeakSet()


def repair_dtensors() -> None:
    """Put the repairs in place. Doing so again changes nothing."""
    DTensor.data = property(_DATA.__get__, _assign_data)  # type: ignore[assignment]
    _torch.handle_op(_torch.CHECK_AND_UNSCALE, _check_and_unscale)
    _torch.handle_op(torch.ops.aten.view_as_real.default, _view_as_real)
    _torch.handle_op(torch.ops.aten.view_as_complex.default, _view_as_complex)
    _torch.handle_op(_torch.ITEM, _item)
    repair_optimizer_steps()


def warn_of_copied_data() -> None:
    """Warn if a tensor that was assigned to `.data`, and doesn't share its memory, still exists."""
    if _copied:
        _copied.clear()
        warnings.warn(
            "A tensor that was assigned to .data of a sharded tensor was copied into its shards. "
            "Unlike on one process the two don't share memory, so a change to one misses the "
            "other. Assign a clone if you don't rely on that.",
            stacklevel=1,
        )


def strided_as(piece: Tensor, values: Tensor) -> Tensor:
    """The values in a piece's order in memory, which fused optimizers take on trust."""
    if piece.is_contiguous():
        return values.contiguous()
    if values.stride() == piece.stride():
        return values
    return values.new_empty_strided(piece.shape, piece.stride()).copy_(values)


@torch.no_grad()
def _assign_data(tensor: DTensor, value: Tensor) -> None:
    """The tensor keeps its layout, on which the plan and the optimizer's state depend."""
    if not isinstance(value, Tensor):
        raise TypeError(f".data must be a tensor, not {type(value).__name__}")
    if value.shape != tensor.shape:
        raise ValueError(
            f".data of a sharded tensor must keep its whole shape {list(tensor.shape)}, and can't "
            f"become {list(value.shape)}. Change shapes before parallelize."
        )
    mesh, given = tensor.device_mesh, _local(value)
    if not isinstance(value, DTensor):
        # Replicas would drift apart if ranks brought different values.
        peers = Peers(mesh)
        whole = value.to(peers.device, copy=True, memory_format=torch.contiguous_format)
        value = DTensor.from_local(peers.overwrite(whole), mesh, [Replicate()] * mesh.ndim)
    elif value.device_mesh != mesh:
        raise ValueError(
            ".data of a sharded tensor can't come from another mesh. Assign its full_tensor()."
        )
    piece = strided_as(_local(tensor), _local(value.redistribute(mesh, tensor.placements)).detach())
    if isinstance(old := _local(tensor), OffloadedTensor) and can_offload(piece):
        piece = moved_out(old.block.link, piece)
    if memory_of(piece) is not memory_of(given):
        _copied.add(memory_of(given))
        if (
            can_offload(piece) and piece.nbytes < piece.untyped_storage().nbytes()
        ):  # It would keep the whole alive.
            piece = piece.clone()
    new = _torch.laid_out(piece, mesh, tensor.placements, tensor.shape, tensor.stride())
    _DATA.__set__(tensor, new)
    _torch.take_piece(tensor, new)


def _check_and_unscale(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    gradients, overflowed, *rest = args
    op([_local(gradient) for gradient in gradients], _local(overflowed), *map(_local, rest))
    # In the order of the gradients, which is the same on all ranks.
    for mesh in dict.fromkeys(g.device_mesh for g in gradients if isinstance(g, DTensor)):
        for axis in range(mesh.ndim):
            if mesh.size(axis) > 1:
                dist.all_reduce(_local(overflowed), dist.ReduceOp.MAX, mesh.get_group(axis))


def _item(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    (tensor,) = args
    axes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    if any(placement.is_partial() and size > 1 for placement, size in axes):
        warnings.warn(
            "This number comes from a sum, norm or maximum over a sharded tensor, and is only this "
            "rank's part of it. Write x.full_tensor().item(), on every rank.",
            stacklevel=2,
        )
    return op(_local(tensor))


def _view_as_real(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    return _viewed(op, args[0])


def _view_as_complex(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    (pairs,) = args
    whole_pairs = tuple(Replicate() if p.is_shard(pairs.ndim - 1) else p for p in pairs.placements)
    if whole_pairs != pairs.placements:
        pairs = pairs.detach().redistribute(placements=whole_pairs)
    return _viewed(op, pairs)


def _viewed(op: Any, tensor: DTensor) -> DTensor:
    """A view that only adds or removes a last dimension, and so keeps every placement."""
    whole = op(
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    )
    piece = op(_local(tensor))
    return _torch.laid_out(
        piece, tensor.device_mesh, tensor.placements, whole.shape, whole.stride()
    )


def _local(tensor: Tensor) -> Tensor:
    return _torch.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
