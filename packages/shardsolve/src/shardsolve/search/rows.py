"""Follows the batch's rows through a graph, and finds the ops at which they meet.

The sharding rules already say what an op does with each dimension. Rows that lie in a factor which
a result has too stay apart. If no result has that factor they are summed, and what follows is a
statistic of the whole batch. In a dimension that the rule keeps whole, they meet.

A mixture of experts sorts all tokens, applies weights to each, and puts them back. So rows carry
the sort that last moved them, and meet if they are combined with rows in another order.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import fx

from fxmeta import Dim
from fxmeta.graph import op_name, spec_of
from shardsolve.search.sites import Site, Value, value_spec
from shardsolve.spmd import Factors, Operand, Operation, Slice, Split, find_rule, quotient, split_of

STATISTICS = {
    "amax", "amin", "max", "min", "any", "all", "var", "std", "var_mean", "std_mean", "norm",
    "linalg_vector_norm", "logsumexp", "median", "count_nonzero", "histc", "bincount",
}  # fmt: skip
ACCUMULATIONS = {"scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_put"}
SORTS = {"sort", "argsort"}
READS_BY_INDEX = {"index", "index_select", "gather", "take_along_dim"}
WRITES_BY_INDEX = {*ACCUMULATIONS, "scatter", "index_copy"}
# Ops that have no rule, and treat each row of dimension 0 alone.
ROW_BY_ROW = {
    "_grouped_mm", "grouped_mm_fallback", "grid_sampler", "affine_grid_generator", "col2im",
    "pairwise_distance", "cosine_embedding_loss", "margin_ranking_loss", "triplet_margin_loss",
}  # fmt: skip
# The same for each matrix in the last two dimensions.
BY_MATRIX = ("linalg_", "cdist", "diag_embed")
# Checks and bookkeeping, which compute nothing.
PASSIVE = {"snapshot", "write_back", "overwrite", "copy", "_assert_async", "read"}


class Rows(NamedTuple):
    """The rows in one tensor.

    Attributes:
        split: Where they lie.
        inputs: The inputs that they come from.
        order: The sort that has moved them, if they aren't in the batch's order.
    """

    split: Split
    inputs: frozenset[fx.Node]
    order: fx.Node | None = None


@dataclass
class RowFlow:
    """What becomes of the rows.

    Attributes:
        rows: The values that have rows.
        meetings: The ops at which they meet, or that may let them, with the inputs behind them.
        sums: The same for the ops that sum over them or take another statistic.
        summed: The values without rows that come from such an op, and from which.
        slices: The factor that holds the rows, for each op that keeps them apart by its rule.
    """

    rows: dict[Value, Rows] = field(default_factory=dict)
    meetings: dict[fx.Node, frozenset[fx.Node]] = field(default_factory=dict)
    sums: dict[fx.Node, frozenset[fx.Node]] = field(default_factory=dict)
    summed: dict[Value, frozenset[fx.Node]] = field(default_factory=dict)
    slices: dict[fx.Node, Slice] = field(default_factory=dict)


def follow_rows(sites: Mapping[fx.Node, Site], inputs: Mapping[fx.Node, int]) -> RowFlow:
    """The flow of the rows that these inputs have on these dimensions."""
    follower = _Follower(inputs)
    for site in sites.values():
        follower.visit(site)
    return follower.flow


def keeps_rows_apart(node: fx.Node, dims: Mapping[fx.Node, int]) -> bool:
    """Whether an op's rule lets it run as it is on any part of these operands' dimensions."""
    operation, sources = Operation.of(node)
    rule = find_rule(operation.op)
    if not (rule and operation.results and (factors := rule(operation))):
        return False
    slices = {_slice_at(factors, i, Split(dims[x])) for i, x in enumerate(sources) if x in dims}
    if len(slices) > 1 or (piece := slices.pop()) is None or piece.factor in factors.local_for:
        return False
    others = (factors.inputs[i] for i, x in enumerate(sources) if x not in dims)
    is_only_theirs = not any(piece.factor in places for places in others)
    return is_only_theirs and not factors.finish and all(piece.factor in x for x in factors.outputs)


def kind_of(site: Site) -> str:
    """The name of a built-in op; nothing for the user's code, whatever it is called."""
    op = site.operation.op
    return "" if isinstance(op, type | torch.nn.Module) else op_name(op)


