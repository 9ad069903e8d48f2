"""Warns when a custom function's backward gives gradients to other inputs than when it was planned.

A plan runs backward only where that trial found gradients, so another one may get lost.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from fxmeta.graph import cost_of, layers, node_meta, op_name, origin, spec_of, tensor_inputs


def watched_functions(
    graph: fx.GraphModule, if_none: str = ""
) -> dict[fx.Node, Callable[..., Any]]:
    """What to run in place of a graph's custom functions.

    Args:
        graph: A graph with costs.
        if_none: What to warn of if a planned gradient turns out `None`; by default nothing.
    """

    def can_surprise(node: fx.Node) -> bool:
        flows = zip(tensor_inputs(node), cost_of(node).gradients, strict=True)
        return any(if_none if found else spec_of(x).requires_grad for x, found in flows)

    return {
        node: partial(_run, node, if_none)
        for node in graph.graph.nodes
        if node_meta(node).get("opaque") and isinstance(layers(node.target)[-1], type)
        if can_surprise(node)
    }


def trained_inputs(node: fx.Node, args: Sequence[Any]) -> list[Tensor]:
    """Among the values of a node's arguments and then its keywords, those that get a gradient."""
    values = dict(_bound((*node.args, *node.kwargs.values()), args))
    flows = zip(tensor_inputs(node), cost_of(node).gradients, strict=True)
    return [values[source] for source, gradient in flows if gradient]


def _bound(arguments: Sequence[Any], values: Sequence[Any]) -> Iterator[tuple[fx.Node, Any]]:
    for argument, value in zip(arguments, values, strict=True):
        if isinstance(argument, fx.Node):
            yield argument, value
        elif isinstance(argument, list | tuple):
            yield from _bound(argument, value)


def _run(node: fx.Node, if_none: str, *args: Any) -> Any:
    results = node.target(*args)  # type: ignore[operator]
    function = next((result.grad_fn for result in results if result.grad_fn), None)
    if function is not None:
        edges = {get_gradient_edge(t)[:2] for t in trained_inputs(node, args) if t.requires_grad}
        planned = [edge[0] and edge in edges for edge in function.next_functions]
        function.register_hook(partial(_compare, node, if_none, planned))
    return results


def _compare(
    node: fx.Node, if_none: str, planned: list[bool | None], gradients: Sequence[Any], _: Any
) -> None:
    """`planned` is `None` for an input that needs no gradient."""
    for had, gradient in zip(planned, gradients, strict=True):
        if had is False and gradient is not None:
            what = "a gradient to an input that had none when it was planned, so it may be lost. "
            what += "Give zeros in place of None."
        elif had and gradient is None and if_none:
            what = f"None for an input that had a gradient when it was planned. {if_none}"
        else:
            continue
        where = f"{op_name(node.target)} in {origin(node)}"
        warnings.warn(f"The backward of {where} gave {what}", stacklevel=1)
