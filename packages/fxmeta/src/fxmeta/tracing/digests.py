"""Short texts that stand for a captured graph, and are the same in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta.graph import (
    HOLE,
    AttentionKernels,
    Read,
    ScheduledNumber,
    Size,
    TensorSpec,
    attributes_of,
    is_constant,
    layers,
    node_meta,
    op_name,
    signature_of,
)
from fxmeta.state import Form, is_atom, shown
from fxmeta.tracing.opaque import Opaque


def plan_digest(graph: fx.GraphModule, variable: Collection[str]) -> str:
    """For all that a plan depends on. The constants that are `variable` count by form alone."""
    signature = signature_of(graph)
    tensors = [
        (name, _plain(TensorSpec.of(t)), is_constant(name) and name not in variable and _data(t))
        for name, t in attributes_of(graph).items()
    ]
    inputs = [_plain(spec) for spec in signature.inputs if isinstance(spec, TensorSpec)]
    ops = _ops(graph, lambda number: (str(number), type(number.example)))
    return _digest((ops, tensors, inputs, signature.example, signature.outputs.holes))


def example_digest(graph: fx.GraphModule) -> str:
    """For what it computes at the example, whichever numbers are inputs."""
    return _digest([op for op in _ops(graph, lambda number: number.example) if op[0] != "output"])


def _ops(graph: fx.GraphModule, describe: Callable[[ScheduledNumber], Any]) -> list[Any]:
    labels: dict[fx.Node, Any] = {}
    found: list[Any] = []
    for node in graph.graph.nodes:
        if isinstance(node.target, ScheduledNumber):
            labels[node] = _plain(describe(node.target))
            continue
        labels[node] = f"%{len(found)}"
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: labels[x] if isinstance(x, fx.Node) else _plain(x)
        )  # type: ignore[misc]
        for op in layers(node.target):
            if isinstance(op, Opaque):
                values = iter(args[len(op.state) :])
                args = [next(values) if x is HOLE else _plain(x) for x in op.call.leaves]
        target = [_name(op) for op in layers(node.target)]
        spec = _plain(node_meta(node).get("spec"))
        found.append((node.op, target, repr(args), sorted(kwargs.items()), spec))
    return found


def _name(op: Any) -> str:
    if isinstance(op, AttentionKernels):
        return str(op.backends)
    if isinstance(op, str | Size | Read) or hasattr(op, "overloadpacket"):
        return str(op)
    return f"{op_name(op)}{getattr(op, 'dtype', '') if hasattr(op, 'device_type') else ''}"


def _plain(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return value.sizes, value.stride, value.dtype, value.requires_grad, value.device.type
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    is_stable = is_atom(value) or type(value).__module__ == "torch" or isinstance(value, Form)
    return repr(value) if is_stable else shown(value)


def _data(tensor: Tensor) -> str:
    if tensor.is_meta or tensor.layout != torch.strided:
        return ""
    flat = tensor.detach().cpu().resolve_conj().flatten().clone()
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:24]
