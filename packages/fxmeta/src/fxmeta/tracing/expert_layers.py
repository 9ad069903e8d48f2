"""Finds the experts of a mixture by their form: grouped products with elementwise ops between."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxmeta.graph import (
    Earlier,
    FeedForward,
    Projection,
    TensorSpec,
    arguments,
    is_random,
    node_meta,
    op_name,
    spec_of,
)

aten = torch.ops.aten
PRODUCTS = {"_grouped_mm", "grouped_mm_fallback"}
# Beside those that torch tags as pointwise.
ELEMENTWISE = {"elu", "gelu", "hardtanh", "leaky_relu", "mish", "relu6", "silu", "softplus", "to"}


class NoMatch(Exception):
    """The nodes aren't a mixture of experts that `Experts` computes."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatch


def built_in_name(node: fx.Node) -> str:
    """Of a built-in op; nothing for the user's code, whatever it is called."""
    is_built_in = getattr(node.target, "namespace", None) in ("aten", "transformers")
    return op_name(node.target) if is_built_in or node.target is operator.getitem else ""


def is_product(node: fx.Node) -> bool:
    if built_in_name(node) not in PRODUCTS:
        return False
    left, right, ends, *rest = arguments(node).values()
    is_plain = ends is not None and all(value is None for value in rest)
    return is_plain and (len(spec_of(left).shape), len(spec_of(right).shape)) == (2, 3)


def before(node: fx.Node, names: set[str]) -> fx.Node:
    """What a value was before these ops, if they leave its device and its gradient alone."""
    while built_in_name(node) in names:
        ours, theirs = spec_of(node), spec_of(source := node.all_input_nodes[0])
        kinds = {(x.device, x.requires_grad, x.dtype.is_floating_point) for x in (ours, theirs)}
        if len(kinds) > 1:
            break
        node = source
    return node


def lookup(node: Any) -> tuple[fx.Node, fx.Node] | None:
    """The table and the indices of `table[indices]`."""
    if not isinstance(node, fx.Node):
        return None
    args: Any = node.args
    if node.target is aten.index.Tensor and len(args[1]) == 1:
        return args[0], args[1][0]
    return (args[0], args[2]) if node.target is aten.index_select.default and args[1] == 0 else None


