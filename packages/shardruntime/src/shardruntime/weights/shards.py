"""This rank's piece of each of a model's tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardruntime.running import Peers
from shardsolve import Sharding, Split
from shardsolve.spmd import Frame, split_axes

# Gives a parameter's piece, or its offloaded copy.
Store = Callable[[str, Tensor], Tensor]


class LocalShards:
    """Parameters are cut as a sharding stores them, and buffers stay whole."""

    def __init__(self, model: nn.Module, sharding: Sharding, peers: Peers, store: Store) -> None:
        self._names, self._store = {id(p): name for name, p in model.named_parameters()}, store
        self.peers, self.frame = peers, Frame({}, sharding.mesh, peers.coordinate)
        self.layouts = {id(p): sharding.stored[name] for name, p in model.named_parameters()}

    def index(self, tensor: Tensor) -> tuple[slice, ...]:
        """Where this rank's piece lies in the whole."""
        index = [slice(0, size) for size in tensor.shape]
        for split, axes in split_axes(self.layouts.get(id(tensor), ())).items():
            start, size = self.frame.bounds(tensor.shape[split.dim], axes)
            index[split.dim] = slice(start, start + size)
        return tuple(index)

    def piece(self, tensor: Tensor, whole: Tensor) -> Tensor:
        """This rank's piece of `whole`, which has the values for `tensor`, in memory of its own."""
        piece = whole.detach()[self.index(tensor)]
        is_all = piece.nbytes == whole.untyped_storage().nbytes() and piece.is_contiguous()
        return self.stored(
            tensor, piece if is_all else piece.clone(memory_format=torch.contiguous_format)
        )

    def stored(self, tensor: Tensor, piece: Tensor) -> Tensor:
        """A finished piece in its resting place, so that a device never has them all."""
        return self._store(self._names[id(tensor)], piece) if id(tensor) in self._names else piece

    def distributed(self, parameter: Tensor, local: Tensor) -> DTensor:
        """The `DTensor` of a parameter's piece."""
        layout = self.layouts[id(parameter)]
        placements = [Shard(p.dim) if isinstance(p, Split) else Replicate() for p in layout]
        shape = parameter.shape
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, self.peers.mesh, placements, shape=shape, stride=stride)
