"""The comm-metainfo pass: gives communication nodes the same costs as any other node."""

from __future__ import annotations

import os
from dataclasses import replace

from torch import fx

import fxmeta
from fxmeta import OpCall
from fxmeta.graph import Message, cost_of, graph_meta, node_meta
from shardruntime.running import Convert, example_frame, workspace_bytes
from shardsolve import Cluster, describe_cluster
from shardsolve.search import link_seconds, merged_link_seconds, uncovered_seconds
from shardsolve.spmd import Frame, traffic

# The host's time to start a collective and wait for it, in kernel launches.
COLLECTIVE_LAUNCHES = 8


def annotate_communication(
    graph: fx.GraphModule, cluster: Cluster | str | os.PathLike[str], *, measure: bool = False
) -> fx.GraphModule:
    """Put a `Cost` on every node of a per-rank graph, with the time and buffers of collectives.

    Costs are those of rank 0, whose pieces are the largest. A weight's collectives are charged as
    if merged and overlapped; `plan_overlap` adds what it can't hide. Each node that communicates
    lists its messages, forward and backward, in `meta["messages"]`.

    Args:
        graph: What `apply_sharding` gave. It is changed in place and returned.
        cluster: The devices and links.
        measure: Run each distinct local op on the graph's device. Nothing is sent.
    """
    frame = example_frame(graph)
    cluster = graph_meta(graph)["cluster"] = describe_cluster(cluster)
    fxmeta.annotate(graph, cluster.slowest_device(frame.mesh), measure=measure, progress=False)
    for node in graph.graph.nodes:
        if not node_meta(node).get("collective"):
            continue
        messages = node_meta(node)["messages"] = _messages(node)
        is_weight = "weight" in node_meta(node)
        forward, backward = (charged_seconds(sent, is_weight, frame, cluster) for sent in messages)
        ahead, back = (workspace_bytes(sent, frame.mesh, cluster.device.kind) for sent in messages)
        if isinstance(node.target, Convert):
            ahead += node.target.forward.staging_bytes(node_meta(node)["whole_sizes"], frame)
            back += node.target.backward.staging_bytes(node_meta(node)["whole_sizes"], frame)
        cost, each = cost_of(node), COLLECTIVE_LAUNCHES * cluster.device.dispatch_seconds
        forward += uncovered_seconds(messages[0], cost.forward_seconds, frame, cluster)
        backward += uncovered_seconds(messages[1], cost.backward_seconds, frame, cluster)
        # `plan_overlap` counts the collectives of weights, once it has merged them.
        starts = [0 if is_weight else each * len(sent) for sent in messages]
        node_meta(node)["cost"] = replace(
            cost,
            forward_seconds=cost.forward_seconds + forward,
            backward_seconds=cost.backward_seconds + backward,
            forward_host_seconds=cost.forward_host_seconds + starts[0],
            backward_host_seconds=cost.backward_host_seconds + starts[1],
            forward_peak=cost.forward_peak + ahead,
            no_grad_peak=cost.no_grad_peak + ahead,
            backward_peak=cost.backward_peak + back,
        )
    return graph


def charged_seconds(
    messages: tuple[Message, ...], is_weight: bool, frame: Frame, cluster: Cluster
) -> float:
    """The part of these messages' time that their node's cost includes."""
    if is_weight:
        return merged_link_seconds(messages, frame, cluster) * (1 - cluster.overlap)
    return link_seconds(messages, frame, cluster)


def _messages(node: fx.Node) -> tuple[tuple[Message, ...], tuple[Message, ...]]:
    if isinstance(node.target, Convert):
        return (
            node.target.forward.redistribution.messages,
            node.target.backward.redistribution.messages,
        )
    return traffic(OpCall.of(node))
