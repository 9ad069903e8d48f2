"""Turns a sequence into a Python function, so that running a node costs little beyond its op."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx

from ckptsolve import _torch
from ckptsolve.staging import NodeSequence
from fxmeta.graph import is_read_size, node_meta, tensor_inputs, tensor_specs

# Takes the inputs (and empties that list), `draw`, `watch` and `swaps`; gives the outputs.
StageFunction = Callable[[list[Any], Any, Any, Any], list[Any]]

aten = torch.ops.aten
# Python's own functions for common ops. They take the same arguments, and parse them far quicker.
BINDINGS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: torch.add, aten.addmm.default: torch.addmm, aten.cat.default: torch.cat,
    aten.contiguous.default: Tensor.contiguous, aten.div.Tensor: torch.div,
    aten.expand.default: Tensor.expand, aten.gelu.default: torch.nn.functional.gelu,
    aten.layer_norm.default: torch.layer_norm, aten.linear.default: torch.nn.functional.linear,
    aten.matmul.default: torch.matmul, aten.mul.Tensor: torch.mul, aten.neg.default: torch.neg,
    aten.permute.default: torch.permute, aten.relu.default: torch.relu,
    aten.reshape.default: torch.reshape, aten.rsqrt.default: torch.rsqrt,
    aten.sub.Tensor: torch.sub, aten.tanh.default: torch.tanh,
    aten.transpose.int: torch.transpose, aten.unsqueeze.default: torch.unsqueeze,
}  # fmt: skip


def _is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, _torch.OpOverload)


def _only_detached(sequence: NodeSequence) -> set[fx.Node]:
    """The ops that autograd would save tensors for, although their results are all detached."""
    found: set[fx.Node] = set()
    for node in reversed(sequence.nodes):
        is_plain = _is_aten(node) and not node_meta(node).get("random")
        is_dead = all(user in found or user.target is aten.detach.default for user in node.users)
        needs_gradient = any(spec.requires_grad for spec in tensor_specs(node))
        if is_plain and is_dead and needs_gradient and node not in sequence.outputs:
            found.add(node)
    return found


def stage_function(
    sequence: NodeSequence, watched: bool = False, swapping: bool = False
) -> StageFunction:
    """Generate the function. Its source holds no text from the graph: all is passed by name.

    A random node runs inside `with draw(node)`. If `watched`, after each node comes a call of
    `watch(node, tensor_arguments, result)`. If `swapping`, a node in `swaps` calls what that has.
    A size that a read finds is held as a function, as numbers are worked out before any stage.
    """
    names = {node: f"v{i}" for i, node in enumerate((*sequence.inputs, *sequence.nodes))}
    scope: dict[str, Any] = {}

    def constant(value: Any) -> str:
        scope[name := f"c{len(scope)}"] = value
        return name

    def source(value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"{names[value]}()" if is_read_size(value) else names[value]
        if isinstance(value, list):
            return f"[{listed(value)}]"
        if isinstance(value, slice):
            return f"slice({listed((value.start, value.stop, value.step))})"
        if isinstance(value, dict):
            pairs = (f"{constant(key)}: {source(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        return f"({listed(value)})" if type(value) is tuple else constant(value)

    def listed(values: Any) -> str:
        return "".join(f"{source(value)}, " for value in values)

    def variables(nodes: Any) -> str:
        return "".join(f"{names[node]}, " for node in nodes)

    lines = [f"[{variables(sequence.inputs)}] = inputs", "inputs.clear()"]
    detached = _only_detached(sequence)
    for node in sequence.nodes:
        keywords = f"**{source(dict(node.kwargs))}" if node.kwargs else ""
        op = constant(BINDINGS.get(node.target, node.target) if _is_aten(node) else node.target)
        op = f"swaps.get({constant(node)}, {op})" if swapping else op
        call = f"{names[node]} = {op}({listed(node.args)}{keywords})"
        if is_read_size(node):
            call = f"{names[node]} = {constant(partial)}({op}, {listed(node.args)})"
        if node in detached:
            call = f"with {constant(torch.no_grad)}(): {call}"
        lines.append(
            f"with draw({constant(node)}): {call}" if node_meta(node).get("random") else call
        )
        if watched:
            lines.append(f"watch({constant(node)}, [{listed(tensor_inputs(node))}], {names[node]})")
        if sequence.dying[node]:
            lines.append(f"del {variables(sequence.dying[node])}")
    lines.append(f"return [{variables(sequence.outputs)}]")
    exec(_compiled("\n    ".join(["def stage(inputs, draw, watch, swaps):", *lines])), scope)
    return scope.pop("stage")  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Layers that are alike have the same source."""
    return compile(source, "<ckptsolve stage>", "exec")
