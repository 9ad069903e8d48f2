"""Rotor: the fastest schedule that recomputes, among those that keep a value until its backward.

After Herrmann, Beaumont, Eyraud-Dubois, Hermann, Joly and Shilova, "Optimal checkpointing for
heterogeneous chains" (2019), with background memory and several ways to record a stage added.

`C(m, i, j)` is the least time for the backwards of stages `j` down to `i` in `m` bytes, with the
input of `i` at hand and not counted. It is the better of two first moves:

    KEEP   record i in some way r, solve the rest beside that record, run backward i:
           f[i] + C(m - kept[i, r], i + 1, j) + b[i, r]
    SPLIT  run i..k-1 without recording, solve k..j beside the input of k, then solve i..k-1:
           f[i] + ... + f[k-1] + C(m - output[k-1], k, j) + C(m, i, k - 1)

A move is allowed if each of its own steps fits in `m` with its scratch and background. When `j` is
the last stage the forwards belong to the first sweep and pay their own forward background; in any
other span they happen just before backward `j`, and pay that stage's backward background.

For `L` stages and `S` slots this takes `O(L^3 S)` time and `O(L^2 S)` memory.
"""

from __future__ import annotations

import numbers
from typing import NamedTuple

from ckptsolve.chains.arrays import chain_arrays
from ckptsolve.chains.budget import checked_budget, minimum_budget, refuse_below
from ckptsolve.chains.chain import Chain
from ckptsolve.chains.replaying import replay, verified
from ckptsolve.chains.rotor_table import build_table, look_up, span_steps
from ckptsolve.chains.schedule import Action, Schedule, Step

MAX_SLOTS = 100_000


class TradeoffPoint(NamedTuple):
    """A budget at which rotor gets faster.

    Attributes:
        peak_bytes: The budget.
        seconds: Rotor's time from there on.
    """

    peak_bytes: int
    seconds: float


def rotor(chain: Chain, budget: int, *, slots: int | None = None) -> Schedule:
    """Find the fastest schedule that fits by recomputing.

    A chain that fits whole is not recomputed, every budget from `minimum_budget(chain)` up
    succeeds, and a larger budget never gives a slower schedule.

    Args:
        chain: The costs.
        budget: The most bytes that may be resident, with the input and the background.
        slots: At how many memory levels the solver remembers a best schedule. By default 2,000
            up to 99 stages, 500 at 200 stages, and never under 64.

    Raises:
        BudgetError: If no schedule fits.

    Example:
        >>> chain = Chain.from_lists([1.0] * 4, [2.0] * 4, [10] * 4, [50] * 4)
        >>> replay(chain, rotor(chain, budget=150)).seconds
        14.0
    """
    budget = checked_budget(budget)
    check_slots(slots)
    whole = keep_everything(chain)
    whole_peak = replay(chain, whole).peak_bytes
    if whole_peak <= budget:
        return whole
    refuse_below(minimum_budget(chain), budget, "rotor")
    costs, memory = chain_arrays(chain), budget - chain.input_bytes
    table = build_table(costs, whole_peak - chain.input_bytes, memory, slots)
    steps = span_steps(costs, table, 0, len(chain) - 1, memory)
    return verified(chain, Schedule(tuple(steps)), budget)


def tradeoff(chain: Chain, *, slots: int | None = None) -> list[TradeoffPoint]:
    """Find rotor's time at every budget, for the price of one solve.

    Args:
        chain: The costs.
        slots: As for `rotor`.

    Returns:
        Points of rising memory and falling time, from `minimum_budget(chain)` to the fastest
        schedule. Given a budget, `rotor` takes the time of the last point that fits.
    """
    check_slots(slots)
    return RotorCurve(chain, slots).points


class RotorCurve:
    """All of rotor's schedules for a chain, from one table.

    Attributes:
        points: The peak and time of each, from the smallest to the fastest.
    """

    def __init__(self, chain: Chain, slots: int | None) -> None:
        self._costs, self._last, self._input = (
            chain_arrays(chain),
            len(chain) - 1,
            chain.input_bytes,
        )
        top = replay(chain, keep_everything(chain)).peak_bytes - chain.input_bytes
        self._table = build_table(self._costs, top, top, slots)
        self.points: list[TradeoffPoint] = []
        while top >= self._table.least[0, self._last]:
            seconds, peak = look_up(self._table, 0, self._last, top)
            self.points.append(TradeoffPoint(peak + chain.input_bytes, seconds))
            top = peak - 1
        self.points.reverse()

    def schedule(self, point: TradeoffPoint) -> Schedule:
        """The schedule at one of the points."""
        memory = point.peak_bytes - self._input
        return Schedule(tuple(span_steps(self._costs, self._table, 0, self._last, memory)))


def keep_everything(chain: Chain) -> Schedule:
    """The schedule that recomputes nothing, which no other beats."""
    forward = [Step(Action.RECORD, i, s.fastest_recording) for i, s in enumerate(chain.stages)]
    backward = [Step(Action.BACKWARD, i) for i in reversed(range(len(chain)))]
    return Schedule((*forward, *backward))


def check_slots(slots: int | None) -> None:
    """Refuse a number of slots that the table cannot have."""
    if slots is not None and not (isinstance(slots, numbers.Integral) and 1 <= slots <= MAX_SLOTS):
        raise ValueError(f"slots must be a whole number from 1 to {MAX_SLOTS}, not {slots!r}")
