"""Pofo: recomputation and offloading, chosen together.

The problem is that of Beaumont, Eyraud-Dubois and Shilova, "Efficient Combination of
Rematerialization and Offloading for Training DNNs" (2021). Here tensors move whole.

The first sweep is a series of blocks. A block is one record, or a run of bare forwards that rotor
later recomputes. Each block's input either stays or is offloaded.

Played in reverse, the backward pass looks like the forward pass: it meets the blocks in the same
order, and a prefetch becomes a copy that frees its memory when it ends. So one walk along the
chain simulates both passes, each with its own clock and queue of copies, waiting for the oldest
copy whenever a step lacks room. A partial plan is extended by every possible block. Of those that
reach the same stage with about the same bytes staying and the same backlogs, only the fastest goes
on (`pofo_search.py`). Sizes are exact, and a plan is kept only if it can be finished in the budget.

The best few plans then get their transfer steps (`transfers.py`) and are replayed against rotor's
schedule. The winner loses each offload that gains nothing. The search is a heuristic; the budget,
and never being slower than rotor, are guaranteed.
"""

from __future__ import annotations

import itertools
import math

from ckptsolve.chains.arrays import ChainArrays, chain_arrays
from ckptsolve.chains.budget import checked_budget, minimum_budget, refuse_below
from ckptsolve.chains.chain import Chain, checked_amount
from ckptsolve.chains.pofo_search import SweepBlock, best_sweeps
from ckptsolve.chains.replaying import Replay, replay, verified
from ckptsolve.chains.rotor_solver import check_slots, keep_everything, rotor
from ckptsolve.chains.rotor_table import RotorTable, build_table, look_up, span_steps, sweep_steps
from ckptsolve.chains.schedule import Action, Schedule, Step
from ckptsolve.chains.transfers import TransferPlacer

_MEMORY_CLASSES = 50
_FINALISTS = 16
# How many steps each of the two rounds of replays may cover, so that long chains stay quick.
_REPLAYED_STEPS = 100_000


def pofo(chain: Chain, budget: int, *, bandwidth: float, slots: int | None = None) -> Schedule:
    """Find a fast schedule that fits by recomputing and offloading.

    It is never slower than `rotor` on replay, and is rotor's own schedule unless moving bytes
    saves time. Every budget from `minimum_budget(chain, bandwidth)` up succeeds.

    Args:
        chain: The costs.
        budget: The most bytes that may be resident, with the input and the background.
        bandwidth: The link's bytes per second; zero if there is no link.
        slots: As for `rotor`.

    Raises:
        BudgetError: If no schedule fits.

    Example:
        >>> chain = Chain.from_lists([1.0] * 8, [2.0] * 8, [10] * 8, [50] * 8)
        >>> replay(chain, pofo(chain, budget=200, bandwidth=100), bandwidth=100).seconds
        24.0
    """
    budget, bandwidth = checked_budget(budget), checked_amount("bandwidth", bandwidth)
    check_slots(slots)
    whole_peak = replay(chain, keep_everything(chain)).peak_bytes
    if not bandwidth or whole_peak <= budget:
        return rotor(chain, budget, slots=slots)
    if bandwidth < 1e-100:
        raise ValueError(f"a bandwidth of {bandwidth} bytes a second is too small to plan with")
    refuse_below(minimum_budget(chain, bandwidth), budget, "pofo")
    costs, memory, last = chain_arrays(chain), budget - chain.input_bytes, len(chain) - 1
    table = build_table(costs, whole_peak - chain.input_bytes, memory, slots)
    contest = _Contest(chain, bandwidth)
    rotor_seconds = look_up(table, 0, last, memory)[0]
    if rotor_seconds < math.inf:
        contest.enter(Schedule(tuple(span_steps(costs, table, 0, last, memory))))

    winner = None
    sweeps = best_sweeps(costs, table, memory, bandwidth, rotor_seconds, _MEMORY_CLASSES)
    for blocks in itertools.islice(sweeps, _FINALISTS):
        placer = TransferPlacer(chain, _computation(costs, table, blocks), budget)
        if contest.enter(placer.place([b.first - 1 for b in blocks if b.offloads_input])):
            winner = placer
        if contest.replayed_steps > _REPLAYED_STEPS:
            break
    if winner is not None:
        _drop_needless_offloads(contest, winner)
    return verified(chain, contest.schedule, budget, bandwidth)


class _Contest:
    """Holds the fastest schedule entered so far; of equals, the one that moves the least."""

    def __init__(self, chain: Chain, bandwidth: float) -> None:
        self._chain, self._bandwidth = chain, bandwidth
        self._best: Replay | None = None
        self._fastest = math.inf
        self.schedule = Schedule(())
        self.replayed_steps = 0

    def enter(self, schedule: Schedule | None) -> bool:
        if schedule is None:
            return False
        result = replay(self._chain, schedule, self._bandwidth)
        self.replayed_steps += len(schedule)
        if self._best is not None:
            if math.isclose(result.seconds, self._fastest, rel_tol=1e-11):
                if result.offloaded_bytes >= self._best.offloaded_bytes:
                    return False
            elif result.seconds > self._fastest:
                return False
        self._best, self.schedule = result, schedule
        self._fastest = min(self._fastest, result.seconds)
        return True


def _computation(costs: ChainArrays, table: RotorTable, blocks: list[SweepBlock]) -> Schedule:
    forward: list[Step] = []
    backward: list[Step] = []
    for first, stop, way, room, _ in blocks:
        if way >= 0:
            forward.append(Step(Action.RECORD, first, way))
            backward.append(Step(Action.BACKWARD, first))
        else:
            forward += sweep_steps(first, stop)
            backward += reversed(span_steps(costs, table, first, stop - 1, room))
    return Schedule((*forward, *reversed(backward)))


def _drop_needless_offloads(contest: _Contest, placer: TransferPlacer) -> None:
    def offloaded() -> list[int]:
        return [step.stage for step in contest.schedule if step.action is Action.OFFLOAD]

    limit = contest.replayed_steps + _REPLAYED_STEPS
    for stage in reversed(offloaded()):
        if contest.replayed_steps > limit:
            break
        contest.enter(placer.place([other for other in offloaded() if other != stage]))
