"""Fills and reads rotor's table. `rotor_solver.py` gives the recurrence.

Each span of stages `i..j` has a row. Cell `m` of the row holds the time and the *exact* peak of
the fastest schedule found within `grid[m]` bytes, so the grid limits how many schedules are
remembered, and no size is ever rounded. The cell just below the first that fits holds the span's
leanest schedule. Memory here leaves out the span's input.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ckptsolve.chains.arrays import NEVER, Bytes, ChainArrays, Seconds, compiled
from ckptsolve.chains.schedule import Action, Step

MAX_CELLS = 2**27  # 2 GiB
_DEFAULT_CELLS = 201 * 100 * 500
# Spans with one first stage read the same rows. Filling a few in turn finds those in the cache.
_TOGETHER = 4


class RotorTable(NamedTuple):
    """The best schedules of every span."""

    grid: Bytes
    least: Bytes  # [i, j]: the smallest peak of the span
    seconds: Seconds  # [row_of(i, j), m]
    peaks: Bytes


class _Tails(NamedTuple):
    """For one last stage `j`, each row `k..j` as it is with the input of `k` held."""

    seconds: Seconds
    peaks: Bytes
    starts: Bytes  # the first level that fits


def build_table(costs: ChainArrays, whole_peak: int, memory: int, slots: int | None) -> RotorTable:
    """Fill the table as far as `memory`. What it holds there does not depend on `memory`."""
    count = len(costs.output)
    rows = count * (count + 1) // 2
    if slots is None:
        slots = min(max(_DEFAULT_CELLS // rows, 64), 2000)
    least = least_memory(costs)
    grid = _grid(costs, least, whole_peak, slots)
    grid = grid[: np.searchsorted(grid, memory) + 1]
    if rows * len(grid) > MAX_CELLS:
        raise ValueError(f"{count} stages allow {MAX_CELLS // rows - 1} slots, not {slots}")
    shape = (rows, len(grid))
    table = RotorTable(grid, least, np.empty(shape), np.empty(shape, np.int64))
    _fill(costs, table, costs.quickest())
    return table


def least_memory(costs: ChainArrays) -> Bytes:
    """The smallest peak of every span: the same recurrence, with time ignored."""
    least = np.full((len(costs.output),) * 2, NEVER, np.int64)
    _fill_least(costs, least)
    return least


def span_steps(
    costs: ChainArrays, table: RotorTable, first: int, last: int, memory: int
) -> list[Step]:
    """The steps of the table's fastest schedule for a span, within `memory`."""
    steps = []
    pending: list[Step | tuple[int, int, int]] = [(first, last, memory)]
    while pending:
        task = pending.pop()
        if isinstance(task, Step):
            steps.append(task)
            continue
        i, j, room = task
        room = look_up(table, i, j, room)[1]
        _, k, way = _choose(costs, table, i, j, room)
        if k == i:
            steps.append(Step(Action.RECORD, i, way))
            pending.append(Step(Action.BACKWARD, i))
            if i < j:
                pending.append((i + 1, j, room - int(costs.kept[i, way])))
        else:
            steps += sweep_steps(i, k)
            pending += [(i, k - 1, room), (k, j, room - int(costs.output[k - 1]))]
    return steps


def sweep_steps(first: int, stop: int) -> list[Step]:
    """Keep the input of `first`, and run up to the input of `stop` without recording."""
    return [Step(Action.PIN, first), *(Step(Action.PASS, h) for h in range(first + 1, stop))]


def _grid(costs: ChainArrays, least: Bytes, top: int, slots: int) -> Bytes:
    """Memory levels a constant ratio apart, or every possible level if there are that few."""
    sizes = (*costs[1:5], costs.kept, costs.record_peak, costs.backward_peak)
    unit = int(np.gcd.reduce(np.concatenate([size.ravel() for size in sizes]))) or 1
    level, top = int(least.diagonal().min()) // unit, top // unit
    # Without an offset, one tiny stage would spend most levels far below any usable budget.
    offset = int(least[0, -1]) // unit // 4 + 1
    levels = []
    for left in range(slots, 0, -1):
        ratio = ((top + offset) / (level + offset)) ** (1 / left)
        stride = 1 if top - level <= left else max(1, math.floor((level + offset) * (ratio - 1)))
        level = top if left == 1 else min(top, level + stride)
        levels.append(level * unit)
        if level == top:
            break
    return np.array([-1, *levels], np.int64)


