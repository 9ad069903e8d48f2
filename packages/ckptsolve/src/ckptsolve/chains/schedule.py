"""What to run, and in which order."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass


class Action(enum.Enum):
    """What a step does to its stage.

    A stage's *product* is its record (output included) after `RECORD`, and its bare output after
    `PIN` or `PASS`.

    Attributes:
        RECORD: Run forward and keep what the backward needs. The input stays.
        PIN: Run forward and keep only the output. The input stays.
        PASS: Like `PIN`, but free the input, which must be a bare output.
        BACKWARD: Run backward. Free the record, and the input if that is a bare output.
        OFFLOAD: Start copying the product out.
        RELEASE: Wait for that copy and free the product.
        PREFETCH: Allocate the product and start copying it back. Its next reader waits.
    """

    RECORD = "record"
    PIN = "pin"
    PASS = "pass"
    BACKWARD = "backward"
    OFFLOAD = "offload"
    RELEASE = "release"
    PREFETCH = "prefetch"

    @property
    def is_forward(self) -> bool:
        """Whether the step runs its stage forward."""
        return self in (Action.RECORD, Action.PIN, Action.PASS)

    @property
    def is_transfer(self) -> bool:
        """Whether the step concerns the link and computes nothing."""
        return self in (Action.OFFLOAD, Action.RELEASE, Action.PREFETCH)


@dataclass(frozen=True)
class Step:
    """One action on one stage.

    Attributes:
        action: What to do.
        stage: The stage's index in the chain.
        recording: For `RECORD`, an index into the stage's recordings. Other actions ignore it:
            a backward follows the record that it finds.
    """

    action: Action
    stage: int
    recording: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.action, Action):
            raise TypeError(f"action must be an Action, not {self.action!r}")
        for name, index in (("stage", self.stage), ("recording", self.recording)):
            if type(index) is not int or index < 0:
                raise ValueError(f"{name} must be an int that is not negative, not {index!r}")

    def __str__(self) -> str:
        way = f"/{self.recording}" if self.recording else ""
        return f"{self.action.value} {self.stage}{way}"


@dataclass(frozen=True)
class Schedule:
    """The steps of one forward and backward pass over a chain.

    It prints as `pin 0, pass 1..2, record 3/1, backward 3, ...`, where `/1` names a recording
    other than the first.
    """

    steps: tuple[Step, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", tuple(self.steps))
        for step in self.steps:
            if not isinstance(step, Step):
                raise TypeError(f"steps must be Step objects, not {step!r}")

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        parts = []
        for (action, way), group in itertools.groupby(self, lambda s: (s.action, s.recording)):
            direction = -1 if action in (Action.BACKWARD, Action.PREFETCH) else 1
            runs: list[list[int]] = []
            for step in group:
                if runs and step.stage == runs[-1][1] + direction:
                    runs[-1][1] = step.stage
                else:
                    runs.append([step.stage, step.stage])
            for first, last in runs:
                span = str(first) if first == last else f"{first}..{last}"
                parts.append(f"{action.value} {span}" + (f"/{way}" if way else ""))
        return ", ".join(parts)

    def to_json(self) -> list[list[str | int]]:
        """Return plain data for `json.dump`: an `[action, stage, recording]` list for each step."""
        return [[step.action.value, step.stage, step.recording] for step in self.steps]

    @classmethod
    def from_json(cls, data: object) -> Schedule:
        """Rebuild a schedule from what `to_json` gave. `replay` tells if it suits a chain.

        Raises:
            ValueError: If the data has another form.
        """
        if not isinstance(data, list | tuple):
            raise ValueError(f"a schedule is a list of steps, not a {type(data).__name__}")
        steps = []
        for index, entry in enumerate(data):
            if not isinstance(entry, list | tuple) or len(entry) != 3:
                raise ValueError(f"step {index} is not [action, stage, recording]: {entry!r:.80}")
            try:
                steps.append(Step(Action(entry[0]), entry[1], entry[2]))
            except ValueError as error:
                raise ValueError(f"step {index}: {error!s:.200}") from None
        return cls(tuple(steps))
