"""The pass that makes one op of each mixture of experts that is written with grouped products.

The experts themselves are found by their form: products that share their groups, with elementwise
ops between. The routing around them is written in many ways, so it is known by its values: it is
run on a few narrow tokens, with a stand-in for the experts. It may hold no op that compares or
clips, so what it does for those routings it does for all.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import (
    Earlier,
    Experts,
    FeedForward,
    Projection,
    Size,
    Sizes,
    TensorSpec,
    arguments,
    copy_graph,
    evaluate,
    is_random,
    needed_nodes,
    node_meta,
    op_name,
    read_symbols_in,
    remove_dead_nodes,
    signature_of,
    spec_of,
)

aten = torch.ops.aten
PRODUCTS = {"_grouped_mm", "grouped_mm_fallback"}
# Beside those that torch tags as pointwise.
ELEMENTWISE = {"elu", "gelu", "hardtanh", "leaky_relu", "mish", "relu6", "silu", "softplus", "to"}
SHAPING = {"contiguous", "flatten", "reshape", "to", "unsqueeze"}
ROUTING = SHAPING | {
    "arange", "argsort", "bincount", "cat", "cumsum", "div", "empty_like", "floor_divide",
    "getitem", "histc", "index", "index_add", "index_copy", "index_put", "index_select", "mul",
    "sort", "split", "sum", "zeros_like",
}  # fmt: skip
# The sizes that the routing is tried at.
WIDTH, MOST_SIZE = 2, 7


class _NoMatch(Exception):
    pass


def fuse_experts(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each mixture of experts by `Experts`, in a copy if there is any."""
    if not any(map(_is_product, graph.graph.nodes)):
        return graph
    result, example = copy_graph(graph), signature_of(graph).example
    sizes = Sizes({name: min(size, MOST_SIZE) for name, size in example.items()})
    for down in [node for node in result.graph.nodes if _is_product(node)]:
        try:
            layers = _Layers(down)
            last, routing = _routing(layers, sizes)
        except _NoMatch:
            continue
        last.target, last.kwargs = Experts(layers.run, spec_of(last).dtype), {}
        last.args = *routing, *layers.weights
        node_meta(last)["module"] = node_meta(down).get("module", "")
    remove_dead_nodes(result.graph)
    result.recompile()
    return result


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _name(node: fx.Node) -> str:
    """Of a built-in op; nothing for the user's code, whatever it is called."""
    is_built_in = getattr(node.target, "namespace", None) in ("aten", "transformers")
    return op_name(node.target) if is_built_in or node.target is operator.getitem else ""


def _is_product(node: fx.Node) -> bool:
    if _name(node) not in PRODUCTS:
        return False
    left, right, ends, *rest = arguments(node).values()
    is_plain = ends is not None and all(value is None for value in rest)
    return is_plain and (len(spec_of(left).shape), len(spec_of(right).shape)) == (2, 3)


def _before(node: fx.Node, names: set[str]) -> fx.Node:
    """What a value was before these ops, if they leave its device and its gradient alone."""
    while _name(node) in names:
        ours, theirs = spec_of(node), spec_of(source := node.all_input_nodes[0])
        kinds = {(x.device, x.requires_grad, x.dtype.is_floating_point) for x in (ours, theirs)}
        if len(kinds) > 1:
            break
        node = source
    return node


def _lookup(node: Any) -> tuple[fx.Node, fx.Node] | None:
    """The table and the indices of `table[indices]`."""
    if not isinstance(node, fx.Node):
        return None
    args: Any = node.args
    if node.target is aten.index.Tensor and len(args[1]) == 1:
        return args[0], args[1][0]
    return (args[0], args[2]) if node.target is aten.index_select.default and args[1] == 0 else None


