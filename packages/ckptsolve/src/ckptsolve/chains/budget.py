"""The smallest budget that a chain can run in."""

from __future__ import annotations

import numbers

import numpy as np

from ckptsolve.chains.arrays import Bytes, ChainArrays, chain_arrays
from ckptsolve.chains.chain import Chain, checked_amount
from ckptsolve.chains.rotor_table import least_memory
from fxmeta import BudgetError


def minimum_budget(chain: Chain, bandwidth: float = 0.0) -> int:
    """Find the smallest budget, to the byte, at which the solver succeeds.

    Args:
        chain: The costs.
        bandwidth: Zero for `rotor`'s minimum. With any link, however slow, it is `pofo`'s.
    """
    has_link = checked_amount("bandwidth", bandwidth) > 0
    costs = chain_arrays(chain)
    least = least_memory(costs)
    if has_link:
        return chain.input_bytes + int(least_with_link(costs, least)[0, 0])
    return chain.input_bytes + int(least[0, -1])


def least_with_link(costs: ChainArrays, least: Bytes) -> Bytes:
    """The least memory for the stages from `i` on, if all that can be offloaded is.

    The first sweep is a series of blocks, each one record or one run of bare forwards. A block's
    input is resident for its first forward and for all of its backward, and counts here.

    Returns:
        `[i, 0]` for an input that is a bare output, and `[i, 1 + r]` for recording `r`.
    """
    count, width = costs.kept.shape
    needs = np.zeros((count + 1, 1 + width), np.int64)
    sweeps = costs.bare_peak + costs.forward_background
    for i in reversed(range(count)):
        inputs = np.append(costs.output[i - 1], costs.kept[i - 1]) if i else np.zeros(1, np.int64)
        # For each block that starts here: what it needs beside its input, and without it.
        beside = np.maximum(
            costs.record_peak[i] + costs.forward_background[i], costs.backward_peak[i]
        )
        without = needs[i + 1, 1:]
        if i < count - 1:
            passes = np.append(0, costs.output[i : count - 2] + sweeps[i + 1 : count - 1])
            beside = np.append(beside, np.maximum(sweeps[i], least[i, i : count - 1]))
            later = np.maximum(np.maximum.accumulate(passes), needs[i + 1 : count, 0])
            without = np.append(without, later)
        needs[i] = np.maximum(inputs[:, None] + beside, without).min(axis=1)
    return needs


def checked_budget(budget: object) -> int:
    """Return the budget as an `int`. A negative one is left for `refuse_below`."""
    if isinstance(budget, bool) or not isinstance(budget, numbers.Integral):
        raise TypeError(f"budget must be a whole number of bytes, not {budget!r}")
    return int(budget)


def refuse_below(minimum: int, budget: int, solver: str) -> None:
    """Raise `BudgetError` if the budget is under the solver's minimum."""
    if budget < minimum:
        message = f"{solver} needs {minimum:,} bytes for this chain, and the budget is {budget:,}"
        raise BudgetError(message, minimum)
