"""Takes a CPU's drift out of graphs that are measured one after another.

Its speed drifts by more than good plans differ. So the machine's speed is measured once, on one
graph, and each other graph's total is its described time at that speed. Its own measurements say
how that total divides among its ops.
"""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from ckptsolve.staging.forms import computing_seconds
from fxmeta import OpCall
from fxmeta.costing import differentiated, op_cost
from fxmeta.graph import cost_of, graph_meta, node_meta


def local_ops(graph: fx.GraphModule) -> list[fx.Node]:
    """The nodes that take time, and send nothing."""
    nodes = graph.graph.nodes
    return [n for n in nodes if cost_of(n).seconds and not node_meta(n).get("collective")]


def measured_over_described(graph: fx.GraphModule) -> float:
    """How many times as long a measured graph's ops take as the device's description says."""
    nodes, device = local_ops(graph), graph_meta(graph)["device"]
    trained, described = differentiated(graph.graph.output_node().all_input_nodes), 0.0
    for node in nodes:
        cost, _ = op_cost(OpCall.of(node), device)
        described += cost.seconds if node in trained else cost.forward_seconds
    return computing_seconds(graph, nodes) / described if described else 1.0


def rescale(graph: fx.GraphModule, ratio: float) -> fx.GraphModule:
    """Scale a measured graph's times, so that this is its `measured_over_described`."""
    scale = ratio / measured_over_described(graph)
    for node in local_ops(graph):
        cost = cost_of(node)
        node_meta(node)["cost"] = replace(
            cost,
            forward_seconds=cost.forward_seconds * scale,
            backward_seconds=cost.backward_seconds * scale,
        )
    return graph
