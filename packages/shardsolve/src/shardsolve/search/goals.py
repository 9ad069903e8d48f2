"""What a search minimises, and under which limit."""

from __future__ import annotations

from dataclasses import dataclass

from shardsolve.search.costs import (
    FORWARD,
    GRADIENTS,
    KEPT,
    RESTING,
    SECONDS,
    SLACK,
    STEPPING,
    TRANSIENT,
    Vector,
    vector,
)


@dataclass(frozen=True)
class Goal:
    """Minimise `seconds + price * peak`, with the peak at most `limit`.

    Attributes:
        limit: The most bytes a device may use, if any.
        price: Seconds that one byte of the peak is worth.
        recompute: The share of activations that a later pass will recompute instead of keeping.
        accumulate: Whether weight gradients are there during forward.
    """

    limit: float | None = None
    price: float = 0.0
    recompute: float = 0.0
    accumulate: bool = False

    @property
    def time_weights(self) -> Vector:
        """The step's time, but for communication that finds no compute to hide behind."""
        return vector({SECONDS: 1, FORWARD: self.recompute})

    @property
    def peak_weights(self) -> list[Vector]:
        """Memory at the turn from forward to backward, and at the optimizer's step."""
        turn = {RESTING: 1, KEPT: 1 - self.recompute, TRANSIENT: 1, GRADIENTS: self.accumulate}
        return [vector(turn), vector({RESTING: 1, GRADIENTS: 1, STEPPING: 1})]

    def seconds(self, total: Vector) -> float:
        return float(total @ self.time_weights + max(0.0, -total[SLACK]))

    def peak(self, total: Vector) -> float:
        return max(float(total @ weights) for weights in self.peak_weights)

    def score(self, total: Vector) -> float:
        """The objective; infinite over the limit."""
        peak = self.peak(total)
        over = self.limit is not None and peak > self.limit * (1 + 1e-9)
        return float("inf") if over else self.seconds(total) + self.price * peak
