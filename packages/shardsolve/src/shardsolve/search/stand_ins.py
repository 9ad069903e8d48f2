"""The pass that puts a rule's own op in the place of the user's code that it describes.

A loop over experts needs real values, so costing it means running it, at its full size.
"""

from __future__ import annotations

from torch import fx

from fxmeta.costing import opaque_in
from fxmeta.graph import copy_graph, node_meta
from shardsolve.search.sites import describe_sites
from shardsolve.spmd import Operation, substitute


def with_stand_ins(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy, or the graph itself if no rule has a stand-in for any of its leaves."""
    if not any(opaque_in(node.target) for node in graph.graph.nodes):
        return graph
    sites = describe_sites(graph).items()
    calls = {n.name: s.factors.stand_in for n, s in sites if s.factors and s.factors.stand_in}
    if not calls:
        return graph
    result = copy_graph(graph)
    for node in (node for node in result.graph.nodes if node.name in calls):
        (target, args, _), sources = calls[node.name], Operation.of(node)[1]
        node.target, node.kwargs = target, {}
        node.args = tuple(substitute(args, lambda x: sources[x.index]))  # noqa: B023
        node_meta(node)["opaque"] = False
    result.recompile()
    return result
