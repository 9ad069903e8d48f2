"""How many micro-batches there may be, and how a batch's rows are dealt out to them."""

from __future__ import annotations

import math
from typing import Literal, NoReturn, TypeAlias

MicroBatches: TypeAlias = int | Literal["auto"]
# Of the memory that no micro-batches save.
LEAST_SAVING = 1 / 16


def check_micro_batches(micro_batches: object) -> None:
    """Refuse what is neither `"auto"` nor a number of them."""
    if micro_batches != "auto" and not (type(micro_batches) is int and micro_batches > 0):
        raise ValueError(
            f"micro_batches must be 'auto' or a positive whole number, not {micro_batches!r:.80}"
        )


def refuse_micro_batches(count: int, reason: object) -> NoReturn:
    """Say why a number that the user gave can't be kept to."""
    raise ValueError(
        f"micro_batches={count} can't be used here: {reason}. Pass micro_batches='auto', which "
        "splits only where the numbers stay the same."
    ) from None


def halvings(rows: int, fixed_bytes: int = 0, kept_bytes: int = 0) -> list[int]:
    """The numbers of micro-batches that halve their size each time, down to one row.

    They end earlier once a micro-batch's part of the `kept_bytes` is nothing beside the others.
    """
    counts: list[int] = []
    size = rows
    while size > 1 and not (counts and kept_bytes / counts[-1] < LEAST_SAVING * fixed_bytes):
        size = math.ceil(size / 2)
        counts.append(math.ceil(rows / size))
    return counts


def count_for(rows: int, planned_rows: int, planned_count: int) -> int:
    """The micro-batches of a call with fewer rows, none of them larger than planned."""
    return min(rows, math.ceil(rows * planned_count / planned_rows))


def part_bounds(rows: int, count: int, index: int) -> tuple[int, int]:
    """The first row and the size of one of `count` parts, which differ by a row at most."""
    size, larger = divmod(rows, count)
    return index * size + min(index, larger), size + (index < larger)
