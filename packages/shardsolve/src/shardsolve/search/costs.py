"""Time and memory of strategies, stored layouts and conversions, as vectors for the ILP."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fxmeta import Cost, TensorSpec
from fxmeta.costing import OptimizerFactory, WeightShard, op_cost, weight_step
from fxmeta.graph import Case, InCase, Message, has_cases
from shardsolve.spmd import (
    OVERLAPPED_SEND,
    SEND,
    Cluster,
    Frame,
    Layout,
    Redistribution,
    Strategy,
    axes_by_dim,
    communicates,
    conversion,
    local_numel,
    op_call,
    traffic,
)

# The entries of a cost vector. The last two combine by maximum, the others by sum.
SECONDS = 0  # On the critical path.
FORWARD = 1  # The part of that which recomputation repeats.
SLACK = 2  # Compute, less the communication that is counted on to hide behind it.
KEPT = 3  # Bytes kept from forward to backward.
RESTING = 4  # Weights, optimizer state and inputs.
GRADIENTS = 5  # Weight gradients, and optimizer temporaries that exist all at once.
CERTAIN = 6  # The part of `SECONDS` that is no estimate: products, attention and links.
ONCE = 7  # The part of that which is for weights, and which micro-batches may share.
TRANSIENT = 8  # Bytes that one op or conversion needs while it runs.
STEPPING = 9  # The optimizer's temporaries for one weight.
SUMMED, LENGTH = 8, 10

Vector = np.ndarray[Any, np.dtype[np.float64]]

BUCKET_BYTES = 25 * 2**20
# The least share of a collective's latency that a weight pays once it is merged with others:
# reductions merge across the whole backward, gathers only across a few layers.
LATENCY_SHARES = {"all_gather": 0.2, "all_to_all": 1.0, "all_reduce": 0.02, "reduce_scatter": 0.02}


def vector(entries: dict[int, float]) -> Vector:
    result = np.zeros(LENGTH)
    result[list(entries)] = list(entries.values())
    return result


def local_spec(spec: TensorSpec, layout: Layout | None, frame: Frame) -> TensorSpec:
    """A rank's piece of a tensor."""
    shape = frame.shape(spec.sizes, layout) if layout else spec.shape
    return spec if shape == spec.shape else spec.resized(shape)


def link_seconds(messages: tuple[Message, ...], frame: Frame, cluster: Cluster) -> float:
    """Their time, less all that may hide behind the op that sends them."""
    exposed = {SEND: 1.0, OVERLAPPED_SEND: 1 - cluster.overlap}
    return sum(
        exposed[kind] * cluster.send_seconds(nbytes, frame.mesh, axis)
        if kind in exposed
        else cluster.seconds(kind, nbytes, frame.mesh, axis)
        for kind, nbytes, axis in messages
    )


def uncovered_seconds(
    messages: tuple[Message, ...], computing: float, frame: Frame, cluster: Cluster
) -> float:
    """The part of that which an op that computes for so long is too short to hide."""
    hidden = (m for m in messages if m.collective == OVERLAPPED_SEND)
    sending = sum(cluster.send_seconds(nbytes, frame.mesh, axis) for _, nbytes, axis in hidden)
    return max(0.0, cluster.overlap * sending - computing)


def merged_link_seconds(messages: tuple[Message, ...], frame: Frame, cluster: Cluster) -> float:
    """The time of a weight's collectives when they travel in buckets."""
    total = 0.0
    for kind, nbytes, axis in messages:
        share = min(1.0, max(LATENCY_SHARES[kind], nbytes / BUCKET_BYTES))
        latency = cluster.seconds(kind, 0, frame.mesh, axis)
        merged = max(nbytes, BUCKET_BYTES)
        sending = cluster.seconds(kind, merged, frame.mesh, axis) - latency
        total += share * latency + nbytes / merged * sending
    return total


