"""Matrix products."""

from __future__ import annotations

import re

import torch

from shardsolve.rules.dims import trailing
from shardsolve.spmd import Factors, Operation, register_rule

aten = torch.ops.aten


@register_rule(aten.linear)
def linear(op: Operation) -> Factors | None:
    if op["weight"].ndim != 2:
        return None
    leading = [f"d{d}" for d in range(op["input"].ndim - 1)]
    bias = [trailing([*leading, "n"], x.ndim) for x in op.operands[2:]]
    inputs = [[*leading, "k"], ["n", "k"], *bias]
    return op.factors(inputs, [[*leading, "n"]], broadcast=True, added=[2])


@register_rule(aten.matmul, aten.mm, aten.bmm, aten.mv, aten.dot)
def matmul(op: Operation) -> Factors:
    left, right = (x.ndim > 1 for x in op.operands)
    result = f"... {'m' if left else ''} {'n' if right else ''}"
    return op.factors(f"{'... m k' if left else 'k'}, {'... k n' if right else 'k'} -> {result}")


@register_rule(aten.addmm, aten.baddbmm)
def addmm(op: Operation) -> Factors:
    batch = ["b"] * (len(op.results[0]) - 2)
    result = [*batch, "m", "n"]
    inputs = [trailing(result, op["self"].ndim), [*batch, "m", "k"], [*batch, "k", "n"]]
    return op.factors(inputs, [result], broadcast=True, added=[0])


@register_rule(aten.outer)
def outer(op: Operation) -> Factors:
    return op.factors("m, n -> m n")


@register_rule(aten.einsum)
def einsum(op: Operation) -> Factors | None:
    equation = op["equation"].replace(" ", "")
    if "->" not in equation:
        letters = re.sub(r"[.,]", "", equation)
        once = sorted(letter for letter in letters if letters.count(letter) == 1)
        equation += ("->..." if "..." in equation else "->") + "".join(once)
    return op.factors(" ".join(re.findall(r"\.\.\.|->|.", equation)), broadcast=True)
