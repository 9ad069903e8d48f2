"""Splits a graph into what can run a micro-batch at a time, and what must see the whole batch.

    head    runs first, on the whole batch: checks, counts of labels, noise
    body    runs on each micro-batch. It gives rows, which are joined, and sums, which are added up
    tail    runs last, on the whole batch: all that follows where rows meet, and updates of buffers

Each node gets the earliest role that its inputs allow. A sum over rows stays in the body through
ops that are linear in it, so a loss of several terms mostly leaves the body as one number. What is
cheap and needs no rows of the body, as masks and rotary tables do, is made again by each part.

The three together compute what the graph does, whatever the model. A model whose rows meet early
only leaves little in the body, and is refused for that, as is one with batch norm in training.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from ckptsolve.batching.rewriting import NodeMaker, expose_rows
from ckptsolve.batching.rows import RowPlace, RowRule, RowTracker, aten_arguments, aten_name
from fxmeta import Device, OpCall, Size, TensorSpec
from fxmeta.costing import op_cost
from fxmeta.graph import (
    Read,
    batch_inputs,
    batch_sizes,
    copy_graph,
    graph_meta,
    input_names,
    is_parameter,
    needed_nodes,
    node_meta,
    op_name,
    origin,
    quotient,
    share_of,
    signature_of,
    spec_of,
    subgraph,
    symbols_in,
    tensor_inputs,
    tensor_specs,
    write_back,
)

# With less of the arithmetic in the body, micro-batches would save little.
LEAST_BODY_SHARE = 0.5
LINEAR = {"alias", "clone", "contiguous", "detach", "mean", "neg", "reshape", "select", "squeeze"}
LINEAR |= {"sum", "to", "unsqueeze"}


class UnsplittableError(ValueError):
    """A graph can't run in micro-batches. Its text says why."""


class Role(enum.Enum):
    """Where a node runs."""

    ANYWHERE = enum.auto()
    HEAD = enum.auto()
    BODY = enum.auto()
    SUM = enum.auto()
    TAIL = enum.auto()


class GraphPart(NamedTuple):
    """A graph, with the names under which its inputs and outputs pass between the parts."""

    graph: fx.GraphModule
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class BatchSplit:
    """A graph in three parts. `split_batch` makes one.

    Attributes:
        batch: The symbol for the number of rows.
        inputs: The names of the graph's inputs.
        head: What runs first, if anything does.
        body: What runs on each micro-batch, at the whole batch's size.
        tail: What runs last. It takes all of the graph's inputs, and gives its outputs.
        specs: Each value that passes between the parts.
        dims: The dimension of its rows, if it has any.
        loss: The body's output that backward is expected to start from, if that is one number.
        draws: Where the body draws random numbers, if it does.
    """

    batch: str
    inputs: tuple[str, ...]
    head: GraphPart | None
    body: GraphPart
    tail: GraphPart
    specs: dict[str, TensorSpec]
    dims: dict[str, int | None]
    loss: str | None
    draws: str | None

    @property
    def rows(self) -> int:
        """The example's number of rows."""
        return signature_of(self.body.graph).example[self.batch]


def split_batch(graph: fx.GraphModule, device: Device, rule: RowRule | None = None) -> BatchSplit:
    """Split a captured graph, which is left as it was.

    Args:
        graph: The graph of the whole batch.
        device: Any description, to count FLOPs with.
        rule: Says which of the user's ops work row by row; by default none does.

    Raises:
        UnsplittableError: If too little of it works row by row.
    """
    sizes, dims = batch_sizes(graph), batch_inputs(graph)
    if not sizes:
        raise UnsplittableError("no input has rows")
    if len(sizes) > 1 or not isinstance(batch := next(iter(sizes)), sympy.Symbol):
        raise UnsplittableError(
            "the model's code fixes the batch's size, as a loop over rows or int() of a size does. "
            "If an input has no rows and only happens to have that size, say so in batch_dims"
        )
    marks = {node.name: dims.get(node) for node in input_names(graph)}
    graph, rows = copy_graph(graph, runs=False), RowTracker(batch, rule)
    effects = [n for n in graph.graph.nodes if n.op == "call_function" and not n.users]
    for node in graph.graph.find_nodes(op="placeholder")[1:]:
        dim = node_meta(node)["batch_dim"] = marks.get(node.name)
        if dim is not None and rows.place_in(spec_of(node).sizes) == (dim, 1):
            rows.places[node] = [RowPlace(dim, 1)]
    expose_rows(graph, rows)
    return _Splitter(graph, rows, effects).split(device)


