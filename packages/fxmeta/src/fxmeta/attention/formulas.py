"""A mask as a formula in vectors, each of which has a value for every query or for every key.

A size may stand in for a vector. Any tile of the mask can be computed alone. Interval arithmetic on
the vectors' least and greatest values tells, without that, whether a tile hides all or nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta.graph import Earlier, TensorSpec, node_meta, op_name, spec_of

Interval = tuple[Any, Any]
# By ATen's names. `query` and `key` are positions.
OPS: dict[str, Callable[..., Any]] = {
    "abs": operator.abs, "add": operator.add, "and": operator.and_, "eq": operator.eq,
    "ge": operator.ge, "gt": operator.gt, "le": operator.le, "lt": operator.lt, "ne": operator.ne,
    "not": operator.invert, "or": operator.or_, "sub": operator.sub,
}  # fmt: skip
LOGICAL = {"and", "or", "not"}
QUERY, KEY = Earlier(0), Earlier(1)
# Sums of these can't overflow where the model's own don't.
INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class MaskFormula:
    """True where a query sees a key.

    Attributes:
        steps: Names of `OPS` with their arguments, or `"vector"` with its place among the vectors.
            The values start with the queries' and the keys' positions, and the last is the mask.
    """

    steps: tuple[tuple[str, tuple[Any, ...]], ...]

    def at(self, vectors: Sequence[Tensor], queries: Tensor, keys: Tensor) -> Tensor:
        """The mask from the positions and the vectors' values there, which all broadcast."""
        return self._run(vectors, [queries, keys], lambda name, *args: OPS[name](*args))  # type: ignore[no-any-return]

    def bounds(self, vectors: Sequence[Interval], queries: Interval, keys: Interval) -> Interval:
        """Whether it is surely true, and whether it may be, for any values in these intervals."""
        return self._run(vectors, [queries, keys], _bound)  # type: ignore[no-any-return]

    def _run(self, vectors: Sequence[Any], values: list[Any], apply: Callable[..., Any]) -> Any:
        for name, given in self.steps:
            args = [values[arg.place] if isinstance(arg, Earlier) else arg for arg in given]
            values.append(vectors[args[0]] if name == "vector" else apply(name, *args))
        return values[-1]


def _bound(name: str, *args: Any) -> Interval:
    intervals = [arg if isinstance(arg, tuple) else (arg, arg) for arg in args]
    (low, high), (other_low, other_high) = intervals[0], intervals[-1]
    match name:
        case "add" | "and" | "or":
            return OPS[name](low, other_low), OPS[name](high, other_high)
        case "sub" | "ge" | "gt":
            return OPS[name](low, other_high), OPS[name](high, other_low)
        case "le" | "lt":
            return OPS[name](high, other_low), OPS[name](low, other_high)
        case "not":
            return ~high, ~low
        case "abs":
            return torch.maximum(low, -high).clamp(min=0), torch.maximum(high, -low)
        case "eq":
            is_one_value = (low == other_high) & (high == other_low)
            return is_one_value, (low <= other_high) & (high >= other_low)
    return _bound("not", _bound("eq", *args))


def as_rows(vector: Tensor | int) -> Tensor:
    """In the shape `[rows, 1, queries, keys]`, in which at most one of the last two isn't 1."""
    vector = torch.as_tensor(vector)
    *leading, queries, keys = 1, 1, *vector.shape
    return vector.reshape(torch.Size(leading).numel(), 1, queries, keys)


def formula_of(mask: fx.Node) -> tuple[MaskFormula, list[fx.Node]] | None:
    """A boolean mask's formula and vectors, if it has one and is the same for all heads."""
    spec = spec_of(mask)
    is_for_all_heads = len(spec.shape) in (2, 3, 4) and spec.sizes[-3:-2] in ((), (1,))
    if spec.dtype != torch.bool or not is_for_all_heads:
        return None
    reader = _FormulaReader(spec.sizes[-2:])
    last = reader.read(mask)
    if last is None:
        return None
    # Nothing that is read last is read twice, unless it is all there is.
    steps = (
        reader.steps
        if last.place == len(reader.steps) + 1
        else [*reader.steps, ("and", (last, last))]
    )
    return MaskFormula(tuple(steps)), reader.vectors


class _FormulaReader:
    def __init__(self, square: tuple[Any, ...]) -> None:
        self.square = square
        self.steps: list[tuple[str, tuple[Any, ...]]] = []
        self.vectors: list[fx.Node] = []
        self.known: dict[fx.Node, Earlier | None] = {}

    def read(self, node: fx.Node) -> Earlier | None:
        if node not in self.known:
            self.known[node] = self._read(node)
        return self.known[node]

    def _step(self, name: str, *args: Any) -> Earlier:
        self.steps.append((name, args))
        return Earlier(len(self.steps) + 1)

    def _read(self, node: Any) -> Earlier | None:
        spec: Any = node_meta(node)["spec"]
        if not (type(spec) is int or getattr(spec, "dtype", None) in (torch.bool, *INTEGERS)):
            return None
        if 1 in (1, 1, *getattr(spec, "sizes", ()))[-2:]:
            self.vectors.append(node)
            return self._step("vector", len(self.vectors) - 1)
        if getattr(node.target, "namespace", None) != "aten" or spec.sizes[-2:] != self.square:
            return None
        name = op_name(node.target).strip("_").removeprefix("logical_").removeprefix("bitwise_")
        if name in ("ones", "new_ones", "zeros", "new_zeros") and spec.dtype == torch.bool:
            return self._step("ge" if name.endswith("ones") else "lt", QUERY, 0)
        sources: list[Any] = [node_meta(x)["spec"] for x in node.all_input_nodes]
        if not sources or not isinstance(sources[0], TensorSpec):
            return None
        if name in ("clone", "contiguous", "expand", "slice", "to", "unsqueeze"):
            is_same = (sources[0].dtype, sources[0].device) == (spec.dtype, spec.device)
            is_whole = name == "expand" or _long_sizes(sources[0]) == _long_sizes(spec)
            return self.read(node.args[0]) if is_same and is_whole else None
        args = [self.read(x) if isinstance(x, fx.Node) else x for x in node.args]
        if node.kwargs or not all(isinstance(x, Earlier) or type(x) is int for x in args):
            return None
        if name in ("tril", "triu") and spec.dtype == torch.bool:
            edge = self._step("add", QUERY, *(args[1:] or [0]))
            return self._step(
                "and", args[0], self._step("le" if name == "tril" else "ge", KEY, edge)
            )
        if name in ("neg", "rsub"):
            name, args = "sub", [*(args[1:] or [0]), args[0]]
        name = "and" if name == "mul" and spec.dtype == torch.bool else name
        are_booleans = {getattr(source, "dtype", None) == torch.bool for source in sources}
        if name not in OPS or len(args) > 2 or are_booleans != {name in LOGICAL}:
            return None
        return None if name in LOGICAL and int in map(type, args) else self._step(name, *args)


def _long_sizes(spec: TensorSpec) -> list[Any]:
    return [size for size in spec.sizes if size != 1]
