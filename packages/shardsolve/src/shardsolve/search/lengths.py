"""Finds the ops that would give a wrong number if the ranks' batches differed in length.

Each rank runs the graph with its own length. That is right for work on its own rows, and a count of
the whole batch's elements, such as batch times length, is summed over the ranks. But a statistic
of the whole batch can't be combined with one rank's length: no process would compute that.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import fx

from fxmeta import Dim, Size
from fxmeta.graph import Read, batch_inputs, batch_sizes, op_name, origin, signature_of, symbols_in
from shardsolve.search.rows import follow_rows, kind_of, results_of
from shardsolve.search.sites import Site, Value
from shardsolve.spmd import Operation, is_count

FILLING = {"scalar_tensor", "full", "full_like", "new_full", "fill", "rsub", "floor_divide"}
PAD = "Pad every rank's batch to the same length."
NORMALIZING = {"softmax", "log_softmax"}


def numbers_in(operation: Operation) -> list[Dim]:
    """The sizes among an op's arguments that are numbers in its arithmetic, and not its shape."""
    op, given = operation.op, (*operation.args, *dict(operation.kwargs).values())
    if torch.Tag.pointwise not in getattr(op, "tags", ()) and op_name(op) not in FILLING:
        return []
    return [value.expr for value in given if isinstance(value, Size)]


def fixed_lengths(graph: fx.GraphModule, sites: Mapping[fx.Node, Site]) -> dict[str, str]:
    """The symbols that must be equal on all ranks under any sharding, each with the reason."""
    flow, batch = follow_rows(sites, batch_inputs(graph)), batch_sizes(graph)
    rows = symbols_in(batch)
    # For values without rows, the lengths that they depend on.
    lengths: dict[Value, set[str]] = {}
    found: dict[str, str] = {}

    def fix(node: fx.Node, symbols: set[str], reason: str) -> None:
        for symbol in (symbols & signature_of(graph).shape_symbols) - rows:
            found.setdefault(symbol, f"{op_name(node.target)} in {origin(node)} {reason}")

    for node, site in sites.items():
        operation = site.operation
        if isinstance(read := node.target, Read):
            compared = symbols_in((read.size, *read.guards, *read.limits))  # type: ignore[arg-type]
            fix(node, compared, "compares a number from all ranks' rows with that length")
        numbers = [n for n in numbers_in(operation) if not is_count(n, batch)]
        for number in numbers:
            if rows & symbols_in([number]):
                fix(node, symbols_in([number]), "computes with the batch's size and that length")
        if node in flow.meetings and kind_of(site) in NORMALIZING:
            others = [n for n in operation.results[0] if not rows & symbols_in([n])]
            fix(node, symbols_in(others), "normalizes over all ranks' rows at each position")
        if any(value in flow.rows for value in (*site.sources, *results_of(site))):
            continue
        own = symbols_in(numbers).union(*(lengths.get(source, ()) for source in site.sources))
        if any(source in flow.summed for source in site.sources):
            fix(node, own, "combines a sum over all ranks with this rank's length")
        elif own := own | symbols_in(n for shape in operation.results for n in shape):
            lengths |= dict.fromkeys(results_of(site), own)
    return found


def refuse_ragged(fixed: Mapping[str, str], ragged: Collection[str]) -> None:
    """Raise if a length that differs between ranks is among the `fixed_lengths`."""
    if reason := next((fixed[name] for name in ragged if name in fixed), None):
        raise ValueError(f"The ranks' batches differ in length, and {reason}. {PAD}")


def mixing_op(graph: fx.GraphModule, sites: Mapping[fx.Node, Site], ragged: Collection[str]) -> str:
    """For a message, the first op that needs other ranks' rows at a length that differs, if any."""
    flow = follow_rows(sites, batch_inputs(graph))
    for node, site in sites.items():
        sizes = symbols_in(n for x in site.operation.operands for n in x.sizes)
        is_mixed = any(source in flow.summed for source in site.sources)
        is_gathered = node in flow.meetings or (node in flow.sums and node not in flow.slices)
        if (is_gathered or is_mixed) and not sizes.isdisjoint(ragged):
            return f", as {op_name(node.target)} in {origin(node)} does"
    return ""
