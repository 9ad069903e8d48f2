"""Ops whose sizes a read has found. A rank works on what a mask picks from its own rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fxmeta import Dim
from fxmeta.graph import ctc_rows, is_by_rows, place_rows, places_of, select_rows
from shardsolve.rules.dims import names
from shardsolve.spmd import Factors, Operation, Place, register_rule


def _patterns(op: Operation, count: Dim) -> tuple[list[Any], list[Any], list[Any]]:
    """The factors of the tensor, of its mask, and of the picked rows."""
    x, mask = op.operands[:2]
    dims = names(x.ndim, range(is_by_rows(count), mask.ndim))
    return dims, dims[: mask.ndim], [None, *dims[mask.ndim :]]


def _with_rows(places: dict[str, Place], factors: Factors) -> dict[str, Place]:
    """The picked rows are cut where the mask's are, though they are another number."""
    return places | ({"d0": Place(0, 1, 1)} if "d0" in factors.sizes else {})


@register_rule(select_rows)
def select(op: Operation) -> Factors:
    dims, mask, picked = _patterns(op, op.results[0][0])
    factors = op.factors(
        [dims, mask],
        [picked],
        proposes=(),
        rewrite=lambda part: (op.target, (*op.operands, part.shape()[0]), {}),
    )
    return replace(factors, outputs=(_with_rows(factors.outputs[0], factors),), indivisible=("d0",))


@register_rule(place_rows)
def place(op: Operation) -> Factors:
    dims, mask, picked = _patterns(op, op.operands[2].sizes[0])
    factors = op.factors([dims, mask, picked], [dims], proposes=())
    return replace(
        factors,
        inputs=(*factors.inputs[:2], _with_rows(factors.inputs[2], factors)),
        indivisible=("d0",),
    )


@register_rule(places_of)
def nonzero(op: Operation) -> Factors:
    """They count the whole batch's rows, so each rank finds all of them."""
    return op.factors([[None] * op.operands[0].ndim], [[None, None]])


@register_rule(ctc_rows)
def ctc(op: Operation) -> Factors:
    return op.factors("_ b _, b _, b, b -> b")
