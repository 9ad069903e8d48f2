"""A graph's sharding problem as plain numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from torch import fx

from fxmeta.cost import Cost
from fxmeta.estimator import op_cost
from fxmeta.graphs import attributes_of
from fxmeta.optimizers import OptimizerFactory
from fxmeta.probing import OpCall
from fxmeta.specs import TensorSpec, tensor_inputs
from shardsolve import costs
from shardsolve.candidates import Site, Value, spec_of, tensor_placeholders, value_of
from shardsolve.cluster import Cluster
from shardsolve.costs import LENGTH, RESTING, SUMMED, Vector
from shardsolve.decisions import Decision, Decisions, Lane, Port
from shardsolve.frames import Frame
from shardsolve.layouts import Layout

Picks = Mapping[Decision, int]


@dataclass(frozen=True, eq=False)
class End:
    """One end of a conversion: which of a `Fan`'s layouts each option of a decision has."""

    decision: Decision | None
    index: np.ndarray[Any, np.dtype[np.intp]]

    def at(self, picks: Picks) -> int:
        return int(self.index[picks[self.decision] if self.decision else 0])


@dataclass(frozen=True, eq=False)
class Fan:
    """A value and its readers. Readers that want the same layout share one conversion.

    Attributes:
        source: The value's layout.
        readers: The layouts that are wanted.
        cost: The cost vector by source and wanted layout, over all repeats of this value.
        sends: Likewise, whether the conversion communicates.
        symbols: The symbols in the value's shape.
    """

    source: End
    readers: tuple[End, ...]
    cost: Vector
    sends: Any
    symbols: frozenset[str]


@dataclass(frozen=True)
class Problem:
    """The cost vector of each option of each decision, of each conversion, and of the rest."""

    options: dict[Decision, Vector]
    fans: tuple[Fan, ...]
    constant: Vector

    def total(self, picks: Picks) -> Vector:
        """The cost vector of a whole plan."""
        terms = [self.constant, *(cost[picks[d]] for d, cost in self.options.items())]
        for fan in self.fans:
            terms += [fan.cost[fan.source.at(picks), b] for b in {r.at(picks) for r in fan.readers}]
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
) -> Problem:
    """Cost every option. `wanted` has the layouts of the graph's outputs."""
    by_operation: dict[Any, Cost] = {}
    for node, site in sites.items():
        if site.operation not in by_operation:
            by_operation[site.operation] = op_cost(OpCall.of(node), cluster.device)[0]
    whole = {node: by_operation[site.operation] for node, site in sites.items()}
    kept, kept_inputs = _kept_values(sites, whole, wanted)

    options: dict[Decision, Vector] = {}
    strategy_cost = cache(lambda s, cost, keep: costs.strategy_cost(s, cost, keep, frame, cluster))
    lanes: Counter[tuple[Lane, Cost, tuple[bool, ...]]] = Counter(
        (lane, whole[node], tuple((node, i) in kept for i in range(len(lane.outputs))))
        for node, lane in decisions.lanes.items()
    )
    for (lane, cost, keep), repeats in lanes.items():
        _add(
            options, lane.decision, [strategy_cost(s, cost, keep) for s in lane.strategies], repeats
        )
    weights = Counter((port, node.meta["spec"]) for node, port in decisions.parameters.items())
    for (port, spec), repeats in weights.items():
        rows = [costs.storage_cost(spec, s.layout, optimizer, frame, cluster) for s in port.layouts]
        _add(options, port.decision, rows, repeats)

    readers: dict[Value, dict[Port, bool]] = {}
    for node, lane in decisions.lanes.items():
        for position, (value, port) in enumerate(
            zip(sites[node].sources, lane.inputs, strict=True)
        ):
            if port.layouts[0] is not None:
                ports = readers.setdefault(value, {})
                ports[port] = ports.get(port, False) or (node, position) in kept_inputs
    for node, layout in wanted.items():
        readers.setdefault(value_of(node), {})[Port(None, (layout,))] = True
    shapes = Counter(
        (decisions.ports[value], tuple(ports.items()), spec_of(value), spec_of(value).sizes)
        for value, ports in readers.items()
    )
    fans = [_fan(*shape[:3], repeats, frame, cluster) for shape, repeats in shapes.items()]

    planned = {node.target for node in decisions.parameters}
    others = sum(t.nbytes for name, t in attributes_of(graph).items() if name not in planned)
    for node in tensor_placeholders(graph):
        others += costs.local_spec(
            node.meta["spec"], decisions.ports[node, 0].layouts[0], frame
        ).nbytes
    return Problem(options, tuple(fan for fan in fans if fan), costs.vector({RESTING: others}))


def _add(options: dict[Any, Vector], decision: Any, rows: list[Vector], repeats: int) -> None:
    total, new = options.setdefault(decision, np.zeros((decision.size, LENGTH))), np.array(rows)
    total[:, :SUMMED] += new[:, :SUMMED] * repeats
    total[:, SUMMED:] = np.maximum(total[:, SUMMED:], new[:, SUMMED:])


def _kept_values(
    sites: dict[fx.Node, Site], whole: dict[fx.Node, Cost], outputs: Mapping[fx.Node, Any]
) -> tuple[set[Value], set[tuple[fx.Node, int]]]:
    """The values, and the arguments, whose storage backward needs, directly or through a view."""
    values, arguments = {value_of(node) for node in outputs}, set()
    for node, site in reversed(sites.items()):
        cost, inputs = whole[node], tensor_inputs(node)
        values.update((node, i) for i in cost.saved_outputs)
        viewed = (out.shares for i, out in enumerate(cost.outputs) if (node, i) in values)
        needed = {value_of(inputs[i]) for i in (*cost.saved_inputs, *viewed) if i is not None}
        values |= needed
        arguments.update((node, i) for i, value in enumerate(site.sources) if value in needed)
    return values, arguments


def _fan(
    source: Port,
    readers: tuple[tuple[Port, bool], ...],
    spec: TensorSpec,
    repeats: int,
    frame: Frame,
    cluster: Cluster,
) -> Fan | None:
    """`None` if no option ever needs a conversion."""
    starts = {layout: i for i, layout in enumerate(dict.fromkeys(source.layouts))}
    ends = {
        x: i for i, x in enumerate(dict.fromkeys(x for port, _ in readers for x in port.layouts))
    }
    keep = any(kept for _, kept in readers)
    cost, sends = (
        np.zeros((len(starts), len(ends), LENGTH)),
        np.zeros((len(starts), len(ends)), bool),
    )
    active: dict[Any, End] = {}
    for port, _ in readers:
        if port.decision is source.decision:
            pairs = set(zip(source.layouts, port.layouts, strict=True))
        else:
            pairs = {(a, b) for a in starts for b in set(port.layouts)}
        for a, b in pairs:
            if a != b:
                at = starts[a], ends[b]
                cost[at], sends[at] = costs.conversion_cost(spec, a, b, keep, frame, cluster)
                if cost[at].any() and (port.decision, id(port.layouts)) not in active:
                    index = np.array([ends[layout] for layout in port.layouts])
                    active[port.decision, id(port.layouts)] = End(port.decision, index)
    if not active:
        return None
    cost[..., :SUMMED] *= repeats
    start = End(source.decision, np.array([starts[layout] for layout in source.layouts]))
    symbols = frozenset(str(s) for size in spec.sizes for s in getattr(size, "free_symbols", ()))
    return Fan(start, tuple(active.values()), cost, sends, symbols)
