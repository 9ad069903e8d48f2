"""Which rows travel to which rank's experts, in rounds that no routing can make too large.

Every rank knows how many rows each has for each expert. The rows for one rank are lined up by
expert and then by sender, and a round takes the next `capacity` of them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fxmeta.graph import Case, assumed_sizes

# A round's rows, over those of even routing. Only the first round is kept for backward.
CAPACITY_FACTOR = 1.25
Counts = np.ndarray[Any, np.dtype[np.int64]]


class Round(NamedTuple):
    """One rank's part in one round.

    Attributes:
        starts: For each expert, where the rows that it sends start among its sorted rows.
        lengths: How many they are.
        sent: How many rows it sends to each rank.
        received: How many it gets from each rank, for each of its own experts.
    """

    starts: Counts
    lengths: Counts
    sent: list[int]
    received: Counts


def capacity(slots: int, owned: Sequence[range], experts: int) -> int:
    """The most rows that a rank gets in a round, if none has more than these slots."""
    even = slots * len(owned) * max(map(len, owned)) / experts
    return max(1, min(slots * len(owned), math.ceil(CAPACITY_FACTOR * even)))


def plan_rounds(counts: Counts, owned: Sequence[range], rank: int) -> list[Round]:
    """A rank's rounds, from each rank's rows for each expert, and the experts that each owns."""
    most = capacity(int(counts.sum(1).max()), owned, counts.shape[1])
    # Where each sender's rows for each expert end in the line for their rank.
    ends, lined = np.zeros_like(counts), np.zeros_like(counts)
    for experts in owned:
        own = lined[:, experts] = counts[:, experts]
        ends[:, experts] = own.T.cumsum().reshape(own.T.shape).T
    firsts, rounds = counts[rank].cumsum() - counts[rank], []
    for start in range(0, max(1, int(ends.max())), most):
        before, after = (np.clip(edge - (ends - lined), 0, lined) for edge in (start, start + most))
        lengths = after - before
        sent = [int(lengths[rank, experts].sum()) for experts in owned]
        rounds.append(Round(firsts + before[rank], lengths[rank], sent, lengths[:, owned[rank]]))
    return rounds


def assumed_rounds(slots: int, owned: Sequence[range], experts: int, case: Case) -> list[Round]:
    """The first rank's, for costing. At worst it sends and gets all that it can in every round."""
    if case is Case.USUAL:
        even = assumed_sizes(slots, experts, case)
        return plan_rounds(np.array([even] * len(owned), dtype=np.int64), owned, 0)
    most, ranks, rounds = capacity(slots, owned, experts), len(owned), []
    # A third round holds all that any later one does.
    for start in range(0, max(1, slots * ranks), most)[:3]:
        rows = min(most, slots * ranks - start)
        sent, received = min(slots, rows * ranks), np.zeros((ranks, len(owned[0])), dtype=np.int64)
        received[:, 0] = assumed_sizes(rows, ranks, Case.USUAL)
        lengths = np.array(assumed_sizes(sent, experts, case), dtype=np.int64)
        rounds.append(Round(lengths * 0, lengths, assumed_sizes(sent, ranks, Case.USUAL), received))
    return rounds
