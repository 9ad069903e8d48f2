"""The pass that puts a cost on every node."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxmeta.costing.estimator import op_cost
from fxmeta.costing.leaves import with_untried_gradients
from fxmeta.costing.op_calls import OpCall
from fxmeta.costing.progress import progress_bar
from fxmeta.costing.room import current_room, measuring_within
from fxmeta.graph import (
    Cost,
    Size,
    Sizes,
    TensorSpec,
    example_of,
    graph_meta,
    node_meta,
    op_name,
    origin,
    signature_of,
)
from fxmeta.hardware import Device, describe_device
from fxmeta.tracing import with_symbols

FREE = Cost()


def annotate(
    graph: fx.GraphModule,
    device: Device | str | torch.device | None = None,
    *,
    measure: bool = False,
    progress: bool = True,
) -> fx.GraphModule:
    """Put a `Cost` in every node's `meta["cost"]`, and bring `meta["spec"]` up to date.

    Nodes that a pass has added need no meta information: only inputs and weights need a spec.

    Args:
        graph: A captured graph, changed in place and returned.
        device: A description, a built-in one's name or a TOML file; by default the graph's device.
        measure: Run each distinct op on the graph's device for its time and kernel workspace.
        progress: Show a bar on a terminal if measuring takes a while.
    """
    on = signature_of(graph).device
    described = describe_device(on if device is None else device)
    if measure and described.kind != on.type:
        raise ValueError(f"measure=True needs the model on a {described.kind} device, not on {on}")
    nodes = progress_bar("Measuring ops", graph.graph.nodes, measure and progress)
    with nullcontext() if current_room() else measuring_within(math.inf):
        _put_costs(graph, nodes, described, measure)
    graph_meta(graph)["device"] = described
    return graph


def _put_costs(
    graph: fx.GraphModule, nodes: Iterable[Any], described: Device, measure: bool
) -> None:
    on, sizes = signature_of(graph).device, node_meta(next(iter(graph.graph.nodes)))["spec"]
    for node in nodes:
        if node.op != "call_function":
            node_meta(node)["cost"] = FREE
        elif node.target is operator.getitem or isinstance(node.target, Size):
            spec: Any = node.target(*fx.node.map_arg(node.args, example_of))
            node_meta(node).update({"spec": spec, "cost": FREE})
        else:
            try:
                cost, spec = op_cost(OpCall.of(node), described, on if measure else None)
            except Exception as error:
                error.add_note(f"While costing {op_name(node.target)} in {origin(node)}")
                raise
            cost = with_untried_gradients(cost, node, described)
            # In a per-rank graph, whose first input is more than sizes, all shapes are numbers.
            if (
                "spec" not in node_meta(node)
                and type(sizes) is Sizes
                and getattr(spec, "shape", True)
            ):
                spec = with_symbols(node, spec, sizes)
            node_meta(node).update(
                {"spec": _keeping_symbols(spec, node_meta(node).get("spec"), on), "cost": cost}
            )


def _keeping_symbols(new: Any, old: Any, on: torch.device) -> Any:
    if isinstance(new, tuple):
        olds = old if isinstance(old, tuple) and len(old) == len(new) else (None,) * len(new)
        return tuple(_keeping_symbols(n, o, on) for n, o in zip(new, olds, strict=True))
    if not isinstance(new, TensorSpec):
        return new
    if isinstance(old, TensorSpec) and old.shape == new.shape:
        return old if old == new else replace(new, sizes=old.sizes, device=old.device)
    return new if new.device == on else replace(new, device=on)
