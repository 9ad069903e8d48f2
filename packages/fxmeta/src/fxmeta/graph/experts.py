"""A mixture of experts as one op: sort the tokens by expert, run each group, and weigh the results.

Each token has `k` *slots*, one for each expert that it has chosen. A *row* is a slot's copy of its
token, and rows are sorted by expert.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph.cases import Case, assumed_case

NO_SUCH_EXPERT = "A token has chosen an expert that doesn't exist."


class Groups:
    """Which rows belong to which expert.

    Attributes:
        ends: For each expert, the row after its last, as grouped products take it.
    """

    def __init__(self, ends: Tensor, rows: int, sizes: list[int] | None = None) -> None:
        self.ends, self._rows, self._sizes = ends, rows, sizes

    @classmethod
    def of(cls, sizes: list[int], device: torch.device) -> Groups:
        """From each expert's number of rows."""
        counts = torch.tensor(sizes, dtype=torch.int32, device=device)
        return cls(counts.cumsum(0, dtype=torch.int32), sum(sizes), sizes)

    @property
    def sizes(self) -> list[int]:
        """Each expert's number of rows. On a GPU, it may have to wait for them."""
        if self._sizes is None:
            self._sizes = self.ends.diff(prepend=self.ends.new_zeros(1)).tolist()
        return self._sizes

    def experts(self) -> Tensor:
        """Each row's expert."""
        rows = torch.arange(self._rows, dtype=torch.int32, device=self.ends.device)
        return torch.searchsorted(self.ends, rows, right=True)


