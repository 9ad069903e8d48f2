"""Micro-batches on one device, as branches for the search in `staging/branching.py`.

The options are the numbers that halve the micro-batch each time, and under each all schedules of
the body. Smaller micro-batches are for saving memory: none is credited with less time than a larger
one that keeps everything. So the search goes on to the next size only while that may still win.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial

from torch import fx

import fxmeta
from ckptsolve.batching.counts import MicroBatches, halvings, refuse_micro_batches
from ckptsolve.batching.footprint import (
    Ends,
    GradientSums,
    copied_input_bytes,
    fixed_bytes,
    plain_plan,
)
from ckptsolve.batching.splitting import BatchSplit, UnsplittableError, split_batch
from ckptsolve.staging import (
    Branch,
    Forms,
    OneDevice,
    Plan,
    ScheduleOptions,
    fastest_plan,
    mapped,
    measured_over_described,
    rescale,
)
from fxmeta.costing import Workload, resting_memory, trained_weights
from fxmeta.graph import at_sizes, attributes_of, cost_of, graph_meta, signature_of

# The others are there to be compared with, each on the same batch.
SPLITTING_SOLVERS = ("auto", "rotor")


@dataclass(frozen=True, eq=False)
class MicroBatchPlan(Plan):
    """A plan whose schedule is that of one micro-batch. Its peak and time are the whole step's.

    Attributes:
        ends: What runs before and after the micro-batches.
        body: The plan of one micro-batch alone.
        graph: The graph of the whole batch.
    """

    ends: Ends = field(kw_only=True, repr=False)
    body: Plan = field(kw_only=True, repr=False)
    graph: fx.GraphModule = field(kw_only=True, repr=False)

    @property
    def recomputed_share(self) -> float:
        return self.body.recomputed_share + self.ends.repeats_forward

    @property
    def recomputed_seconds(self) -> float:
        again = forward_seconds(self.stages.graph) if self.ends.repeats_forward else 0.0
        return self.micro_batches * (self.body.recomputed_seconds + again)

    @property
    def keeps_everything(self) -> bool:
        return False

    def _workload(self) -> Workload:
        return Workload.of(self.graph, self.resting.optimizer, self.stages.device)


def forward_seconds(graph: fx.GraphModule) -> float:
    """The time of an annotated graph's forward."""
    return sum(cost_of(node).forward_seconds for node in graph.graph.nodes)


