"""Tells whether a graph is right at sizes that it was not captured for.

Capture takes every size to be at least 2, so a last batch of one row fails a guard although most
models do the same there. Both graphs are run without data. They agree if the same ops get the same
constants and the same elements of the same earlier results, whichever views lead there.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import Sizes, fetch, is_constant, node_meta, signature_of, spec_of, tensors_in


def computes_the_same(
    graph: fx.GraphModule, sizes: Sizes, exact: fx.GraphModule, tensors: Sequence[Tensor]
) -> bool:
    """Whether `graph` at `sizes` does what `exact`, captured for these very tensors, does."""
    ours, theirs = signature_of(graph), signature_of(exact)
    if (ours.outputs.structure, ours.outputs.leaves) != (
        theirs.outputs.structure,
        theirs.outputs.leaves,
    ):
        return False
    python, there = ours.surroundings, theirs.surroundings
    if python.effects() != there.effects() or python.constants.keys() != there.constants.keys():
        return False
    try:
        return _Trace(graph).log(sizes, tensors) == _Trace(exact).log(theirs.example, tensors)
    except Exception:  # It doesn't run at these sizes, or can't be run without data.
        return False


class _Trace(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.device = signature_of(graph).device
        self.events: list[Any] = []
        self.origins: dict[torch.UntypedStorage, Any] = {}
        self.constants: dict[str, Any] = {}
        for node in graph.graph.find_nodes(op="get_attr"):
            if is_constant(node.target):
                self.constants[node.target] = fetch(graph, node.target).tolist()

    def log(self, sizes: Sizes, tensors: Sequence[Tensor]) -> list[Any]:
        device = self.device
        with (
            _torch.no_dispatch_modes(),
            _torch.FakeTensorMode(allow_non_fake_inputs=True),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            inputs = [torch.empty(t.shape, dtype=t.dtype, device=device) for t in tensors]
            self.origins |= {t.untyped_storage(): ("input", i) for i, t in enumerate(inputs)}
            return [self.events, self.described(self.run(sizes, *inputs))]

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            spec, name = spec_of(node), str(node.target)
            weight = torch.empty_strided(
                spec.shape, spec.stride, dtype=spec.dtype, device=spec.device
            )
            self.origins[weight.untyped_storage()] = name, self.constants.get(name)
            return weight
        result = super().run_node(node)
        if node.op != "call_function" or node.target is operator.getitem:
            return result
        storages = [t.untyped_storage() for t in tensors_in(result)]
        new = [storage for storage in storages if storage not in self.origins]
        is_view = isinstance(node.target, _torch.OpOverload) and not new
        if (storages and not is_view) or node_meta(node).get("once"):
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            flows = [
                getattr(node_meta(n)["spec"], "requires_grad", False) for n in node.all_input_nodes
            ]
            event = node.target, self.described(args), self.described(kwargs), sum(flows)
            self.origins |= {storage: (len(self.events), i) for i, storage in enumerate(new)}
            self.events.append(event)
        return result

    def described(self, values: Any) -> Any:
        def describe(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            steps = [
                step if size > 1 else 0
                for size, step in zip(value.shape, value.stride(), strict=True)
            ]
            origin = self.origins[value.untyped_storage()]
            return origin, value.dtype, tuple(value.shape), tuple(steps), value.storage_offset()

        return fx.node.map_aggregate(values, describe)
