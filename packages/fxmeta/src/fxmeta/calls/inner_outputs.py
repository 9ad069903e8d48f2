"""Refuses to show the gradient of an output that the model also uses.

Such an output is a branch off the plan. What the rest of the model sends back never passes it, so
a hook on it, or its `.grad`, would get a part of the gradient or none.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fxmeta.errors import CaptureError
from fxmeta.graph import ancestors, origin
from fxmeta.state import wants_gradient


def inner_outputs(graph: fx.GraphModule) -> dict[int, str]:
    """For the places of outputs that others are computed from, where each is made."""
    outputs: Any = graph.graph.output_node().args[0]
    nodes = [node for node in outputs if isinstance(node, fx.Node)]
    used = set(ancestors(*(source for node in nodes for source in node.all_input_nodes)))
    return {
        place: origin(node)
        for place, node in enumerate(outputs)
        if isinstance(node, fx.Node) and node in used and node.op == "call_function"
    }


def watch_inner_outputs(outputs: Sequence[Any], inner: Mapping[int, str]) -> None:
    """Have backward raise if one of these has been given a hook, or retains its gradient."""
    trained = {i: y for i, y in enumerate(outputs) if isinstance(y, Tensor) and y.grad_fn}
    watched = [(weakref.ref(trained[i]), where) for i, where in inner.items() if i in trained]

    def check(_: Any) -> None:
        for output, where in watched:
            if (tensor := output()) is not None and wants_gradient(tensor):
                raise CaptureError(
                    f"A tensor from {where} has a backward hook or retains its gradient. The model "
                    "goes on to use it, and a plan doesn't show gradients in its middle.\nTo go "
                    "on, use the original model for that."
                )

    for node in {y.grad_fn for y in trained.values() if y.grad_fn} if watched else ():
        node.register_prehook(check)
