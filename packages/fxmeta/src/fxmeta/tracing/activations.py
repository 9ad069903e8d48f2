"""The pass that gives an activation which a model spells out in arithmetic its own kernel.

A formula such as `0.5 * x * (1 + tanh(...))` takes eight kernels, and keeps most of their results
for backward. Formulas are recognised by their values, however they are written. Only smooth ops
may occur in one, so agreeing at many points means agreeing everywhere.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import copy_graph, node_meta, spec_of
from fxmeta.tracing.attention import group_keys
from fxmeta.tracing.expert_blocks import fuse_experts
from fxmeta.tracing.long_masks import tile_masks
from fxmeta.tracing.norms import fuse_norms
from fxmeta.tracing.slices import join_slices

aten = torch.ops.aten
SMOOTH = {
    aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.pow, aten.square, aten.exp,
    aten.log1p, aten.tanh, aten.sigmoid, aten.erf,
}  # fmt: skip
KERNELS: tuple[tuple[Any, dict[str, Any]], ...] = (
    (aten.gelu.default, {"approximate": "tanh"}),
    (aten.gelu.default, {}),
    (aten.silu.default, {}),
)
# Constants are often written to ten digits.
TOLERANCE = 1e-10


def fuse_activations(
    graph: fx.GraphModule,
    *,
    norms: bool = False,
    slices: bool = False,
    keys: bool = False,
    experts: bool = False,
    masks_from: int | None = None,
) -> fx.GraphModule:
    """Replace each formula for GELU or SiLU by that op. Results change only by rounding.

    Args:
        graph: A captured graph.
        norms: Replace formulas for RMSNorm too.
        slices: Replace two slices that cut a tensor in two by a split, whose backward is cheaper.
        keys: Leave it to attention to repeat the heads of keys and values, also under a mask. That
            suits CPUs. On CUDA a mask with grouped heads can lose the fused kernel.
        experts: Make one op of each mixture of experts that is written with grouped products.
            Only that op can be sharded.
        masks_from: From this many keys on, attention computes its mask in tiles and skips the
            hidden ones, as for a sliding window or packed rows.

    Returns:
        A copy, or the graph itself if it has no such formula.
    """
    graph = fuse_experts(graph) if experts else graph
    graph = fuse_norms(graph) if norms else graph
    graph = join_slices(graph) if slices else graph
    graph = tile_masks(graph, masks_from) if masks_from else graph
    graph = group_keys(graph) if keys else graph
    if not _formulas(graph.graph):
        return graph
    result = copy_graph(graph)
    for source, nodes, (op, kwargs) in _formulas(result.graph):
        nodes[-1].target, nodes[-1].args, nodes[-1].kwargs = op, (source,), kwargs
        for node in reversed(nodes[:-1]):
            result.graph.erase_node(node)
    result.recompile()
    return result


def _formulas(graph: fx.Graph) -> list[tuple[fx.Node, list[fx.Node], Any]]:
    """Each formula's argument, its nodes, and the kernel that equals it."""
    depends: dict[fx.Node, tuple[fx.Node, set[fx.Node]]] = {}
    found = []
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) not in SMOOTH or node.kwargs:
            continue
        inputs = node.all_input_nodes
        # A formula starts at the nearest value that all of its inputs come from.
        for source in dict.fromkeys(depends[n][0] if n in depends else n for n in inputs):
            inner = [depends.get(n) for n in inputs if n is not source]
            is_alike = getattr(node_meta(source)["spec"], "dtype", None) == spec_of(node).dtype
            if is_alike and all(entry and entry[0] is source for entry in inner):
                depends[node] = source, {node}.union(*(entry[1] for entry in inner if entry))
        source, members = depends.get(node, (node, set()))
        is_private = all(members.issuperset(n.users) for n in members - {node})
        if len(members) > 1 and is_private and (kernel := _kernel(source, sorted(members))):
            found.append((source, sorted(members), kernel))
            del depends[node]
    return found


def _kernel(source: fx.Node, nodes: list[Any]) -> Any:
    with _torch.no_dispatch_modes(), torch.no_grad():
        x = torch.linspace(-3.3, 3.4, 201, dtype=torch.float64, device="cpu").sinh()
        values: dict[fx.Node, Tensor] = {source: x}
        for node in nodes:
            values[node] = node.target(*fx.node.map_arg(node.args, values.__getitem__))
        for op, kwargs in KERNELS:
            if torch.allclose(values[nodes[-1]], op(x, **kwargs), TOLERANCE, TOLERANCE):
                return op, kwargs
    return None
