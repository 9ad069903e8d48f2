"""What a plan was made for, in a form that is the same on a laptop and on the cluster."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn

from fxmeta import Size, TensorSpec
from fxmeta.graph import (
    attributes_of,
    batch_inputs,
    guessed_batch_inputs,
    input_names,
    layers,
    node_meta,
    op_name,
    signature_of,
    tensor_specs,
)
from shardruntime.plans.decisions import node_keys
from shardruntime.plans.fields import BATCH_DIM, VERSION

FLAGS = ("random", "once", "redo", "attached")


def fingerprint(model: nn.Module, graph: fx.GraphModule) -> dict[str, Any]:
    """The model's weights, the example's shapes and the captured ops, as plain data."""
    signature, rows = signature_of(graph), _unusual_rows(graph)
    weights = [
        (n, tuple(p.shape), str(p.dtype), p.requires_grad) for n, p in model.named_parameters()
    ]
    inputs = [
        f"{name}: {str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}{rows.get(name, '')}"
        for name, spec in zip(signature.names, signature.inputs, strict=True)
        if isinstance(spec, TensorSpec)
    ]
    outputs: Any = graph.graph.output_node().args[0]
    returned = outputs[: signature.outputs.holes]
    return {
        "name": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "weights": digest(weights),
        "inputs": inputs,
        "outputs": len({node for node in returned if isinstance(node, fx.Node)}),
        "graph": graph_digest(graph),
        "device": signature.device.type,
    }


def _unusual_rows(graph: fx.GraphModule) -> dict[str, str]:
    """Where `batch_dims` differs from the guess, which plans without it were made with."""
    dims, guess = batch_inputs(graph), guessed_batch_inputs(graph)
    return {
        name: f"{BATCH_DIM}{dims.get(node)}"
        for node, name in input_names(graph).items()
        if dims.get(node) != guess.get(node)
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
        kind = "another shape or other batch_dims" if BATCH_DIM in before + now else "another shape"
        return f"it is for inputs of {kind} ({before}). The whole batch here is {now}"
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


def content_digest(graph: fx.GraphModule) -> str | None:
    """Stands for all in a graph that its costs depend on: every op, argument, shape and dtype.

    It is `None` if the graph runs the user's code, which can change under the same name.
    """
    described: list[Any] = [
        (name, tuple(t.shape), t.dtype, t.requires_grad) for name, t in attributes_of(graph).items()
    ]
    for node in graph.graph.nodes:
        meta: Any = node_meta(node)
        ops = layers(node.target) if node.op == "call_function" else []
        if meta.get("opaque") or not all(map(_is_built_in, ops)):
            return None
        # A function prints with its address.
        target = node.target.__name__ if isinstance(node.target, FunctionType) else node.target
        specs = [(spec, spec.sizes) for spec in tensor_specs(node)]
        notes = [meta.get(key) for key in (*FLAGS, "module", "batch_dim")]
        described.append((node.name, target, node.args, dict(node.kwargs), specs, notes))
    signature = signature_of(graph)
    return digest((described, signature.example, list(signature.surroundings.places)))


def _is_built_in(op: Any) -> bool:
    if namespace := getattr(op, "namespace", None):
        return namespace in ("aten", "prims")
    return str(getattr(op, "__module__", "")).partition(".")[0] in ("fxmeta", "_operator")