def assumed_sizes(rows: int, experts: int, case: Case) -> list[int]:
    """Rows are usually spread evenly, and at worst all go to one expert."""
    if case is Case.WORST:
        return [rows] + [0] * (experts - 1)
    return [rows // experts + (expert < rows % experts) for expert in range(experts)]


class Projection(NamedTuple):
    """A product with each expert's matrix. With `parts`, its features are a gate's and its input's.

    Attributes:
        is_transposed: Whether a matrix is `[out, in]`, as a linear layer's is.
        has_bias: Whether a bias follows the matrices among the weights.
        parts: How many pieces the result is cut into.
        is_interleaved: Whether those alternate feature by feature.
    """

    is_transposed: bool
    has_bias: bool
    parts: int = 1
    is_interleaved: bool = False


class Earlier(NamedTuple):
    """In a formula, one of its inputs or the result of one of its steps."""

    place: int


@dataclass(frozen=True)
class FeedForward:
    """Experts that are two layers with an activation between.

    Attributes:
        ups: The products of the first layer.
        formula: The activation of all their parts, as elementwise ops with their arguments.
        down: The second layer.
        product: The grouped product that the model calls.
    """

    ups: tuple[Projection, ...]
    formula: tuple[tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]
    down: Projection
    product: Callable[..., Tensor]

    def __call__(
        self, rows: Tensor, groups: Groups, *weights: Tensor, gates: Tensor | None = None
    ) -> Tensor:
        """The rows' results; with `gates` as `[rows, 1]`, each times its own."""
        rest, values = list(weights), list[Tensor]()
        experts = groups.experts() if len(weights) > len(self.ups) + 1 else None

        def project(x: Tensor, projection: Projection, gates: Tensor | None = None) -> Tensor:
            matrices = rest.pop(0).mT if projection.is_transposed else rest.pop(0)
            x = (x if gates is None else x * gates).to(matrices.dtype).contiguous()
            y = x @ matrices[0] if len(matrices) == 1 else self.product(x, matrices, groups.ends)
            if not projection.has_bias:
                return y
            return y.add_(rest.pop(0)[experts] if gates is None else rest.pop(0)[experts] * gates)

        for up in self.ups:
            pieces = (-1, up.parts) if up.is_interleaved else (up.parts, -1)
            values += project(rows, up).unflatten(1, pieces).unbind(2 if up.is_interleaved else 1)
        for op, given, keywords in self.formula:
            args = [values[arg.place] if isinstance(arg, Earlier) else arg for arg in given]
            values.append(op(*args, **dict(keywords)))
        del values[:-1], args
        return project(values.pop(), self.down, gates)

    def is_narrow(self, weights: Sequence[Tensor]) -> bool:
        """Whether it has fewer hidden features than results, so that gates are cheaper there."""
        rows, columns = weights[-1 - self.down.has_bias].shape[1:]
        return columns < rows if self.down.is_transposed else rows < columns


@dataclass(frozen=True)
class Experts:
    """The op, which takes `tokens [t, d]`, `chosen [t, k]`, `gates [t, k]` and stacked weights.

    Attributes:
        run: Gives the experts' results for `(rows, groups, *weights)`.
        dtype: Of the result.
        is_in_tuple: Whether it gives that as a leaf does, in a tuple.
    """

    run: Callable[..., Tensor]
    dtype: torch.dtype
    is_in_tuple: bool = False
    __name__ = "experts"
    has_cases = True

    def __call__(self, tokens: Tensor, chosen: Tensor, gates: Tensor, *weights: Tensor) -> Any:
        order, starts = sort_slots(chosen, len(weights[0]))
        if case := assumed_case(tokens):
            groups = Groups.of(assumed_sizes(len(order), len(weights[0]), case), tokens.device)
        else:
            # The kernels would leave the rows of an expert that doesn't exist as they found them.
            _torch.ASSERT_ASYNC(starts[-1] - starts[0] == len(order), NO_SUCH_EXPERT)
            groups = Groups(starts[1:], len(order))
        run, how = self.run, (order, chosen.shape)
        if isinstance(run, FeedForward) and run.is_narrow(weights):
            gates = gates.reshape(-1, 1).index_select(0, order)
            results = run(_ToRows.apply(tokens, *how), groups, *weights, gates=gates)
            return _ToTokens.apply(results, *how).to(self.dtype)
        results = _by_slot(run(_ToRows.apply(tokens, *how), groups, *weights), order)
        return self.combined(results, gates)

    def combined(self, results: Tensor, gates: Tensor) -> Any:
        """The op's result from those of all slots."""
        total = _weighted_sum(results, gates).to(self.dtype)
        return (total,) if self.is_in_tuple else total


def sort_slots(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The slots in the order of their experts, and the edges between the experts in that order."""
    keys, order = chosen.reshape(-1).sort(stable=True)
    edges = torch.arange(experts + 1, dtype=keys.dtype, device=keys.device)
    return order, torch.searchsorted(keys, edges, out_int32=True)


def _weighted_sum(results: Tensor, gates: Tensor) -> Tensor:
    """For each token, the sum over its slots' results, each times its gate."""
    results, gates = results.unflatten(0, gates.shape), gates.unsqueeze(-1)
    if gates.itemsize <= results.itemsize:
        return (results * gates).sum(1)
    # In the gates' dtype, all products at once would take twice the memory of the results.
    terms: Sequence[Any] = list(zip(results.unbind(1), gates.unbind(1), strict=True))
    total: Tensor = torch.mul(*terms[0])
    for term in terms[1:]:
        total = total.addcmul(*term)
    return total


class _ToRows(torch.autograd.Function):
    """Tokens to rows. Indexing would do, but its backward sorts, or adds in any order."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(order)
        ctx.shape = shape
        return tokens.index_select(0, order // shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ToTokens.apply(gradient, *ctx.saved_tensors, ctx.shape), None, None


class _ToTokens(torch.autograd.Function):
    """The sum of each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(order)
        ctx.shape = shape
        return _by_slot(rows, order).unflatten(0, shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _ToRows.apply(gradient, *ctx.saved_tensors, ctx.shape), None, None


def _by_slot(rows: Tensor, order: Tensor) -> Tensor:
    return rows.new_empty(rows.shape).index_copy_(0, order, rows)
