"""The built-in sharding rules, a module for each family of ops. Importing one registers them."""

from shardsolve.rules import (  # noqa: F401
    attention,
    convolution,
    experts,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    selection,
    views,
)
from shardsolve.rules.experts import expert_factors
from shardsolve.rules.pointwise import CASTS

__all__ = ["CASTS", "expert_factors"]
