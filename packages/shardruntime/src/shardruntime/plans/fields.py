"""What a plan holds, for the code that prints and draws it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckptsolve.staging import WeightPlacement
from shardsolve import Cluster

VERSION = 7
# Follows an input's shape in `model["inputs"]`, where its rows aren't where they would be guessed.
BATCH_DIM = " with the batch dimension "


@dataclass(frozen=True)
class PlanFields:
    """The fields of `Plan`, which documents them."""

    mesh: tuple[int, ...]
    batch: str
    budget: int
    peak_bytes: int
    seconds: float
    strategy: str
    accumulate: bool
    precision: str | None
    compile: bool
    cluster: Cluster = field(repr=False)
    model: Mapping[str, Any] = field(repr=False)
    decisions: Mapping[str, Any] = field(repr=False)
    explanation: Mapping[str, Any] = field(repr=False)
    version: int = field(default=VERSION, repr=False)

    @property
    def micro_batches(self) -> int:
        """The number of parts that the batch runs in."""
        return int(self.decisions.get("micro_batches", 1))

    @property
    def offloaded(self) -> dict[str, list[str]]:
        """The parameters whose `"weights"`, `"gradients"` and `"optimizer state"` are offloaded."""
        return WeightPlacement.from_dict(self.decisions.get("offloaded", {})).to_dict()

    @property
    def host_bytes(self) -> int:
        """The most that a rank has off its device at once, which is what `host_budget` limits."""
        facts = self.explanation
        return int(facts.get("offloaded", {}).get("host_bytes", facts["offloaded_bytes"]))

    @property
    def pipeline_stages(self) -> int:
        """The number of pipeline stages, which lie along the first mesh axis; 1 for no pipeline."""
        return len(self.decisions.get("stages", [None]))
