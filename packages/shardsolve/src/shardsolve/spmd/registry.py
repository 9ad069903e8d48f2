"""Which rule describes which op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from shardsolve import _torch
from shardsolve.spmd.operation import Factors, Operation

Rule = Callable[[Operation], Factors | None]
_rules: dict[Any, Rule] = {}


def register_rule(*ops: Any) -> Callable[[Rule], Rule]:
    """Say how an op may be sharded. An op without a rule runs whole on every rank.

    The rule gets an `Operation` and returns its `factors(...)`, or `None` to keep this call whole.
    Try it with `check_rule`.

    Example:
        ```python
        @shardsolve.register_rule(ScaledProduct)
        def scaled_product(op):
            return op.factors("... k, n k -> ... n")
        ```

    Args:
        *ops: Ops, single overloads, custom `autograd.Function`s, or classes of leaf modules, whose
            parameters and buffers are their first tensor arguments.
    """

    def register(rule: Rule) -> Rule:
        _rules.update({_torch.overload_of(op): rule for op in ops})
        return rule

    return register


def find_rule(op: Any) -> Rule | None:
    """The most specific rule for an op: its own, its packet's or class's, or that of a tag."""
    tags = () if isinstance(op, nn.Module) else getattr(op, "tags", ())
    keys = (op, getattr(op, "overloadpacket", None), type(op), *tags)
    return next((_rules[key] for key in keys if key in _rules), None)


def registered() -> dict[Any, Rule]:
    """All rules, by what they were registered for."""
    return dict(_rules)
