"""The overlap pass: merges the weights' collectives, and moves them beside the computation.

It runs after scheduling, and uses only memory that the schedule leaves free in each step. Gathers
start some steps before their first reader. Reductions start after the backward that completes
them and are waited for some steps later. What finds no room stays in its node, and blocks there.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import fx

import ckptsolve
from ckptsolve import Action
from shardruntime.passes.comm_apply import example_frame
from shardruntime.passes.comm_metainfo import charged_seconds
from shardruntime.running import Bucket, workspace_bytes
from shardsolve.search import BUCKET_BYTES, link_seconds
from shardsolve.spmd import Message

# A collective gets this many times its own duration to finish in, as others share its link; and
# at least this share of the step, so that a rank that lags for a moment holds up no other.
LEEWAY, LEAST_LEEWAY = 2.0, 0.06
# A message that is sent ahead costs only this share of its latency: the rest is waiting.
BUSY_SHARE = 0.2
# Even a small model gets several buckets, as the last one has nothing to hide behind.
FEWEST_BUCKETS, SMALLEST_BUCKET_BYTES = 4, 2**20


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
    """

    peak_bytes: int
    seconds: float
    buckets: tuple[Bucket, ...] = field(repr=False)
    starts: tuple[float, ...] = field(repr=False)
    peaks: tuple[int, ...] = field(repr=False)
    flights: tuple[tuple[float, float], ...] = field(repr=False)


def plan_overlap(plan: ckptsolve.Plan, *, budget: int, accumulate: bool = False) -> Overlap:
    """Bucket, prefetch and delay the weights' collectives as far as a budget allows.

    Args:
        plan: The schedule of a per-rank graph.
        budget: Bytes for everything on the device.
        accumulate: As given to `ckptsolve.solve`.
    """
    placer = _Placer(plan, plan.stages.device.peak_within(budget), accumulate)
    for backward in (True, False):
        for uses in placer.alike(backward):
            placer.place(uses, backward)
    return placer.timed()


def restore_overlap(plan: ckptsolve.Plan, buckets: Sequence[Bucket], accumulate: bool) -> Overlap:
    """What given buckets cost on a schedule."""
    placer = _Placer(plan, 2**62, accumulate)
    for bucket in buckets:
        uses = placer.uses[bucket.backward]
        first, last = (0, bucket.start) if bucket.backward else (bucket.finish, len(plan.steps))
        found: dict[str, _Use] = {}
        for name in bucket.nodes:
            waiting = (use for use in uses.get(name, ()) if use not in placer.placed)
            if use := next((use for use in waiting if first <= use.position <= last), None):
                found[name] = use
        if found:
            placer.commit(list(found.values()), bucket)
    return placer.timed()


class _Use(NamedTuple):
    position: int
    node: fx.Node


