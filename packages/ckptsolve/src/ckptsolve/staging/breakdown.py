"""What a plan's memory consists of at the peak of each step, found by simulating it again."""

from __future__ import annotations

from collections import Counter
from itertools import chain

from torch import fx

from ckptsolve.staging.plan import Plan, is_weight_copy
from ckptsolve.staging.prediction import predict
from ckptsolve.staging.segments import Forward, Segment
from ckptsolve.staging.stage_memory import StageMemory
from fxmeta import Lifetime
from fxmeta.costing import SimulatedStorage
from fxmeta.graph import node_meta


def memory_by_kind(plan: Plan) -> list[Counter[str]]:
    """Bytes by kind for each step, which sum to its `peak_bytes`, and last for the optimizer's."""
    memory, resting, device = _TalliedMemory(plan), plan.resting, plan.stages.device
    predict(plan.stages, plan.schedule, resting, plan.accumulate, device.host_bandwidth, memory)
    stepping = memory.tally()
    stepping["temporaries"] += resting.optimizer.scratch_bytes
    fixed = Counter(resting.parts | {"temporaries": device.workspace_bytes})
    fixed["gradients"] = plan.accumulate * resting.accumulated_bytes
    return [fixed + kinds for kinds in (*memory.tallies, stepping)]


class _TalliedMemory(StageMemory):
    """Counts what is alive when a step first reaches the peak that the plan has for it."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.stages.device, plan.stages.flow)
        self.tallies: list[Counter[str]] = []
        self._peaks = (step.peak_bytes for step in plan.steps)
        self._awaited: int | None = None
        self._alive: list[tuple[Lifetime, bool]] = []
        self._is_repeating = False

    def restart_peak(self) -> None:
        super().restart_peak()
        self._awaited = next(self._peaks)
        self._tally_at_peak()

    def allocate(self, nbytes: int, kind: str, owner: fx.Node | None = None) -> SimulatedStorage:
        block = super().allocate(nbytes, kind, owner)
        if nbytes and kind != "resting":
            self._alive.append((block.lifetime, self._is_repeating))
        self._tally_at_peak()
        return block

    def work(self, seconds: float, scratch: int, owner: fx.Node | None = None) -> None:
        block = self.allocate(scratch, "scratch", owner)
        super().work(seconds, 0)
        del block

    def run_forward(self, segment: Segment, forward: Forward) -> None:
        self._is_repeating = not forward.is_first
        super().run_forward(segment, forward)
        self._is_repeating = False

    def _redo(self, segment: Segment) -> None:
        self._is_repeating = True
        super()._redo(segment)
        self._is_repeating = False

    def _tally_at_peak(self) -> None:
        if self.totals.resident == self._awaited:
            self.tallies.append(self.tally())
            self._awaited = None

    def tally(self) -> Counter[str]:
        """What is on the device now, beside the resting memory."""
        self._alive = [entry for entry in self._alive if entry[0].end is None]
        away = set(map(id, chain(*self._away.values())))
        kinds: Counter[str] = Counter()
        for lifetime, is_repeated in self._alive:
            if id(lifetime) not in away:
                kinds[_kind(lifetime, is_repeated)] += lifetime.nbytes
        return kinds


def _kind(lifetime: Lifetime, is_repeated: bool) -> str:
    owner = lifetime.owner
    is_weight = owner is not None and (owner.op == "get_attr" or is_weight_copy(owner))
    if lifetime.kind == "activation":
        return "weight copies" if is_weight else "recomputed" if is_repeated else "activations"
    if lifetime.kind == "scratch":
        return "buffers" if owner and node_meta(owner).get("collective") else "temporaries"
    return "gradients" if is_weight else "temporaries"
