"""The order in which a pipeline's stages compute and send: one forward, then one backward (1F1B).

A stage first runs one forward for each stage after it, and then alternates. So stage `s` of `n`
has at most `n - s` micro-batches in flight.

Stages talk only to their neighbours, in `Handover`s. One has at most one message each way, posted
together, and the neighbour's next handover with this stage is its mirror image. So the order holds
even if a send waits for its receive, as on NCCL, and nothing is buffered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Turn(NamedTuple):
    """A stage computes one micro-batch's forward or backward."""

    micro_batch: int
    backward: bool


class Handover(NamedTuple):
    """A stage and its neighbour `peer` pass one micro-batch's values and another's gradients."""

    peer: int
    values: int | None
    gradients: int | None


class Span(NamedTuple):
    """When a stage takes a turn."""

    stage: int
    turn: Turn
    start: float
    end: float


def stage_order(stage: int, stages: int, count: int, trains: bool = True) -> list[Turn | Handover]:
    """What a stage does for `count` micro-batches. Unless it `trains`, they only run forward."""
    ahead = min(count, stages - 1 - stage) if trains else count
    earlier, later = stage - 1, stage + 1
    order: list[Turn | Handover] = []
    for index in range(ahead):
        order += Handover(earlier, index, None), Turn(index, False), Handover(later, index, None)
    if ahead < count:
        order.append(Handover(earlier, ahead, None))
    for index in range(count if trains else 0):
        new = index + ahead if index + ahead < count else None
        following = None if new is None or new + 1 == count else new + 1
        order += [] if new is None else [Turn(new, False)]
        order += Handover(later, new, index), Turn(index, True), Handover(earlier, following, index)
    return [step for step in order if isinstance(step, Turn) or 0 <= step.peer < stages]


def most_in_flight(stage: int, stages: int, count: int) -> int:
    """The micro-batches whose forward a stage may have run without their backward."""
    return min(count, stages - stage)


def play(
    orders: Sequence[Sequence[Turn | Handover]],
    seconds: Sequence[tuple[float, float]],
    sending: Sequence[float],
) -> tuple[float, list[Span]]:
    """Simulate stages whose every send waits for its receive, and give the time and the turns.

    Args:
        orders: What each stage does.
        seconds: Each stage's time for a forward, and for a backward.
        sending: The time of a handover between each stage and the next.

    Raises:
        RuntimeError: If the stages would wait for each other forever.
    """
    places, clocks, spans = [0] * len(orders), [0.0] * len(orders), []
    pending = list(range(len(orders)))
    while pending:
        order = orders[stage := pending.pop()]
        while places[stage] < len(order):
            step = order[places[stage]]
            if isinstance(step, Turn):
                end = clocks[stage] + seconds[stage][step.backward]
                spans.append(Span(stage, step, clocks[stage], end))
            else:
                peer = step.peer
                if list(orders[peer][places[peer] : places[peer] + 1]) != [(stage, *step[1:])]:
                    break
                end = max(clocks[stage], clocks[peer]) + sending[min(stage, peer)]
                clocks[peer], places[peer] = end, places[peer] + 1
                pending.append(peer)
            clocks[stage], places[stage] = end, places[stage] + 1
    if stuck := [stage for stage, order in enumerate(orders) if places[stage] < len(order)]:
        raise RuntimeError(f"the stages {stuck} wait for each other")
    return max(clocks), spans
