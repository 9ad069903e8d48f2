"""Plans that offload weights, as branches for the search in `staging/branching.py`.

They are a second tree beside the usual one. Its schedules are solved as if weights, gradients and
state took no memory, so its bounds on memory are those of the activations alone. Each schedule then
gets the placement that brings it within the budget. That last choice does look at the budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from ckptsolve.batching import Batchings, MicroBatchPlan, MicroBatchStep, halvings
from ckptsolve.placing.choosing import fastest_streaming
from ckptsolve.placing.occupancy import Occupancy
from ckptsolve.placing.weights import Offloading, StoredWeights, unsteppable
from ckptsolve.staging import (
    COPY_INTERFERENCE,
    ROUNDING,
    Branch,
    Forms,
    OneDevice,
    Plan,
    ScheduleOptions,
    Streaming,
    continued,
    fastest_leaf,
    mapped,
    predict,
)
from fxmeta import RestingMemory
from fxmeta.costing import resting_memory, trained_weights
from fxmeta.hardware import format_bytes

T = TypeVar("T")
# As `Finisher.resolution`. Each schedule takes a placement, whose time varies by about as much.
RESOLUTION = 0.015


def with_offloading(
    usual: Branch[T], offloading: Callable[[], Iterable[Branch[T]]], limits: Offloading
) -> Branch[T]:
    """Both trees. Offloading never beats the plan that has all the memory it wants."""
    if limits.placed:
        return Branch(expand=offloading)

    def after_ideal() -> list[Branch[T]]:
        ideal = fastest_leaf(usual, math.inf)
        return [Branch(ideal.seconds / ROUNDING if ideal else 0.0, expand=offloading)]

    return Branch(expand=lambda: [usual, Branch(expand=after_ideal)])


class Placer:
    """Turns a tree of schedules into one of plans with placements.

    Args:
        weights: What there is to offload.
        limits: What the plans must keep to.
        options: The user's, for schedules.
    """

    def __init__(
        self, weights: StoredWeights, limits: Offloading, options: ScheduleOptions
    ) -> None:
        self.weights, self.limits, self.options = weights, limits, options

    @cached_property
    def bandwidth(self) -> float:
        """The link's bytes a second. The smallest plan doesn't depend on it, so isn't measured."""
        given = (
            self.options.bandwidth if self.limits.limit > 0 else self.weights.device.host_bandwidth
        )
        return float(given() if callable(given) else given)

    @property
    def bare_options(self) -> ScheduleOptions:
        """Those for schedules that make no gradients of their own, and leave the weights room."""
        wanted = sum(map(self.weights.total, ("nbytes", "sum_bytes", "state_bytes")))
        room = max(0, self.options.host_budget - wanted)
        return replace(self.options, optimizer=None, accumulate=True, host_budget=room)

    def least_seconds(self, resting: RestingMemory) -> float:
        """What the optimizer's step takes in any plan that fits, beyond its own time."""
        copying = self.weights.least_seconds(self.limits.limit, self.bandwidth)
        hidden = (1 - COPY_INTERFERENCE[self.weights.device.kind]) * resting.optimizer.seconds
        return ROUNDING * max(0.0, copying - hidden)

    def least_pass_seconds(self) -> float:
        """What each micro-batch takes, to fetch the values and sums that can't stay."""
        needed = self.weights.total("nbytes") + self.weights.total("sum_bytes")
        return ROUNDING * max(0, needed - self.limits.limit) / self.bandwidth

    def of_whole_batch(
        self, bare: Branch[T], resting: RestingMemory, finish: Callable[[T], Iterable[Branch[T]]]
    ) -> Branch[T]:
        """`bare` was solved with `bare_options`, for a graph with this resting memory."""
        added = ROUNDING * resting.optimizer.seconds + self.least_seconds(resting)
        absent = resting.weight_bytes + resting.accumulated_bytes
        return continued(bare, lambda seconds: seconds + added, lambda n: n - absent, finish)

    def whole_again(self, bare: Plan, resting: RestingMemory) -> Plan:
        """Such a schedule with all that rests on the device."""
        bandwidth = self.options.bandwidth if bare.transfers else 0.0
        rate = float(bandwidth() if callable(bandwidth) else bandwidth)
        return predict(bare.stages, bare.schedule, resting, self.options.accumulate, rate)

    def of_micro_batches(
        self,
        whole: Branch[T],
        resting: RestingMemory,
        count: int,
        finish: Callable[[T], Iterable[Branch[T]]],
    ) -> Branch[T]:
        """`whole` has complete plans with so many micro-batches, by the peaks in their loops."""
        added, fetching = self.least_seconds(resting), count * self.least_pass_seconds()
        movable = sum(map(self.weights.total, ("nbytes", "sum_bytes", "state_bytes")))
        movable += self.options.accumulate * resting.gradient_bytes
        return continued(whole, lambda x: max(x, fetching) + added, lambda n: n - movable, finish)

    def streaming(self, occupancy: Occupancy) -> Streaming:
        """The best placement for one plan."""
        return fastest_streaming(occupancy, self.weights, self.limits, self.bandwidth)

    def advice(
        self,
        peak: int,
        host_bytes: int,
        refused_peak: int,
        has_all: bool,
        host: float,
        idle: int = 0,
    ) -> str:
        """For a `BudgetError`, what offloading everything would need.

        Args:
            peak: The peak of a plan that does so.
            host_bytes: What that has off the device.
            refused_peak: The least that the call itself can do with.
            has_all: Whether the call had `offload="all"`.
            host: Its `host_budget`.
            idle: The bytes on the device that neither peak counts.
        """
        device, stuck = self.weights.device, self.weights.unsteppable
        sentences = [unsteppable(stuck)] if stuck else []
        least = device.budget_for(min(peak, refused_peak) + idle - device.workspace_bytes)
        need = f"{format_bytes(least)} ({least} bytes) would do"
        room = "scratch space" if device.kind == "cpu" else "host memory"
        room = f"{format_bytes(host_bytes)} of {room}"
        if not has_all:
            more = ", which takes a larger host_budget" if host_bytes > host > 0 else ""
            beside = f" beside {room}{more}" if peak < refused_peak else ""
            sentences.insert(0, f'With offload="all", {need}{beside}.')
        elif host_bytes > host and peak < refused_peak:
            limit = format_bytes(int(host))
            sentences.insert(0, f"The host_budget is {limit}; with {room}, {need}.")
        return " ".join(sentences)


