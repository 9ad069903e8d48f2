"""The chain as arrays, and the compiler for the loops that read them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from ckptsolve.chains.chain import Chain

Bytes = NDArray[np.int64]
Seconds = NDArray[np.float64]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# More than any schedule needs, yet two of them add up without overflow.
NEVER = 2**62 - 1


def compiled(function: _Function) -> _Function:
    """Compile on first use, and keep the result on disk if there is somewhere to write it."""
    try:
        return cast(_Function, numba.njit(cache=True)(function))
    except RuntimeError:
        return cast(_Function, numba.njit(function))


class ChainArrays(NamedTuple):
    """A chain's numbers, indexed by stage, and then by recording where that matters."""

    elapsed: Seconds  # forward time before each stage, and after the last
    output: Bytes
    bare_peak: Bytes  # the output and scratch of a forward that does not record
    forward_background: Bytes
    backward_background: Bytes
    recordings: Bytes  # how many there are
    kept: Bytes
    record_peak: Bytes  # the record and its forward scratch
    backward_peak: Bytes  # the record, its backward scratch and the background
    backward_seconds: Seconds

    def quickest(self) -> Seconds:
        """The time of the stages before each stage, and of all, when nothing is recomputed."""
        return self.elapsed + np.append(0.0, np.cumsum(self.backward_seconds.min(axis=1)))


def chain_arrays(chain: Chain) -> ChainArrays:
    """Lay the chain out for the solvers.

    Times become multiples of one power of two, about 1e-12 of the step. Their sums are then exact
    in any order, so that rounding noise never decides a tie.
    """
    stages = chain.stages
    width = max(len(stage.recordings) for stage in stages)
    ways = [(stage.recordings * width)[:width] for stage in stages]
    forward = np.array([stage.forward_seconds for stage in stages])
    backward = np.array([[way.backward_seconds for way in row] for row in ways])
    total = forward.sum() + backward.max(axis=1).sum()
    tick = math.ldexp(1.0, max(math.frexp(total)[1] - 40, -1000))

    def of_stages(name: str) -> Bytes:
        return np.array([getattr(stage, name) for stage in stages], np.int64)

    def of_ways(name: str) -> Bytes:
        return np.array([[getattr(way, name) for way in row] for row in ways], np.int64)

    kept, background = of_ways("kept_bytes"), of_stages("backward_background")
    return ChainArrays(
        elapsed=np.concatenate([[0.0], np.cumsum(np.ceil(forward / tick) * tick)]),
        output=of_stages("output_bytes"),
        bare_peak=of_stages("output_bytes") + of_stages("forward_scratch"),
        forward_background=of_stages("forward_background"),
        backward_background=background,
        recordings=np.array([len(stage.recordings) for stage in stages], np.int64),
        kept=kept,
        record_peak=kept + of_ways("forward_scratch"),
        backward_peak=kept + of_ways("backward_scratch") + background[:, None],
        backward_seconds=np.ceil(backward / tick) * tick,
    )
