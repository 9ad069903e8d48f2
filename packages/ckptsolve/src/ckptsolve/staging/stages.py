"""The pass from a graph to a chain."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from torch import fx

from ckptsolve.chains import Chain, Recording, Stage
from ckptsolve.staging.cuts import find_cuts, spans
from ckptsolve.staging.dataflow import Dataflow
from ckptsolve.staging.recordings import redo_choices
from ckptsolve.staging.segments import Redo, Segment, forward_of
from ckptsolve.staging.stage_memory import StageMemory
from fxmeta import Device
from fxmeta.graph import Flag, cost_of, graph_meta, node_meta, spec_of, tensor_specs

NODE_FLAGS: tuple[Flag, ...] = ("once", "random", "redo", "attached")
Choices = Sequence[frozenset[fx.Node]]


def linearize(graph: fx.GraphModule) -> Stages:
    """Cut an annotated graph into a chain of stages, each with several ways to be recorded.

    Example:
        ```python
        graph = fxmeta.annotate(fxmeta.capture(model, args))
        stages = ckptsolve.linearize(graph)
        curve = ckptsolve.tradeoff(stages.chain)
        ```

    Returns:
        What `solve` takes. Its `chain` is the solvers' `Chain`, and `nodes` has each stage's nodes.
    """
    flow = Dataflow(graph)
    return Stages(graph, flow, find_cuts(flow))


class Stages:
    """A graph cut into stages. `linearize` makes one.

    Attributes:
        graph: The annotated graph.
        nodes: The nodes of each stage.
        device: The device that the costs are for.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        flow: Dataflow,
        cuts: Sequence[int],
        choices: Sequence[Choices] | None = None,
    ) -> None:
        self.graph, self.flow = graph, flow
        self.device: Device = graph_meta(graph)["device"]
        bounds = itertools.pairwise([0, *cuts, len(flow.calls)])
        self.nodes = tuple(tuple(flow.calls[start:stop]) for start, stop in bounds)
        self.stage_of = {node: i for i, nodes in enumerate(self.nodes) for node in nodes}
        self.frozen = min((self.stage_of[node] for node in flow.saved), default=len(self.nodes))
        self.segments = [Segment(flow, n, i < self.frozen) for i, n in enumerate(self.nodes)]
        # For each value, the first and the last stage whose backward adds to its gradient.
        self.gradient_stages: dict[fx.Node, tuple[int, int]] = {}
        for index, segment in enumerate(self.segments):
            for node in segment.inputs:
                readers = segment.own.intersection(node.users)
                if spec_of(node).requires_grad and not flow.differentiated.isdisjoint(readers):
                    self.gradient_stages[node] = self.gradient_stages.get(node, (index,))[0], index
        self._forward_side, self._backward_side = self._set_aside(cuts)
        self.choices, self._bare = self._analyse(choices)

    def __len__(self) -> int:
        return len(self.nodes)

    def __repr__(self) -> str:
        return f"Stages({len(self)} stages of {len(self.flow.calls)} nodes)"

    @cached_property
    def chain(self) -> Chain:
        """The solvers' model of the stages. Weights, inputs and optimizer state are not in it."""
        return self.chain_for(accumulate=False)

    def chain_for(self, accumulate: bool) -> Chain:
        """The chain; if `accumulate`, without weight gradients, which are then there throughout."""
        backward = list(self._backward_side)
        last_reader = {node: last for node, (_, last) in self.gradient_stages.items()}
        last_reader |= {n: len(self) for n in self.flow.outputs if n in self.flow.differentiated}
        for node, last in last_reader.items():
            first = self.stage_of.get(node, 0)
            if accumulate and node.op == "get_attr":
                first = self.gradient_stages.get(node, (last,))[0]
            nbytes = self.device.allocated(spec_of(node).nbytes)
            backward[first:last] = [total + nbytes for total in backward[first:last]]
        stages = (
            replace(stage, forward_background=ahead, backward_background=back, name=_name(nodes))
            for stage, ahead, back, nodes in zip(
                self._bare, self._forward_side, backward, self.nodes, strict=True
            )
        )
        return Chain(tuple(stages))

    def finished_at(self) -> list[list[fx.Node]]:
        """For each stage, the weights and inputs whose gradients its backward completes."""
        found: list[list[fx.Node]] = [[] for _ in self.nodes]
        for node, (first, _) in self.gradient_stages.items():
            if node.op != "call_function":
                found[first].append(node)
        return found

    def _set_aside(self, cuts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Mark the side values, and add up their bytes during each forward and each backward."""
        flow, count = self.flow, len(self)
        returned = {storage for node in flow.outputs for storage in flow.storages[node]}
        forward, backward = [0] * count, [0] * count
        for storage, span in spans(flow).items():
            born, last = (bisect.bisect_right(cuts, position) for position in span)
            is_once = bool(node_meta(storage[0]).get("once"))
            if storage in returned:
                ahead, back = range(born + 1, count), range(count)
            elif last < self.frozen:
                ahead, back = range(born + 1, last + 1), range(0)
            elif is_once or last > born + 1 or (born < self.frozen and last > born):
                ahead, back = range(born + 1, count), range(born, count)
            else:
                continue
            self.segments[born].side.add(storage)
            for index in ahead:
                forward[index] += flow.nbytes[storage]
            for index in back:
                backward[index] += flow.nbytes[storage]
        return forward, backward

    def _analyse(self, given: Sequence[Choices] | None) -> tuple[list[Choices], list[Stage]]:
        """Each stage's recordings and costs, worked out once for stages that are alike."""
        known: dict[Hashable, tuple[list[list[int]], Stage]] = {}
        all_choices: list[Choices] = []
        stages = []
        for index, segment in enumerate(self.segments):
            nodes, position = segment.nodes, {node: i for i, node in enumerate(segment.nodes)}
            shared = [n for n in segment.inputs if self.gradient_stages.get(n, (0, 0))[1] > index]
            fixed = tuple(frozenset(map(position.get, w)) for w in given[index]) if given else None
            key = _outline(segment), tuple(map(segment.inputs.index, shared)), fixed
            if key not in known:
                choices = given[index] if given else redo_choices(segment)
                stage = _cost(segment, choices, shared, self.device)
                known[key] = [[position[node] for node in way] for way in choices], stage
            ways, stage = known[key]
            all_choices.append([frozenset(nodes[i] for i in way) for way in ways])
            stages.append(stage)
        return all_choices, stages


def _outline(segment: Segment) -> Hashable:
    """All that a stage's analysis depends on, with no names."""
    flow, exports = segment.flow, set(segment.exports)
    number = {node: i for i, node in enumerate((*segment.inputs, *segment.nodes))}
    return segment.is_frozen, tuple(
        (
            cost_of(node),
            tuple(spec.nbytes for spec in tensor_specs(node)),
            tuple(number.get(source) for source in node.all_input_nodes),
            tuple((number.get(s[0]), s[1], s in segment.side) for s in flow.storages[node]),
            tuple(bool(node_meta(node).get(flag)) for flag in NODE_FLAGS),
            node in flow.differentiated,
            node in exports,
        )
        if node in segment.own
        else spec_of(node).nbytes
        for node in number
    )


def _cost(segment: Segment, choices: Choices, shared: Sequence[fx.Node], device: Device) -> Stage:
    """Simulate a stage alone. Its `shared` inputs already have a gradient from later stages."""
    flow = segment.flow
    output = sum(flow.nbytes[storage] for storage in segment.lasting() - segment.side)
    side = sum(flow.nbytes[storage] for storage in segment.lasting() & segment.side)
    lasting = {*segment.exports, *(n for n in segment.nodes if node_meta(n).get("once"))}

    def after_forward(redo: Redo | None) -> StageMemory:
        memory = StageMemory(device, flow)
        memory.values = {node: [memory.allocate(0, "given")] for node in segment.inputs}
        memory.run_forward(segment, forward_of(segment, lasting, True, redo))
        return memory

    recordings = []
    for choice in choices:
        memory = after_forward(segment.redo(choice))
        totals = memory.totals
        kept = max(output, totals.resident - side)
        forward_scratch = totals.peak - kept
        for node in (*segment.roots, *shared):
            memory.seed(node)
        start, forward_seconds = totals.resident, totals.seconds
        for node in segment.exports:
            if segment.side.isdisjoint(flow.storages[node]):
                del memory.values[node]
        memory.restart_peak()
        memory.run_backward(segment)
        scratch, seconds = max(0, totals.peak - start), totals.seconds - forward_seconds
        recordings.append(Recording(kept, max(0, forward_scratch), scratch, seconds))
    bare = after_forward(None).totals
    return Stage(bare.seconds, output, max(0, bare.peak - output), tuple(recordings))


def _name(nodes: Sequence[fx.Node]) -> str:
    """The module of the stage's costliest node."""
    if not nodes:
        return ""
    node = max(nodes, key=lambda n: (cost_of(n).flops, cost_of(n).output_bytes))
    return str(node_meta(node).get("module") or node.name)