@dataclass
class _Layers:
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
        _require(self._steps)
        ups = sorted({up for up, *_ in self._parts.values()})
        self.rows = _before(ups[0].all_input_nodes[0], {"to"})
        projections, places, count = [], {}, 0
        for up in ups:
            left, _, ends, *_ = arguments(up).values()
            _require(ends is self.ends and _before(left, {"to"}) is self.rows)
            own = {node: part for node, part in self._parts.items() if part[0] is up}
            cut, *others = {part[2:] for part in own.values()}
            _require(not others and up.target is self.down.target)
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
        _require(all(self.nodes.issuperset(node.users) for node in self.nodes - {self.result}))

    def _visit(self, node: fx.Node) -> None:
        if node in self._steps or node in self._parts:
            return
        if part := self._part(node):
            self._parts[node] = part
            return
        tags = getattr(node.target, "tags", ())
        _require(_name(node) and (torch.Tag.pointwise in tags or _name(node) in ELEMENTWISE))
        _require(not is_random(node.target))
        _require(
            not any(isinstance(x, fx.Node | list | torch.device) for x in node.kwargs.values())
        )
        _require(not any(isinstance(x, list | torch.device) for x in node.args))
        for source in node.all_input_nodes:
            spec = node_meta(source)["spec"]
            _require(isinstance(spec, TensorSpec) and spec.sizes == spec_of(node).sizes)
            self._visit(source)
        self._steps[node] = None

    def _part(self, node: fx.Node) -> tuple[fx.Node, int, int, bool] | None:
        """A first layer's product, which of how many parts of it this is, and if they alternate."""
        if product := self._product_behind(node):
            return product, 0, 1, False
        is_pick = node.target is operator.getitem
        cut: Any = node.args[0] if is_pick else node
        if _name(cut) not in (("chunk", "split", "split_with_sizes") if is_pick else ("slice",)):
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
        products = (x for x in (node, *node.all_input_nodes) if _is_product(x))
        return next((x for x in products if self._biased(x) is node), None)

    def _biased(self, product: fx.Node) -> fx.Node:
        """The sum of a product and its bias, or else the product."""
        user = next(iter(product.users), product)
        if len(product.users) > 1 or user.target is not aten.add.Tensor or user.kwargs:
            return product
        found = user.args[0] is product and _lookup(user.args[1])
        stack, result = spec_of(product.all_input_nodes[1]), spec_of(product)
        is_bias = found and spec_of(found[0]).sizes == (stack.sizes[0], result.sizes[1])
        return user if is_bias and spec_of(user).dtype == result.dtype else product

    def _project(self, product: fx.Node) -> tuple[bool, bool]:
        """Note a product's weights, and tell if they are transposed and have a bias."""
        matrices: Any = product.args[1]
        is_swap = _name(matrices) == "transpose" and {d % 3 for d in matrices.args[1:]} == {1, 2}
        is_transposed = is_swap or _name(matrices) == "mT"
        self.weights.append(matrices.args[0] if is_transposed else matrices)
        self.nodes |= {product, biased := self._biased(product)}
        if biased is not product and (bias := _lookup(biased.args[1])):
            self.weights.append(bias[0])
            self.experts.add(bias[1])
        return is_transposed, biased is not product


def _routing(layers: _Layers, sizes: Sizes) -> tuple[fx.Node, tuple[fx.Node, fx.Node, fx.Node]]:
    """The block's last node; and its tokens, their chosen experts, and their gates."""
    if not (found := _lookup(layers.rows)):
        raise _NoMatch
    tokens, sort = found
    while _name(sort) not in ("sort", "argsort"):
        _require(_name(sort) in ROUTING and sort.all_input_nodes)
        sort = sort.all_input_nodes[0]
    chosen = _before(sort.all_input_nodes[0], {"flatten", "reshape"})
    shape = spec_of(chosen).sizes
    _require(len(shape) == 2 and shape[0] == spec_of(tokens).sizes[0])
    _require(not spec_of(chosen).dtype.is_floating_point and not read_symbols_in(shape))
    last, after = _combined(layers.result, (shape[0], spec_of(layers.result).sizes[1]))
    given = {tokens, chosen, layers.result}
    others = {x for node in after for x in node.all_input_nodes} - after
    gates, *more = {*_gates(others, given, shape)} or [None]
    if gates is None or more:
        raise _NoMatch
    given.add(gates)
    nodes = sorted(needed_nodes([last, layers.rows, layers.ends, *layers.experts], given) - given)
    for node in nodes:
        is_size = isinstance(node.target, Size) or isinstance(node_meta(node)["spec"], Sizes)
        _require(is_size or _name(node) in ROUTING)
    # A detached value has the right numbers, and the wrong gradient.
    for node in (n for n in nodes if isinstance(node_meta(n)["spec"], TensorSpec)):
        is_real = spec_of(node).dtype.is_floating_point and not _name(node).endswith("_like")
        sources = (node_meta(x)["spec"] for x in node.all_input_nodes)
        is_trained = any(getattr(spec, "requires_grad", False) for spec in sources)
        _require(not (is_real and is_trained) or spec_of(node).requires_grad)
    _require(_is_routing(layers, nodes, (tokens, chosen, gates), last, sizes))
    return last, (tokens, chosen, gates)


