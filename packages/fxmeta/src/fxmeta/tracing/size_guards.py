"""Conditions on symbolic sizes that an op relies on, and that torch doesn't note."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Set
from typing import Any

import sympy
import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph import bind_arguments
from fxmeta.tracing.recorder import example_shape

aten = torch.ops.aten
# Their results' sizes are worked out as if each symbol were at least 2, which a count may not be.
CUTS = {aten.slice, aten.diagonal, aten.split, aten.chunk, aten.tensor_split, aten.diff}


def size_guards(
    op: Any, args: Any, kwargs: Any, read_symbols: Set[sympy.Basic]
) -> set[sympy.Basic]:
    """Those of one call."""
    if op.overloadpacket in (aten.squeeze, aten.squeeze_) and args[0].ndim:
        dims = args[1] if len(args) > 1 else range(args[0].ndim)
        sizes = [args[0].shape[d] for d in ([dims] if isinstance(dims, int) else dims)]
        return {sympy.Ne(size, 1) for size in _expressions(sizes)}
    if read_symbols and op.overloadpacket in CUTS:
        sizes = [args[0].shape[dim] for dim in _cut_dims(bind_arguments(op, args, kwargs))]
        return {size >= 2 for size in _expressions(sizes) if size.free_symbols & read_symbols}
    if read_symbols and op.overloadpacket in (aten.index_put, aten.index_put_):
        _match_counts(args[1], args[2], read_symbols)
    if op is aten.reshape.default:
        _fix_features(*args)
    return set()


def _expressions(sizes: Any) -> list[Any]:
    return [_torch.expression(size) for size in sizes if isinstance(size, torch.SymInt)]


def _cut_dims(named: dict[str, Any]) -> list[int]:
    """The dimensions that a call cuts, which are none for `x[:]`."""
    start, end, step = map(named.get, ("start", "end", "step"))
    is_plain = not any(isinstance(n, torch.SymInt) for n in (start, end, step))
    if is_plain and (start or 0, end in (None, sys.maxsize), step) == (0, True, 1):
        return []
    return [named[name] for name in ("dim", "dim1", "dim2") if name in named]


def _match_counts(indices: list[Any], values: Tensor, read_symbols: Set[sympy.Basic]) -> None:
    """Torch doesn't note that there are as many values as indices, and a plan has to know."""
    counts = (size for index in indices if index is not None for size in index.shape)
    for one, two in itertools.product(counts, values.shape):
        found = _expressions([one, two])
        if len(found) == 2 and all(size.free_symbols & read_symbols for size in found):
            bool(one == two)


def _fix_features(x: Tensor, shape: list[Any]) -> None:
    """In `patches.view(-1, 3, 14, 14)` the width is no length, and dividing a symbol is slow."""
    is_patches = x.is_floating_point() and x.ndim == 2 and len(shape) > 2
    is_patches = is_patches and all(type(size) is int for size in shape)
    if is_patches and math.prod(shape) == -example_shape(x)[1]:
        int(x.shape[1])
