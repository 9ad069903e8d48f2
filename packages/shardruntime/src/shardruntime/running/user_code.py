"""Runs leaves and custom functions whose values decide which inputs get a gradient.

Ranks that split a leaf's rows may each use other weights. All of them must still reduce the same
gradients, so a rank gives zeros for what it didn't use. Likewise a collective takes zeros where a
custom function's backward gives `None`. Only an optimizer can tell zeros from no gradient, and no
rank knows whether the others had one, so both give a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge

from ckptsolve.running import trained_inputs, watched_functions
from fxmeta.graph import cost_of, layers, op_name, origin, tensor_specs
from shardruntime.running.rank_graph import strategy_of

# Where a tensor's gradient enters autograd's graph.
Edge = tuple[Any, int]
DECAY = (
    "If it gets none on any rank, weight decay and momentum still move it, unlike on one process."
)


def watched_user_code(graph: fx.GraphModule) -> dict[fx.Node, Callable[..., Any]]:
    """What a per-rank graph runs in place of its split leaves and its custom functions."""
    found = watched_functions(graph, if_none=f"A weight behind it may get zeros. {DECAY}")
    for node in graph.graph.nodes:
        if isinstance(layers(node.target)[-1], nn.Module) and any(cost_of(node).gradients):
            strategy = strategy_of(graph, node)
            if strategy and strategy.part.axes():
                found[node] = partial(_run_split_leaf, node)
    return found


def _run_split_leaf(node: fx.Node, *args: Any) -> Any:
    results = node.target(*args)  # type: ignore[operator]
    unused = _unreached(results, trained_inputs(node, args)) if torch.is_grad_enabled() else []
    if not unused:
        return results
    warnings.warn(
        f"{op_name(node.target)} in {origin(node)} is split over ranks by its rule, and didn't use "
        f"all its weights and inputs on this one. An unused weight gets zeros. {DECAY}",
        stacklevel=1,
    )
    return tuple(
        _GivingZeros.apply(result, *unused) if spec.requires_grad else result
        for result, spec in zip(results, tensor_specs(node), strict=True)
    )


def _edges(tensors: Sequence[Tensor]) -> dict[Edge, Tensor]:
    return {get_gradient_edge(t)[:2]: t for t in tensors if t.requires_grad}


def _unreached(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs that no result depends on."""
    given, pending = _edges(inputs), list(_edges(results))
    seen: set[Edge] = set()
    while pending:
        if (edge := pending.pop()) not in seen and edge[0] is not None:
            seen.add(edge)
            pending += () if edge in given else edge[0].next_functions
    return [tensor for edge, tensor in given.items() if edge not in seen]


class _GivingZeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *unused: Tensor) -> Tensor:
        ctx.unused = [(x.shape, x.dtype) for x in unused]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.unused)
