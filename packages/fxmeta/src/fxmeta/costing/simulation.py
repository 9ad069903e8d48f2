"""The memory of a plain training step over time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxmeta.costing.dataless_shards import WeightShard
from fxmeta.costing.memory import (
    Lifetime,
    RecordedMemory,
    SimulatedStorage,
    differentiated,
    last_uses,
)
from fxmeta.costing.optimizer_building import OptimizerFactory
from fxmeta.costing.optimizers import OptimizerCost, optimizer_cost
from fxmeta.graph import (
    TensorSpec,
    attributes_of,
    cost_of,
    graph_meta,
    node_meta,
    signature_of,
    spec_of,
    tensor_specs,
)


@dataclass(frozen=True)
class Timeline:
    """A step's memory over time.

    Attributes:
        peak_bytes: The most that is allocated at once.
        seconds: The step's time with the optimizer's, on the device or, if longer, on the host.
        points: The time after each op, and the bytes allocated during it.
        peak_phase: `"forward"`, `"backward"` or `"optimizer"`.
        at_peak: What is allocated at the peak.
    """

    peak_bytes: int
    seconds: float
    points: tuple[tuple[float, int], ...]
    peak_phase: str
    at_peak: tuple[Lifetime, ...]


@dataclass(frozen=True)
class RestingMemory:
    """What is allocated before a step starts, and what the optimizer adds after it.

    Attributes:
        weight_bytes: Parameters, buffers and constants, used or not.
        gradient_bytes: The gradients of the parameters that get one.
        input_bytes: The inputs.
        optimizer: The optimizer's state, temporaries and time.
        input_gradient_bytes: The gradients of the inputs that need one.
    """

    weight_bytes: int
    gradient_bytes: int
    input_bytes: int
    optimizer: OptimizerCost
    input_gradient_bytes: int = 0

    @property
    def nbytes(self) -> int:
        """All that is there with no gradients."""
        return self.weight_bytes + self.input_bytes + self.optimizer.state_bytes

    @property
    def accumulated_bytes(self) -> int:
        """The gradients that an earlier batch may have left, in weights and in inputs."""
        return self.gradient_bytes + self.input_gradient_bytes

    def before_step(self, accumulate: bool) -> int:
        """All that is there when forward starts: with gradients, if they `accumulate`."""
        return self.nbytes + self.accumulated_bytes if accumulate else self.nbytes

    @property
    def optimizer_peak(self) -> int:
        """All that is there during the optimizer's step, which no schedule can get under."""
        return self.nbytes + self.gradient_bytes + self.optimizer.scratch_bytes

    @property
    def parts(self) -> dict[str, int]:
        """The bytes of each kind, by the name that people see."""
        return {
            "weights": self.weight_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self.optimizer.state_bytes,
            "inputs": self.input_bytes,
        }


def output_nodes(graph: fx.GraphModule) -> list[fx.Node]:
    """The distinct nodes that a graph returns."""
    return graph.graph.output_node().all_input_nodes


def trained_weights(graph: fx.GraphModule) -> dict[str, TensorSpec]:
    """The weights that get a gradient from an annotated graph."""
    reached = differentiated(output_nodes(graph))
    weights = graph.graph.find_nodes(op="get_attr")
    return {str(node.target): _stored_spec(node) for node in weights if node in reached}


def _stored_spec(node: fx.Node) -> TensorSpec:
    """An optimizer's step for a shard depends on the whole weight, and on how that is split."""
    if "stored" not in node_meta(node):
        return spec_of(node)
    whole, mesh, axes = node_meta(node)["stored"]
    return WeightShard.cut(whole, spec_of(node).dtype, mesh, axes)


