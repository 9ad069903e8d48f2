"""Which storages a graph's values live in, and which of them autograd saves."""

from __future__ import annotations

from functools import cache

from torch import fx

from fxmeta.costing import Wiring, differentiated
from fxmeta.graph import cost_of, graph_meta, node_meta, picked_output, tensor_inputs, tensor_specs

# The node that allocates it, and which of that node's tensors it is.
StorageId = tuple[fx.Node, int]


class Dataflow:
    """The facts about an annotated graph that do not depend on where it is cut.

    Attributes:
        numbers: Nodes that compute sizes from sizes. They run once a call, outside every stage.
        calls: All other computing nodes, in order.
        outputs: The distinct nodes that the graph returns.
        differentiated: The nodes that a gradient from the outputs reaches.
        storages: The storage behind each tensor of each node.
        nbytes: The size of each storage that a call allocates. Inputs and weights are not listed.
        saved: The storages that each differentiated call keeps for its backward.
        wiring: Gives a node's `Wiring`.
    """

    def __init__(self, graph: fx.GraphModule) -> None:
        if "device" not in graph_meta(graph):
            raise ValueError("The graph has no costs yet: run fxmeta.annotate on it first")
        self.wiring = cache(Wiring.of)
        self.numbers: list[fx.Node] = []
        self.calls: list[fx.Node] = []
        self.outputs = graph.graph.output_node().all_input_nodes
        self.differentiated = differentiated(self.outputs)
        self.storages: dict[fx.Node, list[StorageId]] = {}
        self.nbytes: dict[StorageId, int] = {}
        self.saved: dict[fx.Node, list[StorageId]] = {}
        for node in graph.graph.nodes:
            self.storages[node] = [(node, i) for i in range(len(tensor_specs(node)))]
            if node.op == "call_function":
                self._add_call(node)

    def _add_call(self, node: fx.Node) -> None:
        own = self.storages[node]
        if not any(self.storages[n] for n in (node, *node.all_input_nodes)):
            self.numbers.append(node)
            return
        self.calls.append(node)
        if picked := picked_output(node):
            own[0] = self.storages[picked[0]][picked[1]]
            return
        cost = cost_of(node)
        inputs = [self.storages[source][0] for source in tensor_inputs(node)]
        for index, output in enumerate(cost.outputs):
            if output.shares is None:
                self.nbytes[node, index] = output.nbytes
            else:
                own[index] = inputs[output.shares]
        if node in self.differentiated:
            if node_meta(node).get("once"):
                raise ValueError(f"{node.name} may run only once, so it cannot have a gradient")
            self.saved[node] = [inputs[i] for i in cost.saved_inputs]
            self.saved[node] += [own[i] for i in cost.saved_outputs]

    def read_by(self, node: fx.Node) -> list[StorageId]:
        """The storages of a node's tensor arguments."""
        return [self.storages[source][0] for source in tensor_inputs(node)]

    def private_bytes(self, node: fx.Node) -> int:
        """What a node saves beside its inputs and outputs: masks, indices, statistics."""
        return cost_of(node).saved_bytes if node in self.saved else 0
