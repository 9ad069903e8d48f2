"""What every plan tells, whichever package made it."""

from __future__ import annotations

from typing import Protocol, runtime_checkable


@runtime_checkable
class StepPlan(Protocol):
    """The `.plan` of a planned module.

    `ckptsolve.Plan`, `shardruntime.Plan` and `shardruntime.Overlap` all have these attributes.
    """

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of a step on one device."""

    @property
    def seconds(self) -> float:
        """The predicted time of a step, with the optimizer's."""

    @property
    def budget(self) -> int | None:
        """The bytes that it was made for; `None` for a plan that was built without a budget."""

    @property
    def accumulate(self) -> bool:
        """Whether the peak allows for gradients that are there during forward."""
