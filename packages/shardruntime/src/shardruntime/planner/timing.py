"""Where the planner's times come from. All that concerns noise in measurements is here.

- Without measuring, they are the description's.
- On a GPU, measurements are steady, and are used as they are.
- A CPU's speed drifts, so it is measured once, on one sharding: see `ckptsolve/staging/drift.py`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import fx

from ckptsolve.offloading import open_link
from ckptsolve.staging import Forms, computing_seconds, local_ops, measured_over_described, rescale
from fxmeta.costing import differentiated
from fxmeta.graph import cost_of, node_meta
from shardruntime.passes import annotate_communication, charged_seconds
from shardruntime.planner.request import Request
from shardruntime.running import example_frame, messages_of


class Timing:
    """Puts costs on per-rank graphs so that different shardings can be compared.

    Args:
        request: The cluster, and whether to measure.
        reference: Makes the per-rank graph that a CPU's speed is measured on.

    Attributes:
        least_ratio: A graph's ops take at least this multiple of their described time.
    """

    def __init__(self, request: Request, reference: Callable[[], fx.GraphModule]) -> None:
        self.request = request
        device = request.cluster.slowest_device((request.devices,))
        self._is_rescaled = request.measure and device.kind == "cpu"
        self.least_ratio = 1.0
        if self._is_rescaled:
            annotate = partial(annotate_communication, cluster=request.cluster)
            graph = Forms(annotate(reference()), annotate, request.compile, measure=True).plain()
            self.least_ratio = measured_over_described(graph) * _crowding(request)
        elif request.measure:
            # No kernel beats the device's peak rates.
            self.least_ratio = min(
                device.compute_efficiency, device.bandwidth_efficiency, device.attention_efficiency
            )

    def annotate(self, graph: fx.GraphModule, *, measure: bool) -> fx.GraphModule:
        """`annotate_communication`, without a CPU's drift."""
        annotate_communication(graph, self.request.cluster, measure=measure)
        return rescale(graph, self.least_ratio) if measure and self._is_rescaled else graph

    def least_seconds(self, graph: fx.GraphModule) -> float:
        """A lower bound on the time of a graph that has described costs, once it is measured."""
        if not (self.request.measure or self.request.compile):
            return computing_seconds(graph)
        frame, cluster = example_frame(graph), self.request.cluster
        trained = differentiated(graph.graph.output_node().all_input_nodes)
        links = sum(
            charged_seconds(
                messages_of(node, backward), "weight" in node_meta(node), frame, cluster
            )
            for node in graph.graph.nodes
            for backward in ((False, True) if node in trained else (False,))
        )
        # Compiling may fuse light ops away.
        ops = [n for n in local_ops(graph) if cost_of(n).flops or not self.request.compile]
        return self.least_ratio * computing_seconds(graph, ops) + links

    def bandwidth(self, on: torch.device) -> float:
        """The offload link's bytes a second."""
        if self.request.measure:
            return self.request.host_bandwidth or open_link(on, self.request.scratch_dir).bandwidth
        return self.request.cluster.device.host_bandwidth


def _crowding(request: Request) -> float:
    """How much slower ops run in a step, on shared cores, than when one rank measures them."""
    ranks = min(request.cluster.devices_per_node, request.devices)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1.0, ranks * torch.get_num_threads() / cores)
