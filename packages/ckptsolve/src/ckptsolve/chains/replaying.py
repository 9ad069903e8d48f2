"""Check a schedule step by step, and find its time and peak. Shares no logic with the solvers."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ckptsolve.chains.chain import Chain, Recording, checked_amount
from ckptsolve.chains.schedule import Action, Schedule, Step


@dataclass(frozen=True)
class TimedStep:
    """One step of a replayed schedule.

    Attributes:
        step: The step.
        start: When it starts, after any wait for the link.
        end: When it ends.
        peak_bytes: The most that is resident meanwhile.
    """

    step: Step
    start: float
    end: float
    peak_bytes: int


@dataclass(frozen=True)
class Transfer:
    """One copy of a stage's product over the offload link.

    Attributes:
        action: `OFFLOAD` or `PREFETCH`.
        stage: The stage's index.
        bytes: The product's size.
        start: When the link starts on it.
        end: When it is done.
    """

    action: Action
    stage: int
    bytes: int
    start: float
    end: float


@dataclass(frozen=True)
class Replay:
    """What a schedule costs.

    Attributes:
        seconds: From the first forward to the end of the last backward.
        peak_bytes: The most that is resident, with the chain's input and the background.
        stall_seconds: The part of `seconds` spent waiting for the link.
        steps: One entry for each step of the schedule.
        transfers: The copies, in the order in which the link makes them.
    """

    seconds: float
    peak_bytes: int
    stall_seconds: float
    steps: tuple[TimedStep, ...] = field(repr=False)
    transfers: tuple[Transfer, ...] = field(repr=False)

    @property
    def offloaded_bytes(self) -> int:
        """The bytes that are copied out."""
        return sum(copy.bytes for copy in self.transfers if copy.action is Action.OFFLOAD)


def replay(chain: Chain, schedule: Schedule, bandwidth: float = 0.0) -> Replay:
    """Run a schedule on paper.

    A legal schedule begins with the first sweep, which runs every stage once, in order, and
    records the last. It then runs each backward once, in reverse, and leaves nothing behind. One
    link makes the copies in the order asked, beside the computation. Memory depends on the order
    of the steps alone, so a link that is slower than promised costs time but never memory.

    Args:
        chain: The costs.
        schedule: The steps, from any source.
        bandwidth: The link's bytes per second; zero if there is no link.

    Raises:
        ValueError: If the schedule is illegal. The message names the step and the reason.
    """
    machine = _Machine(chain, checked_amount("bandwidth", bandwidth))
    timed = []
    for index, step in enumerate(schedule.steps):
        try:
            timed.append(machine.run(step))
        except _IllegalStep as reason:
            raise ValueError(f"step {index} ({step}) is illegal: {reason}") from None
    if machine.next_backward >= 0:
        raise ValueError(f"the schedule ends before backward {machine.next_backward}")
    peak = max(entry.peak_bytes for entry in timed)
    return Replay(machine.clock, peak, machine.stall, tuple(timed), tuple(machine.transfers))


def verified(chain: Chain, schedule: Schedule, budget: int, bandwidth: float = 0.0) -> Schedule:
    """The gate through which every solver's answer leaves."""
    peak = replay(chain, schedule, bandwidth).peak_bytes
    if peak > budget:
        raise RuntimeError(f"solver bug: its schedule peaks at {peak} bytes, over {budget}")
    return schedule


class _IllegalStep(Exception):
    pass


class _Whereabouts(enum.Enum):
    RESIDENT = "resident"
    LEAVING = "being offloaded"
    AWAY = "offloaded"


@dataclass
class _Product:
    bytes: int
    recording: Recording | None
    place: _Whereabouts = _Whereabouts.RESIDENT
    copy_ends: float = 0.0


