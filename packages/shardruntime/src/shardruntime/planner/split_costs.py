"""The memory and time of a step in micro-batches on ranks, around its stages' schedules.

`running/rank_sweep.py` and `running/stage_weights.py` allocate what this predicts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import ckptsolve
from ckptsolve.batching import Ends, GradientSums, copied_input_bytes, waiting_bytes
from ckptsolve.staging import Streaming
from fxmeta import TensorSpec
from fxmeta.costing import resting_memory, trained_weights
from fxmeta.graph import spec_of
from shardruntime.passes import Overlap, merged_messages
from shardruntime.planner.search import Solution
from shardruntime.running import (
    PipelineStage,
    RankBody,
    Span,
    example_frame,
    held_buckets,
    most_in_flight,
    play,
    sharding_of,
    stage_order,
    workspace_bytes,
)
from shardsolve import Cluster, Sharding
from shardsolve.search import link_seconds


class StageCosts:
    """What one stage takes beside the schedule of one micro-batch.

    Attributes:
        sums: The gradients that it adds up.
        held_bytes: The copies of weights that it holds.
        in_flight: The most micro-batches that wait for their backward.
        converting_seconds: The time of its held conversions, there and back.
    """

    def __init__(self, body: RankBody, ends: Ends, index: int, cluster: Cluster) -> None:
        stage, self.ends = body.stages[index], ends
        graph, device = stage.part.graph, cluster.device
        trained = trained_weights(graph)
        self.sums = GradientSums.of(trained.values(), device)
        self._held_sums = GradientSums.of(
            (spec for name, spec in trained.items() if name in stage.held), device
        ).nbytes
        self.fixed_bytes = device.workspace_bytes + resting_memory(graph, None).before_step(True)
        self.trains = any(body.split.specs[name].requires_grad for name in body.outputs)
        self.in_flight = most_in_flight(index, len(body.stages), body.count) if self.trains else 1
        self.held_bytes = _held_bytes(stage, body)
        self.converting_seconds, buffers = 0.0, [0, 0]
        frame = example_frame(graph)
        for backward in (False, True):
            held = {n: x for n, x in stage.held.items() if x.spec.requires_grad or not backward}
            for names in held_buckets(held, backward):
                ways = (
                    held[n].convert.backward if backward else held[n].convert.forward for n in names
                )
                routes = [way.redistribution for way in ways]
                sent = merged_messages([route.messages for route in routes])
                self.converting_seconds += link_seconds(sent, frame, cluster)
                self.converting_seconds += sum(route.copy_seconds for route in routes)
                nbytes = sum(held[n].spec.nbytes for n in names) + sum(r.peak_bytes for r in routes)
                nbytes += workspace_bytes(sent, frame.mesh, device.kind)
                buffers[backward] = max(buffers[backward], nbytes)
        self.gathering_bytes, self.handing_bytes = buffers
        self.handing_bytes = max(self.handing_bytes, self.sums.narrowing_bytes)
        self.received_bytes = sum(spec_of(node).nbytes for node in stage.received)
        self.beside_bytes = copied_input_bytes(body.split, body.graph) + self.sums.scratch_bytes
        self.spread_bytes = 0
        if body.is_pipeline:
            self._add_pipeline(body, stage)

    def _add_pipeline(self, body: RankBody, stage: PipelineStage) -> None:
        ends, split, stages = self.ends, body.split, len(body.stages)
        largest = max(body.round_bytes(None), default=0)
        self.gathering_bytes = max(self.gathering_bytes, 2 * largest)
        # Shards' gradients arrive while the sums go.
        self.handing_bytes += min(self.sums.nbytes, ends.resting.gradient_bytes) + 3 * largest
        passed = (node for node in stage.received if node.name not in stage.part.inputs)
        self.beside_bytes += sum(spec_of(node).nbytes for node in passed) + self.received_bytes
        self.spread_bytes = stages * ends.input_gradient_bytes
        if sharding_of(body.graph).batch == "local":
            names = (*split.body.inputs, *split.body.outputs)
            others = (ends.given_bytes[n] * (1 + split.specs[n].requires_grad) for n in names)
            self.spread_bytes += (stages - 1) * sum(others)

    def peak_bytes(self, one: int, waiting: int = 0) -> int:
        """The step's peak, if a micro-batch alone peaks at `one` and holds `waiting` meanwhile."""
        looping = max(self._running_bytes(one, waiting), self._bringing_bytes)
        return self.spread_bytes + self.ends.peak_bytes(
            looping, self.sums.nbytes, self.handing_bytes
        )

    def looping_bytes(self, one: int, waiting: int) -> int:
        """The peak while the micro-batches run."""
        running = self._running_bytes(one, waiting)
        return self.spread_bytes + self.ends.looping_bytes(running, self.sums.nbytes)

    @property
    def outside_bytes(self) -> int:
        """A bound on the peak before and after that, which has all sums in it."""
        around = self.ends.outside_bytes(self.sums.nbytes, self.handing_bytes)
        bringing = self._bringing_bytes + self.sums.nbytes - self._held_sums
        return self.spread_bytes + max(around, self.ends.looping_bytes(bringing, self.sums.nbytes))

    def _running_bytes(self, one: int, waiting: int) -> int:
        running = max(0, one - self.fixed_bytes) + self.beside_bytes + self.received_bytes
        return self.held_bytes + running + (self.in_flight - 1) * (waiting + self.received_bytes)

    @property
    def _bringing_bytes(self) -> int:
        """The held weights arrive before there are any sums."""
        return self.held_bytes + self.gathering_bytes - self.sums.nbytes

    def others_bytes(self, schedule: ckptsolve.Plan) -> int:
        """What the other micro-batches in flight hold."""
        return (self.in_flight - 1) * (waiting_bytes(schedule) + self.received_bytes)

    def peak_of(self, schedule: ckptsolve.Plan, overlap: Overlap) -> int:
        """That for a schedule."""
        return self.peak_bytes(overlap.peak_bytes, waiting_bytes(schedule))

    def seconds_of(self, found: Solution) -> tuple[float, float]:
        """The time of a micro-batch's forward, and that of its backward."""
        overlap = found.overlap
        # Where the host sets the pace, it slows both.
        forward = overlap.seconds * overlap.starts[found.schedule.turn] / (overlap.starts[-1] or 1)
        return forward, overlap.seconds - forward + self.sums.seconds


