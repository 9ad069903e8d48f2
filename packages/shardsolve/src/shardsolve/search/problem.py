"""A graph's sharding problem as plain numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from torch import fx

from fxmeta import Cost, OpCall, TensorSpec
from fxmeta.costing import OptimizerFactory, first_alike, op_cost
from fxmeta.graph import attributes_of, spec_of, symbols_in, tensor_inputs
from shardsolve.search.costs import (
    LENGTH,
    RESTING,
    SUMMED,
    Vector,
    conversion_cost,
    local_spec,
    storage_cost,
    strategy_cost,
    vector,
)
from shardsolve.search.decisions import Decision, Decisions, NodeOptions, Port
from shardsolve.search.sites import Site, Value, tensor_placeholders, value_of, value_spec
from shardsolve.spmd import Cluster, Frame, Layout

Picks = Mapping[Decision, int]


@dataclass(frozen=True, eq=False)
class End:
    """One end of a conversion: which of a `Fanout`'s layouts each option of a decision has."""

    decision: Decision | None
    index: np.ndarray[Any, np.dtype[np.intp]]

    def at(self, picks: Picks) -> int:
        return int(self.index[picks[self.decision] if self.decision else 0])


@dataclass(frozen=True, eq=False)
class Fanout:
    """A value and its readers. Readers that want the same layout share one conversion.

    Attributes:
        source: The value's layout.
        readers: The layouts that are wanted.
        convert: From a source's and a wanted layout's index to the cost vector, over all repeats
            of this value, and whether it joins pieces. Few pairs are ever asked for.
        may_send: False if the value's size differs between ranks, so that pieces can't be joined.
    """

    source: End
    readers: tuple[End, ...]
    convert: Callable[[tuple[int, int]], tuple[Vector, bool]]
    may_send: bool

    def cost(self, at: tuple[int, int]) -> Vector:
        return self.convert(at)[0]

    def is_possible(self, at: tuple[int, int]) -> bool:
        return self.may_send or not self.convert(at)[1]


@dataclass(frozen=True)
class Problem:
    """The cost vector of each option of each decision, of each conversion, and of the rest."""

    options: dict[Decision, Vector]
    fanouts: tuple[Fanout, ...]
    constant: Vector

    def total(self, picks: Picks) -> Vector:
        """The cost vector of a whole plan."""
        terms = [self.constant, *(cost[picks[d]] for d, cost in self.options.items())]
        for fanout in self.fanouts:
            terms += [
                fanout.cost((fanout.source.at(picks), b))
                for b in {r.at(picks) for r in fanout.readers}
            ]
        stacked = np.array(terms)
        return np.concatenate([stacked[:, :SUMMED].sum(0), stacked[:, SUMMED:].max(0)])


def build_problem(
    graph: fx.GraphModule,
    sites: dict[fx.Node, Site],
    decisions: Decisions,
    wanted: dict[fx.Node, Layout],
    frame: Frame,
    cluster: Cluster,
    optimizer: OptimizerFactory,
    ragged: Collection[str],
) -> Problem:
    """Cost every option. `wanted` has the layouts of the graph's outputs."""
    by_operation: dict[Any, Cost] = {}
    for node, site in sites.items():
        if site.operation not in by_operation:
            by_operation[site.operation] = op_cost(OpCall.of(node), cluster.device)[0]
    whole = {node: by_operation[site.operation] for node, site in sites.items()}
    kept, kept_inputs = _kept_values(sites, whole, wanted)

    options: dict[Decision, Vector] = {}
    cached_cost = cache(lambda s, cost, keep: strategy_cost(s, cost, keep, frame, cluster))
    nodes: Counter[tuple[NodeOptions, Cost, tuple[bool, ...]]] = Counter(
        (
            node_options,
            whole[node],
            tuple((node, i) in kept for i in range(len(node_options.outputs))),
        )
        for node, node_options in decisions.nodes.items()
    )
    for (node_options, cost, keep), repeats in nodes.items():
        _add(
            options,
            node_options.decision,
            [cached_cost(s, cost, keep) for s in node_options.strategies],
            repeats,
        )
    specs = {str(node.target): spec_of(node) for node in decisions.parameters}
    names = [name for name in attributes_of(graph) if name in specs and specs[name].requires_grad]
    trained = [specs[name] for name in names]
    places = dict(zip(names, first_alike(optimizer, trained), strict=True))
    weights = Counter(
        (port, spec_of(node), places.get(str(node.target), 0))
        for node, port in decisions.parameters.items()
    )
    for (port, spec, index), repeats in weights.items():
        rows = [
            storage_cost(spec, s.layout, optimizer, trained, index, frame, cluster)
            for s in port.layouts
        ]
        _add(options, port.decision, rows, repeats)

    readers: dict[Value, dict[Port, bool]] = {}
    for node, node_options in decisions.nodes.items():
        for position, (value, port) in enumerate(
            zip(sites[node].sources, node_options.inputs, strict=True)
        ):
            if port.layouts[0] is not None:
                ports = readers.setdefault(value, {})
                ports[port] = ports.get(port, False) or (node, position) in kept_inputs
    for node, layout in wanted.items():
        readers.setdefault(value_of(node), {})[Port(None, (layout,))] = True
    shapes = Counter(
        (decisions.ports[value], tuple(ports.items()), value_spec(value), value_spec(value).sizes)
        for value, ports in readers.items()
    )
    fanouts = [
        _fanout(*shape[:3], repeats, frame, cluster, ragged) for shape, repeats in shapes.items()
    ]

    planned = {node.target for node in decisions.parameters}
    others = sum(t.nbytes for name, t in attributes_of(graph).items() if name not in planned)
    for node in tensor_placeholders(graph):
        others += local_spec(spec_of(node), decisions.ports[node, 0].layouts[0], frame).nbytes
    return Problem(
        options, tuple(fanout for fanout in fanouts if fanout), vector({RESTING: others})
    )


