"""What a per-rank graph knows beyond a captured one, with the types that fxmeta can't name."""

from __future__ import annotations

from typing import cast

from torch import fx

from fxmeta.graph import Message, graph_meta, node_meta, signature_of, symbols_in
from shardruntime.running.ops import Convert
from shardsolve import Cluster, Sharding, Strategy
from shardsolve.spmd import Frame


def example_frame(graph: fx.GraphModule) -> Frame:
    """The frame that a per-rank graph is costed in: rank 0's, at the example's sizes."""
    if "sharding" not in graph_meta(graph):
        raise ValueError("This is not a per-rank graph: run shardruntime.apply_sharding first")
    return cast(Frame, node_meta(next(iter(graph.graph.nodes)))["spec"])


def sharding_of(graph: fx.GraphModule) -> Sharding:
    """The sharding that a per-rank graph was made from."""
    return graph_meta(graph)["sharding"]


def cluster_of(graph: fx.GraphModule) -> Cluster:
    """The cluster that a per-rank graph's collectives are costed for."""
    return graph_meta(graph)["cluster"]


def strategy_of(graph: fx.GraphModule, node: fx.Node) -> Strategy | None:
    """The strategy that a node of a per-rank graph carries out, if it is a sharded op."""
    name = node_meta(node).get("lowered_from")
    return None if name is None else sharding_of(graph).strategies[name]


def private_symbols(graph: fx.GraphModule) -> set[str]:
    """The symbols of a per-rank graph that may have another value on each rank."""
    shared = set(sharding_of(graph).shared_symbols)
    for node in graph.graph.nodes:
        pads = isinstance(node.target, Convert) and node.target.forward.redistribution.pads
        if pads or node_meta(node).get("collective"):
            shared |= symbols_in(node_meta(node).get("whole_sizes", ()))
    return set(signature_of(graph).shape_symbols) - shared


def messages_of(node: fx.Node, backward: bool) -> tuple[Message, ...]:
    """The collectives of a node's forward, or of its backward."""
    in_forward, in_backward = node_meta(node).get("messages", ((), ()))
    return in_backward if backward else in_forward
