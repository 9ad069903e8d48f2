"""A custom function that loops over its rows fixes their number only if its results show it."""

import pytest
import torch
from torch import nn

import ckptsolve
from support.parity import assert_close, count_plans


class InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, result):
        ctx.save_for_backward(x)
        ctx.by_chunk = result == "by chunk"
        parts = [x[start : start + 4].square().sum(1) for start in range(0, x.shape[0], 4)]
        if result == "by row, from NumPy":  # Like a Triton kernel, it can't take fake tensors.
            parts = [torch.from_numpy(part.numpy()) for part in parts]
        return torch.stack([part.sum() for part in parts]) if ctx.by_chunk else fill(x, parts)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gradient = gradient.repeat_interleave(4)[: len(x)] if ctx.by_chunk else gradient
        return 2 * x * gradient[:, None], None


def fill(x, parts):
    result = x.new_empty(x.shape[0])
    for index, part in enumerate(parts):
        result[4 * index : 4 * index + 4] = part
    return result


class Chunked(nn.Linear):
    def forward(self, x, result):
        return InChunks.apply(super().forward(x), result).sqrt().mean()


@pytest.mark.parametrize(
    ("result", "plans"), [("by row", 1), ("by row, from NumPy", 1), ("by chunk", 3)]
)
def test_smaller_batches_get_the_right_gradient(result, plans):
    model = Chunked(5, 7)
    module = ckptsolve.fit(model, (torch.randn(11, 5), result), budget="1GiB", measure=False)
    for rows in (11, 6, 3):
        x = torch.randn(rows, 5)
        got, want = (torch.autograd.grad(m(x, result), model.weight) for m in (module, model))
        assert_close(*got, *want)
    assert count_plans(module) == plans