def _add(options: dict[Any, Vector], decision: Any, rows: list[Vector], repeats: int) -> None:
    total, new = options.setdefault(decision, np.zeros((decision.size, LENGTH))), np.array(rows)
    total[:, :SUMMED] += new[:, :SUMMED] * repeats
    total[:, SUMMED:] = np.maximum(total[:, SUMMED:], new[:, SUMMED:])


def _kept_values(
    sites: dict[fx.Node, Site], whole: dict[fx.Node, Cost], outputs: Mapping[fx.Node, Any]
) -> tuple[set[Value], set[tuple[fx.Node, int]]]:
    """The values, and the arguments, whose storage backward needs, directly or through a view."""
    values = {value_of(node) for node in outputs}
    arguments: set[tuple[fx.Node, int]] = set()
    for node, site in reversed(sites.items()):
        cost, inputs = whole[node], tensor_inputs(node)
        values.update((node, i) for i in (*cost.saved_outputs, *cost.retained_outputs))
        viewed = (out.shares for i, out in enumerate(cost.outputs) if (node, i) in values)
        read = (*cost.saved_inputs, *cost.retained_inputs, *viewed)
        needed = {value_of(inputs[i]) for i in read if i is not None}
        values |= needed
        arguments.update((node, i) for i, value in enumerate(site.sources) if value in needed)
    return values, arguments


def _fanout(
    source: Port,
    readers: tuple[tuple[Port, bool], ...],
    spec: TensorSpec,
    repeats: int,
    frame: Frame,
    cluster: Cluster,
    ragged: Collection[str],
) -> Fanout | None:
    """`None` if no option ever needs a conversion."""
    starts = list(dict.fromkeys(source.layouts))
    ends = list(dict.fromkeys(layout for port, _ in readers for layout in port.layouts))
    keep = any(kept for _, kept in readers)

    @cache
    def convert(at: tuple[int, int]) -> tuple[Vector, bool]:
        cost, sends = conversion_cost(spec, starts[at[0]], ends[at[1]], keep, frame, cluster)
        cost[:SUMMED] *= repeats
        return cost, sends

    def end(port: Port, layouts: list[Any]) -> End:
        numbers = {layout: i for i, layout in enumerate(layouts)}
        return End(port.decision, np.array([numbers[layout] for layout in port.layouts]))

    start, active = end(source, starts), {}
    for port, _ in readers:
        reader = end(port, ends)
        if port.decision is source.decision:
            pairs = zip(start.index.tolist(), reader.index.tolist(), strict=True)
            if not any(starts[a] != ends[b] and convert((a, b))[0].any() for a, b in pairs):
                continue
        active[port.decision, reader.index.tobytes()] = reader
    may_send = symbols_in(spec.sizes).isdisjoint(ragged)
    return Fanout(start, tuple(active.values()), convert, may_send) if active else None
