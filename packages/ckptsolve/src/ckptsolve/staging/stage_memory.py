"""What the executor allocates and frees in each kind of step, followed node by node."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import torch
from torch import fx

from ckptsolve.staging.dataflow import Dataflow
from ckptsolve.staging.segments import Forward, Redo, Segment
from fxmeta import Device, Lifetime
from fxmeta.costing import Memory, SimulatedStorage
from fxmeta.graph import node_meta, tensor_specs

GENERATOR_STATE_BYTES = torch.Generator().get_state().nbytes


class StageMemory(Memory):
    """Memory that is driven a stage at a time. `values` holds what passes between steps."""

    def __init__(self, device: Device, flow: Dataflow) -> None:
        super().__init__(device, flow.wiring)
        self.state_bytes = GENERATOR_STATE_BYTES if device.kind == "cpu" else 0
        self.held: list[SimulatedStorage | None] = []
        self._records: dict[Segment, tuple[Redo, dict[fx.Node, list[SimulatedStorage]]]] = {}
        self._retained_by: dict[Segment, list[SimulatedStorage]] = {}
        self._leaving: dict[Segment, set[SimulatedStorage]] = {}
        self._away: dict[Segment, list[Lifetime]] = {}
        self._doubled_bytes: dict[Segment, int] = {}

    def restart_peak(self) -> None:
        """Make `totals.peak` that of what follows."""
        self.totals.peak = self.totals.resident

    def run_forward(self, segment: Segment, forward: Forward) -> None:
        """Pin, pass or record a stage."""
        sequence, redo, saves = forward.sequence, forward.redo, segment.flow.saved
        stored, self.values = self.values, self._inputs(forward)
        for node in forward.takes:
            stored.pop(node, None)
        for node in sequence.nodes:
            if forward.is_first and node_meta(node).get("random"):
                self.held.append(self.allocate(self.state_bytes, "generator state"))
            self.forward(node, node in saves)
            if redo is None:
                self.saved.pop(node, None)
            elif node in saves and (node in redo.nodes or node in redo.refilled):
                self._drop(segment, redo, node)
            for dead in sequence.dying[node]:
                del self.values[dead]
        if redo is not None:
            self._records[segment] = redo, {n: self.values[n] for n in redo.sequence.inputs}
            self._retained_by.setdefault(segment, []).extend(self.retained)
        self.retained = []
        stored.update((node, self.values[node]) for node in forward.stores)
        self.values = stored

    def _inputs(self, forward: Forward) -> dict[fx.Node, list[SimulatedStorage]]:
        return {node: self.values.get(node, []) for node in forward.sequence.inputs}

    def _drop(self, segment: Segment, redo: Redo, node: fx.Node) -> None:
        lost = [self.values[source][0] for source in redo.refilled.get(node, ())]
        lost += self._own_dropped(segment, redo, node)
        self.saved[node] = [block for block in self.saved[node] if block not in lost]

    def _own_dropped(self, segment: Segment, redo: Redo, node: fx.Node) -> list[SimulatedStorage]:
        if node not in redo.nodes:
            return []
        results = zip(segment.flow.storages[node], self.values[node], strict=True)
        kept = [block for storage, block in results if storage not in redo.dropped]
        return [b for b in self.saved.get(node, ()) if b.lifetime.owner is node and b not in kept]

    def run_backward(self, segment: Segment) -> None:
        """Redo what the record dropped, then differentiate the stage."""
        self._redo(segment)
        earlier = {node: self.gradients.pop((node, 0), None) for node in segment.inputs}
        for node in reversed(segment.nodes):
            if node in segment.flow.differentiated:
                self.backward(node)
        for node in segment.inputs:
            if earlier[node] is not None:
                self.add_gradient(node, 0, earlier.pop(node))
        del self._retained_by[segment]

    def _redo(self, segment: Segment) -> None:
        stored = self.values
        redo, self.values = self._records.pop(segment)
        for node in redo.sequence.nodes:
            kept = self.saved.pop(node, [])
            self.forward(node, node in segment.flow.saved)
            self.saved[node] = kept + self._own_dropped(segment, redo, node)
            for saver in redo.savers.get(node, ()):
                self.saved[saver] += self.values[node]
            for dead in redo.sequence.dying[node]:
                del self.values[dead]
        self.values, self.retained = stored, []

    def add_gradient(self, node: fx.Node, index: int, block: SimulatedStorage | None) -> None:
        """Autograd adds in place only at times, so count the sum as new."""
        assert block is not None
        if (node, index) in self.gradients:
            self.totals.seconds += self.adding_seconds(node, index)
            block = self.allocate(tensor_specs(node)[index].nbytes, "gradient", node)
        self.gradients[node, index] = block

    def deliver(self, sources: Iterable[fx.Node], accumulate: bool) -> None:
        """Hand the finished gradients of weights and inputs to autograd."""
        for node in sources:
            self.held.append(self.take_gradient(node))
            if accumulate and node.op == "get_attr":
                self.held.pop()

    def offload(self, segment: Segment) -> None:
        """The link holds on to what it is copying."""
        lists = [self.saved.get(node, []) for node in segment.nodes]
        if segment in self._records:
            lists += self._records[segment][1].values()
        lists += [self.values.get(node, []) for node in segment.exports]
        side_makers = {node for node, _ in segment.side}
        movable = segment.own - side_makers
        self._leaving[segment] = {
            b for found in lists for b in found if b.lifetime.owner in movable
        }

    def release(self, segment: Segment) -> None:
        """What a later step still needs stops counting, until it is prefetched."""
        # What a record retains stays, and the prefetch then brings a second copy.
        staying = self._leaving[segment].intersection(chain(*self._retained_by.values()))
        self._doubled_bytes[segment] = sum(block.lifetime.nbytes for block in staying)
        lifetimes = [block.lifetime for block in self._leaving.pop(segment) - staying]
        self._away[segment] = [lifetime for lifetime in lifetimes if lifetime.end is None]
        self.totals.resident -= sum(lifetime.nbytes for lifetime in self._away[segment])

    def prefetch(self, segment: Segment) -> None:
        """Count it again."""
        self.totals.resident += sum(lifetime.nbytes for lifetime in self._away.pop(segment))
        copies = self.allocate(self._doubled_bytes.pop(segment), "activation")
        self._retained_by.setdefault(segment, []).append(copies)
