"""Says why a model is captured or planned again, and warns if that keeps happening."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Sequence

from fxmeta.state import Change

logger = logging.getLogger("fxmeta")
WARN_AT = 4


class Causes:
    """Counts how often each setting has led to a new graph."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def report(self, model: str, changes: Sequence[Change], is_planned: bool) -> None:
        """Log one line. With no changes, the cause is in the call's tensors."""
        what = "Planning" if is_planned else "Capturing"
        why = str(changes[0]) if changes else "no plan covers the sizes or kinds of its arguments"
        more = f", and {len(changes) - 1} more" * (len(changes) > 1)
        logger.info("%s %s again: %s%s", what, model, why, more)
        name = changes[0].name if changes else ""
        self._counts[name] += 1
        if self._counts[name] == WARN_AT:
            remedy = "Keep it in a tensor of one shape, or change it less often."
            warnings.warn(
                f"{model} keeps being {'planned' if is_planned else 'captured'} again, which is "
                f"slow: {why}. {remedy if changes else 'Plan with the largest batch.'}",
                stacklevel=1,
            )
