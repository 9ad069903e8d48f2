"""Symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
import torch.nn.attention
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from fxmeta._torch.fakes import FakeTensorMode


def new_size(env: ShapeEnv, name: str, example: int) -> torch.SymInt:
    """A symbolic size that is `example` for now."""
    from torch._dynamo.source import LocalSource

    source = LocalSource(name)
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)  # type: ignore[return-value]


def new_count(env: ShapeEnv, name: str, example: int) -> torch.SymInt:
    """The same for one that may be 0, so that Python's tests of that aren't simplified away."""
    from torch._dynamo.source import LocalSource

    source = LocalSource(name)
    symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC, positive=None)
    env.var_to_range[symbol] = env._default_value_range()
    return env.create_symintnode(symbol, hint=example, source=source)  # type: ignore[return-value]


def is_count(size: Any) -> bool:
    """Whether a size has a symbol from `new_count`."""
    symbols = (
        expression(size).free_symbols if isinstance(size, torch.SymInt | torch.SymFloat) else ()
    )
    return any(not symbol.is_positive for symbol in symbols)


def expression(value: Any) -> Any:
    """The sympy expression of a symbolic number, with what is known by now substituted."""
    return value.node.expr


def raw_expression(value: Any) -> Any:
    """The same as it was made, which is quicker to get."""
    return value.node._expr


def example_value(value: Any) -> Any:
    return value.node.hint


def python_source(expr: sympy.Basic) -> str:
    return PythonPrinter().doprint(expr)


@contextmanager
def without_guards(mode: FakeTensorMode) -> Iterator[list[Any]]:
    """Inside, code sees the example's sizes unguarded. Gives those that it makes plain numbers."""
    env: Any = mode.shape_env
    evaluate, fixed = env.evaluate_expr, []

    def noting(expression: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(expression, "is_integer", False) and expression.free_symbols:
            fixed.append(expression)
        return evaluate(expression, *args, **kwargs)

    # A cached result would later skip its guards too.
    was_caching, mode.cache_enabled, env.evaluate_expr = mode.cache_enabled, False, noting
    try:
        with env.suppress_guards():
            yield fixed
    finally:
        mode.cache_enabled = was_caching
        del env.evaluate_expr


def shape_environment() -> ShapeEnv:
    """Symbolic sizes, none of which may depend on a tensor's values."""
    return ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
