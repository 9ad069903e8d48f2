"""With `batch="local"`: how the ranks' own batches make up the whole one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor

from fxmeta import TensorSpec
from fxmeta.calls import Demand, Variant
from fxmeta.graph import (
    CallArguments,
    Signature,
    flatten,
    leaf_names,
    normalize_call,
    symbols_in,
    unflatten,
)
from shardruntime.running.peers import Peers, number_for
from shardruntime.running.rank_graph import private_symbols

Shapes = tuple[tuple[int, ...] | None, ...]
ADVICE = (
    "With batch='local', ranks call the model in the same way, and only tensors whose first "
    "dimension is the batch may differ. A count such as num_items_in_batch is that of all ranks."
)


@dataclass(frozen=True)
class WholeBatch:
    """One call, as all ranks made it.

    Attributes:
        leaves: This rank's flat arguments.
        structure: How they nest.
        has_rows: For each, whether its first dimension is the batch.
        rows: Each rank's number of rows.
        shapes: The distinct lists of shapes among the ranks, less the batch; this rank's first.
        seed: Rank 0's seed for the call.
    """

    leaves: list[Any]
    structure: Any
    has_rows: tuple[bool, ...]
    rows: list[int]
    shapes: list[Shapes]
    seed: int = 0

    @classmethod
    def of_example(cls, call: CallArguments, ranks: int, known: dict[str, bool]) -> WholeBatch:
        """As if every rank made this call. `known` remembers which arguments have rows."""
        leaves, structure = flatten(normalize_call(*call))
        names = leaf_names(structure)
        firsts = {
            n: len(t)
            for n, t in zip(names, leaves, strict=True)
            if isinstance(t, Tensor) and t.ndim
        }
        sizes = [size for name, size in firsts.items() if known.get(name)] or list(firsts.values())
        if not sizes:
            raise ValueError("batch='local' needs an input whose first dimension is the batch")
        rows = max(sizes, key=lambda n: (n != 1, sizes.count(n)))
        for name, size in firsts.items():
            if known.setdefault(name, size == rows) and size != rows:
                raise ValueError(f"{name} has {size} rows, and the rest of the batch has {rows}")
        has_rows = tuple(name in firsts and known[name] for name in names)
        shapes = tuple(
            _row_shape(leaf.shape, is_rows) if isinstance(leaf, Tensor) else None
            for leaf, is_rows in zip(leaves, has_rows, strict=True)
        )
        return cls(leaves, structure, has_rows, [rows] * ranks, [shapes])

    def among(self, peers: Peers, mode: Any, seed: int) -> WholeBatch:
        """Learn the other ranks' sizes, and check that all else is the same."""
        facts = {"training mode and grad mode": mode}
        named = zip(leaf_names(self.structure), self.leaves, self.has_rows, strict=True)
        for name, leaf, has_rows in named:
            facts[name] = leaf
            if isinstance(leaf, Tensor):
                kind = f"{leaf.dtype} of {leaf.ndim} dimensions"
                facts[name] = f"{kind} with rows" if has_rows else kind
                if not (has_rows or leaf.is_meta) and leaf.ndim == 0:
                    facts[name] = leaf.item()
            elif not isinstance(leaf, bool | int | float | str | None):
                facts[name] = type(leaf).__name__
        table = peers.gather_numbers(
            [number_for(facts), number_for(self.shapes), self.rows[0], seed]
        )
        calls, sizes, rows, seeds = zip(*table, strict=True)
        if len(set(calls)) > 1:
            peers.name_difference(facts, ADVICE)
        others = peers.gather(self.shapes[0]) if len(set(sizes)) > 1 else []
        shapes = list(dict.fromkeys([self.shapes[0], *others]))
        return WholeBatch(self.leaves, self.structure, self.has_rows, list(rows), shapes, seeds[0])

    @property
    def tensors(self) -> list[Tensor]:
        """This rank's input tensors."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    @property
    def is_even(self) -> bool:
        """Whether all ranks have as many rows."""
        return len(set(self.rows)) == 1

    def largest(self, apart: bool = False) -> CallArguments:
        """The whole batch if every rank had the most rows and the longest ones.

        With `apart`, sizes that differ on any rank differ in it too, and so get their own symbols.
        """
        chosen: dict[tuple[int, ...], int] = {}
        shapes: list[Any] = []
        for alike in zip(*sorted(self.shapes, key=repr), strict=True):
            columns = [] if alike[0] is None else list(zip(*alike, strict=True))
            for column in columns:
                size = max(column)
                while apart and len(set(column)) > 1 and size in chosen.values():
                    size += 1
                chosen.setdefault(column, size)
            shapes.append(tuple(chosen[column] for column in columns))
        return self.stand_in(max(self.rows) * len(self.rows), tuple(shapes))

    def batch_symbol(self, signature: Signature) -> sympy.Symbol | None:
        """The graph's symbol for the batch, unless the model's code fixed its size."""
        size = signature.inputs[self.has_rows.index(True)].sizes[0]
        return size if isinstance(size, sympy.Symbol) else None

    def stand_in(self, rows: int, shapes: Shapes) -> CallArguments:
        """A call on `meta` with so many rows, and these shapes beside them."""
        leaves = []
        for leaf, has_rows, shape in zip(self.leaves, self.has_rows, shapes, strict=True):
            if isinstance(leaf, Tensor):
                whole = (rows, *(shape or ())) if has_rows else shape or ()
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

    def example(self) -> CallArguments:
        return self.batch.largest(apart=True)

    def accepts_graph(self, variant: Variant[Any]) -> bool:
        batch = self.batch
        if variant.bind(batch.largest(), guarded=False) is None:
            return False
        return batch.is_even or batch.batch_symbol(variant.signature) is not None

    def accepts_plan(self, variant: Variant[Any]) -> bool:
        ragged = self.ragged_symbols(variant.signature)
        return not ragged or ragged <= private_symbols(variant.runner.graph)

    def ragged_symbols(self, signature: Signature) -> frozenset[str]:
        found: set[str] = set()
        for index, spec in enumerate(signature.inputs):
            if isinstance(spec, TensorSpec):
                shapes = [each[index] or () for each in self.batch.shapes]
                sizes = _row_shape(spec.sizes, self.batch.has_rows[index])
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


def _row_shape(shape: Sequence[Any], has_rows: bool) -> tuple[Any, ...]:
    """A tensor's shape without its batch dimension, if it has one."""
    return tuple(shape[1:] if has_rows else shape)
