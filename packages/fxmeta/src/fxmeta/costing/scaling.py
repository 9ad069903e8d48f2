"""Measures an op without taking more memory than there is room for.

A run on fake tensors gives an op's tensors, but not its kernel's workspace. So unless there is
plenty of room, the call is halved until there is, which makes a ladder. Measuring starts at the
bottom, and climbs for as long as the workspace seen so far says that the next size fits.

A measurement holds what a step holds for the op, and a copy of its weights. So nearly every op of
a plan that fits is measured at its real size. For the rest the workspace is extrapolated, upwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fxmeta.costing.op_calls import OpCall
from fxmeta.costing.probing import probing_bytes
from fxmeta.graph import Cost

# Workspace is taken to be a constant, and a part that grows with one of these powers of the size.
POWERS = tuple(1 + step / 8 for step in range(17))
# Workspace below this share of an op's tensors is too little to show how it grows.
NOISE_SHARE = 0.01
MARGIN = 1.125
BYTES = ("forward_peak", "no_grad_peak", "backward_peak", "saved_bytes", "retained_bytes")
KEPT = ("saved_inputs", "saved_outputs", "retained_inputs", "retained_outputs")


class Rung(NamedTuple):
    """A call at one size, with its cost on fake tensors."""

    call: OpCall
    estimate: Cost

    @property
    def nbytes(self) -> int:
        """What measuring it takes if it has no workspace."""
        return probing_bytes(self.call, self.estimate)


def cost_within(
    ladder: list[Rung], room: int, measure: Callable[[OpCall], Cost | None]
) -> Cost | None:
    """The cost of the first rung, each of which is about twice the next; `None` if none runs."""
    climb = _Climb(ladder)

    def fits(index: int, workspace: Callable[[int, str], float]) -> bool:
        return probing_bytes(ladder[index].call, climb.cost(index, workspace)) <= room

    bottom = index = len(ladder) - 1
    while ladder[index].nbytes <= room:
        # If it fails, go on: a kernel may have a least size, or take only the example's.
        if cost := measure(ladder[index].call):
            if index == 0:
                return cost
            climb.seen[index] = cost
        if index == 0:
            break
        leaps = [i for i in range(index) if climb.seen and fits(i, climb.squared)]
        # One size can't tell a constant from what grows, and the bottom has room to spare.
        if not leaps and index < bottom and climb.seen and not fits(index - 1, climb.likely):
            break
        highest = min(leaps, default=index - 1)
        # A leap that can't reach the top stops one short: growth shows best between large rungs.
        index = min(highest + 1, index - 1) if highest else 0
    return climb.cost(0, climb.cautious) if climb.seen else None


class _Climb:
    """The real costs of some rungs, and what they say of higher ones' workspace."""

    def __init__(self, ladder: list[Rung]) -> None:
        self.ladder = ladder
        self.seen: dict[int, Cost] = {}

    def cost(self, index: int, workspace: Callable[[int, str], float]) -> Cost:
        """A rung's estimate, with a workspace added and its times corrected."""
        top, estimate = min(self.seen), self.ladder[index].estimate
        real, changes = self.seen[top], {}
        for name in BYTES:
            changes[name] = getattr(estimate, name) + math.ceil(workspace(index, name))
        for name in KEPT:
            changes[name] = tuple(sorted({*getattr(estimate, name), *getattr(real, name)}))
        for name in ("forward_seconds", "backward_seconds"):
            if described := getattr(self.ladder[top].estimate, name):
                changes[name] = getattr(real, name) * getattr(estimate, name) / described
        return replace(estimate, **changes)

    def squared(self, index: int, name: str) -> float:
        """If all of it grew with the square of the size."""
        size, found = self._points(name)[-1]
        return found * (self._size(index) / size) ** 2

    def likely(self, index: int, name: str) -> float:
        """On the flattest curve that is as steep as the last three points."""
        points = self._points(name)
        (x0, y0), (x1, y1), (x2, y2) = [points[0], *points][-3:]
        noise = NOISE_SHARE * self.ladder[min(self.seen)].nbytes
        before, after = max(y1 - y0, 0) + noise, max(y2 - y1, 0)
        steep = (p for p in POWERS if before * (x2**p - x1**p) >= after * (x1**p - x0**p))
        power = next(steep, POWERS[-1])
        return float(
            y2 + after * (self._size(index) ** power - x2**power) / (x2**power - x1**power)
        )

    def cautious(self, index: int, name: str) -> float:
        """For a plan to rest on. Workspace can grow in steps, so it at least doubles."""
        return MARGIN * max(self.likely(index, name), 2 * self._points(name)[-1][1])

    def _points(self, name: str) -> list[tuple[float, int]]:
        """Sizes, and the bytes that real runs took beyond their estimates."""
        return [(0.0, 0)] + [
            (self._size(i), max(0, getattr(real, name) - getattr(self.ladder[i].estimate, name)))
            for i, real in self.seen.items()
        ]

    def _size(self, index: int) -> float:
        """A rung's size over the bottom's, by the input that grows most at each step."""
        size = 1.0
        for large, small in zip(self.ladder[index:], self.ladder[index + 1 :], strict=False):
            pairs = zip(large.call.inputs, small.call.inputs, strict=True)
            size *= max(one.numel / two.numel for one, two in pairs if two.numel)
        return size
