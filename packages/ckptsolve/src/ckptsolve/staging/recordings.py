"""The ways to record a stage that are worth having, from keeping all to keeping nothing.

Give a byte a price in seconds. The best set of nodes to redo then minimises the time of redoing
them plus the price of what is kept, and that is a minimum cut. On the source's side are the
storages that backward needs and the nodes that are redone:

    source  -> storage   unbounded           if autograd saves the storage
    source  -> node      its private bytes   cut if the node is not redone
    storage -> its maker its bytes           cut if the storage is needed and kept
    node    -> storage   unbounded           a redone node needs its arguments
    node    -> sink      its time            cut if the node is redone

Each price gives one corner of the convex curve of time against bytes. The price at which two known
corners cost the same either finds a corner between them or shows that there is none.
"""

from __future__ import annotations

import heapq
from typing import Any, NamedTuple

import networkx
from torch import fx

from ckptsolve.staging.segments import Segment
from fxmeta.graph import cost_of

MOST_RECORDINGS = 10
# Python's share of running a node again, which also keeps free ops from being redone for nothing.
NODE_NANOSECONDS = 10_000


class _Corner(NamedTuple):
    nbytes: int
    nanoseconds: int
    nodes: frozenset[fx.Node]


def redo_choices(segment: Segment) -> list[frozenset[fx.Node]]:
    """Sets of nodes to redo, from the fastest to the one that keeps the least."""
    if segment.is_frozen:
        return [frozenset()]
    problem = _MinCut(segment)
    fastest = problem.solve(0, 1)
    smallest = problem.solve(sum(problem.times.values()) + 1, 1)
    if smallest.nbytes >= fastest.nbytes:
        return [fastest.nodes]
    corners, gaps = [fastest, smallest], [(0, fastest, smallest)]
    while gaps and len(corners) < MOST_RECORDINGS:
        _, large, small = heapq.heappop(gaps)
        middle = problem.solve(small.nanoseconds - large.nanoseconds, large.nbytes - small.nbytes)
        if small.nbytes < middle.nbytes < large.nbytes:
            corners.append(middle)
            heapq.heappush(gaps, (middle.nbytes - large.nbytes, large, middle))
            heapq.heappush(gaps, (small.nbytes - middle.nbytes, middle, small))
    return [corner.nodes for corner in sorted(corners, key=lambda corner: -corner.nbytes)]


class _MinCut:
    def __init__(self, segment: Segment) -> None:
        flow, lasting = segment.flow, segment.lasting()
        self.forced = segment.always_redone()
        made = (s for node in segment.nodes for s in flow.storages[node] if s[0] is node)
        self.sizes = {storage: flow.nbytes[storage] for storage in made if storage not in lasting}
        self.private = {n: size for n in segment.nodes if (size := flow.private_bytes(n))}
        self.saved = {s for n in segment.nodes for s in flow.saved.get(n, ()) if s in self.sizes}
        self.times = {
            node: round(1e9 * cost_of(node).forward_seconds) + NODE_NANOSECONDS
            for node in (*(storage[0] for storage in self.sizes), *self.private)
        }
        self.reads = {n: [s for s in flow.read_by(n) if s in self.sizes] for n in self.times}

    def solve(self, per_byte: int, per_nanosecond: int) -> _Corner:
        network: Any = networkx.DiGraph()
        network.add_nodes_from(("source", "sink"))
        network.add_edges_from(("source", storage) for storage in self.saved)
        for storage, size in self.sizes.items():
            bound = {} if storage[0] in self.forced else {"capacity": size * per_byte}
            network.add_edge(storage, storage[0], **bound)
        for node, size in self.private.items():
            network.add_edge("source", node, capacity=size * per_byte)
        for node, time in self.times.items():
            network.add_edge(node, "sink", capacity=time * per_nanosecond)
            network.add_edges_from((node, storage) for storage in self.reads[node])
        _, (chosen, _) = networkx.minimum_cut(
            network, "source", "sink", flow_func=networkx.algorithms.flow.edmonds_karp
        )
        nodes = frozenset(node for node in self.times if node in chosen)
        needed = self.saved.union(*(self.reads[node] for node in nodes))
        kept = sum(self.sizes[storage] for storage in needed if storage[0] not in nodes)
        kept += sum(size for node, size in self.private.items() if node not in nodes)
        return _Corner(kept, sum(self.times[node] for node in nodes), nodes)
