"""The comm-apply pass: from a graph and its sharding to the graph that every rank runs."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from fxmeta import Size, TensorSpec
from fxmeta.graph import (
    Flag,
    GraphMeta,
    add_note,
    attributes_of,
    batch_inputs,
    batch_sizes,
    graph_module,
    is_parameter,
    node_meta,
    op_name,
    operator_of,
    origin,
    picked_output,
    reset_meta,
    signature_of,
    spec_of,
    write_back,
)
from shardruntime.running import Convert, Redistributor, Seeded
from shardsolve import Cluster, Layout, Operation, Sharding, Strategy, describe_cluster
from shardsolve.search import cast_parameter, numbers_in
from shardsolve.spmd import (
    FRAME,
    RESULT,
    Frame,
    R,
    WholeCount,
    axes_by_dim,
    communicates,
    conversion,
    format_layout,
    is_count,
    substitute,
)

INHERITED: tuple[Flag, ...] = ("once", "random", "opaque")
STREAM_LENGTH = 2**32


def apply_sharding(
    graph: fx.GraphModule, sharding: Sharding, cluster: Cluster | str | os.PathLike[str]
) -> fx.GraphModule:
    """Make the per-rank graph: local ops, with a conversion wherever two layouts differ.

    All ranks run the same graph. Its first input is the rank's frame, from which local sizes and
    collectives come. Print it to see the layouts. The given graph is left as it was.

    Args:
        graph: A captured graph.
        sharding: What `shardsolve.solve` found for it.
        cluster: Its links decide which collectives each conversion takes.
    """
    return lower_part(graph, sharding, describe_cluster(cluster), 0)


def lower_part(
    graph: fx.GraphModule, sharding: Sharding, cluster: Cluster, stream: int
) -> fx.GraphModule:
    """`apply_sharding` for one of several graphs of a call, which draws from its own `stream`.

    Any but stream 0 is seeded even on a mesh of one rank, as a pipeline's stage may be.
    """
    builder = _Builder(graph, sharding, cluster, stream)
    for node in graph.graph.nodes:
        builder.add(node)
    attributes = attributes_of(graph)
    for name, layout in sharding.stored.items():
        whole = attributes[name]
        shape = builder.frame.shape(tuple(whole.shape), layout)
        piece = torch.empty(shape, dtype=whole.dtype, device="meta")
        attributes[name] = nn.Parameter(piece, whole.requires_grad)
    meta: GraphMeta = {"signature": signature_of(graph), "sharding": sharding}
    return graph_module(builder.result, attributes, meta, runs=False)


class _Builder:
    def __init__(
        self, graph: fx.GraphModule, sharding: Sharding, cluster: Cluster, stream: int
    ) -> None:
        self.graph, self.sharding, self.cluster = graph, sharding, cluster
        self.signature = signature_of(graph)
        self.frame = Frame(self.signature.example, sharding.mesh)
        self.whole: Layout = (R,) * len(sharding.mesh)
        self.result = fx.Graph()
        self.frame_node = self.result.placeholder("sizes")
        node_meta(self.frame_node)["spec"] = self.frame
        self.nodes = {next(iter(graph.graph.nodes)): self.frame_node}
        self.layouts: dict[fx.Node, Layout] = {}
        # A parameter's cast becomes part of its conversions, so that it travels in that dtype.
        self.casts: dict[fx.Node, fx.Node] = {}
        self.converted: dict[tuple[fx.Node, Layout], fx.Node] = {}
        self.sizes: dict[Size, fx.Node] = {}
        self.draws = stream * STREAM_LENGTH
        self.is_seeded = bool(stream) or math.prod(sharding.mesh) > 1
        self.batch_dims = batch_inputs(graph)
        self.local_batch = batch_sizes(graph) if sharding.batch == "local" else frozenset()
        self.redistributors = cache(self._redistributors)

    def add(self, node: fx.Node) -> None:
        strategy = self.sharding.strategies.get(node.name)
        if node in self.nodes:
            return
        if node.op == "output":
            self.result.output(fx.node.map_arg(node.args[0], self._output))
        elif node.op in ("placeholder", "get_attr"):
            self._add_source(node)
        elif (weight := cast_parameter(node)) is not None:
            self.casts[node], self.layouts[node] = weight, self.layouts[weight]
        elif strategy is None:
            self._add_copy(node)
        else:
            self._add_call(node, strategy)

    def _output(self, node: fx.Node) -> fx.Node:
        layout = self.sharding.outputs.get(node.name)
        return self.nodes[node] if layout is None else self._convert(node, layout, node)

    def _add_source(self, node: fx.Node) -> None:
        table = self.sharding.stored if node.op == "get_attr" else self.sharding.inputs
        layout = self.layouts[node] = table.get(str(node.target), self.whole)
        spec = spec_of(node)
        shape = self.frame.shape(spec.sizes, layout)
        if is_parameter(self.graph, node):
            spec = replace(spec, shape=shape, sizes=shape, stride=_dense_strides(shape))
        elif shape != spec.shape:
            spec = spec.resized(shape)
        new = self.nodes[node] = self.result.create_node(node.op, node.target, name=node.name)
        node_meta(new)["spec"] = spec
        if is_parameter(self.graph, node):
            whole = spec_of(node).shape
            node_meta(new)["stored"] = whole, self.sharding.mesh, axes_by_dim(layout, len(whole))
        if node.op == "placeholder":
            node_meta(new)["batch_dim"] = self.batch_dims.get(node)
        add_note(new, "layout", format_layout(layout))

    def _add_copy(self, node: fx.Node) -> None:
        if (picked := picked_output(node)) is not None:
            self.layouts[node] = self.sharding.strategies[picked[0].name].outputs[picked[1]]
        elif any(source in self.layouts for source in node.all_input_nodes):
            raise ValueError(f"the sharding has no strategy for {node.name}: solve for this graph")
        args = fx.node.map_arg(node.args, self.nodes.__getitem__)
        self.nodes[node] = self._emit(node, node.target, args, {}, node.name)
        if picked is not None:
            node_meta(self.nodes[node])["piece"] = spec_of(node).sizes, self.layouts[node]

    def _add_call(self, node: fx.Node, strategy: Strategy) -> None:
        _, sources = Operation.of(node)
        inputs = [
            self._convert(source, layout, node)
            for source, layout in zip(sources, strategy.inputs, strict=True)
        ]
        self._check(node, sources, inputs)
        last: Any = None
        counts = [Size(n) for n in numbers_in(strategy.operation) if is_count(n, self.local_batch)]

        def lookup(value: Any) -> Any:
            if isinstance(value, Size):
                return self._size(WholeCount(value.expr) if value in counts else value, node)
            return (
                self.frame_node
                if value is FRAME
                else last
                if value is RESULT
                else inputs[value.index]
            )

        for target, args, kwargs in strategy.calls:
            args = tuple(substitute(args, lookup))
            kwargs = {name: substitute(value, lookup) for name, value in kwargs.items()}
            sends = communicates(target)
            is_random = node_meta(node).get("random", False)
            draws = is_random and self.is_seeded
            if draws:
                self.draws += 1
                target = Seeded(target, self.signature.device, strategy.part.axes(), self.draws)
                args = (self.frame_node, *args)
            last = self._emit(node, target, args, kwargs, node.name)
            node_meta(last).update(
                {"lowered_from": node.name, "collective": sends, "random": is_random and not draws}
            )
        self.nodes[node] = last
        if isinstance(node_meta(node)["spec"], TensorSpec):
            self.layouts[node] = strategy.outputs[0]
            node_meta(last)["piece"] = spec_of(node).sizes, strategy.outputs[0]
        add_note(last, "layout", " ".join(map(format_layout, strategy.outputs)))

    def _check(self, node: fx.Node, sources: list[fx.Node], inputs: list[fx.Node]) -> None:
        where = f"Code in {origin(node)}"
        if node.target is write_back and inputs[0] is not self.nodes[sources[0]]:
            raise ValueError(f"{where} writes in place to an input, which batch='local' can't do.")
        is_split = math.prod(self.sharding.mesh) > 1
        if is_split and op_name(operator_of(node)) == "as_strided":
            raise ValueError(
                f"{where} calls as_strided, whose result depends on how a tensor lies in memory, "
                "which sharding changes. Name that submodule in leaves=[...]."
            )

    def _size(self, size: Size, reader: fx.Node) -> fx.Node:
        if size not in self.sizes:
            self.sizes[size] = self._emit(reader, size, (self.frame_node,), {}, "size")
            node_meta(self.sizes[size]).update({"once": False, "random": False, "opaque": False})
        return self.sizes[size]

    def _emit(self, like: fx.Node, target: Any, args: Any, kwargs: Any, name: str) -> fx.Node:
        node = self.result.create_node("call_function", target, args, kwargs, name)
        reset_meta(node, like)
        for flag in INHERITED:
            node_meta(node)[flag] = node_meta(like).get(flag, False)
        node_meta(node)["notes"] = node_meta(like).get("notes", {})
        return node

    def _redistributors(
        self, spec: TensorSpec, sizes: Any, source: Layout, target: Layout
    ) -> list[Redistributor]:
        redistributions = conversion(spec, source, target, self.frame, self.cluster)
        return [Redistributor.of(redistribution, sizes) for redistribution in redistributions]

    def _convert(self, source: fx.Node, wanted: Layout | None, reader: fx.Node) -> fx.Node:
        """The node that has a value in a layout. All its readers share one conversion."""
        layout = wanted or self.layouts[source]
        if (source, layout) in self.converted:
            return self.converted[source, layout]
        spec, stored = spec_of(source), self.casts.get(source, source)
        forward, backward = self.redistributors(spec, spec.sizes, self.layouts[source], layout)
        if not (forward.steps or backward.steps) and stored is source:
            return self.nodes[source]
        args = (self.frame_node, self.nodes[stored])
        node = self.result.create_node("call_function", abs, args, name=f"{source.name}_as")
        dtypes = spec_of(stored).dtype, spec.dtype
        is_given = stored.op in ("placeholder", "get_attr")
        node.target = Convert(forward, backward, dtypes, is_given, node.name)
        reset_meta(node, like=reader)
        node_meta(node).update(
            {
                "collective": bool(forward.collectives or backward.collectives),
                "whole_sizes": spec.sizes,
                "piece": (spec.sizes, layout),
            }
        )
        if is_parameter(self.graph, stored):
            name = str(stored.target)
            again = name in self.sharding.regathered and bool(forward.collectives)
            node_meta(node).update({"weight": name, "attached": True, "redo": again})
        back = "+".join(step.kind for step in backward.steps)
        add_note(node, "layout", format_layout(layout) + (back and f", backward: {back}"))
        self.converted[source, layout] = node
        return node


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(1, n) for n in shape[dim + 1 :]) for dim in range(len(shape)))
