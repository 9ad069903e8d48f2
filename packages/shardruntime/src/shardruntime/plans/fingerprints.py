"""What a plan was made for, in a form that is the same on a laptop and on the cluster."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from fxmeta import Size, TensorSpec
from fxmeta.graph import op_name, signature_of
from shardruntime.plans.decisions import node_keys
from shardruntime.plans.fields import VERSION


def fingerprint(model: nn.Module, graph: fx.GraphModule) -> dict[str, Any]:
    """The model's weights, the example's shapes and the captured ops, as plain data."""
    signature = signature_of(graph)
    weights = [
        (n, tuple(p.shape), str(p.dtype), p.requires_grad) for n, p in model.named_parameters()
    ]
    inputs = [
        f"{name}: {str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}"
        for name, spec in zip(signature.names, signature.inputs, strict=True)
        if isinstance(spec, TensorSpec)
    ]
    return {
        "name": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "weights": digest(weights),
        "inputs": inputs,
        "outputs": len(graph.graph.output_node().all_input_nodes),
        "graph": graph_digest(graph),
        "device": signature.device.type,
    }


def difference(planned: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    """Why a plan with the first fingerprint can't serve the second, whatever ops either has."""
    if planned["weights"] != found["weights"]:
        return (
            f"it is for another model ({planned['name']}, {planned['parameters']:,} parameters)."
            f" This {found['name']} has {found['parameters']:,}, and their names, shapes, dtypes or"
            " requires_grad differ"
        )
    if planned["inputs"] != found["inputs"]:
        before, now = ("; ".join(side["inputs"]) for side in (planned, found))
        return f"it is for inputs of another shape ({before}). The whole batch here is {now}"
    if planned["outputs"] != found["outputs"]:
        return (
            f"it is for a call that returns {planned['outputs']} tensor(s), and this one returns "
            f"{found['outputs']}. Pass the same output=, such as output=lambda out: out.loss"
        )
    return None


def digest(value: Any) -> str:
    """A short text that stands for what a value prints as."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:24]


def graph_digest(graph: fx.GraphModule, version: int = VERSION) -> str:
    """Stands for a graph's ops, their order and their arguments, as a format version has it."""
    keys = {} if version == 1 else node_keys(graph)
    labels = {node: keys.get(node.name, node.name) for node in graph.graph.nodes}
    if version > 1:
        labels |= {n: f"{n.op}:{n.target}" for n in labels if n.op != "call_function"}

    def plain(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return labels[value]
        is_stable = isinstance(value, bool | int | float | str | torch.dtype | None)
        return str(value) if is_stable else type(value).__name__

    def described(node: fx.Node) -> Any:
        target = str(node.target) if isinstance(node.target, str | Size) else op_name(node.target)
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), plain)  # type: ignore[misc]
        return labels[node], target, repr(args), sorted(kwargs.items())

    return digest([described(node) for node in graph.graph.nodes])
