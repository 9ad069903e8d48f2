"""Keeps the casts that autocast makes inside a composite op."""

from __future__ import annotations

from typing import Any

import torch

from fxmeta import _torch
from fxmeta._torch import OpOverload
from fxmeta.graph import Autocast


def with_autocast(
    op: OpOverload, args: Any, kwargs: Any, kind: str, dtype: torch.dtype | None
) -> Any:
    """Wrap an op that autocast leaves alone but whose inner ops it casts."""
    if dtype is None or op.is_view or not _torch.is_composite(op):
        return op
    if _torch.has_autocast_rule(op, kind):
        return op
    wrapped = Autocast(op, kind, dtype)
    with _CastCounter() as within:
        wrapped(*args, **kwargs)
    if not within.casts:
        return op
    try:
        with _CastCounter() as without:
            op(*args, **kwargs)
    except RuntimeError:  # Its inputs' dtypes only agree once they are cast.
        return wrapped
    return op if without.casts == within.casts else wrapped


class _CastCounter(_torch.TorchDispatchMode):
    casts = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _torch.TO_COPY:
            self.casts += 1
        return op(*args, **(kwargs or {}))
