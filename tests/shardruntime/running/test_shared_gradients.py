"""Autograd hands one gradient to both terms of a sum. No two tensors may end up with it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.models import Example
from support.parity import assert_same_gradients
from support.ranks import on_ranks, parallel


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(8, 8)] * 2 + [(8,)] * 2 + [(4, 8)] * 2 + [(3,)] * 3
        self.w = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        w = self.w
        y = F.linear(x, w[0] + w[1]) + (w[2] + w[3])
        return (y + w[4] + w[5]).tanh().mean(), w[6] + w[7], w[8]


@pytest.mark.parametrize("outside_the_plan", [False, True])
@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor", "auto"])
@on_ranks(2)
def test_gradients_accumulate_once_and_the_callers_stay_whole(strategy, outside_the_plan):
    example = Example(Sums().double(), (torch.randn(4, 8).double(),))
    plain, module = copy.deepcopy(example.model), parallel(example, strategy=strategy)
    given = torch.ones(3, dtype=torch.float64)
    for side in (module.module if outside_the_plan else module, plain):
        for _ in range(3):
            torch.autograd.backward(side(*example.args), [None, given, given])
    assert given.tolist() == [1, 1, 1]
    assert_same_gradients(module, plain)
