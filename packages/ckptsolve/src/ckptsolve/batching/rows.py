"""Which ops work row by row, so that they give a part of their result for a part of the batch.

The batch is a symbol, so shapes tell most of it. A value has rows if just one of its sizes is a
multiple of that symbol. An op keeps them apart if its results have them too, and if it is known
not to work along their dimension. Any op that isn't listed here is taken to mix rows.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import fx

from fxmeta import Dim, Size
from fxmeta.attention import MaskedAttention
from fxmeta.graph import (
    bind_arguments,
    is_by_rows,
    layers,
    op_name,
    overwrite,
    quotient,
    share_of,
    spec_of,
    tensor_inputs,
    tensor_specs,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOSSES = _names("""mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits soft_margin_loss""")
CLASS_LOSSES = _names("cross_entropy_loss nll_loss_nd nll_loss")
# Beside those that torch tags as pointwise.
ELEMENTWISE = _names("""__and__ __or__ __xor__ alias alpha_dropout bernoulli bernoulli_ clone
    broadcast_tensors complex contiguous detach dropout elu empty_like exponential_ fill
    floor_divide full_like gelu hardsigmoid hardswish hardtanh imag isclose leaky_relu log_sigmoid
    masked_fill mish native_dropout normal_ ones_like polar rand_like randn_like real relu6 rsub
    silu softplus to _to_copy uniform_ where zero zeros_like""")
# One that worked along the rows would leave none in its result, or need them twice in an operand.
BY_SHAPE = _names("""addmm all amax amin any argmax argmin baddbmm bilinear bmm count_nonzero
    layer_norm linalg_vector_norm linear logsumexp matmul max mean min mm movedim mT mv norm
    numpy_T one_hot outer permute prod rms_norm select stack std std_mean sum swapaxes swapdims t
    transpose unbind var var_mean view_as_complex view_as_real""")
ALONG_DIM = _names("""argsort cummax cummin cumprod cumsum diff flip glu index_add index_copy
    index_fill log_softmax logcumsumexp narrow roll select_scatter slice_scatter softmax sort
    topk""")
WRITTEN = ("src", "source", "prepend", "append")
RESHAPES = _names("reshape flatten unflatten unsqueeze")
FACTORIES = _names("empty full ones zeros")
JOINS = _names("cat concat concatenate")
CUTS = _names("chunk slice split split_with_sizes")
BY_INDEX = _names("gather scatter scatter_add scatter_reduce take_along_dim")
# Ops on samples, which lie along dimension 0: by the starts of their names.
ON_SAMPLES = (
    "conv1d", "conv2d", "conv3d", "conv_transpose", "convolution", "max_pool", "avg_pool",
    "adaptive_avg_pool", "adaptive_max_pool", "upsample_", "group_norm", "pixel_", "im2col",
    "col2im", "grid_sampler", "feature_dropout", "prelu",
)  # fmt: skip
RECURRENT = _names("lstm gru rnn_tanh rnn_relu")


class RowPlace(NamedTuple):
    """Where a tensor has the batch: its dimension `dim` is `[outer, batch, inner]`."""

    dim: int
    inner: Dim


# For the user's code: whether a node keeps apart the rows that its operands have at these places.
RowRule = Callable[[fx.Node, Mapping[fx.Node, RowPlace]], bool]


def aten_name(node: fx.Node) -> str:
    """The name of the ATen op that a node runs; nothing for any other code."""
    op = layers(node.target)[-1]
    return op_name(op) if getattr(op, "namespace", None) == "aten" else ""


def aten_arguments(node: fx.Node) -> dict[str, Any]:
    """Its arguments by name."""
    return bind_arguments(layers(node.target)[-1], node.args, node.kwargs)


def reduced_dims(node: fx.Node) -> list[int]:
    """The dimensions that a sum or a mean is taken over."""
    given = aten_arguments(node)
    ndim = len(spec_of(given["self"]).shape)
    return [dim % ndim for dim in given.get("dim") or range(ndim)] if ndim else []


class RowTracker:
    """Follows the rows of one graph, a node at a time.

    Attributes:
        batch: The symbol for the number of rows.
        places: For each node that has rows, their place in each of its tensors.
        counters: The nodes that number the rows of whatever batch they are run on.
    """

    def __init__(self, batch: sympy.Symbol, rule: RowRule | None = None) -> None:
        self.batch, self.rule = batch, rule
        self.places: dict[fx.Node, list[RowPlace]] = {}
        self.counters: set[fx.Node] = set()

    def varies(self, sizes: Iterable[Any]) -> bool:
        """Whether any size depends on the batch, as the count of what a mask picks does too."""
        symbols = (symbol for size in sizes for symbol in getattr(size, "free_symbols", ()))
        return any(symbol == self.batch or is_by_rows(symbol) for symbol in symbols)

    def touches(self, node: fx.Node) -> bool:
        """Whether a node takes or gives anything whose size or value depends on the batch's."""
        return any(map(self.gives_batch, (node, *node.all_input_nodes)))

    def gives_batch(self, node: fx.Node) -> bool:
        """Whether it gives such a thing."""
        if isinstance(node.target, Size):
            return self.varies([node.target.expr])
        return any(self.varies(spec.sizes) for spec in tensor_specs(node))

    def place_in(self, sizes: Sequence[Dim], inner: Dim | None = None) -> RowPlace | None:
        """The rows in a shape: with `inner` elements each, or else with as many as can be."""
        dims = [dim for dim, size in enumerate(sizes) if self.varies([size])]
        rest = quotient(sizes[dims[0]], self.batch) if len(dims) == 1 else None
        if not rest or self.varies([rest]) or (inner is not None and not quotient(rest, inner)):
            return None
        return RowPlace(dims[0], rest if inner is None else inner)

    def follow(self, node: fx.Node) -> bool:
        """Note the rows of a node's results, if it works row by row."""
        operands = self._operands(node)
        found = None if operands is None else self._result_places(node, operands)
        if found and None not in found:
            self.places[node] = found  # type: ignore[assignment]
        return node in self.places

    def sums_rows(self, node: fx.Node) -> bool:
        """Whether a node's result is the sum of its results for the parts of the batch."""
        name, operands = aten_name(node), self._operands(node)
        if not operands or self.gives_batch(node) or self._takes_batch_size(node):
            return False
        if name in LOSSES | CLASS_LOSSES:
            is_sum = aten_arguments(node)["reduction"] == 2
            return is_sum and self._are_alike(operands) and _has_loss_rows(node, operands)
        return name == "sum"

    def _operands(self, node: fx.Node) -> dict[fx.Node, RowPlace] | None:
        """Those with rows; `None` if any has the batch's size in another way."""
        varying = [source for source in tensor_inputs(node) if self.gives_batch(source)]
        if any(source not in self.places for source in varying):
            return None
        return {source: self.places[source][0] for source in varying}

    def _takes_batch_size(self, node: fx.Node) -> bool:
        sizes = (source for source in node.all_input_nodes if isinstance(source.target, Size))
        return any(map(self.gives_batch, sizes))

    def _are_alike(self, operands: Mapping[fx.Node, RowPlace]) -> bool:
        return len({(spec_of(x).sizes[at.dim], at.inner) for x, at in operands.items()}) == 1

    def _result_places(
        self, node: fx.Node, operands: dict[fx.Node, RowPlace]
    ) -> Sequence[RowPlace | None] | None:
        name, shapes = aten_name(node), [spec.sizes for spec in tensor_specs(node)]
        if node.target is operator.getitem:
            source: Any = node.args[0]
            inner = self.places[source][0].inner if source in self.places else None
            return None if inner is None else [self.place_in(sizes, inner) for sizes in shapes]
        if not operands:
            is_filled = name in FACTORIES and not self._is_filled_with_size(node)
            is_made = is_filled or name in ("expand", "repeat") or node in self.counters
            return [self.place_in(sizes) for sizes in shapes] if is_made else None
        first, at = next(iter(operands.items()))
        if name in RESHAPES:
            return [self._reshaped(spec_of(first).sizes, at, shapes[0])]
        if name in JOINS | CUTS | {"expand", "repeat"}:
            is_whole = self._keeps_blocks(node, operands)
            return [self.place_in(sizes, at.inner) for sizes in shapes] if is_whole else None
        if self._takes_batch_size(node) or not self._are_alike(operands):
            return None
        size, inner = spec_of(first).sizes[at.dim], at.inner
        if name == "repeat_interleave":
            is_even = len(tensor_inputs(node)) == 1 and aten_arguments(node)["dim"] is not None
            copies = quotient(shapes[0][at.dim], size) if is_even else None
            return [self.place_in(shapes[0], inner * copies)] if copies else None
        places = [self.place_in(sizes, inner) for sizes in shapes]
        if any(p is None or sizes[p.dim] != size for p, sizes in zip(places, shapes, strict=True)):
            return None
        return places if self._keeps_apart(node, operands) else None

    def _is_filled_with_size(self, node: fx.Node) -> bool:
        value = aten_arguments(node).get("fill_value")
        return isinstance(value, fx.Node) and self.gives_batch(value)

    def _reshaped(self, before: Sequence[Dim], at: RowPlace, after: Sequence[Dim]) -> Any:
        """As many elements follow each row in memory as before."""
        if (place := self.place_in(after)) is None:
            return None
        following = math.prod([at.inner, *before[at.dim + 1 :]])
        inner = quotient(following, math.prod(after[place.dim + 1 :]))
        return self.place_in(after, inner) if inner else None

    def _keeps_blocks(self, node: fx.Node, operands: Mapping[fx.Node, RowPlace]) -> bool:
        """Along the rows, whole batches may be joined, repeated and taken apart again."""
        if len(set(operands.values())) > 1:
            return False
        name, given, at = aten_name(node), aten_arguments(node), next(iter(operands.values()))
        if name in ("expand", "repeat"):
            return True
        ndim = len(tensor_specs(node)[0].shape)
        if given["dim"] % ndim != at.dim:
            return not self._takes_batch_size(node)
        if name in JOINS:
            return all(x in operands for x in given["tensors"])
        start = given.get("start") or 0
        start = getattr(start.target, "expr", 1) if isinstance(start, fx.Node) else start
        is_aligned = start == 0 or quotient(start, self.batch * at.inner) is not None
        # Only a size that follows the batch's cuts a smaller batch at the same blocks.
        end = given.get("end")
        is_open = not isinstance(end, int) or end >= 2**62
        return is_aligned and is_open and given.get("step", 1) == 1

    def _keeps_apart(self, node: fx.Node, operands: Mapping[fx.Node, RowPlace]) -> bool:
        name, dims = aten_name(node), {x: at.dim for x, at in operands.items()}
        if node.target in (overwrite, share_of):
            return True
        if isinstance(layers(node.target)[-1], MaskedAttention):
            are_leading = all(dim < len(spec_of(x).shape) - 2 for x, dim in dims.items())
            return are_leading and all(dims.get(x) == 0 for x in cast(Any, node.args[:3]))
        if not name:
            return self.rule is not None and self.rule(node, operands)
        given, op = aten_arguments(node), layers(node.target)[-1]
        # Counted from the end, as broadcasting does.
        trailing = {dim - len(spec_of(x).shape) for x, dim in dims.items()}
        if torch.Tag.pointwise in op.tags or name in ELEMENTWISE | BY_SHAPE:
            return True
        if name in LOSSES | CLASS_LOSSES:
            return _has_loss_rows(node, operands)
        if name in ALONG_DIM:
            x, along = given["self"], given.get("dims", given.get("dim"))
            along = along if isinstance(along, list | tuple) else [along]
            others = {dims[x] != dim % len(spec_of(x).shape) for dim in along} if x in dims else ()
            # As in `x[:, at] = ...`: a slice that has as many rows as `x` is all of it.
            is_whole = name == "slice_scatter" and dims.keys() == {x, given["src"]}
            if others != {True} and not is_whole:
                return False
            # An index serves all rows, so only what is written may have rows too.
            written = [given[key] for key in WRITTEN if isinstance(given.get(key), fx.Node)]
            ndim = len(spec_of(x).shape)
            is_dropped = name == "select_scatter" and along[0] % ndim > dims[x]
            return dims.keys() <= {x, *written} and all(
                _lands_on_rows(value, dims[x] - ndim + is_dropped, dims) for value in written
            )
        if name in BY_INDEX:
            x = given["self"]
            along = None if given["dim"] is None else given["dim"] % len(spec_of(x).shape)
            if x not in dims:  # A table that all rows look into.
                return set(dims.values()) == {along} and not name.startswith("scatter")
            return (
                len(dims) == len(tensor_inputs(node))
                and len({along, *dims.values()} - {None}) == 2
                and len(trailing) == 1
            )
        if name.startswith(ON_SAMPLES):
            return set(dims.values()) == {0} and node.args[0] in dims
        if name in RECURRENT:
            rows = 0 if given.get("batch_first") else 1
            return all(dim == (rows if x is given.get("input") else 1) for x, dim in dims.items())
        return self._keeps_apart_otherwise(name, given, dims, trailing)

    def _keeps_apart_otherwise(
        self, name: str, given: dict[str, Any], dims: dict[fx.Node, int], trailing: set[int]
    ) -> bool:
        match name:
            case "embedding":
                by_count = given["scale_grad_by_freq"] or given["sparse"]
                return given["weight"] not in dims and not by_count
            case "batch_norm":
                return not given["training"]
            case "instance_norm":
                return set(dims.values()) == {0} and given["running_mean"] is None
            case "scaled_dot_product_attention" | "tril" | "triu":
                return len(trailing) == 1 and max(trailing) < -2
            case "cosine_similarity":
                return len(trailing) == 1
            case "pad" | "constant_pad_nd":
                start = 2 * (-1 - max(trailing))
                return all(width == 0 for width in given["pad"][start : start + 2])
            case "unfold":
                return dims[given["self"]] != given["dimension"] % len(spec_of(given["self"]).shape)
            case "index_select":
                x = given["self"]
                return dims.get(x) != given["dim"] % len(spec_of(x).shape)
            case "index" | "index_put":
                return self._indexes_apart(name, given, dims)
            case "einsum":
                return _einsum_keeps(given["equation"], given["tensors"], dims)
        return False

    def _indexes_apart(self, name: str, given: dict[str, Any], dims: dict[fx.Node, int]) -> bool:
        x, indices = given["self"], list(given["indices"])
        used = [index for index in indices if index is not None]
        if any(spec_of(index).dtype in (torch.bool, torch.uint8) for index in used):
            return False
        if x not in dims:
            return name == "index"
        own = indices[dims[x]] if dims[x] < len(indices) else None
        if own is None:
            if any(index in dims for index in used):
                return False
            return name == "index" or _lands_on_rows(
                given["values"], _indexed_dim(x, indices, dims[x]), dims
            )
        return name == "index" and own in self.counters


