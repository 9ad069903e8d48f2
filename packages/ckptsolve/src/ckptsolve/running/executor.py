"""Runs a plan.

The first sweep runs in the call. Each recorded stage gets an autograd graph of its own, which the
caller never sees. The caller's graph has one node for each stage that completes a gradient, linked
by empty tokens. The backward of such a node runs the schedule up to its stage's backward, and hands
over those gradients, so that they reach `.grad` as backward proceeds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ckptsolve.offloading import OffloadedTensor
from ckptsolve.running.execution import Execution, Hooks, Swaps
from ckptsolve.running.fetching import WeightStream
from ckptsolve.running.prepared import PreparedPlan
from ckptsolve.running.record import add_gradient
from ckptsolve.running.rereads import watch_values
from fxmeta.graph import Sizes


class Owners(NamedTuple):
    """The tensors that a call's weights stand for.

    Attributes:
        tensors: Those, by `get_attr` target.
        gradient: Makes an owner's gradient, from the owner and a list with only its weight's.
        value: Gives an owner as its weight, with history.
    """

    tensors: Mapping[str, Tensor]
    gradient: Callable[[Tensor, list[Tensor]], Tensor] = lambda _, found: found.pop()
    value: Callable[[Tensor], Tensor] = lambda owner: owner


class Executor(PreparedPlan):
    """Runs a plan's schedule, forward in the call and the rest in `backward()`."""

    def run(
        self,
        sizes: Sizes,
        tensors: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        *,
        hooks: Hooks | None = None,
        owners: Owners | None = None,
        swaps: Swaps | None = None,
    ) -> tuple[Any, ...]:
        """Run forward, and return the graph's flat outputs.

        With gradients off, or nothing to differentiate, only the first sweep runs.

        Args:
            sizes: The graph's first input.
            tensors: Its other inputs.
            weights: The tensor for each `get_attr` target.
            hooks: Code to run around each step.
            owners: Who gets the weights' gradients; by default the weights.
            swaps: Functions that this call runs in place of some nodes' ops.
        """
        given = self._given(sizes, tensors, weights)
        owners = owners or Owners(weights)
        outer = given | {node: owners.tensors[str(node.target)] for node in self.weights}
        trains = torch.is_grad_enabled() and bool(self.deliveries)
        stream = self._stream(weights, lambda name: _earlier_gradient(owners.tensors[name]))
        swaps, token = {**self.swaps, **(swaps or {})}, None
        call = Execution(self, given, hooks, trains, swaps, stream)
        call.advance(self.turn)
        for stage in sorted(self.deliveries) if trains else ():
            sources = [outer[node] for node in self.deliveries[stage]]
            token = _StageBackward.apply(call, (stage, owners.gradient), token, *sources)

        def result(node: fx.Node) -> Any:
            if node not in given:
                return call.result(node)
            return owners.value(outer[node]) if node.op == "get_attr" else given[node]

        flow = self.plan.stages.flow
        results = {node: result(node) for node in flow.outputs}
        call.forget_outputs()
        if roots := [n for n in flow.outputs if trains and n in flow.differentiated - given.keys()]:
            call.check = watch_values(self.rereads, call.values)
            outputs = _Outputs.apply(call, roots, [results[node] for node in roots], token)
            results.update(zip(roots, outputs, strict=True))
        return tuple(fx.node.map_arg(self.returned, results.__getitem__))

    def start(
        self,
        sizes: Sizes,
        tensors: Sequence[Tensor],
        weights: Mapping[str, Tensor],
        *,
        records: bool,
        draws: bool,
        leaves: Mapping[str, Tensor],
        sums: Mapping[str, Tensor],
        hooks: Hooks | None = None,
        swaps: Swaps | None = None,
    ) -> tuple[Execution, list[Any]]:
        """Run forward outside the caller's autograd, and give the call and the flat outputs.

        Every call goes on to `finish`. If it `records`, that runs its backward. A graph that
        `draws` picks the same kernels either way. The weights that have `leaves` add their
        gradients to those, each as soon as it is made. The others' will be added to the `sums`.
        """
        given, swaps = self._given(sizes, tensors, weights), {**self.swaps, **(swaps or {})}
        trains, rehearses = records and bool(self.deliveries), draws and bool(self.deliveries)
        call = Execution(
            self, given, hooks, trains, swaps, self._stream(weights, sums.get), rehearses
        )
        call.leaves = {self.named[name]: leaf for name, leaf in leaves.items()}
        call.advance(self.turn)
        outputs = [call.result(node) for node in self.returned]
        call.forget_outputs()
        return call, outputs

    def finish(
        self,
        call: Execution,
        seeds: list[Tensor | None],
        deliver: Callable[[fx.Node, Tensor], None],
    ) -> None:
        """Run backward from the outputs' gradients, which are taken out of their list.

        Each other input's and weight's gradient goes to `deliver` as soon as it is complete.
        """
        for node in reversed(self.returned):
            add_gradient(call.gradients, node, seeds.pop())
        stages = sorted(self.deliveries, reverse=True) if call.trains else []
        for stage in stages:
            call.advance(self.ends[0 if stage == stages[-1] else stage])
            for node in self.deliveries[stage]:
                if node in call.gradients:
                    deliver(node, call.gradients.pop(node))
        call.close()

    def _stream(
        self, weights: Mapping[str, Tensor], earlier: Callable[[str], Tensor | None]
    ) -> WeightStream | None:
        is_needed = self.streaming or OffloadedTensor in map(type, weights.values())
        return WeightStream(self.timetable, weights, earlier) if is_needed else None

    def _given(
        self, sizes: Sizes, tensors: Sequence[Tensor], weights: Mapping[str, Tensor]
    ) -> dict[fx.Node, Any]:
        given: dict[fx.Node, Any] = dict(zip(self.placeholders, (sizes, *tensors), strict=True))
        return given | {node: weights[str(node.target)] for node in self.weights}


def _earlier_gradient(owner: Tensor) -> Tensor | None:
    return owner.grad if owner.is_leaf else None


class _StageBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Execution, place: Any, token: Tensor | None, *sources: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.is_last = call, token is None or not token.requires_grad
        ctx.stage, ctx.owners_gradient = place
        # Not the inputs: the caller may keep this graph for long.
        nodes = call.prepared.deliveries[ctx.stage]
        ctx.owners = {n: x for n, x in zip(nodes, sources, strict=True) if n.op == "get_attr"}
        return torch.empty(0, device=call.prepared.device)

    @staticmethod
    def backward(ctx: Any, token: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Execution = ctx.call
        prepared = call.prepared
        if token is None:
            return (None,) * len(ctx.needs_input_grad)
        call.advance(prepared.ends[0 if ctx.is_last else ctx.stage])
        gradients: list[Tensor | None] = []
        for node in prepared.deliveries[ctx.stage]:
            if node in call.gradients and node in ctx.owners:
                gradient = ctx.owners_gradient(ctx.owners[node], [call.gradients.pop(node)])
                gradients.append(
                    call.stream.sent(str(node.target), gradient) if call.stream else gradient
                )
                del gradient
            else:
                gradients.append(call.gradients.pop(node, None))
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