def results_of(site: Site) -> list[Value]:
    return [(site.node, index) for index in range(len(site.operation.specs))]


def indexing(site: Site) -> list[tuple[int, Operand]]:
    """For an op that reads or writes by index: the dimensions of its first tensor, and indices."""
    kind, operation = kind_of(site), site.operation
    if kind == "embedding":
        return [(0, operation["indices"])]
    if kind not in READS_BY_INDEX | WRITES_BY_INDEX or not operation.operands[0].ndim:
        return []
    given = operation.arguments
    if isinstance(given.get("indices"), tuple):
        return [(dim, index) for dim, index in enumerate(given["indices"]) if index is not None]
    dim = (given["dim"] or 0) % operation.operands[0].ndim
    return [(dim, given.get("index") or given["indices"])]


class _Follower:
    def __init__(self, inputs: Mapping[fx.Node, int]) -> None:
        self.flow = RowFlow()
        self.sizes = {spec_of(node).sizes[dim] for node, dim in inputs.items()}
        for node, dim in inputs.items():
            self.flow.rows[node, 0] = Rows(Split(dim), frozenset([node]))
        # Index tensors made by a sort of rows: the order that reading by them takes, and gives.
        self.permutations: dict[Value, tuple[fx.Node | None, fx.Node | None]] = {}

    def visit(self, site: Site) -> None:
        flow, factors = self.flow, site.factors
        read = [i for i in range(len(site.sources)) if not factors or i not in factors.unread]
        given = {i: flow.rows[site.sources[i]] for i in read if site.sources[i] in flow.rows}
        sums = frozenset[fx.Node]().union(*(flow.summed.get(site.sources[i], ()) for i in read))
        if given:
            inputs = frozenset[fx.Node]().union(*(rows.inputs for rows in given.values()))
            if not any(
                way(site, given, inputs) for way in (self._by_rule, self._routed, self._unruled)
            ):
                flow.meetings[site.node] = inputs
                self._place_by_size(site, inputs)
        if site.node in flow.sums:
            sums |= {site.node}
        if sums:
            flow.summed |= {v: sums for v in results_of(site) if v not in flow.rows}

    def _by_rule(self, site: Site, given: dict[int, Rows], inputs: frozenset[fx.Node]) -> bool:
        factors = site.factors
        if factors is None:
            return False
        slices = {_slice_at(factors, index, rows.split) for index, rows in given.items()}
        orders = {rows.order for rows in given.values()}
        piece = slices.pop()
        if slices or piece is None or len(orders) > 1:
            return False
        if piece.factor in factors.local_for and piece.factor in ("c", "v"):
            # The classes of a softmax, or the entries of an embedding.
            return False
        self.flow.slices[site.node], order = piece, orders.pop()
        for value, places in zip(results_of(site), factors.outputs, strict=True):
            if place := places.get(piece.factor):
                self.flow.rows[value] = Rows(split_of(piece, place), inputs, order)
            else:
                self.flow.sums[site.node] = inputs
        # As in `order // k`, or a reshape for `gather`.
        moves = {self.permutations.get(site.sources[index]) for index in given}
        if len(moves) == 1 and (move := moves.pop()):
            self.permutations[site.node, 0] = move
        return True

    def _routed(self, site: Site, given: dict[int, Rows], inputs: frozenset[fx.Node]) -> bool:
        """Whether the op sorts rows by an integer key, or moves them by such a sort's indices."""
        kind, operands = kind_of(site), site.operation.operands
        if kind in SORTS:
            rows, move = given[0], self.permutations.get(site.sources[0])
            dim = site.operation["dim"] % operands[0].ndim
            if operands[0].spec.dtype.is_floating_point or dim != rows.split.dim:
                return False
            # Sorting a permutation gives its inverse.
            move = (move[1], move[0]) if move else (rows.order, site.node)
            self.permutations[results_of(site)[-1]] = move
            self.flow.rows |= dict.fromkeys(results_of(site), Rows(rows.split, inputs, move[1]))
            return True
        picks = [(d, i) for d, i in indexing(site) if site.sources[i.index] in self.permutations]
        if len(picks) != 1:
            return False
        (dim, index), result = picks[0], (site.node, 0)
        before, after = self.permutations[site.sources[index.index]]
        if kind in READS_BY_INDEX:
            if 0 not in given or (given[0].split.dim, given[0].order) != (dim, before):
                return False
            self._place_by_size(site, inputs, after)
        else:
            written = [rows for i, rows in given.items() if i not in (0, index.index)]
            if any(rows.order != after for rows in written):
                return False
            self._place_by_size(site, inputs, before)
            if not written:  # `inverse[order] = arange(n)`
                self.permutations[result] = after, before
        return result in self.flow.rows

    def _unruled(self, site: Site, given: dict[int, Rows], inputs: frozenset[fx.Node]) -> bool:
        """Whether rows stay apart, or give a statistic, in a way that no rule tells."""
        kind, results = kind_of(site), site.operation.results
        first = given.get(0)
        is_whole = not any(self._split_in(sizes) for sizes in results)
        if is_whole and (kind in STATISTICS or (kind in ACCUMULATIONS and not first)):
            self.flow.sums[site.node] = inputs
            return True
        if len({(rows.split.dim, rows.order) for rows in given.values()}) > 1:
            return False
        rows = next(iter(given.values()))
        if site.factors or not _leaves_alone(site, rows.split.dim):
            return False
        for value in results_of(site):
            sizes = value_spec(value).sizes
            if (split := self._split_in(sizes)) is not None:
                split = rows.split if split.dim == rows.split.dim else split
                self.flow.rows[value] = Rows(split, inputs, rows.order)
        return True

    def _place_by_size(
        self, site: Site, inputs: frozenset[fx.Node], order: fx.Node | None = None
    ) -> None:
        for value in results_of(site):
            if split := self._split_in(value_spec(value).sizes):
                self.flow.rows[value] = Rows(split, inputs, order)

    def _split_in(self, sizes: tuple[Dim, ...]) -> Split | None:
        """The first dimension that is a multiple of the batch, as batch times length is."""
        for dim, size in enumerate(sizes):
            for batch in self.sizes:
                inner = quotient(size, batch)
                if inner == 1 or (inner and not isinstance(batch, int)):
                    return Split(dim, 1, inner)
        return None