def _held_bytes(stage: PipelineStage, body: RankBody) -> int:
    nbytes = sum(spec.nbytes for spec in stage.weights.values()) if body.is_pipeline else 0
    for weight, convert, spec in stage.held.values():
        given = stage.weights[weight].dtype if body.is_pipeline else convert.dtypes[0]
        kinds = {step.kind for step in convert.forward.steps}
        is_view = kinds <= {"slice"} and all(
            s.new and s.new.split.outer == 1 for s in convert.forward.steps
        )
        is_cast = given != spec.dtype or (kinds and len(set(convert.dtypes)) > 1)
        nbytes += spec.nbytes if is_cast or not is_view else 0
    return nbytes


class StepCosts:
    """What a whole step takes, from what each stage takes for one micro-batch."""

    def __init__(self, body: RankBody, ends: Ends, cluster: Cluster) -> None:
        self.body, self.ends, self.cluster = body, ends, cluster
        self.stages = [StageCosts(body, ends, i, cluster) for i in range(len(body.stages))]

    @cached_property
    def weight_seconds(self) -> float:
        """Bringing the weights and returning their gradients, which nothing hides."""
        body, seconds = self.body, max(stage.converting_seconds for stage in self.stages)
        if not body.is_pipeline:
            return seconds
        rounds = (*body.round_bytes(None), *body.round_bytes(body.reached(body.outputs)))
        return seconds + sum(self.cluster.seconds("all_to_all", n, body.mesh, 0) for n in rounds)

    def played(
        self, times: Sequence[tuple[float, float]], trains: bool
    ) -> tuple[float, list[Span]]:
        """One pass over the micro-batches, by each stage's time for a forward and a backward."""
        body, stages = self.body, len(self.stages)
        sending = [
            self.cluster.send_seconds(x.received_bytes, body.mesh, 0) for x in self.stages[1:]
        ]
        orders = [stage_order(stage, stages, body.count, trains) for stage in range(stages)]
        return play(orders, times, sending)

    def seconds(self, times: Sequence[tuple[float, float]]) -> float:
        """The step's time."""
        passes = [False, True] if self.ends.repeats_forward else [self.stages[0].trains]
        sweeps = sum(self.played(times, trains)[0] for trains in passes)
        gathering = self.weight_seconds / 2 * self.ends.repeats_forward
        return self.ends.seconds + self.weight_seconds + gathering + sweeps


@dataclass(frozen=True, eq=False)
class SplitSolution:
    """A complete plan with micro-batches.

    Attributes:
        costs: Its body and ends, and what they take.
        end_shardings: The head's sharding, if there is a head, and the tail's.
        holds_gathered: Whether gathered weights are held for all micro-batches.
        cuts: The name of each stage's first node, after the first stage.
        trained: The largest shard of each weight that gets a gradient.
        stages: Each stage's schedule and buckets.
        least_seconds: A time that it is not credited with beating.
        streaming: The weights, gradients and state that it offloads, if any.
    """

    costs: StepCosts
    end_shardings: Sequence[Sharding | None]
    holds_gathered: bool
    cuts: Sequence[str]
    trained: dict[str, TensorSpec]
    stages: Sequence[Solution] = ()
    least_seconds: float = 0.0
    streaming: Streaming | None = None

    @property
    def body(self) -> RankBody:
        """Its stages' graphs."""
        return self.costs.body

    @cached_property
    def times(self) -> list[tuple[float, float]]:
        """Each stage's time for a micro-batch's forward, and for its backward."""
        return [
            x.seconds_of(found) for x, found in zip(self.costs.stages, self.stages, strict=True)
        ]

    @cached_property
    def peaks(self) -> list[int]:
        """Each stage's peak, with all weights, gradients and state on the device."""
        pairs = zip(self.costs.stages, self.stages, strict=True)
        return [costs.peak_of(found.schedule, found.overlap) for costs, found in pairs]

    @property
    def fullest(self) -> int:
        """The stage with the highest of them."""
        return self.peaks.index(max(self.peaks))

    @property
    def peak_bytes(self) -> int:
        """The step's peak."""
        return self.streaming.peak_bytes if self.streaming else max(self.peaks)

    @cached_property
    def seconds(self) -> float:
        """The step's time."""
        copying = self.streaming.seconds if self.streaming else 0.0
        return max(self.least_seconds, self.costs.seconds(self.times) + copying)

    @property
    def host_bytes(self) -> int:
        """All that a rank has offloaded at once."""
        return self.streaming.host_bytes if self.streaming else self.offloaded_bytes

    @property
    def offloaded_bytes(self) -> int:
        """The most activations that a rank has offloaded at once."""
        pairs = zip(self.costs.stages, self.stages, strict=True)
        return max(costs.in_flight * found.schedule.offloaded_bytes for costs, found in pairs)
