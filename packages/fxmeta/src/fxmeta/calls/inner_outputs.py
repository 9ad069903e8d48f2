"""Refuses to show the gradient of an output that the model also uses.

Such an output is a branch off the plan. What the rest of the model sends back never passes it, so
a hook on it, its `.grad` or `autograd.grad` would get a part of the gradient or none.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import ancestors, origin
from fxmeta.state import wants_gradient


def inner_outputs(graph: fx.GraphModule) -> dict[int, str | None]:
    """For the place of each computed output: where it is made, if others are computed from it."""
    outputs: Any = graph.graph.output_node().args[0]
    nodes = [node for node in outputs if isinstance(node, fx.Node)]
    used = set(ancestors(*(source for node in nodes for source in node.all_input_nodes)))
    return {
        place: origin(node) if node in used else None
        for place, node in enumerate(outputs)
        if isinstance(node, fx.Node) and node.op == "call_function"
    }


def watch_inner_outputs(outputs: Sequence[Any], inner: Mapping[int, str | None]) -> Sequence[Any]:
    """The outputs, made to raise in backward if the gradient of an inner one is asked for."""
    places = [i for i in inner if isinstance(outputs[i], Tensor) and outputs[i].grad_fn]
    if not any(inner[i] for i in places):
        return outputs
    trained = {id(outputs[i]): outputs[i] for i in places}
    token, *results = _Joined.apply(*trained.values())
    joined = dict(zip(trained, results, strict=True))
    outputs = [joined.get(id(output), output) for output in outputs]
    watched = [(weakref.ref(outputs[i]), inner[i]) for i in places if inner[i]]

    def check(_: Any) -> None:
        asked = set(map(id, _torch.differentiated_inputs()))
        for output, where in watched:
            if (tensor := output()) is not None and (wants_gradient(tensor) or id(tensor) in asked):
                raise CaptureError(
                    f"A tensor from {where} has a backward hook, retains its gradient or is given "
                    "to autograd.grad. The model goes on to use it, and a plan doesn't show "
                    "gradients in its middle.\nTo go on, use the original model for that."
                )

    # Unlike a hook on the node, this also runs where `autograd.grad` stops at the node.
    token.register_hook(check)
    return outputs


class _Joined(torch.autograd.Function):
    """One node for all outputs, so that a backward from any of them reaches the token."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return torch.empty(0), *(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, _: None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients
