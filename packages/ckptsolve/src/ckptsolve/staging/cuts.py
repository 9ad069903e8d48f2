"""Where a graph is cut into stages.

A cut may go wherever at most one storage of the chain is alive. Storages that would glue many
layers together are taken off the chain first: masks, rotary tables, long skips, an encoder's
output. These *side values* may cross any number of cuts. Between two heavy ops, at most one cut is
kept, by preference at a value that autograd saves anyway.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

from torch import fx

from ckptsolve.staging.dataflow import Dataflow, StorageId
from fxmeta import TensorSpec
from fxmeta.graph import cost_of, node_meta

# The solvers' time grows with the cube of this.
MOST_STAGES = 128
# A transformer block with attention and MLP side by side has eight heavy ops under one residual.
LONGEST_RESIDUAL = 9
LONGEST_WITHOUT_GRADIENT = 2
TINY_SHARE = 1 / 16
LIGHT_SHARE = 1 / 8
LIGHT_OPS_PER_HEAVY = 32


def find_cuts(flow: Dataflow) -> list[int]:
    """The positions in `flow.calls` at which a new stage starts, without position 0."""
    heavy = _heavy_ops(flow.calls)
    heavy_before = [0, *itertools.accumulate(1 if is_heavy else 0 for is_heavy in heavy)]
    alive: list[list[StorageId]] = [[] for _ in range(len(flow.calls) + 1)]
    barred = _barred_positions(flow)
    for storage, (born, last) in _chain_spans(flow, heavy, heavy_before).items():
        for position in range(born + 1, last + 1):
            alive[position].append(storage)
            if node_meta(storage[0]).get("redo"):
                barred.add(position)

    saved = {storage for storages in flow.saved.values() for storage in storages}
    best: dict[tuple[int, int], tuple[bool, int, int]] = {}
    light, started = 0, False
    for position, before in enumerate(flow.calls[:-1], 1):
        if heavy[position - 1]:
            light = 0
        elif cost_of(before).output_bytes:
            light += 1
        started |= heavy[position - 1] or before in flow.saved
        gap = heavy_before[position], light // LIGHT_OPS_PER_HEAVY
        is_tail = gap == (heavy_before[-1], 0)
        if started and not is_tail and position not in barred and len(alive[position]) <= 1:
            wasted = not saved.issuperset(alive[position])
            score = wasted, sum(flow.nbytes[storage] for storage in alive[position]), position
            best[gap] = min(best.get(gap, score), score)

    cuts: list[int] = []
    for _, _, position in best.values():
        if not (cuts and alive[position] and alive[position] == alive[cuts[-1]]):
            cuts.append(position)
    stride = max(1, math.ceil(len(cuts) / (MOST_STAGES - 1)))
    scores = {score[2]: score for score in best.values()}
    windows = (cuts[start : start + stride] for start in range(0, len(cuts), stride))
    return [min(window, key=lambda position: scores[position][1]) for window in windows]


def spans(flow: Dataflow) -> dict[StorageId, tuple[int, int]]:
    """For each storage that a call makes, the positions of that call and of its last reader."""
    found: dict[StorageId, tuple[int, int]] = {}
    for position, node in enumerate(flow.calls):
        for storage in (*flow.read_by(node), *flow.storages[node]):
            if storage in flow.nbytes:
                found[storage] = found.get(storage, (position,))[0], position
    return found


def _heavy_ops(calls: Sequence[fx.Node]) -> list[bool]:
    """Matrix products and the like, but not the small ones of an adapter beside a large one."""
    heavy = [bool(node_meta(node).get("opaque")) for node in calls]
    products = [(i, cost_of(n).forward_flops) for i, n in enumerate(calls)]
    products = [(i, flops) for i, flops in products if flops]
    for rank, (position, flops) in enumerate(products):
        nearby = max(other for _, other in products[max(0, rank - 2) : rank + 1])
        heavy[position] |= flops >= LIGHT_SHARE * nearby
    return heavy


def _chain_spans(
    flow: Dataflow, heavy: Sequence[bool], heavy_before: Sequence[int]
) -> dict[StorageId, tuple[int, int]]:
    """The spans of the storages that are not side values."""
    results = (cost_of(n).output_bytes for n in itertools.compress(flow.calls, heavy))
    tiny = TINY_SHARE * statistics.median([*results] or [0])
    returned = {storage for node in flow.outputs for storage in flow.storages[node]}
    trained_on = {storage for node in flow.saved for storage in flow.read_by(node)}
    found = {}
    for storage, (born, last) in spans(flow).items():
        owner = storage[0]
        is_constant = owner not in flow.differentiated and storage in trained_on
        longest = LONGEST_WITHOUT_GRADIENT if is_constant else LONGEST_RESIDUAL
        is_side = heavy_before[last] - heavy_before[born + 1] > longest or storage in returned
        if not node_meta(owner).get("redo"):
            is_side |= flow.nbytes[storage] <= tiny
            is_side |= bool(node_meta(owner).get("once") or node_meta(owner).get("attached"))
        if not is_side:
            found[storage] = born, last
    return found


def _barred_positions(flow: Dataflow) -> set[int]:
    barred = inside_an_op(flow)
    position = {node: i for i, node in enumerate(flow.calls)}
    for node in flow.calls:
        if node_meta(node).get("attached"):
            first = min((position[user] for user in node.users if user in position), default=0)
            barred.update(range(position[node] + 1, first + 1))
    return barred


def inside_an_op(flow: Dataflow) -> set[int]:
    """The positions between an op with several results and the nodes that pick them."""
    position = {node: i for i, node in enumerate(flow.calls)}
    barred: set[int] = set()
    for node in flow.calls:
        if not isinstance(node_meta(node)["spec"], TensorSpec):
            last = max((position[user] for user in node.users if user in position), default=0)
            barred.update(range(position[node] + 1, last + 1))
    return barred
