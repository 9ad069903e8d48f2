"""Pofo's search over first sweeps. `pofo_solver.py` explains the method."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptsolve.chains.arrays import Bytes, ChainArrays, Seconds, compiled
from ckptsolve.chains.budget import least_with_link
from ckptsolve.chains.rotor_table import RotorTable, look_up

Labels = NDArray[np.void]

# A label is a plan for the stages before some position. Pairs are (forward, backward in reverse).
_LABEL = np.dtype(
    [
        ("clock", np.float64, (2,)),
        ("link_free", np.float64, (2,)),  # when the link finishes the latest offloaded input
        ("staying", np.int64),  # bytes of earlier blocks' inputs that are never offloaded
        ("moved", np.int64),
        ("sent", np.int64),  # the last block's input if it is offloaded, else 0
        ("room", np.int64),  # what the last block may use when it is recomputed
        ("parent", np.int32),
        ("sender", np.int32),  # the latest earlier label that sent something, or -1
    ]
)
_BACKLOG_CLASSES = 6
_MAX_LABELS = 2**21
_FORWARD, _BACKWARD = 0, 1


class SweepBlock(NamedTuple):
    """Stages `first..stop-1` of the first sweep: one record, or bare forwards if `way` is -1."""

    first: int
    stop: int
    way: int
    room: int
    offloads_input: bool


class _Limits(NamedTuple):
    memory: int
    bandwidth: float
    deadline: float  # the time to beat
    byte_price: float  # tiny: it only settles ties
    backlog_unit: float
    memory_classes: int
    kinds: int  # of input: a bare output, or one of the recordings


def best_sweeps(
    costs: ChainArrays,
    table: RotorTable,
    memory: int,
    bandwidth: float,
    deadline: float,
    classes: int,
) -> Iterator[list[SweepBlock]]:
    """Yield first sweeps that fit and may beat `deadline`, the most promising first."""
    count, kinds = len(costs.output), 1 + costs.kept.shape[1]
    others = kinds * _BACKLOG_CLASSES**2
    classes = max(1, min(classes, _MAX_LABELS // (others * (count + 1))))
    remaining = costs.quickest()[-1] - costs.quickest()
    step_seconds = remaining[0] or 1.0
    byte_price = 1e-7 * step_seconds / (int(costs.kept.max(axis=1).sum()) + 1)
    # A backlog matters on the scale of a forward or of one copy, whichever is shorter.
    unit = 0.75 * min(step_seconds / count / 3, float(costs.kept.mean()) / bandwidth)
    limits = _Limits(memory, bandwidth, deadline, byte_price, unit, classes, kinds)
    width = classes * others
    labels = np.zeros((count + 1) * width, _LABEL)
    # Lower bounds on the whole step, infinite in an empty cell. Most labels are never touched.
    scores = np.full(len(labels), np.inf)
    scores[0] = 0.0
    labels["sender"][0] = -1
    needs = least_with_link(costs, table.least)
    for position in range(count):
        cells = position * width + _undominated(scores[position * width :][:width], kinds)
        _extend_all(costs, table, limits, needs, remaining, labels, scores, cells)
    scores = scores[count * width :]
    for index in np.argsort(scores, kind="stable")[: np.isfinite(scores).sum()]:
        yield _blocks(labels, count * width + int(index), width, kinds)


@compiled
def _undominated(scores: Seconds, kinds: int) -> NDArray[np.intp]:
    """The cells that beat every cell with no more memory and no more backlog."""
    best, found, count = np.empty(len(scores)), np.empty(len(scores), np.intp), 0
    row, plane, cell = _BACKLOG_CLASSES, _BACKLOG_CLASSES**2, 0
    for _ in range(kinds):
        for memory in range(len(scores) // kinds // plane):
            for leaving in range(row):
                for coming in range(row):
                    rival = best[cell - 1] if coming else np.inf
                    rival = min(rival, best[cell - row]) if leaving else rival
                    rival = min(rival, best[cell - plane]) if memory else rival
                    best[cell] = min(rival, scores[cell])
                    if scores[cell] < rival:
                        found[count], count = cell, count + 1
                    cell += 1
    return found[:count]


def _blocks(labels: Labels, index: int, width: int, kinds: int) -> list[SweepBlock]:
    blocks = []
    while index:
        label = labels[index]
        parent, way = int(label["parent"]), index % width * kinds // width - 1
        room, sent = int(label["room"]), bool(label["sent"])
        blocks.append(SweepBlock(parent // width, index // width, way, room, sent))
        index = parent
    return blocks[::-1]


@compiled
def _in_flight(labels: Labels, index: int, side: int, ends: Seconds, held: Bytes) -> int:
    """List a label's unfinished copies, newest first, and return how many there are.

    To have only the `n` newest left takes until `ends[side, n]`; they hold `held[side, n]` bytes.
    """
    now, count = labels[index]["clock"][side], 0
    held[side, 0] = 0
    if not labels[index]["sent"]:
        index = labels[index]["sender"]
    while index >= 0 and labels[index]["link_free"][side] > now:
        ends[side, count] = labels[index]["link_free"][side]
        held[side, count + 1] = held[side, count] + labels[index]["sent"]
        count += 1
        index = labels[index]["sender"]
    ends[side, count] = now
    return count


@compiled
def _ready(ends: Seconds, held: Bytes, side: int, count: int, spare: int) -> float:
    """When the copies in flight first hold no more than `spare` bytes, which is not negative."""
    while held[side, count] > spare:
        count -= 1
    return ends[side, count]


@compiled
def _backlog_class(seconds: float, unit: float) -> int:
    rank = 0
    while rank < _BACKLOG_CLASSES - 1 and seconds > unit * (2.5**rank - 1):
        rank += 1
    return rank


@compiled
def _extend_all(
    costs: ChainArrays,
    table: RotorTable,
    limits: _Limits,
    needs: Bytes,
    remaining: Seconds,
    labels: Labels,
    scores: Seconds,
    indices: NDArray[np.intp],
) -> None:
    """The loop is compiled too, as a call from Python takes longer than its work."""
    for index in indices:
        _extend(costs, table, limits, needs, remaining, labels, scores, index)


@compiled
def _extend(
    costs: ChainArrays,
    table: RotorTable,
    limits: _Limits,
    needs: Bytes,
    remaining: Seconds,
    labels: Labels,
    scores: Seconds,
    index: int,
) -> None:
    """Follow one label with every block, its input staying or offloaded."""
    count, label = len(costs.output), labels[index]
    width = len(labels) // (count + 1)
    i, kind = index // width, index % width * limits.kinds // width
    size = 0 if i == 0 else costs.kept[i - 1, kind - 1] if kind else costs.output[i - 1]
    room = limits.memory - label["staying"] - size
    ends, held = np.empty((2, i + 1)), np.empty((2, i + 1), np.int64)
    leaving = _in_flight(labels, index, _FORWARD, ends, held)
    coming = _in_flight(labels, index, _BACKWARD, ends, held)
    out_end = max(label["clock"][_FORWARD], label["link_free"][_FORWARD]) + size / limits.bandwidth
    ways, final = costs.recordings[i], costs.elapsed[count] - costs.elapsed[count - 1]
    swept_staying = swept_sending = 0.0

    # The blocks: a record in each way, then bare forwards up to each later stage.
    for block in range(ways + count - 1 - i):
        is_record = block < ways
        h = i if is_record else i + block - ways
        own = costs.elapsed[h + 1] - costs.elapsed[h]
        need = costs.record_peak[i, block] if is_record else costs.bare_peak[h]
        spare = room - need - costs.forward_background[h] - (costs.output[h - 1] if h > i else 0)
        if h == i:
            # Nothing may still be leaving when the last stage starts.
            allowed = 0 if i == count - 1 else max(spare, 0)
            start = _ready(ends, held, _FORWARD, leaving, allowed) if spare >= 0 else np.inf
            swept_staying = swept_sending = start + own
        else:
            start = _ready(ends, held, _FORWARD, leaving, spare) if spare >= 0 else np.inf
            swept_staying = max(swept_staying, start) + own
            if -size <= spare < 0:
                start = out_end
            swept_sending = max(swept_sending, start) + own

        back, block_room = np.inf, 0
        if is_record:
            spare = room - costs.backward_peak[i, block]
            if spare >= 0:
                back = _ready(ends, held, _BACKWARD, coming, spare)
                back += costs.backward_seconds[i, block]
        else:
            # Recomputing in less memory is slower, but so is waiting for the link to free more.
            fastest = remaining[i] - remaining[h + 1]
            earliest = swept_sending + label["clock"][_BACKWARD] + remaining[i]
            if earliest >= limits.deadline:
                break
            for left in range(coming, -1, -1):
                if ends[_BACKWARD, left] + fastest >= back:
                    break
                spare = room - held[_BACKWARD, left]
                end = ends[_BACKWARD, left] + look_up(table, i, h, spare)[0]
                if end < back:
                    back, block_room = end, spare

        new_kind = block + 1 if is_record else 0
        ahead = costs.elapsed[count] - costs.elapsed[h + 1]
        behind = remaining[h + 1] - ahead
        for sends in range(2 if size and i < count - 1 else 1):
            sent, forth = (size, swept_sending) if sends else (0, swept_staying)
            staying = label["staying"] + size - sent
            out_free, in_free = label["link_free"][_FORWARD], label["link_free"][_BACKWARD]
            if sends:
                out_free, in_free = out_end, max(back, in_free) + size / limits.bandwidth
            # The soonest that the plan can end: each pass must also see its copies through.
            seconds = max(forth + ahead, out_free + final) + max(back + behind, in_free)
            if seconds >= limits.deadline or staying + needs[h + 1, new_kind] > limits.memory:
                continue
            cell = new_kind * limits.memory_classes
            cell += int(staying / (limits.memory + 1) * limits.memory_classes)
            cell = cell * _BACKLOG_CLASSES + _backlog_class(out_free - forth, limits.backlog_unit)
            cell = cell * _BACKLOG_CLASSES + _backlog_class(in_free - back, limits.backlog_unit)
            cell += (h + 1) * width
            score = seconds + limits.byte_price * (label["moved"] + sent)
            if score < scores[cell]:
                scores[cell], new = score, labels[cell]
                new["staying"], new["room"] = staying, block_room
                new["clock"][_FORWARD], new["clock"][_BACKWARD] = forth, back
                new["link_free"][_FORWARD], new["link_free"][_BACKWARD] = out_free, in_free
                new["moved"], new["sent"] = label["moved"] + sent, sent
                new["parent"], new["sender"] = index, index if label["sent"] else label["sender"]
