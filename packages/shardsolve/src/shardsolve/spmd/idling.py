"""What a rank does for an op when its piece is empty, as with a last batch of few rows.

Many kernels refuse empty tensors, or give them no gradient, and the rank would then skip a
collective that the others wait in. So an idle rank doesn't run the op at all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmeta.graph import evaluate
from shardsolve.spmd.frames import Frame
from shardsolve.spmd.layouts import P
from shardsolve.spmd.strategies import Strategy


def is_idle(strategy: Strategy, frame: Frame) -> bool:
    """Whether all of this rank's results are empty, or sums of nothing."""
    cuts = [cut for factor in strategy.part.factors for cut in factor.cuts]
    # If a mask has picked nothing at all, every rank does what one process would with that.
    if all(frame.bounds(*cut)[1] for cut in cuts) or not all(evaluate(n, frame) for n, _ in cuts):
        return False
    assert strategy.factors
    # A bias that this rank adds, or a buffer that it hands on, is more than nothing.
    adds = any(P in (strategy.inputs[index] or ()) for index in strategy.factors.added)
    return not (adds or strategy.factors.copies)


def idle_results(strategy: Strategy, frame: Frame, inputs: list[Tensor], on: Any) -> list[Tensor]:
    """Zeros in the shapes of the results, which give each input a gradient of zeros."""
    operation = strategy.operation
    triples = zip(operation.specs, operation.results, strategy.outputs, strict=True)
    results = [
        torch.zeros(frame.shape(sizes, layout), dtype=spec.dtype, device=on)
        for spec, sizes, layout in triples
    ]
    return [
        _Tied.apply([result], *inputs) if spec.requires_grad else result
        for result, spec in zip(results, operation.specs, strict=True)
    ]


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs]
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(
            torch.zeros(shape, dtype=dtype, device=device) if needed else None
            for (shape, dtype, device), needed in zip(
                ctx.inputs, ctx.needs_input_grad[1:], strict=True
            )
        )
