"""Reduces a graph to the few decisions that the ILP makes.

A light op whose strategy follows from the layout of one input joins that input's decision. The same
op in repeated blocks is one decision, and in the steps of a loop it is at most four.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from torch import fx

from fxmeta import Dim, TensorSpec
from fxmeta.graph import is_parameter, node_meta, op_name, spec_of
from shardsolve.search.sites import Site, Value, cast_parameter, value_spec
from shardsolve.spmd import (
    Factors,
    Layout,
    Mesh,
    Operation,
    P,
    Placement,
    R,
    Slice,
    Split,
    Strategy,
    canonical,
    chunks,
    list_strategies,
    split_axes,
)

FREE_LOOP_STEPS = 4


@dataclass(frozen=True)
class StoredLayout:
    """How a parameter is kept: its layout, and whether backward gathers it again (ZeRO-3)."""

    layout: Layout
    regather: bool = False


@dataclass(frozen=True, eq=False)
class Decision:
    """One choice among options, each of which does one thing on each axis."""

    name: str
    options: tuple[tuple[Any, ...], ...]

    @property
    def size(self) -> int:
        return len(self.options)


@dataclass(frozen=True, eq=False)
class Port:
    """The layout that a tensor has, or must have, under each option of a decision."""

    decision: Decision | None
    layouts: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class NodeOptions:
    """A node's strategy under each option of a decision."""

    decision: Decision
    strategies: tuple[Strategy, ...]
    batch: frozenset[Slice]

    @cached_property
    def inputs(self) -> list[Port]:
        return [
            Port(self.decision, ls) for ls in zip(*(s.inputs for s in self.strategies), strict=True)
        ]

    @cached_property
    def outputs(self) -> list[Port]:
        return [
            Port(self.decision, ls)
            for ls in zip(*(s.outputs for s in self.strategies), strict=True)
        ]


@dataclass
class Decisions:
    """The decisions, and what depends on them.

    Attributes:
        nodes: Each computing node's strategies.
        parameters: Each parameter node's `StoredLayout` options.
        ports: The layout of each value.
    """

    nodes: dict[fx.Node, NodeOptions] = field(default_factory=dict)
    parameters: dict[fx.Node, Port] = field(default_factory=dict)
    ports: dict[Value, Port] = field(default_factory=dict)


def stored_layouts(shape: tuple[int, ...], mesh: Mesh, dims: int = 2) -> list[Layout]:
    """Plain layouts that leave no rank empty, on the first `dims` dimensions that can be cut."""
    cuts: Sequence[Placement] = [Split(d) for d, n in enumerate(shape) if n > 1][:dims]

    def fills_every_rank(layout: Layout) -> bool:
        for split, axes in split_axes(layout).items():
            n = shape[split.dim]
            for axis in axes:
                n = chunks(n, mesh[axis])[-1]
            if n == 0:
                return False
        return True

    return list(
        filter(fills_every_rank, itertools.product(*([R, *cuts] if n > 1 else [R] for n in mesh)))
    )


def find_decisions(
    graph: fx.GraphModule,
    sites: dict[fx.Node, Site],
    mesh: Mesh,
    given: dict[fx.Node, Layout],
    pinned: dict[str, Layout],
) -> Decisions:
    """Group a graph's nodes. `given` has the layouts of inputs that aren't replicated."""
    found, namer = Decisions(), _Namer(graph)

    @cache
    def fixed(layout: Layout) -> Port:
        return Port(None, (layout,))

    @cache
    def stored(
        name: str, spec: TensorSpec, pin: Layout | None, one_reader: bool, dims: int
    ) -> Port:
        may_regather = one_reader and len(spec.shape) > 1
        layouts = [pin] if pin else stored_layouts(spec.shape, mesh, dims)
        options = [StoredLayout(layout) for layout in layouts]
        options += [StoredLayout(x, True) for x in layouts if may_regather and split_axes(x)]
        return Port(Decision(name, tuple(storage.layout for storage in options)), tuple(options))

    @cache
    def options(operation: Operation, factors: Factors | None, slices: Any, shared: bool) -> Any:
        spare, rows = (factors and factors.spare) or ("", 0)
        wanted = [s for s, _ in slices if s.factor != spare or rows % math.prod(mesh)]
        return tuple(list_strategies(operation, factors, wanted, mesh, shared))

    @cache
    def lead(name: str, *how: Any) -> NodeOptions:
        decision = Decision(name, tuple(strategy.choices for strategy in options(*how)))
        return NodeOptions(decision, options(*how), _batch(how[2]))

    @cache
    def follow(port: Port, position: int, *how: Any) -> NodeOptions | None:
        chosen = _following(port, position, options(*how), how[0].operands[position].sizes, mesh)
        return (
            NodeOptions(port.decision, chosen, _batch(how[2])) if chosen and port.decision else None
        )

    for node in graph.graph.nodes:
        if is_parameter(graph, node):
            name = str(node.target)
            readers = [x for n in node.users for x in (n.users if cast_parameter(n) else [n])]
            # Stacked experts have their matrices after the first dimension.
            dims = 3 if any(_has_pairing(sites.get(reader)) for reader in readers) else 2
            how: Any = spec_of(node), pinned.get(name), len(readers) == 1, dims
            port = stored(namer.parameter(name), *how)
            found.parameters[node] = found.ports[node, 0] = port
        elif (weight := cast_parameter(node)) is not None:
            found.ports[node, 0] = found.ports[weight, 0]
        elif node.op in ("placeholder", "get_attr"):
            found.ports[node, 0] = fixed(given.get(node, (R,) * len(mesh)))
        elif site := sites.get(node):
            light = bool(site.factors) and not _is_heavy(site)
            how = (
                site.operation,
                site.factors,
                tuple(site.slices.items()),
                light or site.from_weights,
            )
            name, node_options = namer.node(node), None
            for position in _anchors(site, sites) if light else ():
                node_options = node_options or follow(
                    found.ports[site.sources[position]], position, *how
                )
            found.nodes[node] = node_options = node_options or lead(name, *how)
            found.ports.update(((node, i), port) for i, port in enumerate(node_options.outputs))
    return found


