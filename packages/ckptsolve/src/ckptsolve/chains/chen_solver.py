"""The square-root scheme, as a baseline.

After Chen, Xu, Zhang and Guestrin, "Training deep nets with sublinear memory cost" (2016). The
chain is cut into segments whose records are about equally large. The first sweep keeps only each
segment's input, and records the last segment; every other segment is recorded again just before
its backward. About `sqrt(L)` segments need the least memory. Each stage runs at most twice.
"""

from __future__ import annotations

import itertools

import numpy as np

from ckptsolve.chains.budget import checked_budget, refuse_below
from ckptsolve.chains.chain import Chain
from ckptsolve.chains.replaying import replay
from ckptsolve.chains.rotor_solver import keep_everything
from ckptsolve.chains.rotor_table import sweep_steps
from ckptsolve.chains.schedule import Schedule

_SEGMENT_COUNTS = 128


def chen(chain: Chain, budget: int) -> Schedule:
    """Find the fastest cut into equal segments that fits.

    Args:
        chain: The costs.
        budget: The most bytes that may be resident, with the input and the background.

    Raises:
        BudgetError: If no cut fits. Its minimum is this scheme's, often above rotor's.
    """
    budget = checked_budget(budget)
    whole = keep_everything(chain)
    schedules = [_segmented(whole, cuts) for cuts in _equal_cuts(chain)]
    results = [replay(chain, schedule) for schedule in schedules]
    refuse_below(min(result.peak_bytes for result in results), budget, "chen")
    fitting = [n for n, result in enumerate(results) if result.peak_bytes <= budget]
    return schedules[min(fitting, key=lambda n: results[n].seconds)]


def _equal_cuts(chain: Chain) -> list[tuple[int, ...]]:
    """The first stage of each segment, for a range of segment counts."""
    sizes = [stage.recordings[stage.fastest_recording].kept_bytes for stage in chain.stages]
    middles = np.cumsum(sizes) - np.array(sizes) / 2
    cuts = set()
    for count in set(np.geomspace(1, len(chain), _SEGMENT_COUNTS).round().astype(int)):
        starts = np.searchsorted(middles, np.arange(count) * (sum(sizes) / count))
        cuts.add(tuple(sorted({int(start) for start in starts if start < len(chain)})))
    return sorted(cuts)


def _segmented(whole: Schedule, cuts: tuple[int, ...]) -> Schedule:
    count = len(whole) // 2
    records, backwards = whole.steps[:count], whole.steps[count:][::-1]
    segments = list(itertools.pairwise((*cuts, count)))
    steps = [step for first, stop in segments[:-1] for step in sweep_steps(first, stop)]
    for first, stop in reversed(segments):
        steps += [*records[first:stop], *reversed(backwards[first:stop])]
    return Schedule(tuple(steps))
