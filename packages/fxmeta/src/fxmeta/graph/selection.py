"""Ops that take the place of those whose results' sizes depend on values.

Each is told its size, which a `Read` has found. So it runs on fake tensors, and waits for nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch


def places_of(mask: Tensor, count: int) -> Tensor:
    """`mask.nonzero()`, which has `count` rows."""
    return torch.nonzero_static(mask, size=count, fill_value=0)


def select_rows(x: Tensor, mask: Tensor, count: int) -> Tensor:
    """`x[mask]`, for a mask over the leading dimensions with `count` elements set."""
    return torch.ops.aten.index.Tensor(x, places_of(mask, count).unbind(1))  # type: ignore[no-any-return]


def place_rows(x: Tensor, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """A copy of `x` after `x[mask] = values`, with a value for each element that is set."""
    return x.index_put(places_of(mask, values.shape[0]).unbind(1), values, accumulate)


def ctc_rows(
    log_probs: Tensor,
    targets: Tensor,
    input_padding: Tensor,
    target_padding: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Each row's CTC loss. It takes paddings for lengths, so that made-up zeros cost the most."""
    if isinstance(log_probs, _torch.FakeTensor):
        return _CtcWithoutValues.apply(log_probs, targets)  # type: ignore[no-any-return]
    lengths = log_probs.shape[0] - input_padding, targets.shape[1] - target_padding
    return torch.ctc_loss(log_probs, targets, *lengths, blank, 0, zero_infinity)


class _CtcWithoutValues(torch.autograd.Function):
    """Allocates what the kernel does for the longest targets."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, targets: Tensor) -> Tensor:
        steps, rows, _ = log_probs.shape
        alpha = log_probs.new_empty((rows, steps, 2 * targets.shape[1] + 1))
        ctx.save_for_backward(log_probs, targets, alpha, log_probs.new_empty((rows,)))
        return log_probs.new_empty((rows,))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        log_probs, _, alpha, _ = ctx.saved_tensors
        _beta = torch.empty_like(alpha)
        return torch.empty_like(log_probs), None