def _combined(result: fx.Node, shape: tuple[Any, Any]) -> tuple[fx.Node, set[fx.Node]]:
    """The first node with a row for each token that all of the experts' results flow into."""
    after, pending = {result}, set(result.users)
    while pending:
        pending.remove(node := min(pending))
        _require(_name(node) in ROUTING)
        after.add(node)
        is_summed = any(_name(each) in ("sum", "index_add") for each in after)
        if is_summed and not pending and getattr(node_meta(node)["spec"], "sizes", ()) == shape:
            return node, after - {result}
        pending.update(node.users)
    raise _NoMatch


def _gates(nodes: set[fx.Node], known: set[fx.Node], shape: tuple[Any, ...]) -> Iterator[fx.Node]:
    """The reals that these nodes are rearranged from, with one for each slot."""
    for node in nodes - known:
        spec = node_meta(node)["spec"]
        spec = spec[0] if isinstance(spec, tuple) else spec
        if not (isinstance(spec, TensorSpec) and spec.dtype.is_floating_point):
            continue
        is_moved = _name(node) in (*SHAPING, "index", "index_select", "split", "getitem")
        source = node_meta(node.all_input_nodes[0])["spec"] if is_moved else None
        if spec.sizes == shape and not (is_moved and len(getattr(source, "sizes", ())) == 1):
            if isinstance(node_meta(node)["spec"], TensorSpec):
                yield node
        elif is_moved:
            yield from _gates({node.all_input_nodes[0]}, known, shape)


def _is_routing(
    layers: _Layers, nodes: list[Any], inputs: tuple[fx.Node, ...], last: fx.Node, sizes: Sizes
) -> bool:
    shape = [evaluate(size, sizes) for size in spec_of(inputs[1]).sizes]
    experts, generator = spec_of(layers.weights[0]).shape[0], torch.Generator().manual_seed(0)
    with _torch.no_dispatch_modes(), torch.device("cpu"), torch.no_grad():
        tokens = torch.rand(shape[0], WIDTH, dtype=torch.float64, generator=generator)
        gates = torch.rand(shape, dtype=torch.float64, generator=generator)
        spread = torch.randint(experts, shape, generator=generator)
        for chosen in (spread, spread * 0, spread * 0 + experts - 1):
            values = dict(zip(inputs, (tokens, chosen, gates), strict=True))
            try:
                _run(layers, nodes, values, sizes)
            except (RuntimeError, IndexError, KeyError):
                return False
            wanted = (gates[..., None] * _stand_in(tokens[:, None], chosen[..., None])).sum(1)
            if values[last].shape != wanted.shape or not torch.allclose(values[last], wanted):
                return False
    return True


def _stand_in(rows: Tensor, experts: Tensor) -> Tensor:
    """It tells experts apart, and whether a gate was applied before it."""
    return (rows + experts).sin()


def _run(layers: _Layers, nodes: list[Any], values: dict[fx.Node, Any], sizes: Sizes) -> None:
    for node in sorted([*nodes, layers.result]):
        if node is layers.result:
            rows, ends = values[layers.rows], values[layers.ends].long()
            _require(ends.shape == spec_of(layers.weights[0]).shape[:1] and ends[-1] == len(rows))
            experts = torch.searchsorted(ends, torch.arange(len(rows)), right=True)
            _require(all(torch.equal(values[x].long(), experts) for x in layers.experts))
            values[node] = _stand_in(rows, experts[:, None])
        elif node.op == "placeholder":
            values[node] = sizes
        else:
            values[node] = _narrow_call(node, fx.node.map_arg(node.args, values.__getitem__))


def _narrow_call(node: Any, args: Any) -> Any:
    """A call on few tokens of few features, in float64 on the CPU."""
    name, spec = _name(node), node_meta(node)["spec"]
    kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
    if name == "to":
        return args[0].to(torch.float64 if spec.dtype.is_floating_point else spec.dtype)
    if name == "histc":  # CUDA counts integers.
        args = args[0].double(), *args[1:]
    elif name == "split":
        return args[0].tensor_split(len(spec), arguments(node)["dim"])
    elif name == "reshape" and args[0].ndim > 1 and args[0].is_floating_point():
        before = spec_of(node.all_input_nodes[0]).sizes
        if spec.sizes[-1] == before[-1] and args[0].shape[-1] == WIDTH:
            args = args[0], [*args[1][:-1], WIDTH]
    return node.target(*args, **kwargs)