@compiled
def row_of(count: int, i: int, j: int) -> int:
    """Where span `i..j` of a chain of `count` stages is."""
    return i * count - i * (i + 1) // 2 + j


@compiled
def _level(grid: Bytes, memory: int) -> int:
    """The first level that holds `memory`, or one past the end."""
    low, high = 0, len(grid)
    while low < high:
        middle = (low + high) // 2
        if grid[middle] < memory:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def look_up(table: RotorTable, i: int, j: int, memory: int) -> tuple[float, int]:
    """The time and peak of the span's fastest schedule within `memory`."""
    if memory < table.least[i, j]:
        return np.inf, NEVER
    row, m = row_of(len(table.least), i, j), _level(table.grid, memory)
    if table.peaks[row, m] > memory:
        m -= 1
    return table.seconds[row, m], table.peaks[row, m]


@compiled
def _keep_need(costs: ChainArrays, i: int, j: int, way: int) -> int:
    """The peak of recording `i` and of its backward. A span to the end is the first sweep."""
    first_sweep = j == len(costs.output) - 1
    background = costs.forward_background[i] if first_sweep else costs.backward_background[j]
    return max(costs.record_peak[i, way] + background, costs.backward_peak[i, way])


@compiled
def _sweep_needs(costs: ChainArrays, i: int, j: int, needs: Bytes) -> None:
    """Set `needs[k]` to the peak of running `i..k-1` without recording, for `k` up to `j`."""
    bare_peak, output, forward_background = costs.bare_peak, costs.output, costs.forward_background
    first_sweep, later_background = j == len(output) - 1, costs.backward_background[j]
    peak = 0
    for h in range(i, j):
        background = forward_background[h] if first_sweep else later_background
        peak = max(peak, bare_peak[h] + (output[h - 1] if h > i else 0) + background)
        needs[h + 1] = peak


@compiled
def _fill_least(costs: ChainArrays, least: Bytes) -> None:
    sweeps, output = np.empty(len(least), np.int64), costs.output
    for j in range(len(least)):
        for i in range(j, -1, -1):
            best = NEVER
            for way in range(costs.recordings[i]):
                rest = costs.kept[i, way] + least[i + 1, j] if i < j else 0
                best = min(best, max(_keep_need(costs, i, j, way), rest))
            _sweep_needs(costs, i, j, sweeps)
            for k in range(i + 1, j + 1):
                best = min(best, max(sweeps[k], output[k - 1] + least[k, j], least[i, k - 1]))
            least[i, j] = best


@compiled
def _choose(
    costs: ChainArrays, table: RotorTable, i: int, j: int, memory: int
) -> tuple[float, int, int]:
    """The best first move within `memory`: time, where to split (`i` for keep), recording."""
    best, split, chosen = np.inf, i, 0
    for way in range(costs.recordings[i]):
        if _keep_need(costs, i, j, way) <= memory:
            seconds = costs.elapsed[i + 1] - costs.elapsed[i] + costs.backward_seconds[i, way]
            if i < j:
                seconds += look_up(table, i + 1, j, memory - costs.kept[i, way])[0]
            if seconds < best:
                best, chosen = seconds, way
    sweeps, least = np.empty(j + 1, np.int64), table.least
    _sweep_needs(costs, i, j, sweeps)
    for k in range(i + 1, j + 1):
        room = memory - costs.output[k - 1]
        if sweeps[k] <= memory and least[k, j] <= room and least[i, k - 1] <= memory:
            seconds = costs.elapsed[k] - costs.elapsed[i] + look_up(table, k, j, room)[0]
            seconds += look_up(table, i, k - 1, memory)[0]
            if seconds < best:
                best, split = seconds, k
    return best, split, chosen


