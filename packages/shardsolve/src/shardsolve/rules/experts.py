"""Mixtures of experts, by tokens, by experts and by hidden features.

Tokens and experts may be cut along the same axis, and rows then travel to their experts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fxmeta.costing import opaque_in
from fxmeta.graph import Experts, FeedForward, Groups, in_context_of
from shardsolve.rules.dispatching import PlacedExperts
from shardsolve.spmd import Factors, LocalCall, Operand, Operation, Pairing, register_rule

# Grouped kernels want each row of a matrix to start at a multiple of this many bytes.
ALIGNMENT = 16


@register_rule(Experts)
def experts(op: Operation) -> Factors:
    run: FeedForward | _OwnExperts = op.op.run
    if isinstance(run, _OwnExperts):
        return run.factors(op, op.op, op.operands)
    weights, hidden = iter(op.operands[3:]), dict[Operand, tuple[int, Any]]()
    sizes = {"_aligned": max(1, ALIGNMENT // op.operands[3].spec.dtype.itemsize)}
    for index, up in enumerate(run.ups):
        sizes[parts := f"_parts{index}"] = up.parts
        names = ("h", "_aligned", parts) if up.is_interleaved else (parts, "h", "_aligned")
        hidden[next(weights)] = 1 if up.is_transposed else 2, names
        if up.has_bias:
            hidden[next(weights)] = 1, names
    hidden[next(weights)] = 2 if run.down.is_transposed else 1, ("h", "_aligned")
    return _factors(op, op.op, op.operands, hidden, list(weights), sizes)


def expert_factors(
    op: Operation,
    run: Callable[..., Tensor],
    *,
    tokens: Operand,
    chosen: Operand,
    gates: Operand,
    hidden: Mapping[Operand, int] | None = None,
    added: Sequence[Operand] = (),
) -> Factors:
    """Describe an op as a mixture of experts. A rule returns this.

    The op must give, for each token, the sum of its chosen experts' results times their gates.
    All its other tensor arguments are weights, with one entry for each expert along dimension 0.

    Args:
        op: What the rule was given.
        run: Called as `run(rows, sizes, *weights)`. `rows` are tokens sorted by expert, and `sizes`
            lists how many each expert has, which may be 0. It gives a result for each row. The
            weights are in the op's order, and may be those of only some experts.
        tokens: The argument of shape `[tokens, features]`.
        chosen: The experts' numbers, as `[tokens, k]`.
        gates: What their results are multiplied by, as `[tokens, k]`.
        hidden: For each weight that has the hidden features, their dimension. The result must be
            a sum over them. By default they aren't split.
        added: With `hidden`, the weights that are added to that sum, as a last bias is.

    Raises:
        ValueError: If the arguments or the result have other shapes.
    """
    weights = [x for x in op.operands if x not in (tokens, chosen, gates)]
    shapes = [tokens.sizes, chosen.sizes, gates.sizes, *op.results]
    if len(shapes) != 4 or {(len(x), *x[:1]) for x in shapes} != {(2, *tokens.sizes[:1])}:
        raise ValueError(
            "expert_factors needs tokens, chosen, gates and one result, each a matrix with a row "
            f"for each token. Their shapes are {', '.join(str(list(x)) for x in shapes)}"
        )
    if chosen.sizes != gates.sizes or chosen.spec.dtype.is_floating_point:
        raise ValueError("expert_factors needs chosen to be integers, in the shape of gates")
    if len({x.sizes[:1] for x in weights}) != 1 or not weights[0].ndim:
        raise ValueError(
            "expert_factors needs weights that are stacked by expert along dimension 0. The other "
            f"tensor arguments have the shapes {[list(x.sizes) for x in weights]}"
        )
    operands = tokens, chosen, gates, *weights
    dims = tuple((operands.index(x), dim % x.ndim) for x, dim in (hidden or {}).items())
    own = _OwnExperts(run, dims, tuple(map(operands.index, added)))
    whole = Experts(own, op.specs[0].dtype, opaque_in(op.target) is not None)
    stand_in: LocalCall = in_context_of(op.target, whole), operands, {}
    return replace(own.factors(op, whole, operands), stand_in=stand_in)


@dataclass(frozen=True)
class _OwnExperts:
    """What `expert_factors` was told, with weights by their places among the op's arguments."""

    run: Callable[..., Tensor]
    hidden: tuple[tuple[int, int], ...]
    added: tuple[int, ...]

    def __call__(self, rows: Tensor, groups: Groups, *weights: Tensor) -> Tensor:
        return self.run(rows, groups.sizes, *weights)

    def factors(self, op: Operation, whole: Experts, operands: Sequence[Operand]) -> Factors:
        hidden = {operands[place]: (dim, "h") for place, dim in self.hidden}
        return _factors(op, whole, operands, hidden, [operands[i] for i in self.added], {})


def _factors(
    op: Operation,
    whole: Experts,
    operands: Sequence[Operand],
    hidden: Mapping[Operand, tuple[int, Any]],
    added: Sequence[Operand],
    sizes: dict[str, int],
) -> Factors:
    patterns: dict[Operand, list[Any]] = {x: ["t", None] for x in operands[:3]}
    patterns |= {x: ["e", *[None] * (x.ndim - 1)] for x in operands[3:]}
    for x, (dim, names) in hidden.items():
        patterns[x][dim] = names
    factors = op.factors(
        [patterns[x] for x in op.operands],
        [["t", None]],
        sizes=sizes,
        added=[x.index for x in added],
        rewrite=lambda part: (in_context_of(op.target, whole), tuple(operands), {}),
        local=PlacedExperts(whole),
        local_for=["e"],
    )
    return replace(factors, pairing=Pairing("t", "e", is_partner_free=True), indivisible=("e",))
