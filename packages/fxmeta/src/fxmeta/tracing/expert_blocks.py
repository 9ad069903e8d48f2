"""The pass that makes one op of each mixture of experts that is written with grouped products.

The routing around the experts is written in many ways, so it is known by its values: it is run on a
few narrow tokens, with a stand-in for the experts. It may hold no op that compares or clips, so
what it does for those routings it does for all.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import (
    Dim,
    Experts,
    Size,
    Sizes,
    TensorSpec,
    arguments,
    copy_graph,
    evaluate,
    needed_nodes,
    node_meta,
    read_symbols_in,
    remove_dead_nodes,
    signature_of,
    spec_of,
)
from fxmeta.tracing.expert_layers import (
    ExpertLayers,
    NoMatch,
    before,
    built_in_name,
    is_product,
    lookup,
    require,
)

ZEROS = {"new_zeros", "zeros"}
SHAPING = {"contiguous", "flatten", "reshape", "to", "unsqueeze"}
ROUTING = SHAPING | {
    "arange", "argsort", "cat", "cumsum", "div", "empty_like", "floor_divide",
    "getitem", "histc", "index", "index_add", "index_copy", "index_put", "index_select", "mul",
    "ones_like", "sort", "split", "sum", "zeros_like", *ZEROS,
}  # fmt: skip
# The sizes that the routing is tried at.
WIDTH, MOST_SIZE = 2, 7


def fuse_experts(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each mixture of experts by `Experts`, in a copy if there is any."""
    if not any(map(is_product, graph.graph.nodes)):
        return graph
    result, example = copy_graph(graph), signature_of(graph).example
    sizes = Sizes({name: min(size, MOST_SIZE) for name, size in example.items()})
    for down in [node for node in result.graph.nodes if is_product(node)]:
        try:
            layers = ExpertLayers(down)
            last, routing = _routing(layers, sizes)
        except NoMatch:
            continue
        last.target, last.kwargs = Experts(layers.run, spec_of(last).dtype), {}
        last.args = *routing, *layers.weights
        node_meta(last)["module"] = node_meta(down).get("module", "")
    remove_dead_nodes(result.graph)
    result.recompile()
    return result


def _routing(
    layers: ExpertLayers, sizes: Sizes
) -> tuple[fx.Node, tuple[fx.Node, fx.Node, fx.Node]]:
    """The block's last node; and its tokens, their chosen experts, and their gates."""
    if not (found := lookup(layers.rows)):
        raise NoMatch
    tokens, sort = found
    while built_in_name(sort) not in ("sort", "argsort"):
        require(built_in_name(sort) in ROUTING and sort.all_input_nodes)
        sort = sort.all_input_nodes[0]
    chosen = before(sort.all_input_nodes[0], {"flatten", "reshape", "to"})
    shape = spec_of(chosen).sizes
    require(len(shape) == 2 and shape[0] == spec_of(tokens).sizes[0])
    require(not spec_of(chosen).dtype.is_floating_point and not read_symbols_in(shape))
    last, after = _combined(layers.result, shape[0])
    given = {tokens, chosen, layers.result}
    others = {x for node in after for x in node.all_input_nodes} - after
    gates, *more = {*_gates(others, given, shape)} or [None]
    if gates is None or more:
        raise NoMatch
    given.add(gates)
    nodes = sorted(needed_nodes([last, layers.rows, layers.ends, *layers.experts], given) - given)
    for node in nodes:
        is_size = isinstance(node.target, Size) or isinstance(node_meta(node)["spec"], Sizes)
        require(is_size or built_in_name(node) in ROUTING)
    # A detached value has the right numbers, and the wrong gradient.
    for node in (n for n in nodes if isinstance(node_meta(n)["spec"], TensorSpec)):
        is_new = built_in_name(node).endswith(("_like", "zeros"))
        is_real = spec_of(node).dtype.is_floating_point and not is_new
        sources = (node_meta(x)["spec"] for x in node.all_input_nodes)
        is_trained = any(getattr(spec, "requires_grad", False) for spec in sources)
        require(not (is_real and is_trained) or spec_of(node).requires_grad)
    require(_is_routing(layers, nodes, (tokens, chosen, gates), last, sizes))
    return last, (tokens, chosen, gates)


