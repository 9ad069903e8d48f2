"""Given what to compute and what to offload, find when each transfer step should come."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ckptsolve.chains.chain import Chain
from ckptsolve.chains.replaying import replay
from ckptsolve.chains.schedule import Action, Schedule, Step


class TransferPlacer:
    """Adds transfers to one schedule that has none, so that it fits a budget.

    A product starts to leave as soon as it is made, is released as late as memory allows, and is
    prefetched as early as memory allows. Products leave in the order of their stages and return
    in reverse, so at each step the absent ones are the shortest prefix that covers the excess.
    Every release is in the first sweep and every prefetch after it: a forward pass ends with no
    copy in flight, whether or not a backward follows.
    """

    def __init__(self, chain: Chain, computation: Schedule, budget: int) -> None:
        self._chain, self._steps = chain, computation.steps
        peaks = [entry.peak_bytes for entry in replay(chain, computation).steps]
        self._excess = np.array(peaks, np.int64) - budget
        # The first step after the first sweep to run each stage, and so to read its input.
        later = reversed(range(len(chain), len(self._steps)))
        self._revisit = {self._steps[index].stage: index for index in later}

    def place(self, offloaded: Sequence[int]) -> Schedule | None:
        """Offload as few of these stages' products, earliest first, as fit; `None` if none do."""
        count = len(self._chain)
        freed = np.cumsum([0, *map(self._product_bytes, offloaded)])
        absent = np.searchsorted(freed, self._excess)
        if absent.max() > len(offloaded):
            return None
        before: dict[int, list[Step]] = {}
        for rank, stage in enumerate(offloaded[: absent.max()]):
            tight = np.flatnonzero(absent > rank)
            release, prefetch = min(int(tight[0]), count - 1), max(int(tight[-1]) + 1, count)
            if release < stage + 2 or prefetch > self._revisit[stage + 1]:
                return None
            # An offload goes ahead of any release at the same place, which may have to wait.
            before.setdefault(stage + 1, []).insert(0, Step(Action.OFFLOAD, stage))
            before.setdefault(release, []).append(Step(Action.RELEASE, stage))
            before.setdefault(prefetch, []).insert(0, Step(Action.PREFETCH, stage))
        steps = (step for n, own in enumerate(self._steps) for step in (*before.get(n, ()), own))
        return Schedule(tuple(steps))

    def _product_bytes(self, index: int) -> int:
        step, stage = self._steps[index], self._chain.stages[index]
        if step.action is Action.RECORD:
            return stage.recordings[step.recording].kept_bytes
        return stage.output_bytes