def _leaves_alone(site: Site, dim: int) -> bool:
    """Whether an op without a rule is known not to work along a dimension of its tensors."""
    kind, operation = kind_of(site), site.operation
    if kind in PASSIVE or (kind in ROW_BY_ROW and dim == 0):
        return True
    if kind == "index_put":  # A mask leaves elements where they are, and so does `arange`.
        moving = [d for d, i in indexing(site) if i.spec.dtype is not torch.bool and not i.counts]
        return dim not in moving
    if getattr(operation.op, "namespace", None) != "aten":
        return False
    along, ndim = operation.arguments.get("dim"), operation.operands[0].ndim
    if kind.startswith(BY_MATRIX) and "dim" not in operation.arguments:
        return dim < ndim - 2
    dims = along if isinstance(along, tuple | list) else [along]
    return bool(ndim and dims) and all(type(d) is int and d % ndim != dim for d in dims)


@lru_cache(maxsize=4096)
def _slice_at(factors: Factors, operand: int, split: Split) -> Slice | None:
    """The factor that an operand's rows lie in."""
    for name, place in factors.inputs[operand].items():
        if place.dim == split.dim:
            outer, inner = quotient(split.outer, place.outer), quotient(split.inner, place.inner)
            if outer is not None and inner is not None:
                return Slice(name, outer, inner)
    return None
