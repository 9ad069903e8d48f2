"""The pass that gives an RMSNorm which a model spells out its own kernel.

As for activations, a formula is recognised by its values. It has one mean or sum over the last
dimension, and otherwise only smooth ops and casts.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from fxmeta import _torch
from fxmeta.graph import RmsNorm, TensorSpec, arguments, copy_graph, node_meta, spec_of

aten = torch.ops.aten
REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList)
SMOOTH = {
    aten.add, aten.mul, aten.div, aten.pow, aten.square, aten.sqrt, aten.rsqrt, aten.reciprocal,
}  # fmt: skip
CASTS = (aten.to.dtype, aten.to.dtype_layout)
TOLERANCE = 1e-10


class _Norm(NamedTuple):
    nodes: list[fx.Node]
    source: fx.Node
    weight: fx.Node | None
    eps: float


class _FormulaValue(NamedTuple):
    """In a formula, its input or the result of one of its ops."""

    place: int


def fuse_norms(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each formula for RMSNorm by that op, in a copy if there is any."""
    if not any(map(_norm_around, graph.graph.nodes)):
        return graph
    result = copy_graph(graph)
    for reduction in [node for node in result.graph.nodes if node.target in REDUCTIONS]:
        if norm := _norm_around(reduction):
            *inner, last = norm.nodes
            width = spec_of(norm.source).shape[-1]
            last.target, last.kwargs = RmsNorm(), {}
            last.args = norm.source, [width], norm.weight, norm.eps
            for node in reversed(inner):
                if not node.users:
                    result.graph.erase_node(node)
    result.recompile()
    return result


def _norm_around(reduction: fx.Node) -> _Norm | None:
    if reduction.target not in REDUCTIONS or not _is_over_features(reduction):
        return None
    square = reduction.all_input_nodes[0]
    if not _is_smooth(square) or len(square.all_input_nodes) != 1 or len(square.users) != 1:
        return None
    source = wide = square.all_input_nodes[0]
    if _is_cast(wide) and _itemsize(wide.all_input_nodes[0]) < _itemsize(wide):
        source = wide.all_input_nodes[0]
    elif _is_cast(wide) and _itemsize(wide.all_input_nodes[0]) > _itemsize(wide):
        return None  # Other rounding here would show in a model that is otherwise more exact.
    nodes = [square, reduction]
    while nodes[-1] is reduction or not {source, wide} & set(nodes[-1].all_input_nodes):
        user = _only_user(nodes[-1])
        if (
            not user
            or not _is_smooth(user)
            or set(user.all_input_nodes) - {nodes[-1], source, wide}
        ):
            return None
        nodes.append(user)
    if spec_of(wide).dtype == torch.float16:
        return None  # The formula overflows where the kernel doesn't, which `GradScaler` sees.
    is_real = all(spec_of(x).dtype.is_floating_point for x in (source, wide))
    if not is_real or spec_of(nodes[-1]).dtype != spec_of(wide).dtype:
        return None
    if (eps := _epsilon(nodes, source, wide)) is None:
        return None
    # The kernel computes in float32 by itself, so it takes the place of a pair of casts too.
    back = _only_user(nodes[-1])
    if (
        source is not wide
        and back
        and _is_cast(back)
        and spec_of(back).dtype == spec_of(source).dtype
    ):
        nodes = [wide, *nodes, back]
    else:
        source = wide
    weight = _weight_after(nodes[-1])
    return _Norm([*nodes, *nodes[-1].users] if weight else nodes, source, weight, eps)


def _is_over_features(reduction: fx.Node) -> bool:
    call = arguments(reduction)
    sizes = spec_of(call["self"]).sizes
    is_last = list(call["dim"] or ()) in ([-1], [len(sizes) - 1])
    is_fixed = bool(sizes) and isinstance(sizes[-1], int) and sizes[-1] > 1
    return is_last and is_fixed and call["keepdim"] and call["dtype"] is None


def _is_smooth(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in SMOOTH and not node.kwargs


def _is_cast(node: fx.Node) -> bool:
    """Of the dtype alone, and with its gradient."""
    if node.target not in CASTS or arguments(node)["memory_format"] is not None:
        return False
    before, after = spec_of(node.all_input_nodes[0]), spec_of(node)
    return (before.device, before.requires_grad) == (after.device, after.requires_grad)


def _itemsize(node: fx.Node) -> int:
    return spec_of(node).dtype.itemsize


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _weight_after(normed: fx.Node) -> fx.Node | None:
    """What the result's only reader multiplies each feature by, if that is all it does."""
    user = _only_user(normed)
    if not user or user.target is not aten.mul.Tensor or len(user.all_input_nodes) != 2:
        return None
    weight = next(node for node in user.all_input_nodes if node is not normed)
    spec, ours = node_meta(weight)["spec"], spec_of(normed)
    if not isinstance(spec, TensorSpec):
        return None
    return weight if (spec.sizes, spec.dtype) == (ours.sizes[-1:], ours.dtype) else None


def _epsilon(nodes: list[Any], source: fx.Node, wide: fx.Node) -> float | None:
    """The one with which `rms_norm` equals the formula, on rows of every magnitude."""
    places = {source: _FormulaValue(0), wide: _FormulaValue(0)} | {
        n: _FormulaValue(i) for i, n in enumerate(nodes, 1)
    }
    formula = []
    for node in nodes:
        args = node.args[:1] if node.target in REDUCTIONS else node.args
        formula.append((node.target, tuple(places.get(arg, arg) for arg in args)))
    shape = spec_of(source).shape
    return _matching_epsilon(tuple(formula), len(shape), shape[-1])


@cache
def _matching_epsilon(formula: tuple[tuple[Any, Any], ...], ndim: int, width: int) -> float | None:
    numbers = [x for _, args in formula for x in args if type(x) in (int, float) and x > 0]
    with _torch.no_dispatch_modes(), torch.no_grad():
        scales = torch.logspace(-24, 4, 15, dtype=torch.float64, device="cpu")
        row = torch.arange(1, width + 1, dtype=torch.float64, device="cpu").sin()
        x = torch.outer(scales, row).view(*[1] * (ndim - 2), -1, width)
        values = [x]
        for op, given in formula:
            args = [values[arg.place] if isinstance(arg, _FormulaValue) else arg for arg in given]
            values.append(op(*args, [-1], True) if op in REDUCTIONS else op(*args))
        for eps in (0.0, *numbers, *(n / width for n in numbers)):
            fused = aten.rms_norm(x, [width], None, eps)
            if torch.allclose(values[-1], fused, TOLERANCE, 0.0):
                return float(eps)
    return None
