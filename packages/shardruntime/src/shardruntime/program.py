"""What one rank runs for one graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

import ckptsolve
from ckptsolve.executor import Executor
from shardruntime.buckets import Bucket
from shardruntime.exchange import Exchange, Timetable
from shardruntime.ops import Seeded, StepFrame


class Program:
    """A scheduled per-rank graph with its buckets.

    Attributes:
        plan: What the module shows as its plan.
        draws: Whether it needs a seed.
        is_checked: Whether the ranks have compared the inputs of a call.
    """

    def __init__(self, schedule: ckptsolve.Plan, buckets: Sequence[Bucket], plan: Any) -> None:
        self.plan, self.graph = plan, schedule.stages.graph
        self.timetable = Timetable(self.graph, buckets)
        self.draws = any(isinstance(node.target, Seeded) for node in self.graph.graph.nodes)
        self.is_checked = False
        late: dict[str, int] = {}
        first_reader = {
            str(n.target): s
            for n, (s, _) in schedule.stages.gradient_stages.items()
            if n.op == "get_attr"
        }
        for bucket in buckets:
            for name in map(self.timetable.weight_of.__getitem__, bucket.nodes * bucket.backward):
                late[name] = min(
                    late.get(name, first_reader[name]), schedule.steps[bucket.finish].stage
                )
        self.executor = Executor(schedule, late=late)

    def run(self, frame: StepFrame, tensors: list[Tensor], weights: Mapping[str, Tensor]) -> Any:
        """Run forward on this rank's pieces, and give the graph's flat outputs."""
        with torch.no_grad():
            pieces = {name: _local(weight) for name, weight in weights.items()}
        # The exchange gets a frame of its own: a cycle would leave its buffers to the collector.
        own = StepFrame(frame, frame.mesh, frame.coordinate, frame.transport, frame.rows)
        frame.exchange = exchange = Exchange(self.timetable, pieces, own)
        return self.executor.run(
            frame, tensors, pieces, hooks=exchange, link=lambda name: _local(weights[name])
        )


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def private_symbols(graph: fx.GraphModule) -> set[str]:
    """The symbols of a per-rank graph that may have another value on each rank."""
    shared = set(graph.meta["sharding"].shared_symbols)
    for node in graph.graph.nodes:
        if node.meta.get("collective"):
            sizes = node.meta.get("whole_sizes", ())
            shared |= {str(s) for size in sizes for s in getattr(size, "free_symbols", ())}
    return set(graph.meta["signature"].shape_symbols) - shared
