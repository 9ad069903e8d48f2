"""The pass that makes one split of two slices that cut a tensor in two, as rotary embeddings do.

Each slice's backward fills a whole tensor with zeros, and the two are then added. A split's is one
concatenation, with the same result.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator

import torch
from torch import fx

from fxmeta.graph import arguments, copy_graph, node_meta, reset_meta, spec_of

aten = torch.ops.aten


def join_slices(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each such pair, in a copy if there is any."""
    if not any(_pairs(graph.graph)):
        return graph
    result = copy_graph(graph)
    for dim, *halves in list(_pairs(result.graph)):
        sizes = [spec_of(half).shape[dim] for half in halves]
        with result.graph.inserting_before(min(halves)):
            args = halves[0].args[0], sizes, dim
            split = result.graph.call_function(aten.split_with_sizes.default, args, name="split")
        reset_meta(split, like=min(halves))
        node_meta(split)["spec"] = tuple(map(spec_of, halves))
        for index, half in enumerate(halves):
            half.target, half.args, half.kwargs = operator.getitem, (split, index), {}
            split.append(half)
    result.recompile()
    return result


def _pairs(graph: fx.Graph) -> Iterator[tuple[int, fx.Node, fx.Node]]:
    """The dimension, the first part and the second."""
    for node in graph.nodes:
        slices = [user for user in node.users if user.target is aten.slice.Tensor]
        if len(slices) != 2 or not all(spec_of(part).requires_grad for part in slices):
            continue
        for first, second in itertools.permutations(slices):
            if (one := _range(first)) and (two := _range(second)) and one[0] == two[0]:
                size = spec_of(node).shape[one[0]]
                if 0 == one[1].start < one[1].stop == two[1].start < two[1].stop == size:
                    yield one[0], first, second


def _range(node: fx.Node) -> tuple[int, range] | None:
    """A slice's dimension and elements, if they are adjacent and the same in every call."""
    call, sizes = arguments(node), spec_of(node.all_input_nodes[0]).sizes
    if len(node.all_input_nodes) > 1 or call["step"] != 1:
        return None
    dim = call["dim"] % len(sizes)
    size = sizes[dim]
    return (dim, range(size)[call["start"] : call["end"]]) if isinstance(size, int) else None
