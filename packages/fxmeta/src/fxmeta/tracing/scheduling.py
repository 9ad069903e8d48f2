"""Makes numbers on a schedule inputs of the ops that take them.

Torch turns a number into a C value before the tracer sees the op. So the op is recorded with the
plain value, and the one argument that has that value is then replaced. Where there is no such
argument, or the value may decide a shape or a kernel, the graph holds for that value alone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.graph import SYMBOLIC, bind_arguments, op_name
from fxmeta.state import Counted, Reference, Result, Scheduled, StateSlot, Tape, fixed, is_scheduled
from fxmeta.tracing.symbols import Symbols
from fxmeta.tracing.tracer import Tracer

DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
# Beside those of pointwise ops, the arguments that only take part in arithmetic.
ARITHMETIC = {
    **dict.fromkeys(DROPOUTS, ("p",)),
    **dict.fromkeys(("full", "full_like", "new_full"), ("fill_value",)),
    **dict.fromkeys(("fill", "masked_fill"), ("value",)),
    **dict.fromkeys(("addmm", "baddbmm"), ("alpha",)),
    **dict.fromkeys(("rsub", "multiply", "divide", "subtract", "where"), ("self", "other")),
    "scalar_tensor": ("s",),
    "leaky_relu": ("negative_slope",),
    "softplus": ("beta", "threshold"),
    "smooth_l1_loss": ("beta",),
    "huber_loss": ("delta",),
    "scaled_dot_product_attention": ("scale",),
}
OPERATORS: set[Any] = {Tensor.__rsub__, Tensor.__rtruediv__, Tensor.__pow__, Tensor.__ipow__}


class Scheduler:
    """The `NumberUser` of one trace.

    Attributes:
        names: Those of the numbers that get stand-ins.
        slots: The slots that got one.
    """

    # Makes a number one of the graph's further outputs, and gives its place among them.
    output: Callable[[Any], int]

    def __init__(self, tracer: Tracer, symbols: Symbols, names: Collection[str]) -> None:
        self.tracer, self.symbols, self.names = tracer, symbols, names
        self.tape = Tape()
        self.slots: set[StateSlot] = set()
        self._sizes: dict[Any, int] = {}

    def for_slot(self, slot: StateSlot, value: Any) -> Scheduled | None:
        """The stand-in for the number in a slot, if it is on a schedule."""
        if slot[0].label(slot[1]) not in self.names:
            return None
        self.slots.add(slot)
        return Scheduled(self, value, None, (Reference("slot", slot),))

    def operand(self, value: Any) -> tuple[Any, Any] | None:
        if not isinstance(value, SYMBOLIC):
            return None
        expr = _torch.expression(value)
        if expr.free_symbols & self.tracer.read_symbols:
            source = Counted(self.output(value), _torch.example_value(value))
            self.tape.entries.append((None, (source,)))
            return Result(len(self.tape.entries) - 1), source.example
        if expr not in self._sizes:
            self._sizes[expr] = len(self.tape.entries)
            self.tape.entries.append((None, ()))
        return Result(self._sizes[expr]), _torch.example_value(value)

    def finish(self) -> None:
        """Give the sizes on the tape their final symbols."""
        for expr, position in self._sizes.items():
            self.tape.entries[position] = None, (self.symbols.number(expr),)
        for position in (*self.tape.expected, *self.tracer.recorder.scheduled):
            sources = self.tape.sources_of(position) if self.tracer.read_symbols else ()
            if any(isinstance(source, Counted) for source in sources):
                raise TypeError("the graph can't wait for a number that it finds itself")

    def is_frozen(self) -> bool:
        return not self.tracer.spy

    def takes(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Whether a call hands a stand-in to torch's C code."""
        if not self.names or not _is_one_op(function):
            return False
        return any(map(is_scheduled, pytree.tree_leaves((args, kwargs))))

    def call_with_numbers(self, function: Any, args: Any, kwargs: Any) -> Any:
        is_literal = function in (torch.tensor, torch.as_tensor) and len(args) == 1
        if is_literal and is_scheduled(args[0]) and type(args[0].value) in (int, float):
            function, args = torch.full, ((), args[0])
        numbers = list(filter(is_scheduled, pytree.tree_leaves((args, kwargs))))
        args, kwargs = pytree.tree_map_only(is_scheduled, lambda n: n.value, (args, kwargs))
        nodes = self.tracer.recorder.graph.nodes
        last = next(iter(reversed(nodes)))
        result = function(*args, **kwargs)
        is_off = op_name(function).rstrip("_") in DROPOUTS and args[-1] is False
        if is_off or not self.is_frozen():
            return result
        # Torch computes with small constants, and forward may read such a result.
        is_free = _is_one_op(function) and getattr(result, "constant", None) is None
        new = self.tracer.recorder.nodes_after(last)
        for number in numbers:
            is_alone = sum(other.value == number.value for other in numbers) == 1
            if not (is_free and is_alone and self._link(number, new)):
                fixed(number)
        return result

    def _link(self, number: Any, nodes: list[fx.Node]) -> bool:
        if hasattr(number.value, "item"):
            number = number.item()
        found = [
            (node, index, name)
            for node in nodes
            if isinstance(node.target, _torch.OpOverload)
            for index, (name, x) in enumerate(_arguments(node).items())
            if type(x) in (int, float) and x == number.value
            if index < len(node.args) or name in node.kwargs
        ]
        if len(found) != 1:
            return False
        node, index, name = found[0]
        op: Any = node.target
        is_pointwise = torch.Tag.pointwise in op.tags and name != "decimals"
        if not (is_pointwise or name in ARITHMETIC.get(op_name(op), ())):
            return False
        if op_name(op) in DROPOUTS and not 0 < number < 1:
            return False
        if type(_arguments(node)[name]) is float and type(number.value) is int:
            number = number * 1.0
        source = self.tracer.recorder.argument(number)
        if name in node.kwargs:
            node.update_kwarg(name, source)
        else:
            node.update_arg(index, source)
        return True


def _arguments(node: Any) -> dict[str, Any]:
    return bind_arguments(node.target, node.args, node.kwargs)


def _is_one_op(function: Any) -> bool:
    """A function in Python may compute with a number before it hands it on."""
    return not isinstance(function, FunctionType) or function in OPERATORS
