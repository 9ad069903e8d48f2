"""The built-in sharding rules. Importing a module registers its rules."""

from shardsolve.rules import (  # noqa: F401
    attention,
    convolution,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    views,
)
