"""Follows a graph's storages through forward and backward as autograd would, without running it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from fxmeta.graph import cost_of, picked_output, tensor_inputs, tensor_specs
from fxmeta.hardware import Device


@dataclass(slots=True)
class Lifetime:
    """One simulated allocation.

    Attributes:
        nbytes: Its size.
        kind: What it holds, such as `"weight"`, `"activation"` or `"scratch"`.
        owner: The node that it belongs to, if any.
        start: The index in `Timeline.points` at which it is allocated.
        end: The one at which it is freed, or `None` if it outlives the step.
    """

    nbytes: int
    kind: str
    owner: fx.Node | None
    start: int
    end: int | None = None


class SimulatedStorage:
    """A simulated storage. Like a real one, it is freed with its last reference."""

    __slots__ = ("_totals", "lifetime")

    def __init__(self, totals: Totals, lifetime: Lifetime) -> None:
        self._totals, self.lifetime = totals, lifetime

    def __del__(self) -> None:
        self._totals.resident -= self.lifetime.nbytes
        self.lifetime.end = self._totals.tick


@dataclass(slots=True)
class Totals:
    """Bytes now and at most, and time so far. The clock ticks once a node."""

    resident: int = 0
    peak: int = 0
    seconds: float = 0.0
    tick: int = 0


class Wiring(NamedTuple):
    """A node's `picked_output`, its `tensor_inputs`, and the keys of its tensors' gradients."""

    picked: tuple[fx.Node, int] | None
    inputs: list[fx.Node]
    keys: list[tuple[fx.Node, int]]

    @classmethod
    def of(cls, node: fx.Node) -> Wiring:
        """Read it from the graph."""
        keys = [(node, index) for index in range(len(tensor_specs(node)))]
        return cls(picked_output(node), tensor_inputs(node), keys)


class Memory:
    """The memory of a step, driven node by node.

    Args:
        device: Where it runs.
        wiring: Simulations of one graph can share a cached `Wiring.of`.

    Attributes:
        totals: The running totals.
        values: The storages behind each live node's tensors.
        saved: What each recorded node keeps for its backward.
        retained: What recorded nodes keep for as long as autograd's graph lives.
        gradients: The gradient so far of each node's tensors, by `(node, index)`.
    """

    def __init__(self, device: Device, wiring: Callable[[fx.Node], Wiring] = Wiring.of) -> None:
        self.device, self.wiring, self.totals = device, wiring, Totals()
        self.values: dict[fx.Node, list[SimulatedStorage]] = {}
        self.saved: dict[fx.Node, list[SimulatedStorage]] = {}
        self.retained: list[SimulatedStorage] = []
        self.gradients: dict[tuple[fx.Node, int], SimulatedStorage] = {}

    def allocate(self, nbytes: int, kind: str, owner: fx.Node | None = None) -> SimulatedStorage:
        """A new storage."""
        totals = self.totals
        totals.resident += nbytes
        if totals.resident > totals.peak:
            totals.peak = totals.resident
        return SimulatedStorage(totals, Lifetime(nbytes, kind, owner, totals.tick))

    def work(self, seconds: float, scratch: int, owner: fx.Node | None = None) -> None:
        """End a tick that takes this long, and this much beyond what is resident."""
        totals = self.totals
        if totals.resident + scratch > totals.peak:
            totals.peak = totals.resident + scratch
        totals.seconds += seconds
        totals.tick += 1

    def forward(self, node: fx.Node, record: bool = True) -> None:
        """Run a node whose inputs are in `values`; if `record`, keep what backward needs."""
        picked, sources, _ = self.wiring(node)
        if picked:
            self.values[node] = [self.values[picked[0]][picked[1]]]
            return
        cost = cost_of(node)
        inputs = [self.values[source][0] for source in sources]
        self.values[node] = outputs = [
            self.allocate(out.nbytes, "activation", node)
            if out.shares is None
            else inputs[out.shares]
            for out in cost.outputs
        ]
        if not record:
            self.work(cost.forward_seconds, max(0, cost.no_grad_peak - cost.output_bytes), node)
            return
        saved: list[SimulatedStorage] = []
        self.saved[node] = saved
        for i in cost.saved_inputs:
            saved.append(inputs[i])
        for i in cost.saved_outputs:
            saved.append(outputs[i])
        if cost.saved_bytes:
            saved.append(self.allocate(cost.saved_bytes, "activation", node))
        for i in cost.retained_inputs:
            self.retained.append(inputs[i])
        for i in cost.retained_outputs:
            self.retained.append(outputs[i])
        if cost.retained_bytes:
            self.retained.append(self.allocate(cost.retained_bytes, "activation", node))
        self.work(cost.forward_seconds, cost.forward_scratch, node)

    def seed(self, node: fx.Node) -> None:
        """Give a node a gradient from outside."""
        self.add_gradient(node, 0, self.allocate(tensor_specs(node)[0].nbytes, "gradient", node))

    def seed_output(self, node: fx.Node) -> SimulatedStorage | None:
        """Seed an output. A loss's gradient is returned: `backward()` holds it until the end."""
        self.seed(node)
        return self.gradients[node, 0] if tensor_specs(node)[0].numel == 1 else None

    def backward(self, node: fx.Node) -> None:
        """Turn a node's gradients into its inputs', and free what it saved."""
        picked, sources, keys = self.wiring(node)
        incoming = [self.gradients.pop(key, None) for key in keys]
        if not any(incoming):
            self.saved.pop(node, None)
            return
        if picked:
            self.add_gradient(*picked, incoming.pop())
            return
        cost = cost_of(node)
        self.work(cost.backward_seconds, cost.backward_peak, node)
        self.saved.pop(node, None)
        results = []
        for source, made in zip(sources, cost.gradients, strict=True):
            if made and made.shares is None:
                results.append((source, self.allocate(made.nbytes, "gradient", source)))
            elif made and (handed_on := incoming[made.shares or 0]):
                results.append((source, handed_on))
        incoming.clear()
        handed_on = None
        while results:
            self.add_gradient(results[0][0], 0, results.pop(0)[1])

    def add_gradient(self, node: fx.Node, index: int, block: SimulatedStorage | None) -> None:
        """Add to a tensor's gradient: in place, unless something else shares the old one."""
        assert block is not None
        old = self.gradients.pop((node, index), None)
        if old is None:
            self.gradients[node, index] = block
            return
        nbytes = tensor_specs(node)[index].nbytes
        self.totals.seconds += self.adding_seconds(node, index)
        if old is block or old.lifetime.nbytes < nbytes or old in self.gradients.values():
            self.gradients[node, index] = self.allocate(nbytes, "gradient", node)
            self.work(0.0, 0)
        else:
            self.gradients[node, index] = old

    def adding_seconds(self, node: fx.Node, index: int) -> float:
        """Autograd's time to sum two gradients of a tensor, which is in no node's cost."""
        spec = tensor_specs(node)[index]
        return self.device.seconds(0, 3 * spec.nbytes, spec.dtype)

    def take_gradient(self, node: fx.Node) -> SimulatedStorage | None:
        """A weight's finished gradient, copied as autograd does if it isn't the weight's alone."""
        block = self.gradients.pop((node, 0), None)
        nbytes = tensor_specs(node)[0].nbytes if block else 0
        if block and (block.lifetime.nbytes < nbytes or block in self.gradients.values()):
            return self.allocate(nbytes, "weight gradient", node)
        if block:
            block.lifetime.kind, block.lifetime.owner = "weight gradient", node
        return block


