"""Notices a weight that is changed through `.data` between forward and its recomputation.

No version counter sees such a write, so a few values are compared. Reading them waits for the
device. A loop repeats its habits, so calls 1, 2, 4, 8 and so on are enough.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ckptsolve.staging import Plan

ELEMENTS = 8


class SpotChecks:
    """The weights that one plan reads again in backward."""

    def __init__(self, plan: Plan) -> None:
        forwards = plan.forwards.values()
        again = [f.sequence for f in forwards if not f.is_first]
        again += [f.redo.sequence for f in forwards if f.redo]
        self._names = {str(n.target) for s in again for n in s.inputs if n.op == "get_attr"}
        self._calls = 0

    def after_forward(self, weights: Mapping[str, Tensor]) -> Callable[[], None]:
        """Gives the check for the start of backward."""
        self._calls += 1
        names = self._names if self._calls.bit_count() == 1 else ()
        seen = {name: (weights[name].detach(), _sample(weights[name])) for name in names}

        def check() -> None:
            while seen:
                name, (weight, before) = seen.popitem()
                if _sample(weight) != before:
                    raise RuntimeError(
                        f"{name} has been modified by an inplace operation since forward, and "
                        "backward recomputes from it. Change it after backward."
                    )

        return check


def _sample(weight: Tensor) -> str:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    if not is_plain or weight.is_meta or not weight.numel():
        return ""
    row = weight.detach()[(0,) * (weight.ndim - 1)] if weight.ndim else weight.detach()[None]
    return repr(row[:ELEMENTS].tolist())  # As text, NaN equals itself.
