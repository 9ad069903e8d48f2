"""The errors that users catch."""

from __future__ import annotations


class BudgetError(ValueError):
    """No plan fits the memory budget.

    Attributes:
        minimum_bytes: The smallest budget with which the same call is sure to succeed.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[type[BudgetError], tuple[str, int]]:
        return type(self), (str(self), self.minimum_bytes)


class CaptureError(RuntimeError):
    """The model does something that a graph cannot reproduce."""