class _Splitter:
    def __init__(self, graph: fx.GraphModule, rows: RowTracker, effects: list[fx.Node]) -> None:
        self.graph, self.rows, self.effects = graph, rows, effects
        self.roles: dict[fx.Node, Role] = {}
        self.weighted: set[fx.Node] = set()
        # The symbols that the tail's reads define, and whether it draws or runs the user's code.
        self.late_symbols: set[str] = set()
        self.tail_has_state = False
        self.meeting: fx.Node | None = None
        self.live = needed_nodes([graph.graph.output_node(), *effects], ())
        for node in graph.graph.nodes:
            if node in self.live and node.op != "output":
                self.roles[node] = self._role(node)

    def _role(self, node: fx.Node) -> Role:
        sources = node.all_input_nodes
        if is_parameter(self.graph, node) or not self.weighted.isdisjoint(sources):
            self.weighted.add(node)
        if node.op != "call_function":
            return Role.ANYWHERE
        if isinstance(node.target, Size):
            return (
                Role.TAIL if symbols_in([node.target.expr]) & self.late_symbols else Role.ANYWHERE
            )
        meta, roles = node_meta(node), {self.roles[source] for source in sources}
        has_state = bool(meta.get("random") or meta.get("opaque"))
        if Role.TAIL not in roles and (role := self._role_by_rows(node, roles)):
            return role
        # The head comes before the tail, so it can't take over a later draw.
        is_late = node.target is write_back or (has_state and self.tail_has_state)
        if not is_late and roles <= {Role.ANYWHERE, Role.HEAD}:
            places = [self.rows.place_in(spec.sizes) for spec in tensor_specs(node)]
            if node not in self.rows.places and len(places) == 1 and places[0]:
                self.rows.places[node] = [places[0]]
            return Role.HEAD
        self.tail_has_state |= has_state
        if isinstance(node.target, Read):
            self.late_symbols |= symbols_in([node.target.size or 0]) - self._input_symbols
        if self.meeting is None and Role.TAIL not in roles and not isinstance(node.target, Read):
            self.meeting = node
        return Role.TAIL

    @property
    def _input_symbols(self) -> set[str]:
        return signature_of(self.graph).shape_symbols

    def _role_by_rows(self, node: fx.Node, roles: set[Role]) -> Role | None:
        """`None` for a node that has to run on the whole batch, or just once."""
        meta = node_meta(node)
        if meta.get("once") or isinstance(node.target, Read) or node.target is write_back:
            return None
        if Role.SUM in roles:
            return Role.SUM if Role.BODY not in roles and self._is_linear(node) else None
        if node.target is operator.getitem and Role.HEAD in roles:
            return None
        is_repeatable = not (meta.get("random") or meta.get("opaque"))
        if not self.rows.touches(node):
            return Role.ANYWHERE if is_repeatable else None
        if node not in self.weighted:
            return Role.ANYWHERE if is_repeatable and self.rows.follow(node) else None
        return (
            Role.BODY if self.rows.follow(node) else Role.SUM if self.rows.sums_rows(node) else None
        )

    def _is_linear(self, node: fx.Node) -> bool:
        """Whether a node's result is the sum of its results for the micro-batches' sums."""

        def is_sum(value: Any) -> bool:
            return isinstance(value, fx.Node) and self.roles[value] is Role.SUM

        tensors = [*map(spec_of, filter(is_sum, tensor_inputs(node))), *tensor_specs(node)]
        if self.rows.touches(node) or not all(spec.dtype.is_floating_point for spec in tensors):
            return False
        name, first, second = aten_name(node), *map(is_sum, (*node.args, None, None)[:2])
        if node.target is share_of or (name == "div" and not node.kwargs):
            return first and not second
        if name in ("add", "sub"):
            return (first and second) or (first and node.args[1] in (0,))
        if name in ("stack", "cat"):
            return all(map(is_sum, aten_arguments(node)["tensors"]))
        return first != second if name == "mul" else name in LINEAR and first and not second

    def split(self, device: Device) -> BatchSplit:
        graph, roles = self.graph, self.roles
        inputs, output = (
            list(graph.graph.find_nodes(op="placeholder"))[1:],
            graph.graph.output_node(),
        )
        inner = {node for node, role in roles.items() if role in (Role.BODY, Role.SUM)}
        heads = {node for node, role in roles.items() if role is Role.HEAD}
        last = [output, *(node for node in self.effects if roles[node] is Role.TAIL)]
        results = sorted(needed_nodes(last, inner) & inner)
        body = needed_nodes(results, heads)
        first = [node for node in heads if node in self.effects or _runs_once(node)]
        head = needed_nodes([*first, *(body & heads)], ())
        tail = needed_nodes(last, inner | (head & heads))
        self._check_share(body - heads, head | (tail - inner), device)
        passed = sorted((body | tail) & head & heads)
        if odd := [
            n for n in (*passed, *results) if not isinstance(node_meta(n)["spec"], TensorSpec)
        ]:
            raise UnsplittableError(f"{_described(odd[0])} gives more than tensors")
        for node in results:
            node_meta(node)["is_sum"] = roles[node] is Role.SUM
        loss = self._loss(results, body)
        given = [node for node in passed if node in body]
        crossing = {node: self._crossing(node) for node in (*passed, *results)}
        passed, given, results = (
            [crossing[n] for n in nodes] for nodes in (passed, given, results)
        )
        # With local batches, each part knows the ranks' rows by an input that has them.
        marked = next(node for node in inputs if node_meta(node)["batch_dim"] is not None)
        read = [node for node in inputs if node in body or node is marked]
        returned: Any = output.args[0]
        ending = _part(graph, [*inputs, *passed, *results], returned, last[1:])
        graph_meta(ending.graph)["signature"] = signature_of(graph)
        values = (*inputs, *passed, *results)
        drawing = (n for n in sorted(body - heads) if node_meta(n).get("random"))
        return BatchSplit(
            self.rows.batch.name,
            tuple(node.name for node in inputs),
            _part(graph, inputs, passed, first) if head else None,
            _part(graph, [*read, *given], results),
            ending,
            {node.name: spec_of(node) for node in values},
            {node.name: node_meta(node)["batch_dim"] for node in values},
            loss.name if loss else None,
            next(map(_described, drawing), None),
        )

    def _check_share(self, body: set[fx.Node], rest: set[fx.Node], device: Device) -> None:
        def flops(nodes: Iterable[fx.Node]) -> int:
            ops = (n for n in nodes if n.op == "call_function" and tensor_specs(n))
            calls = (OpCall.of(n) for n in ops if n.target is not operator.getitem)
            return sum(op_cost(call, device)[0].flops for call in calls)

        norms = (n for n in sorted(rest & self.weighted) if aten_name(n) == "batch_norm")
        if norm := next((n for n in norms if aten_arguments(n)["training"]), None):
            raise UnsplittableError(f"{_described(norm)} takes statistics of the whole batch")
        inside = {node for node in body if self.roles[node] is not Role.ANYWHERE}
        outside = flops(node for node in rest if node in self.weighted)
        if inside and (
            not outside or flops(inside) >= LEAST_BODY_SHARE * (flops(inside) + outside)
        ):
            return
        heavy = (n for n in sorted(rest & self.weighted) if self.roles.get(n) is Role.HEAD)
        if (cause := self.meeting or next(heavy, None)) is None:
            raise UnsplittableError("no weight is applied to the batch's rows")
        if node_meta(cause).get("opaque"):
            raise UnsplittableError(f"{_described(cause)} runs as it is, once, on the whole batch")
        raise UnsplittableError(f"{_described(cause)} needs all rows of the batch at once")

    def _loss(self, results: Sequence[fx.Node], body: set[fx.Node]) -> fx.Node | None:
        """In float16 a gradient is only in range once it has the loss's scale."""
        specs = (spec for node in body for spec in tensor_specs(node) if spec.requires_grad)
        if any(spec.dtype == torch.float16 for spec in specs):
            return None
        returned = self.graph.graph.output_node().all_input_nodes
        trained = [n for n in returned if any(s.requires_grad for s in tensor_specs(n))]
        losses = [n for n in trained if spec_of(n).sizes in ((), (1,))][:1]
        untrained = [n for n in self.roles if not any(s.requires_grad for s in tensor_specs(n))]
        reached = needed_nodes(losses, [*results, *untrained])
        seeds = [node for node in results if node in reached and spec_of(node).requires_grad]
        is_one_number = len(seeds) == 1 and all(n == 1 for n in spec_of(seeds[0]).sizes)
        # The user's backward needn't be linear in the gradient that it is given.
        is_linear = not any(node_meta(n).get("opaque") for n in body if self.roles[n] is Role.BODY)
        return seeds[0] if is_one_number and is_linear else None

    def _crossing(self, node: fx.Node) -> fx.Node:
        """The node that passes a value to another part, with its rows as a whole dimension."""
        spec, at = spec_of(node), self.rows.places.get(node, [None])[0]
        if at is None or spec.sizes[at.dim] == self.rows.batch:
            node_meta(node)["batch_dim"] = at and at.dim
            return node
        outer = quotient(spec.sizes[at.dim], self.rows.batch * at.inner)
        sizes = (*spec.sizes[: at.dim], outer, self.rows.batch, at.inner, *spec.sizes[at.dim + 1 :])
        readers = [user for user in node.users if self.roles.get(user) not in (Role.BODY, Role.SUM)]
        readers = list(node.users) if self.roles[node] is Role.HEAD else readers
        make = NodeMaker(self.graph, node.next)
        opened = make.reshaped(node, sizes)  # type: ignore[arg-type]
        closed = make.reshaped(opened, spec.sizes)
        node_meta(closed)["spec"] = replace(spec_of(closed), requires_grad=spec.requires_grad)
        for reader in readers:
            reader.replace_input_with(node, closed)
        node_meta(opened)["batch_dim"] = at.dim + 1
        return opened


def _runs_once(node: fx.Node) -> bool:
    return any(node_meta(node).get(flag) for flag in ("once", "random", "opaque"))


def _described(node: fx.Node) -> str:
    return f"{op_name(node.target)} in {origin(node)}"


def _part(
    graph: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: Sequence[Any],
    effects: Sequence[fx.Node] = (),
) -> GraphPart:
    names = (tuple(getattr(node, "name", "") for node in nodes) for nodes in (inputs, outputs))
    return GraphPart(subgraph(graph, inputs, outputs, effects), *names)
