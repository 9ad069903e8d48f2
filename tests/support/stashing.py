"""Custom functions that keep tensors on `ctx`, where saved-tensor hooks don't see them."""

import torch
from torch import nn

from support.models import Example


class StashesSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = {"slope": x.cos() * weight, "sine": x.sin()}
        return x.sin() * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.kept["slope"], (gradient * ctx.kept["sine"]).sum(0)


class StashesInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x.sin() * weight

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x.cos() * ctx.weight, (gradient * ctx.x.sin()).sum(0)


class StashesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y = (x + weight).tanh()
        ctx.y = y.detach()
        return y

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient * (1 - ctx.y.square())
        return gradient, gradient.sum(0)


STASHING = {"slope": StashesSlope, "inputs": StashesInputs, "output": StashesOutput}


class StashingLayer(nn.Linear):
    def __init__(self, function):
        super().__init__(64, 64)
        self.function, self.scale = function, nn.Parameter(torch.rand(64))

    def forward(self, x):
        return self.function.apply(super().forward(x), self.scale)


class StashingModel(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def stashing(name):
    layers = (StashingLayer(STASHING[name]) for _ in range(8))
    return Example(StashingModel(*layers), (torch.randn(1024, 64),))
