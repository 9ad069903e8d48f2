"""With `batch="local"`: how the ranks' own batches make up the whole one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor

from fxmeta import Dim, TensorSpec
from fxmeta.calls import Demand, Variant
from fxmeta.graph import (
    BatchFinder,
    CallArguments,
    Signature,
    flatten,
    leaf_names,
    normalize_call,
    symbols_in,
    unflatten,
)
from shardruntime.running.peers import Peers, number_for, summaries
from shardruntime.running.rank_graph import private_symbols
from shardsolve.spmd import RankBatches

Shapes = tuple[tuple[int, ...] | None, ...]
ADVICE = (
    "With batch='local', ranks call the model in the same way, and only tensors with rows may "
    "differ. batch_dims says which those are, and on which dimension. A count such as "
    "num_items_in_batch is that of all ranks."
)
FAILED = -1
# The most elements of an input that ranks join to work out the values that the model reads.
MOST_GATHERED = 2**22


@dataclass(frozen=True)
class WholeBatch:
    """One call, as all ranks made it.

    Attributes:
        leaves: This rank's flat arguments.
        structure: How they nest.
        dims: For each, its batch dimension if it has one.
        rows: Each rank's number of rows.
        shapes: The distinct lists of shapes among the ranks, less the batch; this rank's first.
        by_rank: If there are several such lists, each rank's.
    """

    leaves: list[Any]
    structure: Any
    dims: tuple[int | None, ...]
    rows: list[int]
    shapes: list[Shapes]
    by_rank: Sequence[Shapes] = ()

    @classmethod
    def of_example(cls, call: CallArguments, ranks: int, finder: BatchFinder) -> WholeBatch:
        """As if every rank made this call."""
        leaves, structure = flatten(normalize_call(*call))
        rows = finder.find(leaves, structure)
        dims = tuple(map(finder.dims.get, leaf_names(structure)))
        shapes = tuple(
            _row_shape(leaf.shape, dim) if isinstance(leaf, Tensor) else None
            for leaf, dim in zip(leaves, dims, strict=True)
        )
        return cls(leaves, structure, dims, [rows] * ranks, [shapes])

    @classmethod
    def among(cls, call: CallArguments, finder: BatchFinder, peers: Peers, mode: Any) -> WholeBatch:
        """Learn the other ranks' sizes, and check that all else is the same."""
        try:
            mine = cls.of_example(call, peers.mesh.size(), finder)
        except ValueError as error:  # The others are waiting for this rank's sizes.
            peers.gather_numbers([FAILED] * 4)
            peers.gather(str(error))
            raise
        facts, values = {"training mode and grad mode": mode} | mine.facts(), mine.checksums()
        numbers = [*map(number_for, (facts, mine.shapes, values)), mine.rows[0]]
        calls, sizes, sums, rows = zip(*peers.gather_numbers(numbers), strict=True)
        if FAILED in calls:
            rank = calls.index(FAILED)
            raise ValueError(f"On rank {rank} of the mesh: {peers.gather(None)[rank]}")
        if len(set(calls)) > 1:
            peers.name_difference(facts, ADVICE)
        by_rank = peers.gather(mine.shapes[0]) if len(set(sizes)) > 1 else []
        shapes = list(dict.fromkeys([mine.shapes[0], *by_rank]))
        whole = replace(mine, rows=list(rows), shapes=shapes, by_rank=by_rank)
        if len(set(sums)) > 1:
            peers.agree(whole.checksums(), ADVICE)
        return whole

    def facts(self) -> dict[str, Any]:
        """What must be the same on all ranks, short of tensors' values."""
        facts = {}
        for name, leaf, dim in zip(leaf_names(self.structure), self.leaves, self.dims, strict=True):
            facts[name] = leaf
            if isinstance(leaf, Tensor):
                kind = f"{leaf.dtype} of {leaf.ndim} dimensions"
                facts[name] = kind if dim is None else f"{kind} with rows on dimension {dim}"
                if leaf.ndim == 0 and not leaf.is_meta:
                    facts[name] = leaf.item()
            elif not isinstance(leaf, bool | int | float | str | None):
                facts[name] = type(leaf).__name__
        return facts

    def checksums(self) -> dict[str, str]:
        """Of the tensors without rows that have one shape on all ranks."""
        named = zip(leaf_names(self.structure), self.leaves, self.dims, *self.shapes, strict=True)
        rowless = {
            name: leaf
            for name, leaf, dim, *shapes in named
            if isinstance(leaf, Tensor) and dim is None and len(set(shapes)) == 1
            if leaf.ndim and not leaf.is_meta
        }
        return summaries(rowless)

    @property
    def tensors(self) -> list[Tensor]:
        """This rank's input tensors."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def values(self) -> tuple[dict[str, Tensor], dict[str, int | None]]:
        """Those tensors by name, and their batch dimensions."""
        names = leaf_names(self.structure)
        tensors = {n: x for n, x in zip(names, self.leaves, strict=True) if isinstance(x, Tensor)}
        return tensors, dict(zip(names, self.dims, strict=True))

    @property
    def is_even(self) -> bool:
        """Whether all ranks have as many rows."""
        return len(set(self.rows)) == 1

    def largest(self, apart: bool = False) -> CallArguments:
        """The whole batch if every rank had the most rows and the longest ones.

        With `apart`, sizes that differ on any rank differ in it too, and so get their own symbols.
        """
        rows = max(self.rows) * len(self.rows)
        # Capture gives equal sizes one symbol, unless just one of them is a first dimension.
        chosen: dict[tuple[int, ...], int] = {(): rows} if any(self.dims) else {}
        shapes: list[Any] = []
        for alike in zip(*sorted(self.shapes, key=repr), strict=True):
            columns = [] if alike[0] is None else list(zip(*alike, strict=True))
            for column in columns:
                size = max(column)
                while apart and len(set(column)) > 1 and size in chosen.values():
                    size += 1
                chosen.setdefault(column, size)
            shapes.append(tuple(chosen[column] for column in columns))
        while apart and not self.is_even and rows in self._lookalikes(shapes):
            rows += len(self.rows)
        return self.stand_in(rows, tuple(shapes))

    def _lookalikes(self, shapes: Sequence[Sequence[int]]) -> set[int]:
        """The sizes that capture might take for the batch if they were equal to it."""
        if any(self.dims):
            return {size for shape in shapes for size in shape}
        pairs = zip(shapes, self.dims, strict=True)
        return {shape[0] for shape, dim in pairs if shape and dim is None}

    def batch_sizes(self, signature: Signature) -> frozenset[Dim]:
        """The graph's sizes for the batch: symbols, unless the model's code fixed it."""
        pairs = zip(signature.inputs, self.dims, strict=False)
        return frozenset(spec.sizes[dim] for spec, dim in pairs if dim is not None)

    def differences(self, variant: Variant[Any], mesh: Sequence[int]) -> RankBatches | None:
        """How the ranks' batches differ, in the terms of a graph that covers them."""
        if self.is_even and not self.by_rank:
            return None
        calls = {shapes: self.stand_in(sum(self.rows), shapes) for shapes in set(self.by_rank)}
        bound: Any = {shapes: variant.bind(call, guarded=False) for shapes, call in calls.items()}
        return RankBatches(
            self.batch_sizes(variant.signature),
            torch.tensor(self.rows).view(tuple(mesh)),
            [bound[shapes].sizes for shapes in self.by_rank],
        )

    def stand_in(self, rows: int, shapes: Shapes) -> CallArguments:
        """A call on `meta` with so many rows, and these shapes beside them."""
        leaves = []
        for leaf, dim, shape in zip(self.leaves, self.dims, shapes, strict=True):
            if isinstance(leaf, Tensor):
                rest = shape or ()
                whole = rest if dim is None else (*rest[:dim], rows, *rest[dim:])
                leaf = torch.empty(
                    whole, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad
                )
            leaves.append(leaf)
        return unflatten(leaves, self.structure)  # type: ignore[no-any-return]


