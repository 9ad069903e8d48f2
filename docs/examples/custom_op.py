import dataclasses

import torch
from torch import nn

import fxmeta
import shardsolve


class SquaredProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.square() @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return 2 * x * (gradient @ weight), gradient.T @ x.square()


# --8<-- [start:rule]
@shardsolve.register_rule(SquaredProduct)
def squared_product(op):
    return op.factors("m k, n k -> m n")


x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
weight = torch.randn(5, 4, dtype=torch.float64, requires_grad=True)
print(shardsolve.check_rule(SquaredProduct.apply, x, weight, mesh=(2, 2)), "strategies are right")
# --8<-- [end:rule]


# --8<-- [start:cost]
@fxmeta.register_cost(SquaredProduct)
def twice_as_slow(call, cost):
    return dataclasses.replace(cost, forward_seconds=2 * cost.forward_seconds)


# --8<-- [end:cost]


class Layer(nn.Linear):
    def forward(self, x):
        return SquaredProduct.apply(x, self.weight)


graph = fxmeta.capture(Layer(4096, 4096, bias=False, device="meta"), (torch.empty(64, 4096),))
print(shardsolve.solve(graph, mesh=4, cluster="h100"))