class RecordedMemory(Memory):
    """One that keeps a record, in which scratch is a storage too.

    Attributes:
        lifetimes: Every allocation so far.
        history: For each tick, the time at its end and the peak during it.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.lifetimes: list[Lifetime] = []
        self.history: list[tuple[float, int]] = []

    def allocate(self, nbytes: int, kind: str, owner: fx.Node | None = None) -> SimulatedStorage:
        block = super().allocate(nbytes, kind, owner)
        self.lifetimes.append(block.lifetime)
        return block

    def work(self, seconds: float, scratch: int, owner: fx.Node | None = None) -> None:
        block = self.allocate(scratch, "scratch", owner)
        super().work(seconds, 0)
        self.history.append((self.totals.seconds, self.totals.resident))
        del block


def last_uses(
    nodes: Sequence[fx.Node], keep: Iterable[fx.Node] = ()
) -> dict[fx.Node, list[fx.Node]]:
    """For each of these nodes, the values that can be dropped once it has run."""
    seen = set(keep)
    dying: dict[fx.Node, list[fx.Node]] = {}
    for node in reversed(nodes):
        dying[node] = [n for n in (node, *node.all_input_nodes) if n not in seen]
        seen.update(dying[node])
    return dying


def differentiated(outputs: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes that a gradient reaches from these, in an annotated graph."""
    reached: set[fx.Node] = set()
    pending = [node for node in outputs if any(s.requires_grad for s in tensor_specs(node))]
    while pending:
        node = pending.pop()
        if node in reached:
            continue
        reached.add(node)
        if picked := picked_output(node):
            pending.append(picked[0])
        elif node.op == "call_function":
            flows = zip(tensor_inputs(node), cost_of(node).gradients, strict=True)
            pending += [source for source, gradient in flows if gradient]
    return reached