def resting_memory(
    graph: fx.GraphModule, optimizer: OptimizerFactory = torch.optim.AdamW, measure: bool = False
) -> RestingMemory:
    """The part of an annotated graph's memory that no schedule changes."""
    device = graph_meta(graph)["device"]
    reached = trained_weights(graph)
    # A node's spec comes first: in a per-rank graph it is the largest shard's.
    specs = {name: TensorSpec.of(tensor) for name, tensor in attributes_of(graph).items()}
    specs |= {str(n.target): spec_of(n) for n in graph.graph.find_nodes(op="get_attr")}
    trained = [reached[name] for name in specs if name in reached]
    inputs = [s for n in graph.graph.find_nodes(op="placeholder") for s in tensor_specs(n)]
    input_gradients = sum(device.allocated(spec.nbytes) for spec in inputs if spec.requires_grad)
    # What one call leaves in Python objects stays there until the next has ended.
    outputs: Any = graph.graph.output_node().args[0]
    left = [outputs[place] for place in signature_of(graph).surroundings.places]
    inputs += [s for n in left if isinstance(n, fx.Node) for s in tensor_specs(n)]
    on = signature_of(graph).device if measure else None
    return RestingMemory(
        sum(device.allocated(spec.nbytes) for spec in specs.values()),
        sum(device.allocated(spec.nbytes) for spec in trained),
        sum(device.allocated(spec.nbytes) for spec in inputs),
        optimizer_cost(optimizer, trained, device, on),
        input_gradients,
    )


def launching_seconds(forward: Iterable[fx.Node], backward: Iterable[fx.Node]) -> float:
    """The host's time to launch these nodes' forward, and those nodes' backward."""
    ahead = sum(cost_of(node).forward_host_seconds for node in forward)
    return ahead + sum(cost_of(node).backward_host_seconds for node in backward)


def timeline(
    graph: fx.GraphModule,
    *,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = False,
) -> Timeline:
    """Simulate forward, backward and the optimizer's step for an annotated graph.

    Backward starts from the scalar outputs, or from all outputs if none is a scalar.

    Args:
        graph: A graph that `annotate` has run on.
        optimizer: Builds the optimizer from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        measure: Time the optimizer on the graph's device.
    """
    if "device" not in graph_meta(graph):
        raise ValueError("The graph has no costs yet: run fxmeta.annotate on it first")
    resting = resting_memory(graph, optimizer, measure)
    device, nodes, outputs = (
        graph_meta(graph)["device"],
        list(graph.graph.nodes),
        output_nodes(graph),
    )
    memory = RecordedMemory(device)
    trainable = [n for n in outputs if any(spec.requires_grad for spec in tensor_specs(n))]
    losses = [n for n in trainable if tensor_specs(n)[0].numel == 1] or trainable
    reached, recorded = differentiated(losses), differentiated(trainable)

    sources = [n for n in nodes if n.op in ("placeholder", "get_attr")]
    for node in sources:
        kind = "input" if node.op == "placeholder" else "weight"
        sizes = (device.allocated(spec.nbytes) for spec in tensor_specs(node))
        memory.values[node] = [memory.allocate(nbytes, kind, node) for nbytes in sizes]
    unread = resting.weight_bytes + resting.input_bytes - memory.totals.resident
    held: list[SimulatedStorage | None] = [
        memory.allocate(max(0, unread), "weight"),
        memory.allocate(resting.optimizer.state_bytes, "optimizer state"),
        memory.allocate(resting.gradient_bytes if accumulate else 0, "weight gradient"),
        memory.allocate(resting.input_gradient_bytes if accumulate else 0, "input"),
    ]

    calls = [n for n in nodes if n.op == "call_function"]
    for node, dying in reversed(last_uses(calls, [*sources, *outputs]).items()):
        memory.forward(node, node in recorded)
        for dead in dying:
            del memory.values[dead]
    turn = memory.totals.tick

    finished: dict[fx.Node, list[fx.Node]] = {}
    for node in sources:
        if readers := [user for user in node.users if user in reached]:
            finished.setdefault(min(readers), []).append(node)
    held += map(memory.seed_output, losses)
    for node in reversed(calls):
        if node in reached:
            memory.backward(node)
        for source in finished.get(node, ()):
            held.append(memory.take_gradient(source))
            if accumulate and source.op == "get_attr":
                held.pop()
    end = memory.totals.tick
    memory.work(resting.optimizer.seconds, resting.optimizer.scratch_bytes)

    host = (
        launching_seconds(calls, filter(reached.__contains__, calls))
        + resting.optimizer.host_seconds
    )

    peak = max(nbytes for _, nbytes in memory.history)
    tick = [nbytes for _, nbytes in memory.history].index(peak)
    alive = (t for t in memory.lifetimes if t.start <= tick and (t.end is None or t.end > tick))
    return Timeline(
        peak + device.workspace_bytes,
        max(memory.totals.seconds, host),
        tuple(memory.history),
        "forward" if tick < turn else "backward" if tick < end else "optimizer",
        tuple(replace(lifetime) for lifetime in alive if lifetime.nbytes),
    )
