"""Learns from the calls whose values lead forward another way than their graph."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from fxmeta.calls.variants import Demand
from fxmeta.graph import Diverged
from fxmeta.state import Change
from fxmeta.tracing import Scope

# A line that has needed so many new graphs is no switch, but real control flow.
MOST_GRAPHS = 3


class Divergences:
    """What the next capture has to do differently."""

    def __init__(self) -> None:
        self._unfit: set[Scope] = set()
        self._trained: set[str] = set()
        self._answers: dict[str, set[str]] = defaultdict(set)
        self._line = self._text = ""

    def note(self, event: Diverged, demand: Demand) -> None:
        """Take in why a variant didn't suit a demand."""
        self._line, self._text = event.question.source if event.question else "", str(event)
        if event.trained:
            self._trained.add(event.trained)
        elif event.leaf is None:
            demand.answers = event.answers
        else:
            self._unfit.add(event.leaf)

    def cause(self, demand: Demand) -> list[Change]:
        """Why a demand needs a new variant, if that is for its values."""
        return [Change(f"a value ({self._line or self._text})")] if demand.diverged else []

    def hints(self, demand: Demand) -> dict[str, Any]:
        """For the capture of a demand's new variant."""
        if demand.diverged and self._line:
            # By the answers, so that a rank which captures twice counts as the others do.
            self._answers[self._line].add(repr((demand.answers, len(demand.diverged))))
        restless = {line for line, seen in self._answers.items() if len(seen) > MOST_GRAPHS}
        return {
            "unfit": frozenset(self._unfit),
            "trained": frozenset(self._trained),
            "restless": restless,
        }