class MicroBatchStep:
    """The whole step around one micro-batch's schedule.

    Args:
        graph: The graph of the whole batch.
        ends: Its head and tail.
        body: The annotated graph of one micro-batch.
        count: Their number.
        least_seconds: A time that the step is not credited with beating.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        ends: Ends,
        body: fx.GraphModule,
        count: int,
        least_seconds: float,
    ) -> None:
        self.graph, self.ends, self.count, self.least_seconds = graph, ends, count, least_seconds
        device = graph_meta(graph)["device"]
        self.sums = GradientSums.of(trained_weights(body).values(), device)
        self._fixed = device.workspace_bytes + resting_memory(body, None).before_step(True)
        self._beside = copied_input_bytes(ends.split, body) + self.sums.scratch_bytes
        self._each = self.sums.seconds + (forward_seconds(body) if ends.repeats_forward else 0.0)

    def seconds(self, one: float) -> float:
        """Its time, from that of a micro-batch."""
        return max(self.least_seconds, self.ends.seconds + self.count * (one + self._each))

    def peak_bytes(self, one: int) -> int:
        """Its peak, likewise."""
        return self.ends.peak_bytes(self._own(one), self.sums.nbytes, self.sums.narrowing_bytes)

    def looping_bytes(self, one: int) -> int:
        """What is on the device while a micro-batch alone would have this much."""
        return self.ends.looping_bytes(self._own(one), self.sums.nbytes)

    def _own(self, one: int) -> int:
        return max(0, one - self._fixed) + self._beside

    def plan(self, one: Plan) -> Plan:
        """Its plan."""
        ends, kept = self.ends, {each.name: getattr(one, each.name) for each in fields(Plan)}
        kept |= {"peak_bytes": self.peak_bytes(one.peak_bytes), "micro_batches": self.count}
        kept |= {"resting": ends.resting, "accumulate": ends.accumulate}
        kept |= {key: self.seconds(kept[key]) for key in ("seconds", "device_seconds")}
        kept |= {"host_seconds": self.count * one.host_seconds}
        return MicroBatchPlan(**kept, ends=ends, body=one, graph=self.graph)


class Batchings:
    """All plans of one graph on one device: for the whole batch, and in micro-batches.

    Args:
        graph: The graph, with described costs and its rows marked.
        options: As for the whole batch.
        compile: Whether runs of light ops are compiled.
    """

    def __init__(self, graph: fx.GraphModule, options: ScheduleOptions, compile: bool) -> None:
        self.graph, self.options, self.compile = graph, options, compile
        self.device = graph_meta(graph)["device"]
        # Gives the whole batch's graph, if a CPU has measured that.
        self._reference: Callable[[], fx.GraphModule] | None = None

    def branches(self, micro_batches: MicroBatches, is_strict: bool = True) -> list[Branch[Plan]]:
        """The options under a setting. Unless it `is_strict`, a number is only a wish."""
        if micro_batches not in ("auto", 1):
            count = int(micro_batches)
            try:
                if count > self._split.rows and is_strict:
                    raise UnsplittableError(f"the batch has only {self._split.rows} rows")
                return list(self._halved([min(count, self._split.rows)], 0.0))
            except UnsplittableError as reason:
                if is_strict:
                    refuse_micro_batches(count, reason)
        forms = Forms(self.graph, fxmeta.annotate, self.compile, self.options.measure)
        whole = list(self.whole_batch(forms))
        if self.options.measure and self.device.kind == "cpu":
            self._reference = forms.plain
        if micro_batches == 1 or self.options.solver not in SPLITTING_SOLVERS:
            return whole
        return [*whole, Branch(whole[0].seconds, expand=partial(self._exact, whole[0]))]

    def whole_batch(self, forms: Forms) -> Iterator[Branch[Plan]]:
        """The plans that run all rows at once."""
        return forms.branches(self.options, self.finisher(self.options))

    def counts(self, whole: Branch[Plan], rows: int) -> list[int]:
        """The numbers of micro-batches that `"auto"` weighs against the whole batch."""
        ideal, fixed = fastest_plan(whole, math.inf), self._ends.peak_bytes(0, 0, 0)
        assert ideal
        kept = max(step.peak_bytes for step in ideal.steps) - fixed_bytes(ideal)
        return halvings(rows, fixed, kept)

    def ideal_seconds(self, whole: Branch[Plan]) -> float:
        """The whole batch's time with all the memory that it wants."""
        return whole.seconds

    @property
    def body_options(self) -> ScheduleOptions:
        """Those for a micro-batch's schedule."""
        return replace(self.options, optimizer=None, accumulate=True)

    def finisher(self, options: ScheduleOptions) -> OneDevice:
        """What completes a schedule."""
        return OneDevice(options)

    def with_body(self, step: MicroBatchStep, body: Branch[Plan]) -> Branch[Plan]:
        """The whole step's plans, from a micro-batch's."""
        return mapped(body, step.seconds, step.peak_bytes, step.plan)

    def _annotate(self, graph: fx.GraphModule, *, measure: bool) -> fx.GraphModule:
        fxmeta.annotate(graph, measure=measure)
        if measure and self._reference:
            rescale(graph, measured_over_described(self._reference()))
        return graph

    def _exact(self, whole: Branch[Plan]) -> Iterator[Branch[Plan]]:
        """Micro-batches draw other random numbers than the whole batch does."""
        try:
            split = self._split
        except UnsplittableError:
            return
        if not split.draws:
            yield from self._halved(self.counts(whole, split.rows), self.ideal_seconds(whole))

    @cached_property
    def _split(self) -> BatchSplit:
        return split_batch(self.graph, self.device)

    @cached_property
    def _ends(self) -> Ends:
        split, options = self._split, self.options
        head, tail = (
            part and plain_plan(fxmeta.annotate(part.graph, measure=options.measure))
            for part in (split.head, split.tail)
        )
        assert tail
        reached = trained_weights(self.graph)
        trained = [reached[name] for name in attributes_of(self.graph) if name in reached]
        on = signature_of(self.graph).device if options.measure else None
        return Ends.of(split, (head, tail), trained, options.optimizer, options.accumulate, on)

    def _halved(self, counts: Sequence[int], least: float) -> Iterator[Branch[Plan]]:
        if not counts:
            return
        split, count = self._split, counts[0]
        body = at_sizes(split.body.graph, {split.batch: math.ceil(split.rows / count)})
        forms = Forms(fxmeta.annotate(body), self._annotate, self.compile, self.options.measure)
        found = list(forms.branches(self.body_options, self.finisher(self.options)))
        step = MicroBatchStep(self.graph, self._ends, body, count, least)
        yield from (branches := [self.with_body(step, branch) for branch in found])
        ideal = step.seconds(found[0].seconds)
        yield Branch(branches[0].seconds, expand=partial(self._halved, counts[1:], ideal))
