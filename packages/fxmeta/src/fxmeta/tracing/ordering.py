"""Gives a graph the same order and names in every process.

Models such as Gemma 3 build their masks and rotary tables in a loop over a `set` of strings, whose
order Python changes from run to run. Ranks and plan files know nodes by name, so such work is put
in the order in which it is needed. Nothing moves past a weight's reader, a draw or a side effect.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

from torch import Tensor, fx, nn

from fxmeta.graph import CONSTANT, Flag, is_constant, node_meta

PINNING_FLAGS: tuple[Flag, ...] = ("once", "random", "opaque")


def in_fixed_order(
    graph: fx.Graph, attributes: Mapping[str, Tensor]
) -> tuple[fx.Graph, dict[str, Tensor]]:
    """A copy of the graph, which uses the old one up, and its attributes by their new names."""
    movable: set[fx.Node] = set()
    from_weights: set[fx.Node] = set()
    for node in graph.nodes:
        is_weight = node.op == "get_attr" and isinstance(attributes[node.target], nn.Parameter)
        if is_weight or not from_weights.isdisjoint(node.all_input_nodes):
            from_weights.add(node)
        elif _is_pure(node):
            movable.add(node)
    runs = itertools.groupby(graph.nodes, movable.__contains__)
    for run in reversed([list(nodes) for is_movable, nodes in runs if is_movable]):
        _sort_by_need(run)
    return _renumbered(graph, attributes)


def _is_pure(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return is_constant(str(node.target))
    return node.op == "call_function" and not any(node_meta(node).get(f) for f in PINNING_FLAGS)


def _sort_by_need(run: list[fx.Node]) -> None:
    waiting, end = set(run), run[-1].next
    readers = sorted({user for node in run for user in node.users} - waiting)
    pending = [source for reader in readers for source in reader.all_input_nodes][::-1]
    while pending:
        node = pending[-1]
        sources = [source for source in node.all_input_nodes if source in waiting]
        if node in waiting and sources:
            pending += reversed(sources)
        elif pending.pop() in waiting:
            waiting.remove(node)
            end.prepend(node)


def _renumbered(
    graph: fx.Graph, attributes: Mapping[str, Tensor]
) -> tuple[fx.Graph, dict[str, Tensor]]:
    read = (node.target for node in graph.nodes if node.op == "get_attr")
    constants = dict.fromkeys(filter(is_constant, (*read, *attributes)))
    names = {name: name for name in attributes if name not in constants}
    names |= {name: f"{CONSTANT}{index}" for index, name in enumerate(constants)}
    result, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in graph.nodes:
        if node.op == "call_function":
            node.name = re.sub(r"_\d+$", "", node.name)
        elif node.op == "get_attr" and node.target in constants:
            node.name = node.target = names[node.target]
        copies[node] = result.node_copy(node, copies.__getitem__)
    return result, {new: attributes[old] for old, new in names.items()}