def _lands_on_rows(value: fx.Node, dim: int, dims: Mapping[fx.Node, int]) -> bool:
    """Whether a value that is written has its rows at `dim`, from the end, or is broadcast there.

    Shapes alone don't tell: these ops don't tie the value's sizes to those of their target.
    """
    sizes = spec_of(value).sizes
    if value in dims:
        return dims[value] - len(sizes) == dim
    return len(sizes) < -dim or sizes[dim] == 1


def _indexed_dim(x: fx.Node, indices: Sequence[fx.Node | None], dim: int) -> int:
    """Where a dimension of `x` that has no index is in `x[indices]`, from the end."""
    used = {at: index for at, index in enumerate(indices) if index is not None}
    following = sum(at not in used for at in range(dim, len(spec_of(x).shape)))
    # Adjacent indices give their dimensions in place, and others give them first.
    if dim < min(used) and max(used) - min(used) < len(used):
        following += max(len(spec_of(index).shape) for index in used.values())
    return -following


def _has_loss_rows(node: fx.Node, operands: Mapping[fx.Node, RowPlace]) -> bool:
    """Whether each term of a loss is of one row: not so if the batch is its classes."""
    x = aten_arguments(node)["self"]
    if aten_name(node) in LOSSES:
        return len({at.dim - len(spec_of(n).shape) for n, at in operands.items()}) == 1
    return x in operands and len(spec_of(x).shape) > 1 and operands[x].dim != 1


def _einsum_keeps(equation: str, tensors: Sequence[fx.Node], dims: Mapping[fx.Node, int]) -> bool:
    """Whether the rows have one letter, which the result has too."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    letters = set()
    for term, x in zip(given.split(","), tensors, strict=True):
        if x in dims:
            hidden = len(spec_of(x).shape) - len(term.replace("...", ""))
            letters.add(term.replace("...", "." * hidden)[dims[x]])
    return bool(arrow) and len(letters) == 1 and letters.pop() in result
