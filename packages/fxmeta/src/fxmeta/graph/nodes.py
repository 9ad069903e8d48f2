"""How to read a node: its tensors, its op and its arguments."""

from __future__ import annotations

import operator
from typing import Any, cast

from torch import fx

from fxmeta import _torch
from fxmeta.graph.meta import node_meta
from fxmeta.graph.ops import layers
from fxmeta.graph.sizes import Size
from fxmeta.graph.specs import TensorSpec


def tensor_specs(node: fx.Node) -> list[TensorSpec]:
    """The tensors that a node gives, in order."""
    spec = node_meta(node).get("spec")
    values = spec if isinstance(spec, tuple) else (spec,)
    return [value for value in values if isinstance(value, TensorSpec)]


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """The distinct nodes that give this node a tensor, in order of first use."""
    return [n for n in node.all_input_nodes if isinstance(node_meta(n).get("spec"), TensorSpec)]


def picked_output(node: fx.Node) -> tuple[fx.Node, int] | None:
    """For a `getitem` of a tensor: the op with several results, and which tensor of them."""
    if node.target is not operator.getitem or not isinstance(
        node_meta(node).get("spec"), TensorSpec
    ):
        return None
    source, index = node.args
    assert isinstance(source, fx.Node) and isinstance(index, int)
    results = cast("tuple[Any, ...]", node_meta(source)["spec"])
    return source, len([spec for spec in results[:index] if isinstance(spec, TensorSpec)])


def operator_of(node: fx.Node) -> Any:
    """The op that a node runs, without the wrappers that capture puts around some."""
    return layers(node.target)[-1]


def ancestors(*nodes: fx.Node) -> list[fx.Node]:
    """These nodes and all that they are computed from, in the graph's order."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def origin(node: fx.Node) -> str:
    """The module and the line that a node comes from, for messages."""
    meta = node_meta(node)
    return f"{meta.get('module') or 'the model'} ({meta.get('source')})"


def bind_arguments(op: _torch.OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    bound = {}
    for position, argument in enumerate(_torch.schema(op).arguments):
        if position < len(args):
            bound[argument.name] = args[position]
        else:
            bound[argument.name] = kwargs.get(argument.name, argument.default_value)
    return bound


def arguments(node: fx.Node) -> dict[str, Any]:
    """A node's arguments by their names in the op's schema, or by position if it has none."""
    op = operator_of(node)
    if isinstance(op, _torch.OpOverload):
        return bind_arguments(op, node.args, node.kwargs)
    return {str(position): value for position, value in enumerate(node.args)} | dict(node.kwargs)


def fetch(root: Any, path: str) -> Any:
    """The attribute at a dotted path."""
    for name in path.split("."):
        root = getattr(root, name)
    return root


def example_of(node: fx.Node) -> Any:
    """What stands for a node among an op's arguments when only shapes and numbers matter."""
    return node_meta(node)["spec"]


def is_read_size(node: fx.Node) -> bool:
    """Whether a node gives a number that is known only once a read has run."""
    return isinstance(node.target, Size) and node.target.waits_for_reads
