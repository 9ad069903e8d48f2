"""Rotor's dynamic program. `rotor.py` gives the recurrence; this file fills and reads its table.

Each span of stages `i..j` has a row. Cell `m` of the row holds the time and the *exact* peak of
the fastest schedule found within `grid[m]` bytes, so the grid limits how many schedules are
remembered, and no size is ever rounded. The cell just below the first that fits holds the span's
leanest schedule. Memory here leaves out the span's input.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ckptsolve.compiled import NEVER, Bytes, Costs, Seconds, compiled
from ckptsolve.schedule import Action, Step

MAX_CELLS = 2**27  # 2 GiB
_DEFAULT_CELLS = 201 * 100 * 500


class Table(NamedTuple):
    """The best schedules of every span."""

    grid: Bytes
    least: Bytes  # [i, j]: the smallest peak of the span
    seconds: Seconds  # [row_of(i, j), m]
    peaks: Bytes


def build_table(costs: Costs, whole_peak: int, memory: int, slots: int | None) -> Table:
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
    table = Table(grid, least, np.empty(shape), np.empty(shape, np.int64))
    _fill(costs, table, np.empty((count, len(grid))), np.empty((count, len(grid)), np.int64))
    return table


def least_memory(costs: Costs) -> Bytes:
    """The smallest peak of every span: the same recurrence, with time ignored."""
    least = np.full((len(costs.output),) * 2, NEVER, np.int64)
    _fill_least(costs, least)
    return least


def span_steps(costs: Costs, table: Table, first: int, last: int, memory: int) -> list[Step]:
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


def _grid(costs: Costs, least: Bytes, top: int, slots: int) -> Bytes:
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
def look_up(table: Table, i: int, j: int, memory: int) -> tuple[float, int]:
    """The time and peak of the span's fastest schedule within `memory`."""
    if memory < table.least[i, j]:
        return np.inf, NEVER
    row, m = row_of(len(table.least), i, j), _level(table.grid, memory)
    if table.peaks[row, m] > memory:
        m -= 1
    return table.seconds[row, m], table.peaks[row, m]


@compiled
def _background(costs: Costs, h: int, j: int) -> int:
    """The background of forward `h` in a span ending at `j`; the last span is the first sweep."""
    first_sweep = j == len(costs.output) - 1
    return costs.forward_background[h] if first_sweep else costs.backward_background[j]


@compiled
def _keep_need(costs: Costs, i: int, j: int, way: int) -> int:
    return max(costs.record_peak[i, way] + _background(costs, i, j), costs.backward_peak[i, way])


@compiled
def _sweep_need(costs: Costs, i: int, h: int, j: int) -> int:
    """The peak of forward `h` in a sweep that starts at `i`."""
    return costs.bare_peak[h] + (costs.output[h - 1] if h > i else 0) + _background(costs, h, j)


@compiled
def _fill_least(costs: Costs, least: Bytes) -> None:
    for j in range(len(least)):
        for i in range(j, -1, -1):
            best, sweep = NEVER, 0
            for way in range(costs.recordings[i]):
                rest = costs.kept[i, way] + least[i + 1, j] if i < j else 0
                best = min(best, max(_keep_need(costs, i, j, way), rest))
            for k in range(i + 1, j + 1):
                sweep = max(sweep, _sweep_need(costs, i, k - 1, j))
                best = min(best, max(sweep, costs.output[k - 1] + least[k, j], least[i, k - 1]))
            least[i, j] = best


@compiled
def _choose(costs: Costs, table: Table, i: int, j: int, memory: int) -> tuple[float, int, int]:
    """The best first move within `memory`: time, where to split (`i` for keep), recording."""
    best, split, chosen = np.inf, i, 0
    for way in range(costs.recordings[i]):
        if _keep_need(costs, i, j, way) <= memory:
            seconds = costs.elapsed[i + 1] - costs.elapsed[i] + costs.backward_seconds[i, way]
            if i < j:
                seconds += look_up(table, i + 1, j, memory - costs.kept[i, way])[0]
            if seconds < best:
                best, chosen = seconds, way
    for k in range(i + 1, j + 1):
        if _sweep_need(costs, i, k - 1, j) > memory:
            break
        room = memory - costs.output[k - 1]
        if table.least[k, j] <= room and table.least[i, k - 1] <= memory:
            seconds = costs.elapsed[k] - costs.elapsed[i] + look_up(table, k, j, room)[0]
            seconds += look_up(table, i, k - 1, memory)[0]
            if seconds < best:
                best, split = seconds, k
    return best, split, chosen