def _combined(result: fx.Node, tokens: Dim) -> tuple[fx.Node, set[fx.Node]]:
    """The first node with a row for each token that all of the experts' results flow into."""
    after, pending = {result}, set(result.users)
    while pending:
        pending.remove(node := min(pending))
        require(built_in_name(node) in ROUTING)
        after.add(node)
        is_summed = any(built_in_name(each) in ("sum", "index_add") for each in after)
        sizes: Any = getattr(node_meta(node)["spec"], "sizes", ())
        if is_summed and not pending and len(sizes) == 2 and sizes[0] == tokens:
            return node, after - {result}
        pending.update(node.users)
    raise NoMatch


def _gates(nodes: set[fx.Node], known: set[fx.Node], shape: tuple[Any, ...]) -> Iterator[fx.Node]:
    """The reals that these nodes are rearranged from, with one for each slot."""
    for node in nodes - known:
        spec = node_meta(node)["spec"]
        spec = spec[0] if isinstance(spec, tuple) else spec
        if not (isinstance(spec, TensorSpec) and spec.dtype.is_floating_point):
            continue
        is_moved = built_in_name(node) in (*SHAPING, "index", "index_select", "split", "getitem")
        source = node_meta(node.all_input_nodes[0])["spec"] if is_moved else None
        if spec.sizes == shape and not (is_moved and len(getattr(source, "sizes", ())) == 1):
            if isinstance(node_meta(node)["spec"], TensorSpec):
                yield node
        elif is_moved:
            yield from _gates({node.all_input_nodes[0]}, known, shape)


def _is_routing(
    layers: ExpertLayers, nodes: list[Any], inputs: tuple[fx.Node, ...], last: fx.Node, sizes: Sizes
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


def _run(layers: ExpertLayers, nodes: list[Any], values: dict[fx.Node, Any], sizes: Sizes) -> None:
    for node in sorted([*nodes, layers.result]):
        if node is layers.result:
            rows, ends = values[layers.rows], values[layers.ends].long()
            require(ends.shape == spec_of(layers.weights[0]).shape[:1] and ends[-1] == len(rows))
            experts = torch.searchsorted(ends, torch.arange(len(rows)), right=True)
            require(all(torch.equal(values[x].long(), experts) for x in layers.experts))
            values[node] = _stand_in(rows, experts[:, None])
        elif node.op == "placeholder":
            values[node] = sizes
        else:
            values[node] = _narrow_call(node, fx.node.map_arg(node.args, values.__getitem__))


def _narrow_call(node: Any, args: Any) -> Any:
    """A call on few tokens of few features, in float64 on the CPU."""
    name = built_in_name(node)
    spec: Any = node_meta(node)["spec"]
    kwargs = {key: value for key, value in node.kwargs.items() if key != "device"}
    if name == "to":
        return args[0].to(torch.float64 if spec.dtype.is_floating_point else spec.dtype)
    if name == "histc":  # CUDA counts integers.
        args = args[0].double(), *args[1:]
    elif name in ZEROS and spec.dtype.is_floating_point and len(spec.shape) == 2:
        return torch.zeros(args[-1][0], WIDTH, dtype=torch.float64)
    elif name == "split":
        return args[0].tensor_split(len(spec), arguments(node)["dim"])
    elif name == "reshape" and args[0].ndim > 1 and args[0].is_floating_point():
        width = spec_of(node.all_input_nodes[0]).sizes[-1]
        if spec.sizes[-1] == width and args[0].shape[-1] == WIDTH:
            args = args[0], [*args[1][:-1], WIDTH]
    return node.target(*args, **kwargs)
