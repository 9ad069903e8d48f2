"""The pass that takes the weights' conversions out of a body, to run once for all micro-batches."""

from __future__ import annotations

import torch
from torch import fx, nn

from fxmeta.graph import Cost, node_meta, spec_of
from shardruntime.running import Convert, HeldWeight


def gathers_weights(graph: fx.GraphModule) -> bool:
    """Whether a per-rank graph's forward communicates to get any weight."""
    nodes = (node for node in graph.graph.nodes if "weight" in node_meta(node))
    return any(node.target.forward.collectives for node in nodes)


def hoist_weights(graph: fx.GraphModule, gathered: bool, casts: bool) -> dict[str, HeldWeight]:
    """Have an annotated per-rank graph read converted weights as parameters of their own.

    A conversion that only reduces a gradient always goes, as its result is no larger than stored.

    Args:
        graph: The graph, changed in place.
        gathered: Whether those that gather go too, so that whole weights and gradients are held.
        casts: Whether those that send nothing go too.

    Returns:
        The conversions, by the names of the new parameters.
    """
    held = {}
    for node in [node for node in graph.graph.nodes if "weight" in node_meta(node)]:
        convert, spec, weight = node.target, spec_of(node), node.all_input_nodes[-1]
        assert isinstance(convert, Convert)
        if not (gathered if convert.forward.collectives else casts or convert.backward.collectives):
            continue
        name = f"_held_{node.name}"
        graph.register_parameter(
            name,
            nn.Parameter(
                torch.empty(spec.shape, dtype=spec.dtype, device="meta"), spec.requires_grad
            ),
        )
        with graph.graph.inserting_before(node):
            new = graph.graph.create_node("get_attr", name, name=name)
        node_meta(new).update({"spec": spec, "cost": Cost()})
        held[name] = HeldWeight(node_meta(node)["weight"], convert, spec)
        node.replace_all_uses_with(new)
        graph.graph.erase_node(node)
        if not weight.users:
            graph.graph.erase_node(weight)
    return held
