"""The planner's plans that offload weights, gradients or optimizer state.

They are a second tree of the same choices, which `ckptsolve/placing/planning.py` explains. Each
rank offloads its own shards. Weights that a step holds for all its micro-batches, as a pipeline
does with all, stay until the optimizer's step. So pipelines are weighed only where they are asked
for.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

from torch import fx

from ckptsolve.placing import RESOLUTION, Placer, StoredWeights
from ckptsolve.staging import ROUNDING, Branch, Forms, smallest_plan
from fxmeta import TensorSpec
from fxmeta.costing import resting_memory, trained_weights
from shardruntime.passes import apply_sharding, restore_overlap
from shardruntime.planner.occupying import occupancy_of, split_occupancy, streamed
from shardruntime.planner.request import PIPELINE, Request
from shardruntime.planner.search import Bucketing, Solution, distinct, stored_bytes
from shardruntime.planner.split_costs import SplitSolution, StageCosts
from shardruntime.planner.split_lowering import SplitLowering
from shardruntime.planner.split_search import SplitBranch, SplitSearch
from shardsolve import Sharding
from shardsolve.spmd import Mesh


def offloading_options(
    search: SplitSearch, shardings: Sequence[Sharding], whole: Branch[Solution] | None
) -> list[Branch[Any]]:
    """Beside a search's usual plans, those with placements. `whole` has the whole batch's."""
    placing = _PlacingSearch(search, search.request)
    if whole is None:
        return [*placing.demanded()]
    assert search.timing
    options: list[Branch[Any]] = [placing.whole_batch(shardings)]
    if search.request.micro_batches == "auto":
        options += placing.offered(whole, shardings, search.timing)
    return options


def advice(
    search: SplitSearch,
    shardings: Sequence[Sharding],
    smallest: Solution | SplitSolution,
    peak: int,
) -> str:
    """What offloading all would need, with one sharding. Trying them all would take long."""
    request = search.request
    unlimited = replace(request, offload="all", budget=0, host_budget=sys.maxsize)
    placing = _PlacingSearch(search, unlimited)
    root: Branch[Any]
    if isinstance(smallest, Solution):
        root = placing.whole_batch([smallest.sharding])
    elif not (smallest.body.is_pipeline or smallest.body.stages[0].held):
        root = placing.scheduled(replace(smallest, stages=(), streaming=None))
    elif shardings:
        root = placing.whole_batch([min(shardings, key=partial(stored_bytes, search.graph))])
    else:
        root = Branch(expand=placing.demanded)
    found, least = smallest_plan(cast(Branch[Any], root), request.measure)
    if isinstance(found, Solution):
        graph = found.schedule.stages.graph
        placer, host = placing.placer(graph, trained_weights(graph)), found.schedule.host_bytes
    else:
        placer, host = placing.split_placer(found), found.host_bytes
    return placer.advice(least, host, peak, request.offload == "all", request.host_bytes)


class _PlacingSearch(SplitSearch):
    """The same choices as another search, whose work it reuses, each with its placement."""

    def __init__(self, usual: SplitSearch, request: Request) -> None:
        super().__init__(usual.graph, request, request.limits.limit, usual.progress)
        self.usual, self.timing = usual, usual.timing
        self._end_shardings, self._sure_share = usual._end_shardings, 0.0

    @cached_property
    def lowering(self) -> SplitLowering:
        return self.usual.lowering

    def placer(self, graph: fx.GraphModule, trained: Mapping[str, TensorSpec]) -> Placer:
        """For the weights as a per-rank graph stores them."""
        weights = StoredWeights(graph, trained, self.request.optimizer, self.request.cluster.device)
        return Placer(weights, self.request.limits, self._options)

    def split_placer(self, found: SplitSolution) -> Placer:
        return self.placer(found.costs.ends.tail.stages.graph, found.trained)

    def whole_batch(self, shardings: Sequence[Sharding]) -> Branch[Solution]:
        """Every plan for the whole batch with one of these shardings."""
        assert self.timing
        ratio = ROUNDING * min(1.0, self.timing.least_ratio)
        branches = [
            Branch(ratio * x.least_seconds, 0, partial(self._whole, x)) for x in distinct(shardings)
        ]
        return Branch(expand=branches.copy)

    def _whole(self, sharding: Sharding) -> Iterator[Branch[Solution]]:
        request, timing = self.request, self.timing
        assert timing
        self.progress()
        local = timing.annotate(
            apply_sharding(self.graph, sharding, request.cluster), measure=False
        )
        placer = self.placer(local, trained_weights(local))
        forms = Forms(local, timing.annotate, request.compile, request.measure)
        resting = partial(resting_memory, optimizer=request.optimizer, measure=request.measure)

        def placed(bare: Solution) -> Iterator[Branch[Solution]]:
            schedule = placer.whole_again(bare.schedule, resting(bare.schedule.stages.graph))
            found = Solution(sharding, schedule, restore_overlap(schedule, bare.overlap.buckets))
            found = streamed(found, placer.streaming(occupancy_of(found)))
            yield Branch(found.overlap.seconds, found.overlap.peak_bytes, plan=found)

        expand = partial(forms.branches, placer.bare_options, self._finisher(sharding))
        bare = Branch(ROUNDING * timing.least_seconds(local), expand=expand)
        yield placer.of_whole_batch(bare, resting(local), placed)

    def _solve_body(self, count: int) -> list[Sharding]:
        return distinct(self.usual._body_shardings(count))

    def _sharded(
        self, count: int, shardings: Sequence[Sharding], pipeline: Mesh | None
    ) -> list[SplitBranch]:
        found = super()._sharded(count, shardings, pipeline)
        self.usual.timing = self.timing  # The first search to get here makes it.
        return found

    def _after(
        self, branches: list[SplitBranch], counts: Sequence[int], least: float
    ) -> Iterator[SplitBranch]:
        # Smaller micro-batches leave more room for weights, so the ideal is one that copies none.
        usual = self.usual._sharded(counts[0], self._body_shardings(counts[0]), None)
        return super()._after(usual, counts, least)

    def _finisher(self, sharding: Sharding) -> Bucketing:
        found = super()._finisher(sharding)
        found.resolution = RESOLUTION
        return found

    def _peak_bytes(self, costs: StageCosts, one: int, waiting: int) -> int:
        return costs.looping_bytes(one, waiting)

    def _pipelines(self, margin: float) -> Iterator[SplitBranch]:
        return super()._pipelines(margin) if self.request.strategy == PIPELINE else iter(())

    def scheduled(self, bare: SplitSolution, seconds: float = 0.0, nbytes: int = 0) -> SplitBranch:
        placer, resting = self.split_placer(bare), bare.costs.ends.resting

        def placed(found: SplitSolution) -> Iterator[SplitBranch]:
            if (streaming := placer.streaming(split_occupancy(found))).placement:
                found = replace(found, streaming=streaming)
            yield Branch(found.seconds, found.peak_bytes, plan=found)

        def stages() -> Iterator[SplitBranch]:
            # The second choice is the smallest schedules.
            for limit in (self.limit + placer.weights.total("state_bytes"), -1):
                yield from self._scheduled_stages(bare, placer.bare_options, limit)

        if bare.body.is_pipeline:
            return placer.of_micro_batches(Branch(seconds, 0, stages), resting, 0, placed)
        whole = Branch(seconds, 0, partial(self._scheduled, bare, placer.bare_options))
        return placer.of_micro_batches(whole, resting, bare.body.count, placed)
