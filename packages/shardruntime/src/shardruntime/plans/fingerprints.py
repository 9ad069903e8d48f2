"""What a plan was made for, in a form that is the same on a laptop and on the cluster."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from fxmeta import TensorSpec
from fxmeta.graph import Size, op_name


def fingerprint(model: nn.Module, graph: fx.GraphModule) -> dict[str, Any]:
    """The model's weights, the example's shapes and the captured ops, as plain data."""
    signature = graph.meta["signature"]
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
        "graph": digest([_described(node) for node in graph.graph.nodes]),
        "device": signature.device.type,
    }


def difference(planned: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    """Why a plan with the first fingerprint doesn't suit the second."""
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
    if planned["graph"] != found["graph"]:
        return (
            "the model runs other ops than it was planned with. Its code, config or mode, output=, "
            "leaves=, autocast, the version of a library, or the order of a set (PYTHONHASHSEED) "
            "differs"
        )
    return None


def differs_by_device(planned: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
    """Whether only the ops differ, and the kind of device that the model's code saw."""
    is_moved = planned.get("device", "cpu") != found["device"]
    return is_moved and difference({**planned, "graph": found["graph"]}, found) is None


def digest(value: Any) -> str:
    """A short text that stands for what a value prints as."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:24]


def _described(node: fx.Node) -> Any:
    def plain(value: Any) -> Any:
        is_stable = isinstance(value, fx.Node | bool | int | float | str | torch.dtype | None)
        return str(value) if is_stable else type(value).__name__

    target = str(node.target) if isinstance(node.target, str | Size) else op_name(node.target)
    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), plain)  # type: ignore[misc]
    return node.name, target, repr(args), sorted(kwargs.items())
