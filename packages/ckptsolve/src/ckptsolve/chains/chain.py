"""A training step as a chain of numbers: all that the solvers know about a model."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

MAX_STAGES = 1000
# A pebibyte: sums over a whole chain then stay far inside 64 bits.
MAX_BYTES = 2**50


def checked_bytes(name: str, value: object) -> int:
    """Return `value` as an `int`, or say why it is not a size."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number of bytes, not {value!r}")
    if not 0 <= int(value) <= MAX_BYTES:
        raise ValueError(f"{name} must be between 0 and {MAX_BYTES} bytes, not {value}")
    return int(value)


def checked_amount(name: str, value: object) -> float:
    """Return `value` as a `float`, or say why it is not a time or a rate."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def _check_fields(owner: object, sizes: Sequence[str], times: Sequence[str] = ()) -> None:
    for name in sizes:
        object.__setattr__(owner, name, checked_bytes(name, getattr(owner, name)))
    for name in times:
        object.__setattr__(owner, name, checked_amount(name, getattr(owner, name)))


@dataclass(frozen=True)
class Recording:
    """One way to run a stage so that its backward can follow.

    Attributes:
        kept_bytes: What stays for the backward, with the stage's output and without its input.
        forward_scratch: The forward's peak above `kept_bytes`.
        backward_scratch: The backward's peak above what is resident when it starts. It includes
            the new gradients of the input and of the parameters.
        backward_seconds: The backward's time, including whatever it has to redo.
    """

    kept_bytes: int
    forward_scratch: int
    backward_scratch: int
    backward_seconds: float

    def __post_init__(self) -> None:
        sizes = ("kept_bytes", "forward_scratch", "backward_scratch")
        _check_fields(self, sizes, ("backward_seconds",))


@dataclass(frozen=True)
class Stage:
    """A piece of the model that reads the previous stage's output.

    Background bytes are resident outside the chain; no schedule can free or offload them.

    Attributes:
        forward_seconds: The time of one forward, recorded or not.
        output_bytes: The size of the output.
        forward_scratch: The peak above the output of a forward that does not record.
        recordings: The ways to record the stage; at least one.
        forward_background: Background while the stage runs in the first sweep.
        backward_background: Background from the end of the next stage's backward (of the first
            sweep, for the last stage) to the end of this stage's: the incoming gradient, the
            parameter gradients of later stages, side values. Recomputation in that span pays it.
        name: A label for people.
    """

    forward_seconds: float
    output_bytes: int
    forward_scratch: int
    recordings: tuple[Recording, ...]
    forward_background: int = 0
    backward_background: int = 0
    name: str = ""

    def __post_init__(self) -> None:
        sizes = ("output_bytes", "forward_scratch", "forward_background", "backward_background")
        _check_fields(self, sizes, ("forward_seconds",))
        object.__setattr__(self, "recordings", tuple(self.recordings))
        if not self.recordings:
            raise ValueError(f"stage {self.name!r} needs at least one recording")
        for recording in self.recordings:
            if not isinstance(recording, Recording):
                raise TypeError(f"recordings must be Recording objects, not {recording!r}")
            if recording.kept_bytes < self.output_bytes:
                raise ValueError(
                    f"kept_bytes includes the output, but stage {self.name!r} keeps "
                    f"{recording.kept_bytes} bytes and outputs {self.output_bytes}"
                )

    @property
    def fastest_recording(self) -> int:
        """The index of the recording with the quickest backward; of equals, the smallest."""
        costs = [(way.backward_seconds, way.kept_bytes) for way in self.recordings]
        return costs.index(min(costs))


@dataclass(frozen=True)
class Chain:
    """Stages that run forward in order and then backward in reverse.

    Attributes:
        stages: From 1 to 1,000 stages. The last one's backward follows the first sweep.
        input_bytes: The first stage's input, which the caller holds throughout.
    """

    stages: tuple[Stage, ...]
    input_bytes: int = 0

    def __post_init__(self) -> None:
        _check_fields(self, ("input_bytes",))
        object.__setattr__(self, "stages", tuple(self.stages))
        if not 1 <= len(self.stages) <= MAX_STAGES:
            raise ValueError(f"a chain has 1 to {MAX_STAGES} stages, not {len(self.stages)}")
        for stage in self.stages:
            if not isinstance(stage, Stage):
                raise TypeError(f"stages must be Stage objects, not {stage!r}")

    def __len__(self) -> int:
        return len(self.stages)

    @classmethod
    def from_lists(
        cls,
        forward_seconds: Sequence[float],
        backward_seconds: Sequence[float],
        output_bytes: Sequence[int],
        kept_bytes: Sequence[int],
        forward_scratch: Sequence[int] | None = None,
        backward_scratch: Sequence[int] | None = None,
        parameter_gradient_bytes: Sequence[int] | None = None,
        *,
        input_bytes: int = 0,
    ) -> Chain:
        """Build the textbook chain, where a value's gradient is as large as the value.

        Every list has one entry for each stage.

        Args:
            forward_seconds: Forward times.
            backward_seconds: Backward times.
            output_bytes: Output sizes.
            kept_bytes: What each stage keeps for its backward, output included.
            forward_scratch: Forward scratch, recording or not. Zero by default.
            backward_scratch: Backward scratch, with the input's gradient and without parameter
                gradients. By default, just the input's gradient.
            parameter_gradient_bytes: What each backward allocates and leaves for good.
            input_bytes: The size of the chain's input.

        Example:
            >>> len(Chain.from_lists([1.0] * 8, [2.0] * 8, [10] * 8, [50] * 8))
            8
        """
        count = len(forward_seconds)
        if forward_scratch is None:
            forward_scratch = [0] * count
        if backward_scratch is None:
            backward_scratch = [input_bytes, *output_bytes][:count]
        gradients = [0] * count if parameter_gradient_bytes is None else parameter_gradient_bytes
        for name, values in (
            ("backward_seconds", backward_seconds),
            ("output_bytes", output_bytes),
            ("kept_bytes", kept_bytes),
            ("forward_scratch", forward_scratch),
            ("backward_scratch", backward_scratch),
            ("parameter_gradient_bytes", gradients),
        ):
            if len(values) != count:
                raise ValueError(f"{name} has {len(values)} entries for {count} stages")
        stages = []
        later_gradients = 0
        for i in reversed(range(count)):
            own = checked_bytes("parameter_gradient_bytes", gradients[i])
            scratch = checked_bytes("backward_scratch", backward_scratch[i]) + own
            recording = Recording(kept_bytes[i], forward_scratch[i], scratch, backward_seconds[i])
            stages.append(
                Stage(
                    forward_seconds[i],
                    output_bytes[i],
                    forward_scratch[i],
                    (recording,),
                    backward_background=output_bytes[i] + later_gradients,
                    name=str(i),
                )
            )
            later_gradients += own
        return cls(tuple(reversed(stages)), input_bytes)
