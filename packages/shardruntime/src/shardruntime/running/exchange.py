"""Runs one call's buckets between the steps of its schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast
from weakref import WeakSet

import torch
from torch import Tensor, fx

from ckptsolve.running import Take
from fxmeta.graph import node_meta
from shardruntime.running.deferring import Deferral
from shardruntime.running.ops import Convert, redistribute_gradients, redistribute_values
from shardruntime.running.redistributing import PendingRedistribution, abandon, finish
from shardsolve.spmd import Frame

START, HOP, FINISH = range(3)


class Bucket(NamedTuple):
    """Conversions of weights that travel together.

    Attributes:
        backward: Whether it reduces gradients, as opposed to gathering values.
        start: The step before which a gather starts, or after which a reduction does.
        finish: Likewise, where it is waited for.
        nodes: The names of the conversions.
    """

    backward: bool
    start: int
    finish: int
    nodes: tuple[str, ...]


class BucketSchedule:
    """What happens around each step, worked out once for all calls."""

    def __init__(self, graph: fx.GraphModule, buckets: Sequence[Bucket]) -> None:
        nodes = {node.name: node for node in graph.graph.nodes if "weight" in node_meta(node)}
        self.converts: dict[str, Convert] = {name: node.target for name, node in nodes.items()}
        self.weight_of: dict[str, str] = {
            name: node_meta(node)["weight"] for name, node in nodes.items()
        }
        self.buckets = buckets
        self.delayed = {name for bucket in buckets if bucket.backward for name in bucket.nodes}
        # Conversions that only hand a weight on, and its gradient to a bucket. They needn't run.
        self.skipped = {
            node: _unchanged
            for name, node in nodes.items()
            if name in self.delayed and _only_hands_on(node)
        }
        self.skipped_names = {node.name for node in self.skipped}
        self.events: dict[tuple[bool, int], list[tuple[int, int]]] = {}
        # Redistributions that a failed or unfinished call left in flight.
        self.abandoned: list[PendingRedistribution] = []
        for index, (backward, start, end, names) in enumerate(buckets):
            convert = self.converts[names[0]]
            hops = len((convert.backward if backward else convert.forward).collectives)
            moments = [(START, start), (FINISH, end)]
            moments += [(HOP, start + (end - start) * hop // hops) for hop in range(1, hops)]
            for event, position in moments:
                self.events.setdefault((backward, position), []).append((event, index))
        for events in self.events.values():
            # A bucket that ends here frees its memory before others take theirs.
            events.sort(key=lambda e: (buckets[e[1]].start, buckets[e[1]].finish, e[1], e[0]))


def _only_hands_on(node: fx.Node) -> bool:
    convert = cast(Convert, node.target)
    is_only_reader = len(node.all_input_nodes[-1].users) == 1
    return is_only_reader and not convert.forward.steps and len(set(convert.dtypes)) == 1


def _unchanged(frame: Frame, weight: Tensor) -> Tensor:
    return weight


class Exchange:
    """The executor's hooks for one call, and the mailbox that its conversions use.

    Attributes:
        buffers: The storages of the gradients that buckets have reduced, each in a part of its own.
    """

    def __init__(
        self,
        bucket_schedule: BucketSchedule,
        weights: Mapping[str, Tensor],
        frame: Frame,
        deferral: Deferral | None = None,
    ) -> None:
        self.deferral = deferral
        self.waiting = deferral.waiting if deferral else ()
        self.unreduced: dict[str, Tensor] = {}
        self.bucket_schedule, self.weights, self.frame = bucket_schedule, weights, frame
        self.values: dict[str, list[Tensor]] = {}
        self.gradients: dict[str, Tensor] = {}
        self.buffers: WeakSet[torch.UntypedStorage] = WeakSet()
        self.in_flight: dict[int, tuple[Sequence[str], PendingRedistribution]] = {}
        while bucket_schedule.abandoned:
            abandon(bucket_schedule.abandoned.pop())

    def take_value(self, node: str) -> Tensor | None:
        """A weight that was gathered ahead for this node."""
        return ready.pop() if (ready := self.values.get(node)) else None

    def keep_gradient(self, node: str, gradient: Tensor) -> bool:
        """Whether a bucket takes over this node's gradient, or its reduction waits."""
        if (weight := self.bucket_schedule.weight_of.get(node)) in self.waiting:
            self.unreduced[str(weight)] = gradient
            return True
        if node in self.bucket_schedule.delayed:
            self.gradients[node] = gradient
        return node in self.bucket_schedule.delayed

    def with_earlier(self, node: str, gradient: Tensor) -> Tensor:
        """This node's gradient, with any earlier ones that wait to be reduced."""
        weight = self.bucket_schedule.weight_of.get(node)
        return (
            self.deferral.with_earlier(weight, gradient) if self.deferral and weight else gradient
        )

    def before(self, position: int) -> None:
        """Start gathers, and finish those that this step reads."""
        for node, value in self._run(False, position):
            self.values.setdefault(node, []).append(value)

    def after(self, position: int, take: Take) -> dict[str, Tensor]:
        """Start reductions, and give the gradients of those that are due."""
        schedule = self.bucket_schedule
        for event, index in schedule.events.get((True, position), ()):
            for node in schedule.buckets[index].nodes if event == START else ():
                if node not in schedule.skipped_names or schedule.weight_of[node] in self.waiting:
                    continue
                if (found := take(schedule.weight_of[node])) is not None:
                    self.gradients[node] = self.with_earlier(node, found)
                del found
        reduced, self.unreduced = self.unreduced, {}
        for node, gradient in self._run(True, position):
            name = self.bucket_schedule.weight_of[node]
            self.buffers.add(gradient.untyped_storage())
            reduced[name] = reduced[name] + gradient if name in reduced else gradient
        return reduced

    def abort(self) -> None:
        """Buffers must outlive their collectives, so leave those for the next call to wait for."""
        self.bucket_schedule.abandoned += [pending for _, pending in self.in_flight.values()]
        for table in (self.values, self.gradients, self.unreduced, self.in_flight):
            table.clear()

    def __del__(self) -> None:
        self.abort()

    def _run(self, backward: bool, position: int) -> list[tuple[str, Tensor]]:
        events = self.bucket_schedule.events.get((backward, position))
        return self._handle(events) if events else []

    @torch.no_grad()
    def _handle(self, events: list[tuple[int, int]]) -> list[tuple[str, Tensor]]:
        arrived: list[tuple[str, Tensor]] = []
        for event, index in events:
            if event == START:
                self._start(index)
            if index not in self.in_flight:
                continue
            names, pending = self.in_flight[index]
            if event == FINISH:
                del self.in_flight[index]
                arrived += zip(names, finish(pending), strict=True)
            else:
                next(pending)
        return arrived

    def _start(self, index: int) -> None:
        bucket_schedule = self.bucket_schedule
        backward, _, _, names = bucket_schedule.buckets[index]
        if backward:
            # A weight has no gradient if the caller didn't use the outputs that it feeds.
            names = tuple(name for name in names if name in self.gradients)
            tensors = [self.gradients.pop(name) for name in names]
        else:
            tensors = [self.weights[bucket_schedule.weight_of[name]] for name in names]
        if names:
            start = redistribute_gradients if backward else redistribute_values
            converts = [bucket_schedule.converts[name] for name in names]
            self.in_flight[index] = names, start(converts, tensors, self.frame)
