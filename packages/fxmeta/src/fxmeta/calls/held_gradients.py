"""Notices an output's gradient that the caller holds through backward.

A plan frees that gradient once it is used, as happens when it comes from a loss. Only the end of
backward shows whether it went.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from fxmeta import _torch
from fxmeta.graph import storage_of
from fxmeta.hardware import format_bytes


def watch_held_gradients(outputs: Sequence[Any], peak: int, budget: int | None) -> None:
    """Have backward warn if the outputs' gradients outlive it, and the budget has no room."""
    # A single number is a loss, whose gradient the plan holds to the end.
    watched = [y for y in outputs if isinstance(y, Tensor) and y.grad_fn and y.numel() > 1]
    if budget is None or (room := max(budget - peak, 0)) >= sum(y.nbytes for y in watched):
        return
    storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def arrive(gradients: Sequence[Tensor | None]) -> None:
        for gradient in gradients:
            if gradient is not None and (storage := storage_of(gradient)) is not None:
                is_expanded_number = storage.nbytes() <= gradient.element_size()
                storages.update(() if is_expanded_number else (storage,))
        _torch.after_backward(check)

    def check() -> None:
        held = sum(storage.nbytes() for storage in storages)
        storages.clear()
        if held > room:
            warnings.warn(
                f"{format_bytes(held)} of the outputs' gradients were held through backward, as by "
                "output.backward(gradient), so this step may have exceeded its budget. Call "
                "backward on a loss, or leave room for them.",
                stacklevel=1,
            )

    for node in {y.grad_fn for y in watched if y.grad_fn}:
        node.register_prehook(arrive)
