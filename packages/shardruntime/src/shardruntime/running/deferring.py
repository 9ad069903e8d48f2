"""Under `no_sync()`, leaves the weights' gradients unreduced until a backward outside it.

Meanwhile `.grad` is a `DTensor` of partial sums. Any op on it reduces it first, and `zero_grad`
discards it. The next ordinary backward takes it over, and adds it to its own gradient before that
is reduced.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fxmeta import StepPlan
from fxmeta.graph import graph_meta, node_meta, spec_of
from shardruntime import _torch
from shardruntime.running.rank_body import HeldWeight
from shardsolve import Split
from shardsolve.spmd import P

Placements = tuple[Placement, ...]
# A stage's whole gradients wait until it ends, where reduced ones would have been counted.
WHOLE_GRADIENTS_IN_FLIGHT = 4
# Torch 2.11 runs ops on a subclass of `DTensor` without asking it, so `_Waiting` wouldn't reduce.
CAN_WAIT = torch.__version__ >= "2.13"


def deferrable_in(graph: fx.GraphModule, plan: StepPlan) -> dict[str, Placements]:
    """`deferrable` for a per-rank graph of the whole batch."""
    nodes = [node for node in graph.graph.nodes if "weight" in node_meta(node)]
    alone = (node for node in nodes if len(node.all_input_nodes[-1].users) == 1)
    held = [HeldWeight(node_meta(node)["weight"], node.target, spec_of(node)) for node in alone]
    return deferrable(held, graph, plan)


def deferrable(
    conversions: Sequence[HeldWeight], graph: fx.GraphModule, plan: StepPlan
) -> dict[str, Placements]:
    """The weights whose reduction may wait, with the placements that their gradients then have.

    One that is stored in shards grows to its whole size. Those wait only if all have room to.

    Args:
        conversions: Those of weights that nothing else reads.
        graph: Any per-rank graph of the plan.
        plan: Its predictions.
    """
    uses = Counter(each.weight for each in conversions)
    found: dict[str, Placements] = {}
    grown: dict[str, tuple[int, int]] = {}
    for weight, convert, spec in conversions if plan.accumulate and CAN_WAIT else ():
        if uses[weight] > 1 or not convert.backward.collectives:
            continue
        layout = convert.backward.redistribution.transforms[0].before
        splits = [p for p in layout if isinstance(p, Split)]
        if P in layout and all(split == Split(split.dim) for split in splits):
            found[weight] = tuple(
                Shard(p.dim) if isinstance(p, Split) else Partial() if p is P else Replicate()
                for p in layout
            )
            whole, stored = (
                spec.numel * convert.dtypes[0].itemsize,
                graph.get_parameter(weight).nbytes,
            )
            grown |= {weight: (whole, stored)} if whole > stored else {}
    needed = sum(whole - stored for whole, stored in grown.values())
    needed += WHOLE_GRADIENTS_IN_FLIGHT * max((whole for whole, _ in grown.values()), default=0)
    limit = (
        math.inf if plan.budget is None else graph_meta(graph)["device"].peak_within(plan.budget)
    )
    has_room = plan.peak_bytes + needed <= limit
    return {name: placements for name, placements in found.items() if has_room or name not in grown}


def settle(weights: Iterable[Tensor]) -> None:
    """Reduce those of these weights' gradients that are partial sums."""
    for weight in weights:
        if _is_pending(weight):
            assert isinstance(weight, DTensor) and isinstance(weight.grad, DTensor)
            _reduce(weight.grad, weight.placements)


def _reduce(gradient: DTensor, placements: Placements) -> None:
    gradient.__class__ = DTensor
    with torch.no_grad():
        reduced = gradient.redistribute(placements=placements).clone()
    assert isinstance(reduced, DTensor)
    _torch.take_piece(gradient, reduced)


class _Waiting(DTensor):
    """Partial sums that take more such terms, and are reduced before any other op."""

    stored: Placements

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = [x for x in _torch.leaves_of((args, kwargs)) if isinstance(x, _Waiting)]
        if op is torch.ops.aten.add_.Tensor and not kwargs:
            total, term = args
            if isinstance(term, DTensor) and term.placements == total.placements:
                _torch.local_tensor(total).add_(_torch.local_tensor(term))
                return total
        for gradient in given:
            if isinstance(gradient, _Waiting):
                _reduce(gradient, gradient.stored)
        return op(*args, **(kwargs or {}))


def _mark(weight: DTensor) -> None:
    if _is_pending(weight):
        gradient: Any = weight.grad
        gradient.__class__, gradient.stored = _Waiting, weight.placements


def _is_pending(weight: Tensor) -> bool:
    gradient = weight.grad if isinstance(weight, DTensor) and weight.is_leaf else None
    return isinstance(gradient, DTensor) and any(p.is_partial() for p in gradient.placements)


class Deferral:
    """What one call does about reductions that wait.

    Args:
        placements: What `deferrable` gave for its plan.
        weights: Its weights.
        defers: Whether it was made under `no_sync()`.

    Attributes:
        waiting: The weights whose gradients it leaves unreduced.
    """

    def __init__(
        self, placements: Mapping[str, Placements], weights: Mapping[str, Tensor], defers: bool
    ) -> None:
        self.weights, self.defers, self.has_begun = weights, defers, False
        # A hook may change a gradient, and must see each backward's once, and whole.
        self.placements = {
            name: found for name, found in placements.items() if not _torch.has_hooks(weights[name])
        }
        settle(x for name, x in weights.items() if not self._has_own_sums(name))
        is_free = {n: weights[n].grad is None or self._has_own_sums(n) for n in self.placements}
        self.waiting = {name for name in self.placements if defers and is_free[name]}
        self._names = {id(weights[name]): name for name in self.waiting}

    def _has_own_sums(self, name: str) -> bool:
        is_pending = name in self.placements and _is_pending(weight := self.weights[name])
        return is_pending and weight.grad.placements == self.placements[name]  # type: ignore[union-attr]

    def waits(self, weight: Tensor) -> bool:
        """Whether a weight is among the `waiting`."""
        return id(weight) in self._names

    def partial(self, weight: Tensor, own: Tensor) -> Tensor:
        """Such a weight's gradient, from this rank's term of it."""
        assert isinstance(weight, DTensor)
        placements = self.placements[self._names[id(weight)]]
        _torch.after_backward(lambda: _mark(weight))
        return _torch.laid_out(own, weight.device_mesh, placements, weight.shape, weight.stride())

    def with_earlier(self, name: str, gradient: Tensor) -> Tensor:
        """In backward: a gradient that is about to be reduced, with the sums that wait for it."""
        if self.defers:
            return gradient
        if not self.has_begun:
            self.has_begun = True
            _torch.after_backward(lambda: settle(self.weights.values()))
        weight = self.weights[name]
        if not (self._has_own_sums(name) and _torch.is_accumulating_into(weight)):
            return gradient
        assert isinstance(weight.grad, DTensor)
        earlier, weight.grad = _torch.local_tensor(weight.grad), None
        # A copy, as the user may still hold the old gradient.
        return torch.add(earlier, gradient, out=torch.empty_like(gradient))