@compiled
def _shift(table: Table, i: int, j: int, held: int, seconds: Seconds, peaks: Bytes) -> int:
    """Write the span's row as it is with `held` more bytes resident; return its first level."""
    grid, row = table.grid, row_of(len(table.least), i, j)
    start = _level(grid, table.least[i, j] + held)
    cell = _level(grid, table.least[i, j]) - 1
    for m in range(start, len(grid)):
        while cell < m and table.peaks[row, cell + 1] + held <= grid[m]:
            cell += 1
        seconds[m], peaks[m] = table.seconds[row, cell], table.peaks[row, cell] + held
    return start


@compiled
def _fill(costs: Costs, table: Table, tails: Seconds, tail_peaks: Bytes) -> None:
    """Fill the rows by their last stage. `tails[k]` is row `k..j` with the input of `k` held."""
    grid, least, seconds, peaks = table
    count, levels = len(least), len(grid)
    tail_starts, sweeps = np.empty(count, np.int64), np.empty(count, np.int64)
    starts = np.empty(len(seconds), np.int64)
    best, best_peaks = np.empty(levels), np.empty(levels, np.int64)
    splits = np.empty(levels, np.int64)
    for j in range(count):
        fastest = 0.0
        for i in range(j, -1, -1):
            row, forward = row_of(count, i, j), costs.elapsed[i + 1] - costs.elapsed[i]
            starts[row] = start = _level(grid, least[i, j])
            tail_starts[i] = levels
            quickest = np.inf
            for way in range(costs.recordings[i]):
                quickest = min(quickest, costs.backward_seconds[i, way])
            fastest += forward + quickest
            if start == levels:
                continue
            for m in range(start, levels):
                best[m], splits[m] = np.inf, i

            # KEEP. Row `i` of the tails is free until this span is done.
            for way in range(costs.recordings[i]):
                need, own = _keep_need(costs, i, j, way), forward + costs.backward_seconds[i, way]
                low = _level(grid, need)
                if i < j:
                    held = costs.kept[i, way]
                    low = max(low, _shift(table, i + 1, j, held, tails[i], tail_peaks[i]))
                for m in range(low, levels):
                    rest, peak = (tails[i, m], tail_peaks[i, m]) if i < j else (0.0, 0)
                    if own + rest < best[m]:
                        best[m], best_peaks[m] = own + rest, max(need, peak)

            # SPLIT, at the levels where keeping everything does not fit.
            stop = start
            while stop < levels and best[stop] > fastest:
                stop += 1
            sweep, sweep_start = 0, 0
            for k in range(i + 1, j + 1):
                need = _sweep_need(costs, i, k - 1, j)
                if need > sweep:
                    sweep, sweep_start = need, _level(grid, need)
                sweeps[k], head = sweep, row_of(count, i, k - 1)
                low = max(sweep_start, starts[head], tail_starts[k])
                swept = costs.elapsed[k] - costs.elapsed[i]
                # Unsigned indices need no check for wrapping, which lets this loop vectorise.
                for u in range(np.uint64(low), np.uint64(stop)):
                    total = swept + tails[k, u] + seconds[head, u]
                    better = total < best[u]
                    splits[u] = k if better else splits[u]
                    best[u] = total if better else best[u]

            seconds[row, start - 1] = _choose(costs, table, i, j, least[i, j])[0]
            peaks[row, start - 1] = least[i, j]
            for m in range(start, levels):
                k = splits[m]
                if best[m] >= seconds[row, m - 1]:
                    seconds[row, m], peaks[row, m] = seconds[row, m - 1], peaks[row, m - 1]
                elif k == i:
                    seconds[row, m], peaks[row, m] = best[m], best_peaks[m]
                else:
                    head_peak = peaks[row_of(count, i, k - 1), m]
                    seconds[row, m] = best[m]
                    peaks[row, m] = max(sweeps[k], tail_peaks[k, m], head_peak)
            if i:
                tail_starts[i] = _shift(table, i, j, costs.output[i - 1], tails[i], tail_peaks[i])
