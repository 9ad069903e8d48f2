"""What one rank runs for a plan with micro-batches or stages."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

from torch import Tensor

import ckptsolve
from ckptsolve.batching import Ends
from ckptsolve.running import SplitExecutor, Sweep, resident_gradient_bytes
from ckptsolve.staging import Streaming
from fxmeta import StepPlan
from fxmeta.graph import attributes_of
from shardruntime import _torch
from shardruntime.running.deferring import Placements, deferrable
from shardruntime.running.exchange import Bucket
from shardruntime.running.executor import RankExecutor
from shardruntime.running.one_f_one_b import most_in_flight
from shardruntime.running.ops import Seeded, StepFrame
from shardruntime.running.rank_body import RankBody
from shardruntime.running.rank_sweep import RankSweep


class RankSplitExecutor(SplitExecutor[StepFrame]):
    """All ranks run the head and the tail together, and between them each its stage of the body.

    Args:
        body: The stages.
        ends: The head's and the tail's plans.
        schedules: Each stage's schedule and buckets.
        plan: What the module shows as its plan.
        scratch_dir: On a CPU, the folder that offloaded tensors go to.
        streaming: The weights, gradients and state that are offloaded, if any.
    """

    def __init__(
        self,
        body: RankBody,
        ends: Ends,
        schedules: Sequence[tuple[ckptsolve.Plan, Sequence[Bucket]]],
        plan: StepPlan,
        scratch_dir: str | os.PathLike[str] | None,
        streaming: Streaming | None = None,
    ) -> None:
        head = RankExecutor(ends.head, (), plan) if ends.head else None
        tail = RankExecutor(ends.tail, (), plan)
        super().__init__(body.split, head, tail)
        self.plan, self.body = plan, body
        self.gradient_bytes = resident_gradient_bytes(ends.resting, streaming)
        # A rank learns its place only with its first call.
        self.stages = [
            RankExecutor(*each, plan, scratch_dir, True, streaming) for each in schedules
        ]
        for index, stage in enumerate(self.stages):
            if link := stage.executor.offload_link:
                waiting = most_in_flight(index, len(schedules), body.count)
                link.reserve(waiting * stage.executor.plan.offloaded_bytes)
        outer = [part for part in (head, tail) if part]
        self.graph, self.graphs = tail.graph, [part.graph for part in (*outer, *self.stages)]
        read = (name for stage in self.stages for name in stage.weight_names)
        own = attributes_of(tail.graph)
        names = [
            *(n for stage in body.stages for n in stage.weights),
            *filter(own.__contains__, read),
        ]
        self.body_names = tuple(dict.fromkeys(names))
        self.weight_names = tuple(
            dict.fromkeys([*names, *(n for x in outer for n in x.weight_names)])
        )
        is_seeded = any(isinstance(node.target, Seeded) for node in body.graph.graph.nodes)
        self.draws = is_seeded or any(part.draws for part in outer)
        self.always_draws = is_seeded or any(part.always_draws for part in outer)
        self._reached = cache(body.reached)
        # A stage's graph reads held copies, under names of their own.
        reached = self._reached(frozenset(body.outputs))
        self.trained_names = {name for part in outer for name in part.trained_names}.union(
            *(body.trained_by(stage, reached) for stage in body.stages)
        )

    @cached_property
    def deferrable(self) -> dict[str, Placements]:
        """The weights whose reduction may wait under `no_sync()`."""
        read = {node.target for x in self.graphs for node in x.graph.find_nodes(op="get_attr")}
        held = () if self.body.is_pipeline else self.body.stages[0].held.values()
        return deferrable([each for each in held if each.weight not in read], self.graph, self.plan)

    def sweep(self, sizes: StepFrame, weights: Mapping[str, Tensor]) -> Sweep:
        own = {name: weights[name] for name in self.body_names}
        for weight in own.values():
            _torch.reconnect_gradient_hooks(weight)
        stage = self.stages[sizes.coordinate[0] if self.body.is_pipeline else 0]
        return RankSweep(self.body, stage, sizes, own, self._reached)


RankRunner = RankExecutor | RankSplitExecutor
