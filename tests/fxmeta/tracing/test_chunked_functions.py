"""A custom function that loops over its rows fixes their number only if its results show it."""

import pytest
import torch
from torch import nn

import ckptsolve
from support.parity import assert_close, count_plans


class InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, by_chunk):
        ctx.save_for_backward(x)
        ctx.by_chunk = by_chunk
        parts = [x[start : start + 4].square().sum(1) for start in range(0, x.shape[0], 4)]
        return torch.stack([part.sum() for part in parts]) if by_chunk else fill(x, parts)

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
    def forward(self, x, by_chunk):
        return InChunks.apply(super().forward(x), by_chunk).sqrt().mean()


@pytest.mark.parametrize(("by_chunk", "plans"), [(False, 1), (True, 3)])
def test_smaller_batches_get_the_right_gradient(by_chunk, plans):
    model = Chunked(5, 7)
    module = ckptsolve.fit(model, (torch.randn(11, 5), by_chunk), budget="1GiB", measure=False)
    for rows in (11, 6, 3):
        x = torch.randn(rows, 5)
        got, want = (torch.autograd.grad(m(x, by_chunk), model.weight) for m in (module, model))
        assert_close(*got, *want)
    assert count_plans(module) == plans
