"""With `batch="local"`: how the ranks' own batches make up the whole one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from fxmeta import TensorSpec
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
            tuple(leaf.shape[skip:]) if isinstance(leaf, Tensor) else None
            for leaf, skip in zip(leaves, has_rows, strict=True)
        )
        return cls(leaves, structure, has_rows, [rows] * ranks, [shapes])

    def among(self, peers: Peers, mode: Any, seed: int) -> WholeBatch:
        """Learn the other ranks' sizes, and check that all else is the same."""
        facts = {"training mode and grad mode": mode}
        named = zip(leaf_names(self.structure), self.leaves, self.has_rows, strict=True)
        for name, leaf, has_rows in named:
            facts[name] = leaf
            if isinstance(leaf, Tensor):
                facts[name] = f"{leaf.dtype} of {leaf.ndim} dimensions" + " with rows" * has_rows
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

    def calls(self) -> list[CallArguments]:
        """The whole batch on `meta`, at each of the ranks' shapes."""
        return [self._stand_in(sum(self.rows), shapes) for shapes in self.shapes]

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
        return self._stand_in(max(self.rows) * len(self.rows), tuple(shapes))

    def ragged_symbols(self, signature: Signature) -> set[str]:
        """The symbols of a graph whose values differ between the ranks."""
        found: set[str] = set()
        for index, spec in enumerate(signature.inputs):
            for dim, size in enumerate(
                spec.sizes[self.has_rows[index] :] if isinstance(spec, TensorSpec) else ()
            ):
                if len({shapes[index][dim] for shapes in self.shapes}) > 1:  # type: ignore[index]
                    found |= symbols_in([size])
        return found

    def batch_symbol(self, signature: Signature) -> sympy.Symbol | None:
        """The graph's symbol for the batch, unless the model's code fixed its size."""
        size = signature.inputs[self.has_rows.index(True)].sizes[0]
        return size if isinstance(size, sympy.Symbol) else None

    def _stand_in(self, rows: int, shapes: Shapes) -> CallArguments:
        leaves = []
        for leaf, has_rows, shape in zip(self.leaves, self.has_rows, shapes, strict=True):
            if isinstance(leaf, Tensor):
                whole = [*[rows] * has_rows, *(shape or ())]
                leaf = torch.empty(
                    whole, dtype=leaf.dtype, device="meta", requires_grad=leaf.requires_grad
                )
            leaves.append(leaf)
        return unflatten(leaves, self.structure)  # type: ignore[no-any-return]
