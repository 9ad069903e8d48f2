"""Boils a scheduled sharding down to the plain data that a printed plan and its report show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ckptsolve import Action, tradeoff
from shardruntime.passes import example_frame
from shardruntime.planner.candidates import Outcome
from shardruntime.planner.search import Rival
from shardsolve.search import link_seconds
from shardsolve.spmd import format_layout

MOST_CURVE_POINTS = 40


def explain(outcome: Outcome, presets: Sequence[Rival]) -> dict[str, Any]:
    """The figures, by block and over time."""
    schedule = outcome.schedule
    return {
        "memory": schedule.resting.parts,
        "recomputed_seconds": schedule.recomputed_seconds,
        "offloaded_bytes": schedule.offloaded_bytes,
        "unruled": outcome.sharding.unruled,
        "gap": outcome.sharding.gap,
        "blocks": _blocks(outcome),
        "presets": [preset._asdict() for preset in presets],
        "timeline": _timeline(outcome),
        "tradeoff": _tradeoff(outcome),
    }


@dataclass
class _BlockSummary:
    stored: Counter[str] = field(default_factory=Counter)
    computed: Counter[str] = field(default_factory=Counter)
    sent: tuple[Counter[str], Counter[str]] = field(default_factory=lambda: (Counter(), Counter()))
    seconds: float = 0.0
    repeated_seconds: float = 0.0
    offloaded_bytes: int = 0


def _block_name(module: str) -> str:
    """A module's path as far as its first index, which is what makes a layer of a stack."""
    indexed = re.match(r"(?:[^.]*\.)*?\d+(?=\.|$)", module)
    return indexed[0] if indexed else module


def _blocks(outcome: Outcome) -> list[dict[str, Any]]:
    schedule, sharding = outcome.schedule, outcome.sharding
    blocks: dict[str, _BlockSummary] = {}

    def block_of(node: fx.Node) -> _BlockSummary:
        return blocks.setdefault(_block_name(node.meta.get("module") or ""), _BlockSummary())

    runs = Counter(node for step in schedule.steps for node in step.ran)
    for node in schedule.stages.flow.calls:
        block, cost = block_of(node), node.meta["cost"]
        block.seconds += cost.forward_seconds
        block.repeated_seconds += cost.forward_seconds * (runs[node] - 1)
        if cost.flops and "layout" in node.meta.get("notes", ()):
            block.computed[re.sub(r"\(.*?\)", "", node.meta["notes"]["layout"])] += 1
        for counts, messages in zip(block.sent, node.meta.get("messages", ()), strict=False):
            counts.update(message.collective for message in messages)
    for name, layout in sharding.stored.items():
        owner = _block_name(name.rpartition(".")[0])
        again = "*" * (name in sharding.regathered)
        blocks.setdefault(owner, _BlockSummary()).stored[format_layout(layout) + again] += 1
    for copy in schedule.transfers:
        if copy.action is Action.OFFLOAD:
            nodes = schedule.stages.nodes[copy.stage]
            block_of(max(nodes, key=lambda n: n.meta["cost"].flops)).offloaded_bytes += copy.bytes
    return [
        {
            "name": name,
            "stored": dict(block.stored.most_common()),
            "computed": dict(block.computed.most_common()),
            "forward": dict(block.sent[0]),
            "backward": dict(block.sent[1]),
            "recomputed": round(block.repeated_seconds / block.seconds, 3) if block.seconds else 0,
            "offloaded_bytes": block.offloaded_bytes,
        }
        for name, block in blocks.items()
        if block.stored or block.computed or any(block.sent) or block.offloaded_bytes
    ]


def _timeline(outcome: Outcome) -> dict[str, list[list[Any]]]:
    """Rows of start, end, kind and label for each lane; and rows of start and bytes."""
    schedule, overlap = outcome.schedule, outcome.overlap
    graph, names = schedule.stages.graph, [stage.name for stage in schedule.stages.chain.stages]
    frame, cluster = example_frame(graph), graph.meta["cluster"]
    bucketed = {(bucket.backward, name) for bucket in overlap.buckets for name in bucket.nodes}
    lanes: dict[str, list[list[Any]]] = {"compute": [], "communication": [], "offload": []}

    def add(lane: str, start: float, end: float, kind: str, label: str) -> None:
        lanes[lane].append([_rounded(start), _rounded(end), kind, label])

    copies = {(copy.action, copy.stage): copy for copy in schedule.transfers}
    for position, (step, start) in enumerate(zip(schedule.steps, overlap.starts, strict=False)):
        name = names[step.stage]
        if copy := copies.get((step.action, step.stage)):
            shift = start - step.start
            add("offload", copy.start + shift, copy.end + shift, step.action.value, name)
        if step.action.is_transfer:
            continue
        is_first = step.action.is_forward and schedule.forwards[position].is_first
        kind = "forward" if is_first else "recompute" if step.action.is_forward else "backward"
        add("compute", start, start + step.seconds, kind, name)
        blocking = sum(
            link_seconds(node.meta["messages"][backward], frame, cluster)
            for backward, nodes in enumerate((step.ran, step.differentiated))
            for node in nodes
            if "messages" in node.meta and (backward, node.name) not in bucketed
        )
        if blocking:
            add("communication", start, start + blocking, "blocking", name)
    for bucket, (start, end) in zip(overlap.buckets, overlap.flights, strict=True):
        kind = "reduce" if bucket.backward else "gather"
        add("communication", start, end, kind, f"{len(bucket.nodes)} weight(s)")
    end, resting = overlap.starts[-1], schedule.resting
    add("compute", end, end + resting.optimizer.seconds, "optimizer", "")
    stepping = schedule.steps[-1].resident_bytes + resting.optimizer.scratch_bytes
    pairs = zip(overlap.starts, (*overlap.peaks, stepping), strict=True)
    return lanes | {"memory": [[_rounded(start), nbytes] for start, nbytes in pairs]}


def _tradeoff(outcome: Outcome) -> list[list[float]]:
    """Peak and time of this sharding under other budgets, with recomputation alone."""
    schedule = outcome.schedule
    resting, chain = schedule.resting, schedule.stages.chain
    points = tradeoff(chain, slots=2 * MOST_CURVE_POINTS)
    floor = resting.nbytes + resting.gradient_bytes + resting.optimizer.scratch_bytes
    waits = outcome.overlap.seconds - schedule.seconds + resting.optimizer.seconds
    curve = {max(floor, resting.nbytes + p.peak_bytes): p.seconds + waits for p in points}
    return [[nbytes, _rounded(seconds)] for nbytes, seconds in curve.items()]


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.6g}")
