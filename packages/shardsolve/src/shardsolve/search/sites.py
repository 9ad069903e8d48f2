"""Finds the cuts worth trying at each node.

Inputs and heavy ops propose cuts of their own factors, and each cut spreads through the rules to
every tensor that shares it. That is how a fused QKV projection learns of attention's heads, and a
`view(-1, d)` of the batch within it.
"""

from __future__ import annotations

import warnings
from collections import deque
from dataclasses import dataclass, field
from functools import cache

import sympy
import torch
from torch import fx

from fxmeta import Dim, TensorSpec
from fxmeta.costing import opaque_in
from fxmeta.graph import (
    batch_inputs,
    is_parameter,
    node_meta,
    picked_output,
    signature_of,
    spec_of,
    tensor_specs,
)
from shardsolve.rules import CASTS
from shardsolve.spmd import Factors, Operation, Slice, Split, find_rule, slice_of, split_of

MAX_SLICES_PER_FACTOR = 6
Value = tuple[fx.Node, int]


@dataclass(eq=False)
class Site:
    """A node that computes on tensors.

    Attributes:
        node: The node.
        operation: Its call; equal calls share one object.
        factors: Its rule's description, if it has one.
        sources: The value behind each tensor argument.
        slices: The cuts to try, and for each whether it divides the batch.
        from_weights: Whether it is computed with no input's values.
        from_trained: Whether any value that needs a gradient goes into it, also if detached.
    """

    node: fx.Node
    operation: Operation
    factors: Factors | None
    sources: list[Value]
    slices: dict[Slice, bool] = field(default_factory=dict)
    from_weights: bool = False
    from_trained: bool = False

    @property
    def has_rule(self) -> bool:
        """Whether its op has a rule, which may still have kept this call whole."""
        return find_rule(self.operation.op) is not None


def value_of(node: fx.Node) -> Value:
    """The node that makes a tensor, and which of its results that is."""
    return picked_output(node) or (node, 0)


def value_spec(value: Value) -> TensorSpec:
    return tensor_specs(value[0])[value[1]]


def cast_parameter(node: fx.Node) -> fx.Node | None:
    """The parameter that a node only changes the dtype of. It is planned as that parameter."""
    if getattr(node.target, "overloadpacket", None) not in CASTS or len(node.all_input_nodes) != 1:
        return None
    source, graph = node.all_input_nodes[0], node.graph.owning_module
    if graph is None or not is_parameter(graph, source):
        return None
    before, after = spec_of(source), spec_of(node)
    alike = (before.device, before.requires_grad) == (after.device, after.requires_grad)
    return source if alike and before.dtype != after.dtype else None


def is_stored(node: fx.Node) -> bool:
    """Whether a node is a parameter, buffer or constant, in whatever dtype."""
    return node.op == "get_attr" or cast_parameter(node) is not None


def tensor_placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.find_nodes(op="placeholder") if tensor_specs(node)]


def describe_sites(graph: fx.GraphModule) -> dict[fx.Node, Site]:
    """Every computing node, with its rule's description."""

    @cache
    def describe(operation: Operation) -> tuple[Operation, Factors | None]:
        rule = find_rule(operation.op)
        factors = rule(operation) if rule and operation.results else None
        leaf = opaque_in(operation.target)
        if factors and factors.local and leaf and (reason := leaf.beside_forward()):
            warnings.warn(
                f"{leaf.kept.name} runs whole on every rank: it {reason}, which its rule's own "
                "function would skip.",
                stacklevel=1,
            )
            return operation, None
        return operation, factors

    sites: dict[fx.Node, Site] = {}
    for node in graph.graph.nodes:
        if node.op == "call_function" and "spec" not in node_meta(node):
            raise ValueError(f"{node.name} has no spec: run fxmeta.annotate after adding nodes")
        if node.op == "call_function" and not picked_output(node) and not is_stored(node):
            operation, sources = Operation.of(node)
            if sources or operation.results:
                site = Site(node, *describe(operation), [value_of(source) for source in sources])
                site.from_weights = all(
                    is_stored(n) or (n in sites and sites[n].from_weights) for n, _ in site.sources
                )
                site.from_trained = any(
                    x.spec.requires_grad or (n in sites and sites[n].from_trained)
                    for (n, _), x in zip(site.sources, site.operation.operands, strict=True)
                )
                sites[node] = site
    return sites


def find_sites(graph: fx.GraphModule, batch_only: bool = False) -> dict[fx.Node, Site]:
    """Every computing node, with its candidate cuts, or only those along the batch."""
    sites = describe_sites(graph)
    spread = _Spread(sites, signature_of(graph).device)
    for node, dim in batch_inputs(graph).items():
        if spec_of(node).sizes[dim] != 1:
            spread.add((node, 0), Split(dim))
    spread.run(is_batch=True)
    if batch_only:
        return sites
    for site in sites.values():
        for name in site.factors.proposes if site.factors else ():
            if site.factors and _is_atom(site.factors.sizes[name]):
                spread.cut(site, Slice(name), False)
    for node in tensor_placeholders(graph):
        for dim, size in enumerate(spec_of(node).sizes):
            if size != 1:
                spread.add((node, 0), Split(dim))
    spread.run(is_batch=False)
    return sites


def _is_atom(size: Dim) -> bool:
    """A product such as batch times length is cut by its factors, never across them."""
    return not isinstance(size, sympy.Mul)


class _Spread:
    def __init__(self, sites: dict[fx.Node, Site], device: torch.device) -> None:
        self.device = device
        self.touching: dict[Value, list[tuple[Site, int]]] = {}
        for site in sites.values():
            for position, value in enumerate(_values(site) if site.factors else ()):
                self.touching.setdefault(value, []).append((site, position))
        self.seen: set[tuple[Value, Split]] = set()
        self.queue: deque[tuple[Value, Split]] = deque()
        self.slice_at, self.splits = cache(_slice_at), cache(_splits)

    def add(self, value: Value, split: Split) -> None:
        if (value, split) not in self.seen:
            self.seen.add((value, split))
            self.queue.append((value, split))

    def cut(self, site: Site, piece: Slice, is_batch: bool) -> None:
        # What a GPU's model keeps on the CPU stays whole, as NCCL couldn't gather it.
        if piece in site.slices or site.operation.specs[0].device != self.device:
            return
        if len([s for s in site.slices if s.factor == piece.factor]) < MAX_SLICES_PER_FACTOR:
            site.slices[piece] = is_batch
            for value, split in zip(_values(site), self.splits(site.factors, piece), strict=True):
                if split:
                    self.add(value, split)

    def run(self, is_batch: bool) -> None:
        while self.queue:
            value, split = self.queue.popleft()
            for site, position in self.touching.get(value, ()):
                if piece := self.slice_at(site.factors, position, split):
                    self.cut(site, piece, is_batch)


def _values(site: Site) -> list[Value]:
    return [*site.sources, *((site.node, i) for i in range(len(site.operation.results)))]


def _slice_at(factors: Factors, position: int, split: Split) -> Slice | None:
    return slice_of(split, (*factors.inputs, *factors.outputs)[position], factors)


def _splits(factors: Factors, piece: Slice) -> list[Split | None]:
    places = (found.get(piece.factor) for found in (*factors.inputs, *factors.outputs))
    return [split_of(piece, place) if place else None for place in places]
