"""Takes a part out of a graph, as a graph of its own that any pass accepts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from fxmeta.graph.cost import Cost
from fxmeta.graph.meta import graph_meta, node_meta, signature_of, spec_of
from fxmeta.graph.modules import attributes_of, graph_module
from fxmeta.graph.nodes import example_of, fetch
from fxmeta.graph.sizes import Size, Sizes, evaluate
from fxmeta.graph.specs import TensorSpec
from fxmeta.state import Surroundings

KEPT_BY_INPUTS = ("spec", "batch_dim", "piece", "notes")


def needed_nodes(wanted: Iterable[fx.Node], given: Iterable[fx.Node]) -> set[fx.Node]:
    """The wanted nodes and all that they are computed from, as far back as the given ones."""
    found, pending, stops = set(), list(wanted), set(given)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in stops else node.all_input_nodes
    return found


def subgraph(
    graph: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: Sequence[Any],
    effects: Iterable[fx.Node] = (),
    unread: bool = True,
) -> fx.GraphModule:
    """The graph that computes some values from others.

    Args:
        graph: A captured or per-rank graph.
        inputs: The tensors that it takes after the sizes. Those that were computed arrive dense.
        outputs: What it returns.
        effects: Further nodes that it runs.
        unread: Whether it also has the weights that it doesn't read.
    """
    result, sizes = fx.Graph(), next(iter(graph.graph.nodes))
    copies = {sizes: result.node_copy(sizes)}
    for node in inputs:
        new = copies[node] = result.placeholder(node.name)
        new.target, spec = new.name, spec_of(node)
        kept: Any = {key: value for key, value in node_meta(node).items() if key in KEPT_BY_INPUTS}
        node_meta(new).update(kept)
        if node.op != "placeholder":
            node_meta(new)["spec"] = replace(spec.resized(spec.shape), sizes=spec.sizes)
    returned = (node for node in outputs if isinstance(node, fx.Node))
    for node in sorted(needed_nodes([*returned, *effects], copies) - copies.keys()):
        copies[node] = result.node_copy(node, copies.__getitem__)
    result.output(fx.node.map_arg(tuple(outputs), copies.__getitem__))
    if "device" in graph_meta(graph):
        for node in result.nodes:
            node_meta(node).setdefault("cost", Cost())
    # A part is never called like the model, so nothing of the Python around that is its own.
    signature = replace(signature_of(graph), surroundings=Surroundings())
    meta = graph_meta(graph) | {"signature": signature}
    read = (str(node.target) for node in result.find_nodes(op="get_attr"))
    attributes = attributes_of(graph) if unread else {name: fetch(graph, name) for name in read}
    return graph_module(result, attributes, meta, runs=False)


def at_sizes(graph: fx.GraphModule, sizes: Mapping[str, int]) -> fx.GraphModule:
    """A copy of a captured graph whose example has other values for some symbols."""
    signature = signature_of(graph)
    example = Sizes({**signature.example, **sizes})
    example.counts.update(signature.example.counts)

    def resized(spec: Any) -> Any:
        if isinstance(spec, tuple):
            return tuple(map(resized, spec))
        if not isinstance(spec, TensorSpec):
            return example if isinstance(spec, Sizes) else spec
        shape = tuple(evaluate(size, example) for size in spec.sizes)
        return spec if shape == spec.shape else replace(spec.resized(shape), sizes=spec.sizes)

    result, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in graph.graph.nodes:
        meta = node_meta(copies.setdefault(node, result.node_copy(node, copies.__getitem__)))
        meta.pop("cost", None)
        if isinstance(node.target, Size):
            meta["spec"] = node.target(example)
        elif "spec" in meta:
            meta["spec"] = resized(example_of(node))
    signature = replace(signature, example=example)
    return graph_module(result, attributes_of(graph), {"signature": signature}, runs=False)
