"""Runs a plan.

The first sweep runs in the call. Each recorded stage gets an autograd graph of its own, which the
caller never sees. The caller's graph has one node for each stage that completes a gradient, linked
by empty tokens. The backward of such a node runs the schedule up to its stage's backward, and hands
over those gradients, so that they reach `.grad` as backward proceeds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ckptsolve.running.execution import Execution, Hooks, Swaps
from ckptsolve.running.prepared import PreparedPlan
from ckptsolve.running.record import add_gradient
from ckptsolve.running.rereads import watch_values
from fxmeta.graph import Sizes


class Executor(PreparedPlan):
    """Runs a plan's schedule, forward in the call and the rest in `backward()`."""

    def run(
        self,
        sizes: Sizes,
        tensors: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        *,
        hooks: Hooks | None = None,
        link: Callable[[str], Tensor] | None = None,
        swaps: Swaps | None = None,
    ) -> tuple[Any, ...]:
        """Run forward, and return the graph's flat outputs.

        With gradients off, or nothing to differentiate, only the first sweep runs.

        Args:
            sizes: The graph's first input.
            tensors: Its other inputs.
            weights: The tensor for each `get_attr` target.
            hooks: Code to run around each step.
            link: Gives the tensor that receives a weight's gradient; by default the weight.
            swaps: Functions that this call runs in place of some nodes' ops.
        """
        given: dict[fx.Node, Any] = dict(zip(self.placeholders, (sizes, *tensors), strict=True))
        given |= {node: weights[str(node.target)] for node in self.weights}

        def outer(node: fx.Node) -> Any:
            return link(str(node.target)) if link and node.op == "get_attr" else given[node]

        trains = torch.is_grad_enabled() and bool(self.deliveries)
        call, token = Execution(self, given, hooks, trains, {**self.swaps, **(swaps or {})}), None
        for position, step in enumerate(self.plan.schedule.steps[: self.turn]):
            call.advance(position + 1)
            if trains and step.action.is_forward and step.stage in self.deliveries:
                sources = map(outer, self.deliveries[step.stage])
                token = _StageBackward.apply(call, step.stage, token, *sources)
        flow = self.plan.stages.flow
        results = {n: outer(n) if n in given else call.result(n) for n in flow.outputs}
        call.forget_outputs()
        if roots := [n for n in flow.outputs if trains and n in flow.differentiated - given.keys()]:
            call.check = watch_values(self.rereads, call.values)
            outputs = _Outputs.apply(call, roots, [results[node] for node in roots], token)
            results.update(zip(roots, outputs, strict=True))
        return tuple(fx.node.map_arg(self.returned, results.__getitem__))


class _StageBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Execution, stage: int, token: Tensor | None, *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.stage, ctx.is_last = call, stage, token is None or not token.requires_grad
        return torch.empty(0, device=call.prepared.device)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Execution = ctx.call
        prepared = call.prepared
        if token is None:
            return (None,) * len(ctx.needs_input_grad)
        call.advance(prepared.ends[0 if ctx.is_last else ctx.stage])
        gradients = [call.gradients.pop(node, None) for node in prepared.deliveries[ctx.stage]]
        if ctx.is_last:
            call.close()
        return None, None, None if ctx.is_last else token, *gradients


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Execution, nodes: list[fx.Node], outputs: list[Tensor], token: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.nodes, ctx.has_run = call, nodes, False
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or ctx.has_run:
            # The dispatcher has served this backward, by running forward again.
            assert all(gradient is None for gradient in gradients)
            return None, None, None, None
        ctx.has_run = True
        ctx.call.check()
        for node, gradient in zip(ctx.nodes, gradients, strict=True):
            add_gradient(ctx.call.gradients, node, gradient)
        return None, None, None, torch.empty(0, device=ctx.call.prepared.device)
