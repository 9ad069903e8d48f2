"""Pofo with a limit on the bytes that leave the device.

Pofo offloads what its link has time to move. So to offload less and recompute more, it is told
that the link is slower than it is.
"""

from __future__ import annotations

from ckptsolve.chains.chain import Chain
from ckptsolve.chains.pofo_solver import pofo
from ckptsolve.chains.replaying import replay
from ckptsolve.chains.schedule import Action, Schedule

# The last of these is so slow that only what can't be helped is moved.
SLOWDOWNS = (1, 1.5, 3, 1000)


def pofo_within(
    chain: Chain, budget: int, bandwidth: float, host_budget: float, slots: int
) -> Schedule | None:
    """A schedule within `budget` that offloads at most `host_budget`, if one is found."""
    schedule = pofo(chain, budget, bandwidth=bandwidth, slots=slots)
    if _offloaded(chain, schedule) <= host_budget:
        return schedule
    # At this rate, one forward pass is the time that it takes to fill the host.
    filling = host_budget / (sum(stage.forward_seconds for stage in chain.stages) or 1)
    for slowdown in SLOWDOWNS:
        schedule = pofo(chain, budget, bandwidth=min(bandwidth, filling) / slowdown, slots=slots)
        if _offloaded(chain, schedule) <= host_budget:
            return schedule
    return None


def _offloaded(chain: Chain, schedule: Schedule) -> int:
    transfers = replay(chain, schedule, bandwidth=1.0).transfers
    return sum(copy.bytes for copy in transfers if copy.action is Action.OFFLOAD)
