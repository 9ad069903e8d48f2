"""Runs one call's buckets between the steps of its schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from shardruntime.buckets import Bucket
from shardruntime.moves import Journey, abandon, finish
from shardruntime.ops import Convert, carry_gradients, carry_values
from shardsolve.frames import Frame

START, HOP, FINISH = range(3)


class Timetable:
    """What happens around each step, worked out once for all calls."""

    def __init__(self, graph: fx.GraphModule, buckets: Sequence[Bucket]) -> None:
        nodes = {node.name: node for node in graph.graph.nodes if "weight" in node.meta}
        self.converts: dict[str, Convert] = {name: node.target for name, node in nodes.items()}
        self.weight_of: dict[str, str] = {name: node.meta["weight"] for name, node in nodes.items()}
        self.buckets = buckets
        self.delayed = {name for bucket in buckets if bucket.backward for name in bucket.nodes}
        self.events: dict[tuple[bool, int], list[tuple[int, int]]] = {}
        # Journeys that a failed or unfinished call left in flight.
        self.abandoned: list[Journey] = []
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


class Exchange:
    """The executor's hooks for one call, and the mailbox that its conversions use."""

    def __init__(self, timetable: Timetable, weights: Mapping[str, Tensor], frame: Frame) -> None:
        self.timetable, self.weights, self.frame = timetable, weights, frame
        self.values: dict[str, list[Tensor]] = {}
        self.gradients: dict[str, Tensor] = {}
        self.flying: dict[int, tuple[Sequence[str], Journey]] = {}
        while timetable.abandoned:
            abandon(timetable.abandoned.pop())

    def take_value(self, node: str) -> Tensor | None:
        """A weight that was gathered ahead for this node."""
        return ready.pop() if (ready := self.values.get(node)) else None

    def keep_gradient(self, node: str, gradient: Tensor) -> bool:
        """Whether a bucket takes over this node's gradient."""
        if node in self.timetable.delayed:
            self.gradients[node] = gradient
        return node in self.timetable.delayed

    def before(self, position: int) -> None:
        """Start gathers, and finish those that this step reads."""
        for node, value in self._run(False, position):
            self.values.setdefault(node, []).append(value)

    def after(self, position: int) -> dict[str, Tensor]:
        """Start reductions, and give the gradients of those that are due."""
        reduced: dict[str, Tensor] = {}
        for node, gradient in self._run(True, position):
            name = self.timetable.weight_of[node]
            reduced[name] = reduced[name] + gradient if name in reduced else gradient
        return reduced

    def abort(self) -> None:
        """Buffers must outlive their collectives, so leave those for the next call to wait for."""
        self.timetable.abandoned += [journey for _, journey in self.flying.values()]
        for table in (self.values, self.gradients, self.flying):
            table.clear()

    def __del__(self) -> None:
        self.abort()

    @torch.no_grad()
    def _run(self, backward: bool, position: int) -> list[tuple[str, Tensor]]:
        arrived: list[tuple[str, Tensor]] = []
        for event, index in self.timetable.events.get((backward, position), ()):
            if event == START:
                self._start(index)
            if index not in self.flying:
                continue
            names, journey = self.flying[index]
            if event == FINISH:
                del self.flying[index]
                arrived += zip(names, finish(journey), strict=True)
            else:
                next(journey)
        return arrived

    def _start(self, index: int) -> None:
        timetable = self.timetable
        backward, _, _, names = timetable.buckets[index]
        if backward:
            # A weight has no gradient if the caller didn't use the outputs that it feeds.
            names = tuple(name for name in names if name in self.gradients)
            tensors = [self.gradients.pop(name) for name in names]
        else:
            tensors = [self.weights[timetable.weight_of[name]] for name in names]
        if names:
            carry = carry_gradients if backward else carry_values
            converts = [timetable.converts[name] for name in names]
            self.flying[index] = names, carry(converts, tensors, self.frame)
