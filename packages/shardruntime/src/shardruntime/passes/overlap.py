"""The overlap pass: merges the weights' collectives, and moves them beside the computation.

It runs after scheduling, and uses only memory that the schedule leaves free in each step. Gathers
start some steps before their first reader. Reductions start after the backward that completes
them and are waited for some steps later. What finds no room stays in its node, and blocks there.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import fx

import ckptsolve
from ckptsolve import Action
from fxmeta.graph import Message, cost_of, node_meta, spec_of
from shardruntime.passes.comm_metainfo import COLLECTIVE_LAUNCHES, charged_seconds
from shardruntime.running import (
    Bucket,
    Convert,
    Redistributor,
    cluster_of,
    example_frame,
    messages_of,
    workspace_bytes,
)
from shardsolve.search import BUCKET_BYTES, link_seconds

# How long a bucket stays in flight: this multiple of its own duration, as others share its link,
# and at least this share of the step, so that a rank that lags briefly holds up no other.
LEEWAY, LEAST_LEEWAY = 2.0, 0.06
# A message that is sent ahead costs only this share of its latency: the rest is waiting.
BUSY_SHARE = 0.2
# The last bucket never overlaps with computing. So where others can, a small model gets several.
FEWEST_BUCKETS, SMALLEST_BUCKET_BYTES = 4, 2**20
UNLIMITED = 2**62


@dataclass(frozen=True)
class Overlap:
    """When the weights' collectives run, and what the step then takes.

    Attributes:
        peak_bytes: The step's peak, with the buckets.
        seconds: The step's time, with the waits for collectives that don't hide.
        buckets: The buckets.
        starts: When each step of the schedule starts, and last when the backward ends.
        peaks: The peak during each step.
        flights: When each bucket's collectives start and end.
        budget: The bytes that it was made for.
        accumulate: Whether the peak allows for gradients that are there during forward.
    """

    peak_bytes: int
    seconds: float
    buckets: tuple[Bucket, ...] = field(repr=False)
    starts: tuple[float, ...] = field(repr=False)
    peaks: tuple[int, ...] = field(repr=False)
    flights: tuple[tuple[float, float], ...] = field(repr=False)
    budget: int | None = field(default=None, repr=False, compare=False)
    accumulate: bool = field(default=False, repr=False, compare=False)


def plan_overlap(plan: ckptsolve.Plan, *, budget: int, accumulate: bool = False) -> Overlap:
    """Bucket, prefetch and delay the weights' collectives as far as a budget allows.

    Args:
        plan: The schedule of a per-rank graph.
        budget: Bytes for everything on the device.
        accumulate: As given to `ckptsolve.solve`.
    """
    plan = replace(plan, accumulate=accumulate or plan.accumulate)
    return replace(overlap_within(plan, plan.stages.device.peak_within(budget)), budget=budget)


def overlap_within(plan: ckptsolve.Plan, limit: int) -> Overlap:
    """`plan_overlap`, for a limit on the peak."""
    placer = _BucketPlacer(plan, limit)
    for uses in (placer.reductions, placer.gathers):
        for group in placer.alike(uses):
            placer.place(group)
    return placer.timed()


def restore_overlap(plan: ckptsolve.Plan, buckets: Sequence[Bucket]) -> Overlap:
    """What given buckets cost on a schedule."""
    placer = _BucketPlacer(plan, UNLIMITED)
    by_name: dict[tuple[bool, str], list[_Use]] = {}
    for use in (*placer.gathers, *placer.reductions):
        by_name.setdefault((use.backward, use.node.name), []).append(use)
    for bucket in buckets:
        first, last = (0, bucket.start) if bucket.backward else (bucket.finish, len(plan.steps))
        members = []
        for name in dict.fromkeys(bucket.nodes):
            waiting = (
                u for u in by_name.get((bucket.backward, name), ()) if u not in placer.placed
            )
            if found := next((u for u in waiting if first <= u.position <= last), None):
                members.append(found)
        if members:
            placer.commit(placer.merge(members), bucket.start, bucket.finish)
    return placer.timed()


def merged_messages(each: Sequence[tuple[Message, ...]]) -> tuple[Message, ...]:
    """The collectives of redistributions that share a bucket."""
    if len(each) == 1:
        return each[0]
    hops = zip(*each, strict=True)
    return tuple(Message(h[0].collective, sum(m.nbytes for m in h), h[0].axis) for h in hops)


def unhidden_seconds(plan: ckptsolve.Plan) -> float:
    """A lower bound on the waits of every schedule of a plan's stages.

    The first stage's gathers have nothing before them, and its reductions nothing after.
    """
    graph = plan.stages.graph
    frame, cluster = example_frame(graph), cluster_of(graph)
    sent = (
        message
        for backward, nodes in ((False, plan.steps[0].ran), (True, plan.steps[-1].differentiated))
        for node in nodes
        if "weight" in node_meta(node)
        for message in messages_of(node, backward)
    )
    # Without latencies, which merging saves.
    least = (cluster.least_seconds(kind, nbytes, frame.mesh, axis) for kind, nbytes, axis in sent)
    return cluster.overlap * sum(least)


@dataclass(eq=False, slots=True)
class _Use:
    """One gather of a weight, or one reduction of its gradient, in the step at `position`."""

    position: int
    node: fx.Node
    backward: bool
    convert: Convert
    redistributor: Redistributor
    nbytes: int
    messages: tuple[Message, ...]

    @classmethod
    def of(cls, position: int, node: fx.Node, backward: bool) -> _Use:
        convert = cast(Convert, node.target)
        redistributor = convert.backward if backward else convert.forward
        nbytes, messages = spec_of(node).nbytes, redistributor.redistribution.messages
        return cls(position, node, backward, convert, redistributor, nbytes, messages)


class _Merged(NamedTuple):
    """Uses that share a bucket, with its collectives and the bytes of its buffers."""

    members: list[_Use]
    messages: tuple[Message, ...]
    buffer_bytes: int

    @property
    def backward(self) -> bool:
        return self.members[0].backward

    @property
    def position(self) -> int:
        """The step that needs the gathers first, or that completes the gradients."""
        return self.members[-1 if self.backward else 0].position


# Bytes from one place in a `_BucketPlacer`'s room up to another.
_Extent = tuple[int, int, int]


def _summed(terms: Iterable[_Extent]) -> list[_Extent]:
    """The sum of overlapping spans, where it is positive."""
    changes: dict[int, int] = {}
    for first, stop, nbytes in terms:
        if first < stop:
            changes[first] = changes.get(first, 0) + nbytes
            changes[stop] = changes.get(stop, 0) - nbytes
    spans, level, first = [], 0, 0
    for stop in sorted(changes):
        if level > 0:
            spans.append((first, stop, level))
        first, level = stop, level + changes[stop]
    return spans


class _BucketPlacer:
    """`room[2 * p + 1]` is what is free during step `p`, and the even entries lie between steps."""

    def __init__(self, plan: ckptsolve.Plan, limit: int) -> None:
        self.plan, self.limit = plan, limit
        graph, steps = plan.stages.graph, plan.steps
        self.frame, self.cluster = example_frame(graph), cluster_of(graph)
        used = [n for step in steps for n in (step.peak_bytes, step.resident_bytes)]
        self.room = [limit - n for n in (plan.resting.before_step(plan.accumulate), *used)]
        self.times = [*(step.start for step in steps), steps[-1].end]
        self.turn = plan.turn
        self.backwards = [i for i, step in enumerate(steps) if step.action is Action.BACKWARD]
        self.gathers = self._uses([step.ran for step in steps], backward=False)
        self.reductions = self._uses([step.differentiated for step in steps], backward=True)
        self.placed: set[_Use] = set()
        self._sent: set[tuple[int, fx.Node, bool]] = set()
        self._bucket_messages = 0
        # For each step, the seconds of its buckets that their nodes' costs leave out.
        self._uncharged = [0.0] * len(steps)
        self.buckets: list[tuple[Bucket, float]] = []
        # Layers repeat their messages.
        self._seconds = cache(partial(link_seconds, frame=self.frame, cluster=self.cluster))
        self._charged = cache(
            partial(charged_seconds, is_weight=True, frame=self.frame, cluster=self.cluster)
        )

    def _uses(self, steps: Sequence[Sequence[fx.Node]], backward: bool) -> list[_Use]:
        return [
            _Use.of(position, node, backward)
            for position, nodes in enumerate(steps)
            for node in nodes
            if "weight" in node_meta(node) and messages_of(node, backward)
        ]

    def alike(self, uses: list[_Use]) -> Iterable[list[_Use]]:
        """Uses that may share a bucket, in order. None stays in flight past the forward call."""
        groups: dict[Any, list[_Use]] = {}
        gains = cache(self._gains_by_merging)
        for use in uses:
            alone = None if gains(use.messages) else use
            kind = use.redistributor.collectives, use.convert.dtypes
            groups.setdefault((kind, use.position < self.turn, alone), []).append(use)
        return groups.values()

    def _gains_by_merging(self, messages: tuple[Message, ...]) -> bool:
        empty = tuple(Message(m.collective, 0, m.axis) for m in messages)
        return self._packing_seconds(messages) < BUSY_SHARE * self._seconds(empty)

    def _packing_seconds(self, messages: tuple[Message, ...]) -> float:
        """Sharing a buffer costs a copy into or out of it, which an all-reduce makes anyway."""
        copied = sum(m.nbytes for m in messages if m.collective != "all_reduce")
        return 2 * copied / self.cluster.device.bandwidth

    def merge(self, members: list[_Use]) -> _Merged:
        messages = merged_messages([member.messages for member in members])
        buffers = sum(member.redistributor.redistribution.peak_bytes for member in members)
        buffers += workspace_bytes(messages, self.frame.mesh, self.cluster.device.kind)
        return _Merged(members, messages, buffers)

    def place(self, uses: list[_Use]) -> None:
        """Fill buckets with these uses in order, each while it stays small and has room."""
        total = sum(use.messages[0].nbytes for use in uses)
        fewest = FEWEST_BUCKETS if self.cluster.overlap else 1
        cap = min(BUCKET_BYTES, max(SMALLEST_BUCKET_BYTES, total // fewest))
        merged = self.merge(uses[:1])
        for use in uses[1:]:
            is_full = merged.messages[0].nbytes + use.messages[0].nbytes > cap
            if not (is_full or any(member.node is use.node for member in merged.members)):
                larger = self.merge([*merged.members, use])
                if self._fits(larger, larger.position):
                    merged = larger
                    continue
            self._close(merged)
            merged = self.merge([use])
        self._close(merged)

    def _fits(self, merged: _Merged, far: int) -> bool:
        """Whether a bucket has room to be in flight as far as the step at `far`."""
        needs = self._needs(merged, *sorted((merged.position, far)))
        return all(nbytes <= min(self.room[first:stop]) for first, stop, nbytes in needs)

    def _close(self, merged: _Merged) -> None:
        """Send a bucket as far ahead, or wait for it as late, as it needs and has room for."""
        near, times = merged.position, self.times
        wanted = max(LEEWAY * self._seconds(merged.messages), LEAST_LEEWAY * times[-1])
        options: Sequence[int]
        if merged.backward:
            options = self.backwards[bisect.bisect_right(self.backwards, near) :]
            enough = bisect.bisect_left(
                options, wanted, key=lambda p: times[p + 1] - times[near + 1]
            )
        else:
            options = range(near - 1, -1 if near < self.turn else self.turn - 1, -1)
            enough = bisect.bisect_left(options, wanted, key=lambda p: times[near] - times[p])
        options = options[: enough + 1]
        # Reaching further only ever takes more room.
        reach = len(options)
        if options and not self._fits(merged, options[-1]):
            reach = bisect.bisect(options[:-1], False, key=lambda p: not self._fits(merged, p))
        if reach:
            self.commit(merged, *sorted((near, options[reach - 1])))
        elif len(merged.members) > 1 and self._fits(merged, near):
            self.commit(merged, near, near)

    def commit(self, merged: _Merged, start: int, finish: int) -> None:
        for first, stop, nbytes in self._needs(merged, start, finish):
            self.room[first:stop] = [free - nbytes for free in self.room[first:stop]]
        self.placed.update(merged.members)
        self._sent.update((use.position, use.node, use.backward) for use in merged.members)
        self._bucket_messages += len(merged.messages)
        names = tuple(member.node.name for member in merged.members)
        bucket = Bucket(merged.backward, start, finish, names)
        self.buckets.append((bucket, seconds := self._seconds(merged.messages)))
        # Nodes are charged as if their buckets were full, but a small one has the same latency.
        charged = sum(self._charged(use.messages) for use in merged.members)
        self._uncharged[start] += max(0.0, seconds * (1 - self.cluster.overlap) - charged)
        if len(merged.members) > 1:
            packed_at = start if merged.backward else finish
            self._uncharged[packed_at] += self._packing_seconds(merged.messages)

    def _needs(self, merged: _Merged, start: int, finish: int) -> list[_Extent]:
        """The bytes that a bucket takes beyond what the schedule counts, over parts of `room`."""
        if merged.backward:
            return _summed(self._reduction_terms(merged, 2 * start + 2, 2 * finish + 2))
        members, arrival = merged.members, 2 * finish
        terms = [(2 * start, arrival + 1, merged.buffer_bytes)]
        terms += [(arrival + 1, 2 * member.position + 2, member.nbytes) for member in members]
        if len(members) == 1:
            return [term for term in terms if term[0] < term[1] and term[2]]
        # They are copied out of the buffer.
        return _summed([*terms, (arrival, arrival + 1, sum(member.nbytes for member in members))])

    def _reduction_terms(self, merged: _Merged, start: int, finish: int) -> Iterator[_Extent]:
        members, reduced, whole = merged.members, 0, 0
        for member in members:
            weight = member.node.all_input_nodes[-1]
            reduced += (stored := spec_of(weight).nbytes)
            whole += member.nbytes
            yield 2 * member.position + 1, start + 1, member.nbytes
            if not self.plan.accumulate and len(weight.users) == 1:  # The schedule counts it.
                yield 2 * member.position + 1, finish + 1, -stored
        yield start, finish + 1, merged.buffer_bytes
        # All but an all-reduce send from a packed copy, or else from the gradient itself.
        if merged.messages[0].collective != "all_reduce":
            if len(members) > 1:
                yield start, finish + 1, whole
            elif merged.buffer_bytes < whole:
                yield start + 1, finish + 1, whole
        if len(set(members[0].convert.dtypes)) > 1:  # The results are cast back.
            yield finish, finish + 1, reduced

    def _until_it_blocks(self, position: int) -> float:
        """How long a step computes before a node of it waits for a collective, if one does."""
        step, seconds = self.plan.steps[position], 0.0
        for backward, nodes in ((False, step.ran), (True, step.differentiated)):
            for node in nodes:
                if messages_of(node, backward) and (position, node, backward) not in self._sent:
                    return seconds
                cost = cost_of(node)
                seconds += cost.backward_seconds if backward else cost.forward_seconds
        return math.inf

    def _host_seconds(self) -> float:
        """The schedule's, with the weights' collectives, which it can't know the number of."""
        alone = (use for use in (*self.gathers, *self.reductions) if use not in self.placed)
        count = sum(len(use.messages) for use in alone) + self._bucket_messages
        launch = self.cluster.device.dispatch_seconds
        return self.plan.host_seconds + count * COLLECTIVE_LAUNCHES * launch

    def timed(self) -> Overlap:
        """Play the step with one link, which serves collectives in the order in which they start.

        That holds across axes, whose communicators take turns. So a collective that blocks in its
        node also waits for the buckets that are in flight.
        """
        cluster, steps = self.cluster, self.plan.steps
        blocking = list(self._uncharged)
        for use in (*self.gathers, *self.reductions):
            if use not in self.placed:
                charged = self._charged(use.messages)
                blocking[use.position] += self._seconds(use.messages) - charged
        self.buckets.sort(key=lambda entry: (entry[0].start, entry[0].backward, entry[0].finish))
        events: list[list[tuple[bool, int]]] = [[] for _ in self.times]
        for index, (bucket, _) in enumerate(self.buckets):
            # A gather comes before its step, and a reduction after.
            shift = 1 if bucket.backward else 0
            events[bucket.start + shift].append((False, index))
            events[bucket.finish + shift].append((True, index))
        delay = link_free = 0.0
        starts: list[float] = []
        flights: dict[int, tuple[float, float]] = {}
        for position, time in enumerate(self.times):
            for is_wait, index in sorted(events[position]):
                if is_wait:
                    delay = max(delay, flights[index][1] - time)
                else:
                    begin = max(link_free, time + delay)
                    link_free = begin + self.buckets[index][1] * cluster.overlap
                    flights[index] = begin, link_free
            starts.append(time + delay)
            if position == len(steps):
                break
            if link_free > time + delay:
                delay = max(delay, link_free - time - self._until_it_blocks(position))
            delay += blocking[position]
        used = self.limit - np.array(self.room, np.int64)
        return Overlap(
            max(self.plan.peak_bytes, int(used.max())),
            max(self.plan.device_seconds + delay, self._host_seconds()),
            tuple(bucket for bucket, _ in self.buckets),
            tuple(starts),
            tuple(np.maximum(used[1::2], used[2::2]).tolist()),
            tuple((flights[i][0], flights[i][0] + s) for i, (_, s) in enumerate(self.buckets)),
            accumulate=self.plan.accumulate,
        )
