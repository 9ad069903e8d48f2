"""Says, once for each, which uses of a planned model the budget doesn't cover."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.modules.module import register_module_forward_pre_hook


class OutsideUses:
    """Those of one model that have been told of."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, what: str) -> None:
        """Warn of a use, unless that has been done."""
        if what not in self._told:
            self._told.add(what)
            warnings.warn(
                f"{what} runs outside the plan. Its numbers are right, but its memory is outside "
                "the budget.",
                stacklevel=1,
            )

    @contextmanager
    def telling_if_it_computes(self, what: str) -> Iterator[None]:
        """Tell of the code inside if it calls any module. Most methods only look things up."""
        if what in self._told:
            yield
            return

        def notice(*_: object) -> None:
            hook.remove()
            self.tell(what)

        with register_module_forward_pre_hook(notice) as hook:
            yield
