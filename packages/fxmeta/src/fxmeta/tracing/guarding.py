"""Turns the reads of a trace into nodes that check them, and sizes the plan for their bounds.

Each condition goes to the last read whose symbol is in it. Reads that need no weight move to the
front, where waiting for the device stalls nothing. Updates of buffers move behind the last read, so
that a call which fails one has changed nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx

from fxmeta import _torch
from fxmeta.graph import (
    Read,
    RowCounts,
    Sizes,
    ancestors,
    compile_expression,
    evaluate,
    is_by_rows,
    read_symbols_in,
    size_symbol,
    tensor_specs,
    total,
    write_back,
)
from fxmeta.tracing.hints import Retrace
from fxmeta.tracing.reading import Asked, Reader
from fxmeta.tracing.symbols import Symbols

# How far below its bound to look for a size that the model's code takes.
MOST_STEPS = 4096
# A size without a bound that has outgrown a plan gets this much room in the next.
GROWTH = 1.25


class Guarding:
    """The reads of a finished trace, whose input symbols have their names."""

    def __init__(self, reader: Reader, symbols: Symbols) -> None:
        self.reader, self.symbols, self.asked = reader, symbols, reader.asked
        self.owners: dict[sympy.Symbol, Asked] = {}
        self.counts: dict[sympy.Symbol, RowCounts] = {}

    def name_symbols(self) -> None:
        """Name the symbols that reads define, and choose the values that they are planned for."""
        symbols, sizes = self.symbols, [x for x in self.asked if isinstance(x.size, torch.SymInt)]
        defined = set(symbols.renamed)
        self._check_defined(symbols.made.values(), defined)
        for asked in sizes:
            expr = _torch.expression(asked.size)
            if isinstance(expr, sympy.Symbol) and expr not in defined:
                self.owners[expr] = asked
                defined.add(expr)
            self._check_defined([asked.size], defined)
            if expr.is_Integer and not asked.is_early:
                self.reader.need_leaf(asked)
        real = {s: symbols.tracer.example_sizes[s] for s in symbols.renamed}
        real |= {symbol: total(asked.answer) for symbol, asked in self.owners.items()}
        guards = [guard for guard in symbols.relied_on() if guard.free_symbols & self.owners.keys()]
        is_equal = (_at(x.size, real) == total(x.answer) for x in sizes)
        if not (all(is_equal) and _hold(guards, real)):
            self.reader.fix_small_sizes()  # The model could tell a size of 0 or 1 from 2.
        for index, (symbol, asked) in enumerate(self.owners.items()):
            planned = self._planned(symbol, asked, real, guards)
            self._check_growing(symbol, asked, real, planned)
            real[symbol] = planned
            alike = (x for x in sizes if _torch.expression(x.size) == symbol)
            by_rows = asked.rows is not None and real[symbol] == _at(asked.bound, real)
            by_rows = by_rows and all(_rows(x) == _rows(asked) for x in alike)
            symbols.renamed[symbol] = name = size_symbol(f"{'r' if by_rows else 'v'}{index}")
            symbols.planned[symbol] = real[symbol]
            if by_rows:
                rows = _at(asked.rows, real)
                self.counts[name] = RowCounts(asked.rows, (real[symbol] // rows,) * rows)

    def _check_defined(self, sizes: Iterable[Any], defined: set[sympy.Symbol]) -> None:
        """Torch may have solved an equation for the earlier of two symbols."""
        missing = {s for size in sizes for s in _torch.expression(size).free_symbols} - defined
        if missing & self.reader.tracer.read_symbols:
            symbolic = (x for x in self.asked if isinstance(x.size, torch.SymInt))
            self.reader.lessons.exact |= {
                x.question for x in symbolic if _torch.expression(x.size) in missing
            }
            raise Retrace

    def _check_growing(
        self, symbol: sympy.Symbol, asked: Asked, sizes: dict[Any, int], planned: int
    ) -> None:
        """No one value is the worst case for both `x[:n]` and `x[n:]`."""
        values = self.reader.tracer.recorder.values.values()
        dims = {_torch.expression(n) for x in values for n in x.example.shape if type(n) is not int}
        steps = sorted({sizes[symbol], sizes[symbol] + 1, planned})
        for dim in (dim for dim in dims if dim.has(symbol)):
            found = [dim.subs({**sizes, symbol: n}) for n in steps]
            if found != sorted(found) and asked.is_early:
                self.reader.lessons.exact.add(asked.question)
                raise Retrace
            if found != sorted(found):
                self.reader.need_leaf(asked)

    def _planned(
        self, symbol: sympy.Symbol, asked: Asked, sizes: dict[Any, int], guards: list[sympy.Basic]
    ) -> int:
        """The largest value that the model's code takes."""
        own, value = [guard for guard in guards if symbol in guard.free_symbols], sizes[symbol]
        if asked.bound is not None:
            most = _at(asked.bound, sizes)
        else:
            has_grown = asked.question in self.reader.lessons.hints.answers
            most = int(value * GROWTH) if has_grown else value
        tried = range(most, max(value, most - MOST_STEPS), -1)
        return next((n for n in tried if _hold(own, {**sizes, symbol: n})), value)

    def complete(self, example: Sizes) -> None:
        """Add the counts of the fullest rows to the example's sizes."""
        for name, (rows, counts) in self.counts.items():
            example.counts[name] = RowCounts(self.symbols.dim(rows), counts)

    def add_checks(self, graph: fx.Graph, guards: Iterable[sympy.Basic], example: Sizes) -> None:
        """Give each read its op, with those of the guards that it is the last to bear on."""
        dim = self.symbols.dim
        sizes = {n for node in graph.nodes for spec in tensor_specs(node) for n in spec.sizes}
        varying = sorted((n for n in sizes if read_symbols_in([n])), key=str)
        limits = [size <= evaluate(size, example) for size in varying]  # type: ignore[operator]
        places = {
            self.symbols.renamed[symbol]: self.asked.index(x) for symbol, x in self.owners.items()
        }

        def last_at(index: int, conditions: Iterable[Any]) -> tuple[sympy.Basic, ...]:
            found = ((x, read_symbols_in([x])) for x in conditions)
            return tuple(
                x for x, own in found if own and max(map(places.__getitem__, own)) == index
            )

        guards = sorted(guards, key=str)
        for index, asked in enumerate(self.asked):
            size = None if asked.size is None else dim(asked.size)
            asked.node.target = Read(
                asked.question, index, asked.answer, size,
                dim(asked.rows) if is_by_rows(size) else None,
                last_at(index, guards), last_at(index, limits), asked.is_early,
                repr(asked.answer) if size is None else "",
            )  # fmt: skip
            asked.node.name = "read"


def order_reads(graph: fx.Graph) -> None:
    """Move early reads to the front, and updates behind the last read."""
    reads = [node for node in graph.nodes if isinstance(node.target, Read)]
    front = graph.find_nodes(op="placeholder")[-1]
    for node in ancestors(*(read for read in reads if read.target.is_early)):
        if node.op != "placeholder":
            front.append(node)
            front = node
    for write in reversed(graph.find_nodes(op="call_function", target=write_back)):
        if reads and write < (last := max(reads)):
            last.append(write)


def _rows(asked: Asked) -> Any:
    return _at(asked.rows, {}, is_whole=False), asked.answer


def _at(size: Any, sizes: Mapping[Any, int], is_whole: bool = True) -> Any:
    if not isinstance(size, torch.SymInt):
        return size
    found = _torch.expression(size).subs(sizes)
    return int(found) if is_whole else found


def _hold(guards: Iterable[sympy.Basic], sizes: Mapping[Any, int]) -> bool:
    named = {str(symbol): value for symbol, value in sizes.items()}
    try:
        return all(compile_expression(guard)(named) for guard in guards)
    except ZeroDivisionError:
        return False