@compiled
def _shift(table: RotorTable, i: int, j: int, held: int, seconds: Seconds, peaks: Bytes) -> int:
    """Write the span's row as it is with `held` more bytes resident; return its first level."""
    grid, row = table.grid, row_of(len(table.least), i, j)
    start = _level(grid, table.least[i, j] + held)
    cell = _level(grid, table.least[i, j]) - 1
    own_seconds, own_peaks = table.seconds[row], table.peaks[row]
    for m in range(start, len(grid)):
        # As in `look_up`, the answer is at the first level that holds `room`, or just below.
        room = grid[m] - held
        while grid[cell + 1] <= room and cell + 1 < m:
            cell += 1
        found = cell + 1 if own_peaks[cell + 1] <= room else cell
        seconds[m], peaks[m] = own_seconds[found], own_peaks[found] + held
    return start


@compiled
def _fill(costs: ChainArrays, table: RotorTable, quickest: Seconds) -> None:
    """Fill every row, after the rows within it."""
    count, levels = len(table.least), len(table.grid)
    starts = np.empty(len(table.seconds), np.int64)
    tails = np.empty((_TOGETHER, count, levels))
    tail_peaks = np.empty((_TOGETHER, count, levels), np.int64)
    tail_starts = np.empty((_TOGETHER, count), np.int64)
    for base in range(0, count, _TOGETHER):
        stop = min(base + _TOGETHER, count)
        for i in range(stop - 1, -1, -1):
            for j in range(max(i, base), stop):
                column = _Tails(tails[j - base], tail_peaks[j - base], tail_starts[j - base])
                _fill_row(costs, table, starts, column, i, j, quickest[j + 1] - quickest[i])


@compiled
def _fill_row(
    costs: ChainArrays,
    table: RotorTable,
    starts: Bytes,
    column: _Tails,
    i: int,
    j: int,
    fastest: float,
) -> None:
    grid, least, seconds, peaks = table
    tails, tail_peaks, tail_starts = column
    count, levels = len(least), len(grid)
    row, start = row_of(count, i, j), _level(grid, least[i, j])
    starts[row], tail_starts[i] = start, levels
    if start == levels:
        return
    best, keep_peaks = np.empty(levels), np.empty(levels, np.int64)
    splits, sweeps = np.empty(levels, np.int64), np.empty(count, np.int64)
    for m in range(start, levels):
        best[m], splits[m] = np.inf, i

    # KEEP. Row `i` of the tails is free until this span is done.
    for way in range(costs.recordings[i]):
        own = costs.elapsed[i + 1] - costs.elapsed[i] + costs.backward_seconds[i, way]
        need = _keep_need(costs, i, j, way)
        low = _level(grid, need)
        if i < j:
            low = max(low, _shift(table, i + 1, j, costs.kept[i, way], tails[i], tail_peaks[i]))
        for m in range(low, levels):
            rest, peak = (tails[i, m], tail_peaks[i, m]) if i < j else (0.0, 0)
            if own + rest < best[m]:
                best[m], keep_peaks[m] = own + rest, max(need, peak)

    # SPLIT.
    _sweep_needs(costs, i, j, sweeps)
    low, stop = start, levels
    for k in range(i + 1, j + 1):
        head, swept = row_of(count, i, k - 1), costs.elapsed[k] - costs.elapsed[i]
        while low < levels and grid[low] < sweeps[k]:
            low += 1
        # No split from here on can win at a level that wastes less than this sweep.
        while stop > low and best[stop - 1] <= fastest + swept:
            stop -= 1
        # Unsigned indices need no check for wrapping, which lets this loop vectorise.
        for u in range(np.uint64(max(low, starts[head], tail_starts[k])), np.uint64(stop)):
            total = swept + tails[k, u] + seconds[head, u]
            if total < best[u]:
                best[u], splits[u] = total, k

    seconds[row, start - 1] = _choose(costs, table, i, j, least[i, j])[0]
    peaks[row, start - 1] = least[i, j]
    for m in range(start, levels):
        k = splits[m]
        if best[m] >= seconds[row, m - 1]:
            seconds[row, m], peaks[row, m] = seconds[row, m - 1], peaks[row, m - 1]
        elif k == i:
            seconds[row, m], peaks[row, m] = best[m], keep_peaks[m]
        else:
            head_peak = peaks[row_of(count, i, k - 1), m]
            seconds[row, m], peaks[row, m] = best[m], max(sweeps[k], tail_peaks[k, m], head_peak)
    if i:
        tail_starts[i] = _shift(table, i, j, costs.output[i - 1], tails[i], tail_peaks[i])