def _batch(slices: tuple[tuple[Slice, bool], ...]) -> frozenset[Slice]:
    return frozenset(piece for piece, is_batch in slices if is_batch)


def _has_pairing(site: Site | None) -> bool:
    return bool(site and site.factors and site.factors.pairing)


def _is_heavy(site: Site) -> bool:
    """Ops that propose cuts choose for themselves, except for views."""
    return bool(site.factors and site.factors.proposes and not site.factors.linear)


def _anchors(site: Site, sites: dict[fx.Node, Site]) -> list[int]:
    """The input that a node may follow: the latest of the largest that are computed."""
    assert site.factors
    read = [i for i in range(len(site.sources)) if i not in site.factors.unread]
    largest = max((value_spec(site.sources[i]).numel for i in read), default=0)
    computed = [
        i
        for i in read
        if site.sources[i][0] in sites and value_spec(site.sources[i]).numel == largest
    ]
    return sorted(computed, key=lambda i: site.sources[i][0])[-1:]


def _following(
    port: Port, position: int, options: tuple[Strategy, ...], sizes: tuple[Dim, ...], mesh: Mesh
) -> tuple[Strategy, ...] | None:
    """The strategy that takes each of the port's layouts as it is, if that loses no cut."""
    taking: dict[Layout, Strategy] = {}
    for strategy in options:
        if len(strategy.inputs) == 1 or P not in strategy.choices:
            taking.setdefault(canonical(strategy.inputs[position], sizes, mesh), strategy)
    chosen = [taking.get(canonical(layout, sizes, mesh)) for layout in port.layouts]
    if None in chosen:
        return None

    def cuts(strategies: Any) -> set[Any]:
        return {(a, c) for s in strategies for a, c in enumerate(s.choices) if isinstance(c, Slice)}

    return tuple(chosen) if cuts(chosen) == cuts(options) else None  # type: ignore[arg-type]


class _Namer:
    """Gives the same name to the same node or parameter in each repeated block or loop step."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.seen: Counter[tuple[str, str]] = Counter()
        self.paths: dict[str, str] = {}
        self.calls: dict[tuple[str, str, str], list[str]] = {}
        layers: Counter[str] = Counter()
        # In a flat list of layers, neighbours may pair up, as by columns and then by rows.
        for path in dict.fromkeys(name.rpartition(".")[0] for name, _ in graph.named_parameters()):
            if path.rpartition(".")[2].isdigit():
                layers[masked := self._masked(path)] += 1
                self.paths[path] = f"{masked}%{layers[masked] % 2}"

    def _masked(self, path: str) -> str:
        if path not in self.paths:
            self.paths[path] = re.sub(r"(?<![^.])\d+(?![^.])", "#", path)
        return self.paths[path]

    def parameter(self, name: str) -> str:
        path, _, last = name.rpartition(".")
        return f"{self._masked(path)}.{last}"

    def node(self, node: fx.Node) -> str:
        key = (node_meta(node).get("module", ""), op_name(node.target))
        self.seen[key] += 1
        # A line that runs many times is in a loop, whose later steps alternate between two ways.
        names = self.calls.setdefault((*key, node_meta(node).get("source", "")), [])
        is_looping = len(names) >= FREE_LOOP_STEPS
        names.append(
            names[-2] if is_looping else f"{self._masked(key[0])}:{key[1]}:{self.seen[key]}"
        )
        return names[-1]