@dataclass
class ExpertLayers:
    """The experts that end in one product.

    Attributes:
        down: That product.
        weights: The op's last arguments.
        nodes: All that the op replaces, but for the routing.
        experts: The nodes that give each row's expert, for biases.
    """

    down: fx.Node
    weights: list[fx.Node] = field(default_factory=list)
    nodes: set[fx.Node] = field(default_factory=set)
    experts: set[fx.Node] = field(default_factory=set)

    def __post_init__(self) -> None:
        hidden, _, self.ends, *_ = arguments(self.down).values()
        self._steps: dict[fx.Node, None] = {}
        self._parts: dict[fx.Node, tuple[fx.Node, int, int, bool]] = {}
        self._visit(hidden)
        require(self._steps)
        ups = sorted({up for up, *_ in self._parts.values()})
        self.rows = before(ups[0].all_input_nodes[0], {"to"})
        places: dict[Any, Earlier] = {}
        projections, count = [], 0
        for up in ups:
            left, _, ends, *_ = arguments(up).values()
            require(ends is self.ends and before(left, {"to"}) is self.rows)
            own = {node: part for node, part in self._parts.items() if part[0] is up}
            cut, *others = {part[2:] for part in own.values()}
            require(not others and up.target is self.down.target)
            projections.append(Projection(*self._project(up), *cut))
            places |= {node: Earlier(count + part[1]) for node, part in own.items()}
            count += cut[0]
        places |= {node: Earlier(place) for place, node in enumerate(self._steps, count)}
        formula = tuple(
            (node.target, tuple(places.get(x, x) for x in node.args), tuple(node.kwargs.items()))  # type: ignore[arg-type]
            for node in self._steps
        )
        last = Projection(*self._project(self.down))
        self.run = FeedForward(tuple(projections), formula, last, self.down.target)  # type: ignore[arg-type]
        self.result = self._biased(self.down)
        self.nodes |= {*self._steps, *self._parts}
        require(all(self.nodes.issuperset(node.users) for node in self.nodes - {self.result}))

    def _visit(self, node: fx.Node) -> None:
        if node in self._steps or node in self._parts:
            return
        if part := self._part(node):
            self._parts[node] = part
            return
        tags = getattr(node.target, "tags", ())
        require(
            built_in_name(node)
            and (torch.Tag.pointwise in tags or built_in_name(node) in ELEMENTWISE)
        )
        require(not is_random(node.target))
        require(not any(isinstance(x, fx.Node | list | torch.device) for x in node.kwargs.values()))
        require(not any(isinstance(x, list | torch.device) for x in node.args))
        for source in node.all_input_nodes:
            spec = node_meta(source)["spec"]
            require(isinstance(spec, TensorSpec) and spec.sizes == spec_of(node).sizes)
            self._visit(source)
        self._steps[node] = None

    def _part(self, node: fx.Node) -> tuple[fx.Node, int, int, bool] | None:
        """A first layer's product, which of how many parts of it this is, and if they alternate."""
        if product := self._product_behind(node):
            return product, 0, 1, False
        is_pick = node.target is operator.getitem
        cut: Any = node.args[0] if is_pick else node
        if built_in_name(cut) not in (
            ("chunk", "split", "split_with_sizes") if is_pick else ("slice",)
        ):
            return None
        given = arguments(cut)
        product, width = self._product_behind(given["self"]), spec_of(node).shape[-1]
        whole = spec_of(given["self"]).shape[-1]
        if not product or given["dim"] not in (1, -1) or whole % width or cut.all_input_nodes[1:]:
            return None
        self.nodes.add(cut)
        if is_pick:
            pieces: Any = node_meta(cut)["spec"]
            is_even = len(pieces) * width == whole and len({x.shape for x in pieces}) == 1
            return (product, node.args[1], len(pieces), False) if is_even else None  # type: ignore[return-value]
        start, _, step = slice(given["start"], given["end"], given["step"]).indices(whole)
        if step == 1:
            return None if start % width else (product, start // width, whole // width, False)
        return (product, start, step, True) if start < step == whole // width else None

    def _product_behind(self, node: fx.Node) -> fx.Node | None:
        products = (x for x in (node, *node.all_input_nodes) if is_product(x))
        return next((x for x in products if self._biased(x) is node), None)

    def _biased(self, product: fx.Node) -> fx.Node:
        """The sum of a product and its bias, or else the product."""
        user = next(iter(product.users), product)
        if len(product.users) > 1 or user.target is not aten.add.Tensor or user.kwargs:
            return product
        found = user.args[0] is product and lookup(user.args[1])
        stack, result = spec_of(product.all_input_nodes[1]), spec_of(product)
        is_bias = found and spec_of(found[0]).sizes == (stack.sizes[0], result.sizes[1])
        return user if is_bias and spec_of(user).dtype == result.dtype else product

    def _project(self, product: fx.Node) -> tuple[bool, bool]:
        """Note a product's weights, and tell if they are transposed and have a bias."""
        matrices: Any = product.args[1]
        name = built_in_name(matrices)
        is_swap = name == "transpose" and {d % 3 for d in matrices.args[1:]} == {1, 2}
        is_transposed = is_swap or name == "mT"
        self.weights.append(matrices.args[0] if is_transposed else matrices)
        self.nodes |= {product, biased := self._biased(product)}
        if biased is not product and (bias := lookup(biased.args[1])):
            self.weights.append(bias[0])
            self.experts.add(bias[1])
        return is_transposed, biased is not product