class _Machine:
    def __init__(self, chain: Chain, bandwidth: float) -> None:
        self.stages = chain.stages
        self.bandwidth = bandwidth
        self.products: dict[int, _Product] = {}
        self.resident = chain.input_bytes
        self.background = 0
        self.swept = 0
        self.next_backward = len(chain) - 1
        self.clock = self.stall = 0.0
        self.transfers: list[Transfer] = []

    def run(self, step: Step) -> TimedStep:
        if step.stage >= len(self.stages):
            raise _IllegalStep(f"the chain has {len(self.stages)} stages")
        if step.stage > self.next_backward:
            raise _IllegalStep("that stage's backward has already run")
        if self.swept == len(self.stages):
            self.background = self.stages[self.next_backward].backward_background
        if step.action is Action.BACKWARD:
            seconds, peak = self._backward(step.stage)
        elif step.action.is_forward:
            seconds, peak = self._forward(step)
        else:
            seconds, peak = 0.0, self._transfer(step)
        start = self.clock
        self.clock += seconds
        return TimedStep(step, start, self.clock, peak + self.background)

    def _forward(self, step: Step) -> tuple[float, int]:
        index, stage = step.stage, self.stages[step.stage]
        if self.swept < len(self.stages):
            if index != self.swept:
                raise _IllegalStep(f"the first sweep is at stage {self.swept}")
            if index == len(self.stages) - 1 and step.action is not Action.RECORD:
                raise _IllegalStep("the first sweep must record the last stage")
            self.swept += 1
            self.background = stage.forward_background
        if index in self.products:
            raise _IllegalStep("the stage's product already exists")
        if step.action is Action.RECORD:
            if step.recording >= len(stage.recordings):
                raise _IllegalStep(f"the stage has {len(stage.recordings)} recordings")
            way = stage.recordings[step.recording]
            product, scratch = _Product(way.kept_bytes, way), way.forward_scratch
        elif index == self.next_backward:
            raise _IllegalStep("nothing will read its output")
        else:
            product, scratch = _Product(stage.output_bytes, None), stage.forward_scratch
        source = self._read(index - 1) if index else None
        self.products[index] = product
        self.resident += product.bytes
        peak = self.resident + scratch
        if step.action is Action.PASS:
            if source is None or source.recording is not None:
                raise _IllegalStep("only a bare output can be freed")
            self._free(index - 1)
        return stage.forward_seconds, peak

    def _backward(self, index: int) -> tuple[float, int]:
        if index != self.next_backward:
            raise _IllegalStep(f"backward {self.next_backward} comes first")
        way = self._read(index).recording
        if way is None:
            raise _IllegalStep("the stage is not recorded")
        source = self._read(index - 1) if index else None
        peak = self.resident + way.backward_scratch
        self._free(index)
        if source is not None and source.recording is None:
            self._free(index - 1)
        self.next_backward -= 1
        return way.backward_seconds, peak

    def _transfer(self, step: Step) -> int:
        if not self.bandwidth:
            raise _IllegalStep("there is no link (bandwidth is 0)")
        product = self._product(step.stage)
        before, after = {
            Action.OFFLOAD: (_Whereabouts.RESIDENT, _Whereabouts.LEAVING),
            Action.RELEASE: (_Whereabouts.LEAVING, _Whereabouts.AWAY),
            Action.PREFETCH: (_Whereabouts.AWAY, _Whereabouts.RESIDENT),
        }[step.action]
        if product.place is not before:
            raise _IllegalStep(f"the product is {product.place.value}, not {before.value}")
        product.place = after
        if step.action is Action.RELEASE:
            if self.swept <= step.stage + 1:
                raise _IllegalStep(f"stage {step.stage + 1} has not read the product yet")
            self._wait_until(product.copy_ends)
            self.resident -= product.bytes
            return self.resident + product.bytes
        if step.action is Action.PREFETCH:
            self.resident += product.bytes
        start = max(self.clock, self.transfers[-1].end if self.transfers else 0.0)
        product.copy_ends = end = start + product.bytes / self.bandwidth
        self.transfers.append(Transfer(step.action, step.stage, product.bytes, start, end))
        return self.resident

    def _product(self, index: int) -> _Product:
        if index not in self.products:
            raise _IllegalStep(f"the product of stage {index} does not exist")
        return self.products[index]

    def _read(self, index: int) -> _Product:
        product = self._product(index)
        if product.place is _Whereabouts.AWAY:
            raise _IllegalStep(f"the product of stage {index} is offloaded")
        if product.place is _Whereabouts.RESIDENT:
            self._wait_until(product.copy_ends)
        return product

    def _free(self, index: int) -> None:
        if self.products[index].place is _Whereabouts.LEAVING:
            raise _IllegalStep(f"it frees the product of stage {index}, which is being offloaded")
        self.resident -= self.products.pop(index).bytes

    def _wait_until(self, moment: float) -> None:
        if moment > self.clock:
            self.stall += moment - self.clock
            self.clock = moment
