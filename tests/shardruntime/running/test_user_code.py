"""Leaves and custom functions whose values decide which weights get a gradient."""

import copy
import warnings

import pytest
import torch
from torch import nn

import ckptsolve
import shardsolve
from shardsolve.spmd import registry
from support.models import Example
from support.parity import assert_close, assert_same_step, whole
from support.ranks import on_ranks, parallel


class Experts(nn.ModuleList):
    def forward(self, x, choices):
        result = torch.zeros_like(x)
        for index in choices.unique().tolist():
            result = result + self[index](x) * (choices == index)[:, None]
        return result


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.experts = Experts(nn.Linear(4, 4, bias=False) for _ in range(3))
        self.double()

    def forward(self, x, choices):
        return self.experts(self.stem(x), choices).square().mean()


def routed(model, *choices):
    return Example(model, (torch.randn(4, 4).double(), torch.tensor(choices)))


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
@on_ranks(2)
def test_a_leaf_trains_the_weights_that_it_uses_and_no_others(strategy):
    plain = copy.deepcopy(model := Routed())
    module = parallel(routed(model, 0, 0, 0, 0), strategy=strategy, leaves=[Experts])
    with warnings.catch_warnings(action="error"):
        for choices in ((0, 0, 0, 0), (1, 1, 1, 1), (2, 0, 0, 2)):
            assert_same_step(module, plain, routed(plain, *choices))


class Either(nn.Module):
    def forward(self, first, second, choice):
        return (second if choice.any() else first).sin()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.either = nn.Linear(4, 4), nn.Linear(4, 4), Either()
        self.double()

    def forward(self, x, choices):
        return self.either(self.first(x), self.second(x), choices).sum()


def test_on_one_device_a_leaf_hands_a_gradient_to_an_input_that_its_trial_left_out():
    plain = copy.deepcopy(model := Branches())
    example = routed(model, 0, 0, 0, 0)
    module = ckptsolve.fit(*example, budget=None, measure=False, leaves=[Either])
    for choice in (0, 1):
        assert_same_step(module, plain, routed(plain, *[choice] * 4))


@on_ranks(2)
def test_ranks_that_split_a_leaf_may_use_different_weights():
    plain = copy.deepcopy(model := Routed())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_rules", registry.registered())
        shardsolve.register_rule(Experts)(lambda op: op.factors("_ _, _ _, _ _, b _, b -> b _"))
        module = parallel(routed(model, 0, 0, 0, 0), strategy="data", leaves=[Experts])
    with pytest.warns(UserWarning, match="Experts in experts .* weight decay"):
        assert_same_step(module, plain, routed(plain, 0, 1, 2, 2))


class Skipping(torch.autograd.Function):
    """It has no gradient for a scale of zeros."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        ctx.is_off = not scale.any()
        return x * (1 + scale)

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * (1 + scale), None if ctx.is_off else (gradient * x).sum(0)


class Scaled(nn.Linear):
    def forward(self, x):
        return Skipping.apply(x @ self.weight, self.bias).square().sum()


@on_ranks(2)
def test_zeros_in_place_of_a_functions_none_give_a_warning():
    example = Example(Scaled(4, 4).double(), (torch.randn(4, 4).double(),))
    plain, module = copy.deepcopy(example.model), parallel(example)
    with warnings.catch_warnings(action="error"):
        assert_same_step(module, plain, example)
    for side in (module, plain):
        nn.init.zeros_(side.bias)
    example.loss(plain).backward()
    with pytest.warns(UserWarning, match="Skipping in .* gave None .* weight decay"):
        example.loss(module).backward()
    assert_close(module.weight.grad, plain.weight.grad)
    assert module.bias.grad is None or not whole(module.bias.grad).any()


class Counting(torch.autograd.Function):
    """It has no gradient for `x` while all counts are 0, as made-up ones are."""

    @staticmethod
    def forward(ctx, x, counts):
        ctx.counts = counts[:, None] if counts.any() else None
        return x * counts[:, None]

    @staticmethod
    def backward(ctx, gradient):
        return None if ctx.counts is None else gradient * ctx.counts, None


class Counted(nn.Linear):
    def forward(self, x, counts):
        return (Counting.apply(x @ self.weight, counts) + self.bias).square().sum()


@pytest.mark.parametrize("plan", ["fit", "parallelize"])
@on_ranks(2)
def test_a_gradient_that_the_plan_did_not_expect_gives_a_warning(plan):
    example = routed(Counted(4, 4).double(), 0, 0, 0, 0)
    plain = copy.deepcopy(example.model)
    module = ckptsolve.fit(*example, budget=None) if plan == "fit" else parallel(example)
    with warnings.catch_warnings(action="error"):
        assert_same_step(module, plain, example)
    with pytest.warns(UserWarning, match="Counting in .* may be lost"):
        routed(plain, 1, 2, 0, 1).loss(module).backward()
