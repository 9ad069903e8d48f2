"""Rank 0's shards with no other rank behind them, on which an optimizer's step is costed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.costing.shardwise import LocalPart, ShardwiseOps, SplitAxes, shard_bounds
from fxmeta.graph import TensorSpec


@dataclass(frozen=True)
class WeightShard(TensorSpec):
    """The spec of the largest shard of a weight.

    Attributes:
        whole: The weight's shape.
        mesh: The mesh's shape.
        axes: The mesh axes that split each dimension.
    """

    whole: tuple[int, ...] = ()
    mesh: tuple[int, ...] = ()
    axes: SplitAxes = ()

    @classmethod
    def cut(
        cls, whole: tuple[int, ...], dtype: torch.dtype, mesh: tuple[int, ...], axes: SplitAxes
    ) -> WeightShard:
        """Rank 0's part of a weight."""
        first = (0,) * len(mesh)
        shape = tuple(shard_bounds(n, a, mesh, first)[1] for n, a in zip(whole, axes, strict=True))
        stride = TensorSpec(shape, tuple(range(len(shape), 0, -1)), dtype).resized(shape).stride
        return cls(shape, stride, dtype, True, sizes=shape, whole=whole, mesh=mesh, axes=axes)


class LoneRank(ShardwiseOps):
    """Allocates all that a real rank would, and takes the others' data to be like its own."""

    def __init__(self, mesh: tuple[int, ...]) -> None:
        super().__init__(mesh, (0,) * len(mesh))

    def unwrap(self, tensor: Tensor) -> LocalPart:
        return tensor.part if isinstance(tensor, _LoneShard) else LocalPart.whole(tensor)

    def wrap(self, part: LocalPart) -> Tensor:
        shard = _torch.wrapper_tensor(_LoneShard, part.shape, part.stride, part.local)
        shard.part = part
        return shard  # type: ignore[no-any-return]

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> None:
        rows.copy_(mine)

    def share(self, drawn: Tensor) -> None:
        pass

    def ones(self, shard: WeightShard, on: str) -> Tensor:
        """A sharded tensor that has the weight's whole shape."""
        local = torch.ones(shard.shape, dtype=shard.dtype, device=on)
        stride = TensorSpec(shard.shape, shard.stride, shard.dtype).resized(shard.whole).stride
        return self.wrap(LocalPart(local, shard.whole, stride, shard.axes))


class _LoneShard(Tensor):
    part: LocalPart

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{op} was called outside the step that is being costed")

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # A real shard takes its part from a copy of a plain tensor.
        self.detach().copy_(value if isinstance(value, _LoneShard) else value.clone())
