"""Smaller versions of a call, to measure in its place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fxmeta.costing.op_calls import OpCall
from fxmeta.costing.origins import runs_users_code
from fxmeta.graph import TensorSpec, layers

# A size of 1 broadcasts, and gets kernels of its own.
LEAST_SIZE = 2


def halves(call: OpCall) -> Iterator[OpCall]:
    """The call with one size halved, the batch first. The op may refuse any of them."""
    weights = max(len(getattr(op, "state", ())) for op in layers(call.op))
    given = call.inputs[weights:]
    # A user's kernel is sure to take fewer rows, but may have its widths built in.
    stop = -1 if runs_users_code(call.op) else None
    sizes = (size for spec in given for size in spec.shape[:stop] or spec.shape)
    for size in dict.fromkeys(size for size in sizes if size >= 2 * LEAST_SIZE - 1):
        everywhere = tuple(_halved(spec, size, len(spec.shape)) for spec in given)
        in_front = tuple(_halved(spec, size, 1) for spec in given)
        in_first = (*in_front[:1], *given[1:])
        for inputs in dict.fromkeys((in_first, in_front, everywhere)):
            if inputs != given:
                smaller = replace(call, inputs=(*call.inputs[:weights], *inputs))
                yield smaller
                if (args := tuple(_in_shape(arg, size) for arg in call.args)) != call.args:
                    yield replace(smaller, args=args)


def _halved(spec: TensorSpec, size: int, dims: int) -> TensorSpec:
    """Halve a size wherever it is among the first `dims`."""
    shape = tuple(_half(n) if n == size and dim < dims else n for dim, n in enumerate(spec.shape))
    return spec if shape == spec.shape else spec.resized(shape)


def _in_shape(arg: Any, size: int) -> Any:
    """The same for an argument that spells out a shape."""
    if not isinstance(arg, tuple):
        return arg
    return tuple(_half(n) if type(n) is int and n == size else n for n in arg)


def _half(size: int) -> int:
    # Kernels are chosen by alignment, so keep that.
    step = 8 if size % 8 == 0 and size >= 32 else 1
    return -(-size // (2 * step)) * step
