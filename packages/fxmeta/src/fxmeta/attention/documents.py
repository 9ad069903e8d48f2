"""Finds rows that are causal documents, with or without a window: CUDA has one kernel for those.

Nothing is assumed of the formula. For every query, the keys that it must see and the four ranges
that it must not are each checked by interval arithmetic, so a row that passes is exactly that.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fxmeta.attention.formulas import Interval, MaskFormula


def documents_in(
    formula: MaskFormula, vectors: Sequence[Tensor], length: int, window: int | None
) -> list[int] | None:
    """The edges of a row's documents, if each query sees just its own, up to itself.

    Args:
        formula: The mask.
        vectors: Its vectors for one row, on the CPU.
        length: Of the queries and of the keys.
        window: How many earlier keys a query sees at most, if that is limited.
    """
    at, flat = torch.arange(length), [x.flatten().expand(length) for x in vectors]
    are_keys = [x.shape[-1] > 1 for x in vectors]
    tables = [_range_table(x) if is_key else None for x, is_key in zip(flat, are_keys, strict=True)]

    def seen(start: Tensor, stop: Tensor) -> Interval:
        """Of these keys for each query, whether it surely sees all, and whether it may see any."""
        first, last = start.clamp(0, length - 1), (stop - 1).clamp(0, length - 1)
        last = torch.maximum(first, last)
        values = [
            (x, x) if table is None else _range_bounds(table, first, last)
            for x, table in zip(flat, tables, strict=True)
        ]
        every, some = formula.bounds(values, (at, at), (first, last))
        return every | (stop <= start), some & (start < stop)

    is_first = ~seen(at - 1, at)[0] | (at == 0)
    edges = torch.cat([at[is_first], at.new_tensor([length])])
    number = is_first.cumsum(0)
    start, stop = edges[number - 1], edges[number]
    near = start if window is None else torch.maximum(start, at - window)
    hidden = (at * 0, start), (start, near), (at + 1, stop), (stop, at * 0 + length)
    if not seen(near, at + 1)[0].all() or any(seen(*keys)[1].any() for keys in hidden):
        return None
    return edges.tolist()


def _range_table(x: Tensor) -> Interval:
    """The least and the greatest of the `2 ** level` values from each place on."""
    lows, highs = [x], [x]
    while (step := 2 ** (len(lows) - 1)) * 2 <= len(x):
        lows.append(torch.minimum(lows[-1], lows[-1].roll(-step)))
        highs.append(torch.maximum(highs[-1], highs[-1].roll(-step)))
    return torch.stack(lows), torch.stack(highs)


def _range_bounds(table: Interval, first: Tensor, last: Tensor) -> Interval:
    level = torch.frexp((last - first + 1).double()).exponent.long() - 1
    (lows, highs), other = table, last + 1 - 2**level
    return (
        torch.minimum(lows[level, first], lows[level, other]),
        torch.maximum(highs[level, first], highs[level, other]),
    )