class LocalDemand(Demand):
    """The whole batch at each rank's shapes. All ranks know them all, and so choose alike."""

    def __init__(self, batch: WholeBatch) -> None:
        shapes = sorted(batch.shapes, key=repr)
        calls = [batch.stand_in(sum(batch.rows), each) for each in shapes]
        super().__init__(calls, shapes.index(batch.shapes[0]))
        self.batch = batch
        self._joined: dict[str, Tensor] = {}

    def example(self) -> CallArguments:
        return self.batch.largest(apart=True)

    def values(self) -> tuple[dict[str, Tensor], dict[str, int | None]]:
        tensors, dims = self.batch.values()
        if self.batch.is_even:
            dims |= dict.fromkeys(self._joined)
        return tensors | self._joined, dims

    def gather_values(self, peers: Peers) -> None:
        """On all ranks together: get the whole batch's integers and masks, for a capture."""
        tensors, dims = self.batch.values()
        own = {
            name: tensor.cpu()
            for name, tensor in tensors.items()
            if dims[name] is not None and not (tensor.is_floating_point() or tensor.is_complex())
            if tensor.numel() * len(self.batch.rows) <= MOST_GATHERED and not tensor.is_meta
        }
        # As arrays, since a pickled view takes its whole storage along.
        parts = peers.gather({name: tensor.numpy() for name, tensor in own.items()})
        for name in own if not self.batch.by_rank else ():
            if all(name in part for part in parts):
                pieces = [torch.from_numpy(part[name]) for part in parts]
                self._joined[name] = torch.cat(pieces, dims[name] or 0)

    def accepts_graph(self, variant: Variant[Any]) -> bool:
        batch = self.batch
        if variant.bind(batch.largest(), guarded=False) is None:
            return False
        sizes = batch.batch_sizes(variant.signature)
        return batch.is_even or all(isinstance(size, sympy.Symbol) for size in sizes)

    def accepts_plan(self, variant: Variant[Any]) -> bool:
        ragged = self.ragged_symbols(variant.signature)
        return not ragged or all(ragged <= private_symbols(g) for g in variant.runner.graphs)

    def ragged_symbols(self, signature: Signature) -> frozenset[str]:
        found: set[str] = set()
        for index, (spec, dim) in enumerate(zip(signature.inputs, self.batch.dims, strict=False)):
            if isinstance(spec, TensorSpec):
                shapes = [each[index] or () for each in self.batch.shapes]
                sizes = _row_shape(spec.sizes, dim)
                for size, *values in zip(sizes, *shapes, strict=True):
                    if len(set(values)) > 1:
                        found |= symbols_in([size])
        return frozenset(found)

    def refuse(self, variant: Variant[Any]) -> NoReturn:
        raise ValueError(
            f"The ranks' batches differ in size (rows: {self.batch.rows}) in a way that this "
            "model's code doesn't allow, as when it loops over rows or calls int() on a size. Pad "
            "them to one shape, or drop the last batch."
        )


def _row_shape(shape: Sequence[Any], dim: int | None) -> tuple[Any, ...]:
    """A tensor's shape without its batch dimension, if it has one."""
    return tuple(size for d, size in enumerate(shape) if d != dim)
