"""The straight-line pieces that a stage runs. The simulation and the executor both follow them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import fx

from ckptsolve.staging.dataflow import Dataflow, StorageId
from fxmeta.costing import last_uses
from fxmeta.graph import node_meta, tensor_inputs


class NodeSequence:
    """Nodes to run in order.

    Attributes:
        inputs: The values that they read from elsewhere.
        outputs: The values that outlive the sequence.
        dying: For each node, the values that the sequence lets go of once it has run.
    """

    def __init__(self, nodes: Sequence[fx.Node], outputs: Iterable[fx.Node] = ()) -> None:
        self.nodes, self.outputs = tuple(nodes), tuple(dict.fromkeys(outputs))
        own = set(nodes)
        read = (*(source for node in nodes for source in node.all_input_nodes), *self.outputs)
        self.inputs = tuple(dict.fromkeys(node for node in read if node not in own))
        self.dying = last_uses(self.nodes, self.outputs)

    @cached_property
    def trained_inputs(self) -> dict[int, fx.Node]:
        """The inputs that need a gradient, by their position."""
        specs = ((i, n, node_meta(n)["spec"]) for i, n in enumerate(self.inputs))
        return {i: node for i, node, spec in specs if getattr(spec, "requires_grad", False)}


@dataclass(frozen=True, eq=False)
class Redo:
    """A way to record a stage: what it drops after use, and makes again before its backward.

    Attributes:
        nodes: The nodes whose results and private saved tensors are dropped.
        sequence: Makes them again, with the views of them that backward needs.
        dropped: The storages that go.
        refilled: For a node that saves dropped storages, the arguments that live in them.
    """

    nodes: frozenset[fx.Node]
    sequence: NodeSequence
    dropped: frozenset[StorageId]
    refilled: dict[fx.Node, list[fx.Node]]

    @cached_property
    def savers(self) -> dict[fx.Node, list[fx.Node]]:
        """`refilled` the other way round."""
        found: dict[fx.Node, list[fx.Node]] = {}
        for node, sources in self.refilled.items():
            for source in sources:
                found.setdefault(source, []).append(node)
        return found


class Segment:
    """The nodes of one stage, and how they connect to the rest of the graph.

    Attributes:
        inputs: The tensors that it reads from elsewhere.
        exports: Its values that later stages read, or that the graph returns.
        roots: The exports that may get a gradient.
        is_frozen: Whether no gradient reaches it or any earlier stage. It then runs only once.
        side: The storages made here that are not on the chain, and outlive the stage's forward.
    """

    def __init__(self, flow: Dataflow, nodes: Sequence[fx.Node], is_frozen: bool) -> None:
        self.flow, self.nodes, self.is_frozen = flow, tuple(nodes), is_frozen
        self.own = own = frozenset(nodes)
        read = (source for node in nodes for source in tensor_inputs(node))
        self.inputs = tuple(dict.fromkeys(node for node in read if node not in own))
        self.exports = tuple(node for node in nodes if not own.issuperset(node.users))
        self.roots = tuple(node for node in self.exports if node in flow.differentiated)
        self.side: set[StorageId] = set()
        self._redos: dict[frozenset[fx.Node], Redo] = {}
        self._made: dict[Hashable, tuple[NodeSequence, tuple[fx.Node, ...]]] = {}

    def lasting(self) -> set[StorageId]:
        """The storages made here that dropping would not free."""
        values = (*self.exports, *(node for node in self.nodes if node_meta(node).get("once")))
        found = (storage for node in values for storage in self.flow.storages[node])
        return {storage for storage in found if storage[0] in self.own}

    def always_redone(self) -> set[fx.Node]:
        """The nodes marked `redo`, and what they take from the weights on the way."""
        marked = [node for node in self.nodes if node_meta(node).get("redo")]
        return set(self.ancestors(marked, lambda node: bool(node_meta(node).get("attached"))))

    def ancestors(self, nodes: Iterable[fx.Node], runs: Callable[[fx.Node], bool]) -> list[fx.Node]:
        """These nodes and, in order, those of the stage that lead to them and pass the test."""
        found = set(nodes)
        for node in reversed(self.nodes):
            if node in found:
                found.update(source for source in node.all_input_nodes if runs(source))
        return [node for node in self.nodes if node in found]

    def making(
        self, needed: frozenset[fx.Node], is_first: bool, redo: Redo | None
    ) -> tuple[NodeSequence, tuple[fx.Node, ...]]:
        """What a forward runs for these of its values, and those of them that it makes."""
        if (key := (needed, is_first, redo)) in self._made:
            return self._made[key]

        def repeats(node: fx.Node) -> bool:
            return not (self.is_frozen or node_meta(node).get("once"))

        stores = tuple(n for n in self.nodes if n in needed and (is_first or repeats(n)))
        outputs = [*stores, *((*self.roots, *redo.sequence.inputs) if redo else ())]
        nodes = self.nodes if is_first else self.ancestors(filter(repeats, outputs), repeats)
        self._made[key] = NodeSequence(nodes, outputs), stores
        return self._made[key]

    def redo(self, chosen: Collection[fx.Node]) -> Redo:
        """The recording that drops what these nodes make, and what is always dropped."""
        key = frozenset(chosen)
        if key not in self._redos:
            self._redos[key] = self._redo(key | self.always_redone())
        return self._redos[key]

    def _redo(self, chosen: frozenset[fx.Node]) -> Redo:
        flow = self.flow
        made = (storage for node in chosen for storage in flow.storages[node])
        dropped = frozenset(storage for storage in made if storage[0] in chosen) - self.lasting()
        refilled: dict[fx.Node, list[fx.Node]] = {}
        wanted: set[fx.Node] = set()
        for node in self.nodes if chosen else ():
            lost = dropped.intersection(flow.saved.get(node, ()))
            if sources := [n for n in tensor_inputs(node) if flow.storages[n][0] in lost]:
                refilled[node] = sources
                wanted.update(sources)
            if node in chosen and (flow.private_bytes(node) or any(s[0] is node for s in lost)):
                wanted.add(node)

        def runs(node: fx.Node) -> bool:
            # Only single tensors can be held, so an op with several results runs again.
            is_tuple = isinstance(node_meta(node)["spec"], tuple)
            return is_tuple or not dropped.isdisjoint(flow.storages[node])

        nodes = self.ancestors(wanted, runs)
        return Redo(chosen.intersection(nodes), NodeSequence(nodes), dropped, refilled)


@dataclass(frozen=True, eq=False)
class Forward:
    """One forward of a stage.

    Attributes:
        sequence: What runs.
        is_first: Whether it is part of the first sweep.
        stores: The values that later steps read.
        takes: The inputs that no later step reads.
        redo: How it records, or `None` if it doesn't.
    """

    sequence: NodeSequence
    is_first: bool
    stores: tuple[fx.Node, ...]
    takes: frozenset[fx.Node]
    redo: Redo | None


def forward_of(
    segment: Segment, needed: Collection[fx.Node], is_first: bool, redo: Redo | None
) -> Forward:
    """A forward that makes those of the `needed` values that are the stage's to make."""
    sequence, stores = segment.making(segment.own.intersection(needed), is_first, redo)
    takes = frozenset(n for n in sequence.inputs if n not in needed and n.op == "call_function")
    return Forward(sequence, is_first, stores, takes, redo)