class _Placer:
    """`room[2 * p + 1]` is what is free during step `p`, and the even entries lie between steps."""

    def __init__(self, plan: ckptsolve.Plan, limit: int, accumulate: bool) -> None:
        self.plan, self.limit, self.accumulate = plan, limit, accumulate
        graph, steps = plan.stages.graph, plan.steps
        self.frame, self.cluster = example_frame(graph), graph.meta["cluster"]
        used = [n for step in steps for n in (step.peak_bytes, step.resident_bytes)]
        before = plan.resting.nbytes + accumulate * plan.resting.gradient_bytes
        self.room = limit - np.array([before, *used], np.int64)
        self.times = [*(step.start for step in steps), steps[-1].end]
        self.turn = plan.turn
        self.backwards = [i for i, step in enumerate(steps) if step.action is Action.BACKWARD]
        self.uses: list[dict[str, list[_Use]]] = [{}, {}]
        for position, step in enumerate(steps):
            for backward, nodes in enumerate((step.ran, step.differentiated)):
                for node in nodes:
                    if "weight" in node.meta and node.meta.get("messages", ((), ()))[backward]:
                        self.uses[backward].setdefault(node.name, []).append(_Use(position, node))
        self.placed: set[_Use] = set()
        self.buckets: list[tuple[Bucket, float]] = []

    def alike(self, backward: bool) -> Iterator[list[_Use]]:
        """Uses that may share a bucket, in order. None stays in flight past the forward call."""
        groups: dict[Any, list[_Use]] = {}
        uses = itertools.chain(*self.uses[backward].values())
        for use in sorted(uses, key=lambda use: use.position):
            convert: Any = use.node.target
            redistributor = convert.backward if backward else convert.forward
            alone = not self._gains_by_merging(redistributor.redistribution.messages)
            key = redistributor.collectives, convert.dtypes, use.position < self.turn, alone and use
            groups.setdefault(key, []).append(use)
        return iter(groups.values())

    def _gains_by_merging(self, messages: tuple[Message, ...]) -> bool:
        """Merging saves the latency, and costs a copy, which an all-reduce makes anyway."""
        empty = tuple(message._replace(nbytes=0) for message in messages)
        copied = sum(m.nbytes for m in messages if m.collective != "all_reduce")
        copying = 2 * copied / self.cluster.device.bandwidth
        return bool(copying < BUSY_SHARE * link_seconds(empty, self.frame, self.cluster))

    def place(self, uses: list[_Use], backward: bool) -> None:
        members: list[_Use] = []
        total = sum(_redistribution(use, backward).messages[0].nbytes for use in uses)
        cap = min(BUCKET_BYTES, max(SMALLEST_BUCKET_BYTES, total // FEWEST_BUCKETS))
        for use in uses:
            larger = [*members, use]
            nbytes = sum(_redistribution(member, backward).messages[0].nbytes for member in larger)
            repeats = any(member.node is use.node for member in members)
            if members and (nbytes > cap or repeats or not self._fits(larger, backward)):
                self._close(members, backward)
                larger = [use]
            members = larger
        self._close(members, backward)

    def _bucket(self, members: list[_Use], backward: bool, far: int | None = None) -> Bucket:
        """The bucket that overlaps as far as position `far`, or not at all."""
        near = members[-1 if backward else 0].position
        start, finish = sorted((near, near if far is None else far))
        return Bucket(backward, start, finish, tuple(member.node.name for member in members))

    def _fits(self, members: list[_Use], backward: bool, far: int | None = None) -> bool:
        needs = self._needs(members, self._bucket(members, backward, far))
        return bool(((needs <= self.room) | (needs == 0)).all())

    def _close(self, members: list[_Use], backward: bool) -> None:
        near = members[-1 if backward else 0].position
        wanted = max(LEEWAY * self._seconds(members, backward), LEAST_LEEWAY * self.times[-1])
        if backward:
            later = self.backwards[bisect.bisect_right(self.backwards, near) :]
            enough = sum(self.times[p + 1] - self.times[near + 1] < wanted for p in later)
            options = later[: enough + 1]
        else:
            earlier = range(near - 1, -1 if near < self.turn else self.turn - 1, -1)
            enough = sum(self.times[near] - self.times[p] < wanted for p in earlier)
            options = list(earlier[: enough + 1])
        # Reaching further only ever takes more room.
        reach = bisect.bisect(options, False, key=lambda p: not self._fits(members, backward, p))
        if reach:
            self.commit(members, self._bucket(members, backward, options[reach - 1]))
        elif len(members) > 1 and self._fits(members, backward):
            self.commit(members, self._bucket(members, backward))

    def commit(self, members: list[_Use], bucket: Bucket) -> None:
        self.room -= self._needs(members, bucket)
        self.placed.update(members)
        self.buckets.append((bucket, self._seconds(members, bucket.backward)))

    def _merged(self, members: list[_Use], backward: bool) -> tuple[Message, ...]:
        hops = zip(*(_redistribution(member, backward).messages for member in members), strict=True)
        return tuple(hop[0]._replace(nbytes=sum(m.nbytes for m in hop)) for hop in hops)

    def _seconds(self, members: list[_Use], backward: bool) -> float:
        return link_seconds(self._merged(members, backward), self.frame, self.cluster)

    def _needs(self, members: list[_Use], bucket: Bucket) -> Any:
        """The bytes that a bucket takes beyond what the schedule counts, in the form of `room`."""
        needs, is_merged = np.zeros_like(self.room), len(members) > 1
        messages = self._merged(members, bucket.backward)
        buffers = sum(_redistribution(member, bucket.backward).peak_bytes for member in members)
        buffers += workspace_bytes(messages, self.frame.mesh, self.cluster.device.kind)
        sizes = [member.node.meta["spec"].nbytes for member in members]
        if not bucket.backward:
            start, finish = 2 * bucket.start, 2 * bucket.finish
            needs[start:finish] = buffers
            needs[finish] = buffers + sum(sizes) * is_merged
            for member, nbytes in zip(members, sizes, strict=True):
                needs[finish + 1 : 2 * member.position + 2] += nbytes
            return needs
        start, finish = 2 * bucket.start + 2, 2 * bucket.finish + 2
        reduced = 0
        for member, nbytes in zip(members, sizes, strict=True):
            weight = member.node.all_input_nodes[-1]
            reduced += weight.meta["spec"].nbytes
            needs[2 * member.position + 1 : start + 1] += nbytes
            if not self.accumulate and len(weight.users) == 1:  # The schedule counts the result.
                needs[2 * member.position + 1 : finish + 1] -= weight.meta["spec"].nbytes
        holds_input = messages[0].collective != "all_reduce" and (is_merged or buffers < sum(sizes))
        needs[start + (not is_merged) : finish + 1] += sum(sizes) * holds_input
        needs[start : finish + 1] += buffers
        convert: Any = members[0].node.target
        needs[finish] += reduced * (len(set(convert.dtypes)) > 1)
        return np.maximum(needs, 0)

    def timed(self) -> Overlap:
        """Play the step with one link, which serves buckets in the order in which they start."""
        cluster, steps = self.cluster, self.plan.steps
        blocking = [0.0] * len(steps)
        for backward, table in enumerate(self.uses):
            for use in itertools.chain(*table.values()):
                if use not in self.placed:
                    sent = use.node.meta["messages"][backward]
                    blocking[use.position] += link_seconds(sent, self.frame, cluster)
                    blocking[use.position] -= charged_seconds(sent, True, self.frame, cluster)
        self.buckets.sort(key=lambda entry: (entry[0].start, entry[0].backward, entry[0].finish))
        events: list[list[tuple[bool, int]]] = [[] for _ in self.times]
        for index, (bucket, _) in enumerate(self.buckets):
            events[bucket.start + bucket.backward].append((False, index))
            events[bucket.finish + bucket.backward].append((True, index))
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
            delay += blocking[position] if position < len(steps) else 0.0
        used = self.limit - self.room
        return Overlap(
            max(self.plan.peak_bytes, int(used.max())),
            self.plan.seconds + delay,
            tuple(bucket for bucket, _ in self.buckets),
            tuple(starts),
            tuple(np.maximum(used[1::2], used[2::2]).tolist()),
            tuple((flights[i][0], flights[i][0] + s) for i, (_, s) in enumerate(self.buckets)),
        )


def _redistribution(use: _Use, backward: bool) -> Any:
    convert: Any = use.node.target
    return (convert.backward if backward else convert.forward).redistribution