class OffloadingBatchings(Batchings):
    """All plans of one graph on one device, each with its placement."""

    def __init__(self, usual: Batchings, limits: Offloading) -> None:
        graph, options = usual.graph, replace(usual.options, host_budget=limits.host_bytes)
        super().__init__(graph, options, usual.compile)
        weights = StoredWeights(graph, trained_weights(graph), options.optimizer, self.device)
        self.placer = Placer(weights, limits, options)
        self._resting = resting_memory(graph, options.optimizer, options.measure)

    def whole_batch(self, forms: Forms) -> Iterator[Branch[Plan]]:
        placer, options = self.placer, self.options

        def finish(bare: Plan) -> Iterator[Branch[Plan]]:
            resting = resting_memory(bare.stages.graph, options.optimizer, options.measure)
            plan = placer.whole_again(bare, resting)
            yield self._leaf(plan, Occupancy.of(plan))

        for bare in forms.branches(placer.bare_options, self.finisher(options)):
            yield placer.of_whole_batch(bare, self._resting, finish)

    def finisher(self, options: ScheduleOptions) -> OneDevice:
        found = OneDevice(options)
        found.resolution = RESOLUTION
        return found

    def counts(self, whole: Branch[Plan], rows: int) -> list[int]:
        return halvings(rows)

    def ideal_seconds(self, whole: Branch[Plan]) -> float:
        return whole.seconds - self.placer.least_seconds(self._resting)

    @property
    def body_options(self) -> ScheduleOptions:
        return self.placer.bare_options

    def with_body(self, step: MicroBatchStep, body: Branch[Plan]) -> Branch[Plan]:
        def finish(plan: Plan) -> Iterator[Branch[Plan]]:
            assert isinstance(plan, MicroBatchPlan)
            alone, ends = Occupancy.of(plan.body), step.ends
            yield self._leaf(plan, replace(
                alone, peaks=list(map(step.looping_bytes, alone.peaks)), resting=ends.resting,
                accumulate=ends.accumulate, ended_bytes=ends.ended_bytes, ends=ends,
                micro_batches=step.count,
                outside_bytes=ends.outside_bytes(step.sums.nbytes, step.sums.narrowing_bytes),
            ))  # fmt: skip

        whole = mapped(body, step.seconds, step.looping_bytes, step.plan)
        return self.placer.of_micro_batches(whole, step.ends.resting, step.count, finish)

    def _leaf(self, plan: Plan, occupancy: Occupancy) -> Branch[Plan]:
        if (found := self.placer.streaming(occupancy)).placement:
            seconds, running = plan.seconds + found.seconds, plan.device_seconds + found.seconds
            plan = replace(plan, peak_bytes=found.peak_bytes, seconds=seconds, streaming=found)
            plan = replace(plan, device_seconds=running)
        return Branch(plan.seconds, plan.peak_bytes, plan=plan)