def strategy_cost(
    strategy: Strategy, whole: Cost, kept: tuple[bool, ...], frame: Frame, cluster: Cluster
) -> Vector:
    """An op at its local shapes. `kept` says which results are needed in backward."""
    operation, device = strategy.operation, cluster.slowest_device(frame.mesh)
    pairs = zip(operation.operands, strategy.inputs, strict=True)
    inputs = [local_spec(x.spec, layout, frame) for x, layout in pairs]
    outputs = [
        local_spec(s, x, frame) for s, x in zip(operation.specs, strategy.outputs, strict=True)
    ]
    talks = any(communicates(call[0]) for call in strategy.calls)
    forward_link = backward_link = 0.0
    if (
        whole.flops
        or talks
        or (strategy.factors and strategy.factors.proposes and whole.output_bytes)
    ):
        first = op_call(strategy.calls[0], inputs, frame)
        if has_cases(first.op):  # The worst case is slow to cost, and only a schedule needs it.
            first = replace(first, op=InCase(first.op, Case.USUAL))
        cost, _ = op_cost(first, device)
        for call in strategy.calls:
            if communicates(call[0]):
                sent = traffic(op_call(call, [*inputs, outputs[0]], frame))
                forward_link += link_seconds(sent[0], frame, cluster)
                forward_link += uncovered_seconds(sent[0], cost.forward_seconds, frame, cluster)
                backward_link += link_seconds(sent[1], frame, cluster)
                backward_link += uncovered_seconds(sent[1], cost.backward_seconds, frame, cluster)
    else:
        before = sum(s.nbytes for s in (*(x.spec for x in operation.operands), *operation.specs))
        share = sum(s.nbytes for s in (*inputs, *outputs)) / max(1, before)
        cost = _scaled(whole, share, device.launch_seconds)
    made = [
        spec.nbytes if out.nbytes else 0 for spec, out in zip(outputs, whole.outputs, strict=True)
    ]
    private = cost.saved_bytes + cost.retained_bytes
    return vector({
        SECONDS: cost.seconds + forward_link + backward_link,
        FORWARD: cost.forward_seconds + forward_link,
        SLACK: cost.seconds,
        CERTAIN: (cost.seconds if whole.flops else 0.0) + forward_link + backward_link,
        KEPT: private + sum(n for n, keep in zip(made, kept, strict=True) if keep),
        TRANSIENT: max(cost.forward_peak, cost.backward_peak + sum(made)),
    })  # fmt: skip


def _scaled(cost: Cost, share: float, launch: float) -> Cost:
    """An op that is bound by memory costs in proportion to the bytes that it touches."""

    def seconds(whole: float) -> float:
        return min(whole, launch) + max(0.0, whole - launch) * share

    return replace(
        cost,
        forward_seconds=seconds(cost.forward_seconds),
        backward_seconds=seconds(cost.backward_seconds),
        saved_bytes=round(cost.saved_bytes * share),
        retained_bytes=round(cost.retained_bytes * share),
        forward_peak=round(cost.forward_peak * share),
        backward_peak=round(cost.backward_peak * share),
    )


def storage_cost(
    spec: TensorSpec,
    layout: Layout,
    optimizer: OptimizerFactory,
    trained: list[TensorSpec],
    index: int,
    frame: Frame,
    cluster: Cluster,
) -> Vector:
    """A parameter's piece, its gradient, and the optimizer's cost for it, as `trained[index]`."""
    nbytes = local_numel(spec.sizes, layout, frame) * spec.dtype.itemsize
    if not spec.requires_grad:
        return vector({RESTING: nbytes})
    one, at_once, elementwise = weight_step(optimizer, trained, index, cluster.device)
    share = nbytes / max(1, spec.nbytes)
    if not elementwise:  # It may keep or gather more than its share.
        axes = axes_by_dim(layout, len(spec.shape))
        shard = WeightShard.cut(spec.shape, spec.dtype, frame.mesh, axes)
        one, share = weight_step(optimizer, trained, index, cluster.device, shard).cost, 1.0
    scratch = one.scratch_bytes * share
    return vector({
        SECONDS: one.seconds * share,
        RESTING: nbytes + one.state_bytes * share,
        GRADIENTS: nbytes + scratch if at_once else nbytes,
        STEPPING: 0 if at_once else scratch,
    })  # fmt: skip


@lru_cache(maxsize=2**17)
def _redistributions(
    spec: TensorSpec, sizes: Any, source: Layout, target: Layout, frame: Frame, cluster: Cluster
) -> tuple[Redistribution, Redistribution]:
    return conversion(spec, source, target, frame, cluster)


def conversion_cost(
    spec: TensorSpec, source: Any, target: Layout, kept: bool, frame: Frame, cluster: Cluster
) -> tuple[Vector, bool]:
    """The cost of a conversion from a layout or a `StoredLayout`, and whether it joins pieces."""
    is_weight = not isinstance(source, tuple)
    forward, backward = _redistributions(
        spec, spec.sizes, source.layout if is_weight else source, target, frame, cluster
    )
    again = is_weight and source.regather and kept
    cost = np.zeros(LENGTH)
    cost[KEPT] = forward.result_bytes if kept and not again else 0
    cost[TRANSIENT] = max(forward.peak_bytes, backward.peak_bytes)
    if is_weight:
        gathers = 2 if again else 1
        messages = forward.messages * gathers + backward.messages
        link = merged_link_seconds(messages, frame, cluster)
        copies = forward.copy_seconds * gathers + backward.copy_seconds
        cost[SECONDS], cost[SLACK] = copies + link * (1 - cluster.overlap), -link * cluster.overlap
        cost[TRANSIENT] += forward.result_bytes
        once = merged_link_seconds(forward.messages + backward.messages, frame, cluster)
        cost[CERTAIN] = cost[ONCE] = once * (1 - cluster.overlap)
    else:
        cost[SECONDS], cost[FORWARD] = forward.seconds + backward.seconds, forward.seconds
        cost[CERTAIN] = forward.link_seconds + backward.link_seconds
    return cost, bool(forward.messages or backward.messages) or forward.pads
