"""Describes a rank's complete plan to the code that places its weights."""

from __future__ import annotations

from dataclasses import replace

from ckptsolve.batching import waiting_bytes
from ckptsolve.placing import Occupancy
from ckptsolve.staging import Hold, Streaming
from fxmeta.graph import node_meta
from shardruntime.planner.search import Solution
from shardruntime.planner.split_costs import SplitSolution
from shardruntime.running import late_deliveries


def occupancy_of(found: Solution) -> Occupancy:
    """For a schedule with its buckets."""
    schedule, overlap = found.schedule, found.overlap
    nodes = (node for node in schedule.stages.flow.calls if "weight" in node_meta(node))
    weight_of = {node.name: node_meta(node)["weight"] for node in nodes}
    gathers = [
        Hold(weight_of[name], bucket.start, bucket.finish)
        for bucket in overlap.buckets
        for name in (() if bucket.backward else bucket.nodes)
    ]
    late = late_deliveries(schedule, overlap.buckets, weight_of)
    alone = Occupancy.of(schedule)
    return replace(alone, peaks=overlap.peaks, starts=overlap.starts, gathers=gathers, late=late)


def split_occupancy(found: SplitSolution) -> Occupancy:
    """For micro-batches. All ranks keep their shards alike, so the fullest stage decides."""
    index, body, ends = found.fullest, found.body, found.costs.ends
    stage, costs = found.stages[index], found.costs.stages[index]
    alone, waiting = occupancy_of(stage), waiting_bytes(stage.schedule)
    held = {each.weight for each in body.stages[index].held.values()}
    return replace(
        alone,
        peaks=[costs.looping_bytes(peak, waiting) for peak in alone.peaks],
        resting=ends.resting,
        accumulate=ends.accumulate,
        ended_bytes=ends.ended_bytes,
        activation_bytes=found.offloaded_bytes,
        ends=ends,
        micro_batches=body.count,
        outside_bytes=found.peaks[index] if body.is_pipeline else costs.outside_bytes,
        staying=body.stored.keys() if body.is_pipeline else held,
    )


def streamed(found: Solution, streaming: Streaming) -> Solution:
    """A plan for the whole batch with a placement, if that offloads anything."""
    if not streaming.placement:
        return found
    peak, seconds = streaming.peak_bytes, found.overlap.seconds + streaming.seconds
    overlap = replace(found.overlap, peak_bytes=peak, seconds=seconds)
    return Solution(found.sharding, replace(found.schedule, streaming=streaming), overlap)
