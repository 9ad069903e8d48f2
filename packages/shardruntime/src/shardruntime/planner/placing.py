"""The planner's plans that offload weights, gradients or optimizer state.

They are a second tree of the same choices, which `ckptsolve/placing/planning.py` explains. Each
rank offloads its own shards. Weights that a step holds for all its micro-batches, as a pipeline
does with all, stay until the optimizer's step. So pipelines are weighed only where they are asked
for.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import fx

from ckptsolve.placing import Offloading, Placer, StoredWeights
from ckptsolve.staging import ROUNDING, Branch, Forms, ScheduleOptions, smallest_leaf
from fxmeta.costing import resting_memory, trained_weights
from fxmeta.graph import signature_of
from shardruntime.passes import apply_sharding, restore_overlap
from shardruntime.planner.occupying import occupancy_of, split_occupancy, streamed
from shardruntime.planner.request import PIPELINE, Request
from shardruntime.planner.search import Bucketing, Solution, schedule_options
from shardruntime.planner.split_costs import SplitSolution, StageCosts
from shardruntime.planner.split_lowering import SplitLowering
from shardruntime.planner.split_search import SplitBranch, SplitSearch
from shardruntime.planner.timing import Timing
from shardruntime.running import sharding_of
from shardsolve import Sharding


def offloading_tree(
    graph: fx.GraphModule,
    request: Request,
    shardings: Sequence[Sharding],
    progress: Callable[[], object],
    timing: Timing,
    limits: Offloading,
) -> Branch[Solution]:
    """Every plan for the whole batch with one of these shardings, each with its placement."""
    options = schedule_options(graph, request, timing)

    def lowered(sharding: Sharding) -> list[Branch[Solution]]:
        progress()
        local = timing.annotate(apply_sharding(graph, sharding, request.cluster), measure=False)
        resting = resting_memory(local, request.optimizer, request.measure)
        placer = _placer(local, trained_weights(local), limits, options, request)
        forms = Forms(local, timing.annotate, request.compile, request.measure)
        expand = partial(forms.branches, placer.bare_options, Bucketing(sharding, progress))
        bare = Branch(ROUNDING * timing.least_seconds(local), expand=expand)
        return [placer.of_whole_batch(bare, resting, partial(placed, placer))]

    def placed(placer: Placer, bare: Solution) -> Iterator[Branch[Solution]]:
        resting = resting_memory(bare.schedule.stages.graph, request.optimizer, request.measure)
        schedule = placer.whole_again(bare.schedule, resting)
        overlap = restore_overlap(schedule, bare.overlap.buckets)
        found = Solution(bare.sharding, schedule, overlap)
        found = streamed(found, placer.streaming(occupancy_of(found)))
        yield Branch(found.overlap.seconds, found.overlap.peak_bytes, plan=found)

    def sharded(sharding: Sharding) -> Branch[Solution]:
        seconds = ROUNDING * min(1.0, timing.least_ratio) * sharding.least_seconds
        return Branch(seconds, expand=partial(lowered, sharding))

    return Branch(expand=partial(map, sharded, shardings))


def _placer(
    graph: fx.GraphModule,
    trained: Any,
    limits: Offloading,
    options: ScheduleOptions,
    request: Request,
) -> Placer:
    weights = StoredWeights(graph, trained, request.optimizer, request.cluster.device)
    return Placer(weights, limits, options)


class OffloadingSplitSearch(SplitSearch):
    """The plans with micro-batches, each with its placement. It reuses another search's work."""

    def __init__(self, usual: SplitSearch, limits: Offloading) -> None:
        super().__init__(usual.graph, usual.request, limits.limit, usual.progress)
        self.usual, self.limits, self.timing = usual, limits, usual.timing
        self._end_shardings, self._body_shardings = usual._end_shardings, usual._body_shardings
        self._sure_share = 0.0

    @cached_property
    def lowering(self) -> SplitLowering:
        return self.usual.lowering

    def placer(self, bare: SplitSolution) -> Placer:
        """For the weights as a plan stores them."""
        assert self.timing
        options = schedule_options(self.graph, self.request, self.timing)
        graph = bare.costs.ends.tail.stages.graph
        return _placer(graph, bare.trained, self.limits, options, self.request)

    def _pipelines(self, margin: float) -> Iterator[SplitBranch]:
        return super()._pipelines(margin) if self.request.strategy == PIPELINE else iter(())

    def scheduled(self, bare: SplitSolution, seconds: float, nbytes: int) -> SplitBranch:
        placer, ends = self.placer(bare), bare.costs.ends

        def placed(found: SplitSolution) -> Iterator[SplitBranch]:
            if (streaming := placer.streaming(split_occupancy(found))).placement:
                found = replace(found, streaming=streaming)
            yield Branch(found.seconds, found.peak_bytes, plan=found)

        def options(costs: StageCosts) -> ScheduleOptions:
            found = placer.bare_options
            return replace(found, host_budget=found.host_budget // costs.in_flight)

        if not bare.body.is_pipeline:
            whole = Branch(seconds, nbytes, partial(self._scheduled, bare, options))
            return placer.of_micro_batches(whole, ends.resting, bare.body.count, placed)

        def stages() -> Iterable[SplitBranch]:
            # The second choice is the smallest schedules.
            for limit in (self.limit + placer.weights.total("state_bytes"), -1):
                yield from self._scheduled_stages(bare, options, limit)

        return placer.of_micro_batches(Branch(seconds, nbytes, stages), ends.resting, 0, placed)


def advice(
    smallest: Solution | SplitSolution,
    peak: int,
    search: SplitSearch,
    shardings: Sequence[Sharding],
    limits: Offloading,
) -> str:
    """What the smallest plan's sharding needs with all offloaded. Other ones may need less."""
    graph, request, timing = search.graph, search.request, search.timing
    unlimited = replace(limits, limit=0, host_bytes=math.inf)
    options = ScheduleOptions(request.solver, request.optimizer, request.accumulate, False, 0, 0)
    assert timing
    root: Branch[Any]
    if isinstance(smallest, Solution):
        shardings = [smallest.sharding]
    elif shardings and (smallest.body.is_pipeline or smallest.holds_gathered):
        shardings = [min(shardings, key=partial(_stored, graph))]
    else:
        shardings = []
    raise NotImplementedError
