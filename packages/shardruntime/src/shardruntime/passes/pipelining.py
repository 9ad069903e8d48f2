"""The pass that cuts a per-rank body into pipeline stages.

It runs after sharding, so a value crosses a cut in the layout that it has anyway, and a weight that
two stages read has one stored layout. Only values that both the batch and a weight have gone into
are *carried*. A stage makes all others itself: masks, rotary tables, what weights alone give.

A dynamic program picks the cuts with the least cost for the costliest stage. A stage's cost is its
time, with what it sends. A price on memory adds its weights, their gradients and the activations of
the micro-batches that it has in flight. The stage with the most weights, which may be another, sets
the time for fetching them, so the program is run under a few caps on those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import fx

from ckptsolve.batching import GraphPart, sum_dtype
from fxmeta import TensorSpec
from fxmeta.costing import differentiated
from fxmeta.graph import (
    cost_of,
    is_parameter,
    needed_nodes,
    node_meta,
    spec_of,
    subgraph,
    tensor_inputs,
    tensor_specs,
)
from shardruntime.running import HeldWeight, PipelineStage, most_in_flight
from shardsolve import Cluster

# The dynamic program's time grows with the square of this.
MOST_CUTS = 384
# On a stage's weights, in even shares.
WEIGHT_CAPS = (math.inf, 1.3, 1.15, 1.07)


class StageCutter:
    """The ways to cut one annotated per-rank graph.

    Attributes:
        carried: The nodes that belong to one stage each, in order.
    """

    def __init__(self, graph: fx.GraphModule, held: Mapping[str, HeldWeight]) -> None:
        self.graph, self.held = graph, held
        batched: set[fx.Node] = set()
        self.weighted: set[fx.Node] = set()
        for node in graph.graph.nodes:
            sources = node.all_input_nodes
            if (node.op == "placeholder" and tensor_specs(node)) or not batched.isdisjoint(sources):
                batched.add(node)
            if is_parameter(graph, node) or not self.weighted.isdisjoint(sources):
                self.weighted.add(node)
        self.carried = [n for n in sorted(batched & self.weighted) if n.op == "call_function"]
        self.position = {node: index for index, node in enumerate(self.carried)}
        self.returned: Any = graph.graph.output_node().args[0]
        # For each carried node, the last one that reads it.
        self.last = [max(self.position.get(u, 0) for u in (n, *n.users)) for n in self.carried]

    def stages(self, cuts: Sequence[int]) -> list[PipelineStage]:
        """The stages that start at these positions in `carried`, after the first."""
        given = self.graph.graph.find_nodes(op="placeholder")[1:]
        if not cuts:
            return [self._stage(self.graph, given, self.returned, ())]
        stages = []
        for start, stop in itertools.pairwise([0, *cuts, len(self.carried)]):
            received, own = self.crossing(start), self.carried[start:stop]
            outputs = [n for n in own if self.last[self.position[n]] >= stop or n in self.returned]
            if stop == len(self.carried):
                outputs += [node for node in self.returned if node not in self.position]
            needed = needed_nodes(outputs, received)
            inputs = [node for node in (*given, *received) if node in needed]
            graph = subgraph(self.graph, inputs, outputs, unread=False)
            stages.append(self._stage(graph, inputs, outputs, received))
        return stages

    def crossing(self, cut: int) -> tuple[fx.Node, ...]:
        """The values that are made before a position, and read from there on."""
        return tuple(
            n for n, last in zip(self.carried[:cut], self.last, strict=False) if last >= cut
        )

    def _stage(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        received: tuple[fx.Node, ...],
    ) -> PipelineStage:
        read = {
            str(n.target) for n in graph.graph.find_nodes(op="get_attr") if is_parameter(graph, n)
        }
        held = {name: each for name, each in self.held.items() if name in read}
        dtypes: dict[str, set[Any]] = {name: {None} for name in sorted(read - held.keys())}
        for each in held.values():
            dtypes.setdefault(each.weight, set()).add(each.spec.dtype)
        weights = {}
        for name, used in dtypes.items():
            spec = TensorSpec.of(self.graph.get_parameter(name))
            # One that is only ever cast travels in that dtype.
            weights[name] = replace(spec, dtype=(len(used) == 1 and used.pop()) or spec.dtype)
        weights = dict(sorted(weights.items(), key=lambda item: -item[1].nbytes))
        names = (tuple(node.name for node in nodes) for nodes in (inputs, outputs))
        return PipelineStage(GraphPart(graph, *names), received, held, weights)

    def balanced_cuts(
        self, mesh: tuple[int, ...], count: int, cluster: Cluster, prices: Sequence[float]
    ) -> list[tuple[int, ...]]:
        """The distinct best cuts into `mesh[0]` stages; none if there are too few places for them.

        Args:
            mesh: The whole mesh.
            count: The number of micro-batches.
            cluster: The links.
            prices: Each is what a stage's even share of memory counts for, in even shares of time.
        """
        stages, (places, crossing) = mesh[0], self._places()
        if len(places) <= stages:
            return []
        seconds, kept, weights, sums = (
            np.cumsum([0.0, *c])[places] for c in zip(*self._costs(), strict=True)
        )
        sending = np.array([cluster.send_seconds(n, mesh, 0) if n else 0.0 for n in crossing])
        fetching = 2 * cluster.least_seconds("all_to_all", 1, mesh, 0)

        def spans(totals: Any) -> Any:
            return totals[None, :] - totals[:, None]

        time = (count + stages - 1) * (spans(seconds) + sending[None, :] + sending[:, None])
        time[np.tril_indices(len(places))] = np.inf
        flights = [most_in_flight(stage, stages, count) for stage in range(stages)]
        even = (weights[-1] + sums[-1] + kept[-1] * np.mean(flights)) / stages
        found = []
        for price in prices:
            worth = price * (count * seconds[-1] + fetching * weights[-1]) / stages / max(even, 1)
            costs, options = [time + worth * spans(weights + sums + n * kept) for n in flights], []
            for cap in WEIGHT_CAPS:
                barred = np.where(spans(weights) > cap * max(1, weights[-1]) / stages, np.inf, 0)
                cost, ends = _least_maximum([each + barred for each in costs])
                most = np.diff(weights[[0, *ends, -1]]).max()
                options.append((cost + fetching * most, ends))
            found.append(tuple(places[index] for index in min(options)[1]))
        return list(dict.fromkeys(found))

    def _places(self) -> tuple[list[int], list[int]]:
        """Both ends and where a cut may go, and the bytes that cross there."""
        count = len(self.carried)
        change = np.zeros((2, count + 2), np.int64)
        for index, (node, last) in enumerate(zip(self.carried, self.last, strict=True)):
            is_sendable = (
                "piece" in node_meta(node)
                and spec_of(node).device == spec_of(self.returned[0]).device
            )
            amounts = (spec_of(node).nbytes, 0) if is_sendable else (0, 1)
            change[:, index + 1] += amounts
            change[:, last + 1] -= amounts
        nbytes, barred = np.cumsum(change, 1).tolist()
        allowed = [place for place in range(1, count) if not barred[place]]
        stride = max(1, math.ceil(len(allowed) / MOST_CUTS))
        windows = (allowed[start : start + stride] for start in range(0, len(allowed), stride))
        places = [0, *(min(window, key=nbytes.__getitem__) for window in windows), count]
        return places, [nbytes[place] for place in places]

    def _costs(self) -> list[tuple[float, int, int, int]]:
        """For each carried node: seconds, bytes kept, and bytes of its weights and their sums."""
        trained, found = differentiated(self.returned), []
        saved: set[fx.Node] = set()
        for node in self.carried:
            own = [source for source in node.all_input_nodes if source not in self.position]
            behind = sorted(needed_nodes(self.weighted.intersection(own), ()) & self.weighted)
            costs = [(cost_of(n), n in trained) for n in (node, *behind)]
            seconds = sum(
                cost.seconds if trains else cost.forward_seconds for cost, trains in costs
            )
            cost, kept = cost_of(node), 0
            if node in trained:
                new = {tensor_inputs(node)[i] for i in cost.saved_inputs} & self.position.keys()
                new = (new | ({node} if cost.saved_outputs else set())) - saved
                kept = cost.saved_bytes + sum(s.nbytes for n in new for s in tensor_specs(n))
                saved |= new
            specs = [(spec_of(n), n in trained) for n in behind if n.op == "get_attr"]
            sums = sum(
                spec.numel * sum_dtype(spec.dtype).itemsize for spec, trains in specs if trains
            )
            found.append((seconds, kept, sum(spec.nbytes for spec, _ in specs), sums))
        return found


def _least_maximum(costs: Sequence[Any]) -> tuple[float, list[int]]:
    """The cost and the inner ends of consecutive spans, if stage `s` costs `costs[s][a, b]`."""
    best, starts = costs[0][0], []
    for cost in costs[1:]:
        worst = np.maximum(best[:, None], cost)
        starts.append(worst.argmin(0))
        best = worst.min(0)
    ends = [len(best) - 1]
    for chosen in reversed(starts):
        ends.append(int(chosen[ends[-1]]))
    return float(best[-1]), ends[:0:-1]
