"""The part of a plan that says which weights, gradients and state rest off the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# As `RestingMemory.parts` names them, in the order of a `WeightPlacement`'s fields.
KINDS = ("weights", "gradients", "optimizer state")


@dataclass(frozen=True)
class WeightPlacement:
    """The parameters whose value, gradient or optimizer state is offloaded, by name."""

    values: frozenset[str] = frozenset()
    gradients: frozenset[str] = frozenset()
    states: frozenset[str] = frozenset()

    @property
    def by_kind(self) -> dict[str, frozenset[str]]:
        """The same under the names that people see."""
        return dict(zip(KINDS, (self.values, self.gradients, self.states), strict=True))

    def __bool__(self) -> bool:
        return any(self.by_kind.values())

    def __or__(self, other: WeightPlacement) -> WeightPlacement:
        return WeightPlacement(
            *(names | other.by_kind[kind] for kind, names in self.by_kind.items())
        )

    def to_dict(self) -> dict[str, list[str]]:
        """As plain data."""
        return {kind: sorted(names) for kind, names in self.by_kind.items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Sequence[str]]) -> WeightPlacement:
        """The inverse. A kind may be left out."""
        return cls(*(frozenset(data.get(kind, ())) for kind in KINDS))


class Hold(NamedTuple):
    """A weight or a gradient that is on the device from before one step until after another."""

    name: str
    first: int
    last: int


class Stepping(NamedTuple):
    """How the optimizer's step is streamed.

    Attributes:
        part_bytes: The weights' bytes that an elementwise optimizer steps at a time.
        overlaps: Whether any other has room to fetch one weight while it steps another.
    """

    part_bytes: int
    overlaps: bool


@dataclass(frozen=True, eq=False)
class Streaming:
    """When offloaded tensors cross the link during a schedule, and what that changes.

    Attributes:
        placement: What is offloaded.
        values: When the weights are on the device.
        gradients: For each gradient, from the step that completes it until it has left.
        stepping: For the optimizer's step; `None` if that finds all on the device.
        peak_bytes: The whole step's peak.
        seconds: What the copies add to its time.
        optimizer_seconds: The part of that in the optimizer's step.
        resting: The bytes of each kind that rest off the device.
        host_bytes: All that a step has off the device at once, with its activations.
        moved_bytes: What comes to the device in a step, and what leaves it, without activations.
        adding_bytes: The most that adding a step's gradients to earlier ones fetches at once.
        changes: For each kind of memory, the change in each step, and last in the optimizer's.
        bandwidth: The link's bytes a second that the copies are timed for.
    """

    placement: WeightPlacement
    values: Sequence[Hold]
    gradients: Sequence[Hold]
    stepping: Stepping | None
    peak_bytes: int
    seconds: float
    optimizer_seconds: float
    resting: Mapping[str, int]
    host_bytes: int
    moved_bytes: tuple[int, int]
    adding_bytes: int
    changes: Mapping[str, Sequence[int]]
    bandwidth: float
