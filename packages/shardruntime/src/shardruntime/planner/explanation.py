"""Boils a scheduled sharding down to the plain data that a printed plan and its report show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import fx

from ckptsolve import Action, Plan, tradeoff
from ckptsolve.staging import Streaming, computing_seconds, is_weight_copy, memory_by_kind
from fxmeta.costing import Workload, value_facts
from fxmeta.graph import cost_of, node_meta
from shardruntime.planner.request import Request
from shardruntime.planner.search import Solution
from shardruntime.planner.styles import axis_styles, op_ways
from shardruntime.running import HeldWeight, cluster_of, example_frame, messages_of
from shardsolve import Layout, Sharding
from shardsolve.search import PRESETS, RECOMPUTED_SHARE, Goal, link_seconds
from shardsolve.spmd import OVERLAPPED_SEND, SEND, format_layout

MOST_CURVE_POINTS = 40


def explain(
    graph: fx.GraphModule,
    solution: Solution,
    request: Request,
    shardings: Mapping[str, Sequence[Sharding]],
) -> dict[str, Any]:
    """The figures, by block and over time, and beside the presets among `shardings`."""
    schedule = solution.schedule
    return {
        "workload": asdict(Workload.of(graph, schedule.resting.optimizer, request.cluster.device)),
        "axes": axis_styles(graph, solution.sharding),
        "memory": schedule.resting.parts,
        "memory_by_kind": kinds_of(solution),
        "recomputed_share": schedule.recomputed_share,
        "recomputed_seconds": schedule.recomputed_seconds,
        "offloaded_bytes": schedule.offloaded_bytes,
        "ops": op_ways(solution.sharding),
        "unruled": solution.sharding.unruled,
        "values": value_facts(graph, request.cluster.device),
        "gap": solution.sharding.gap,
        "blocks": blocks_of([schedule], solution.sharding.stored),
        "presets": [
            {"name": name, **_preset(shardings[name], solution, request)}
            for name in PRESETS
            if name in shardings
        ],
        "timeline": timeline_of(solution),
        "tradeoff": tradeoff_of(solution),
    }


def with_streaming(facts: dict[str, Any], streaming: Streaming) -> dict[str, Any]:
    """Those of a plan that offloads weights, from the ones with all on the device."""
    kinds, timeline = facts["memory_by_kind"], facts["timeline"]
    for kind, changes in streaming.changes.items():
        sizes = kinds.setdefault(kind, [0] * len(changes))
        for index, (row, change) in enumerate(zip(timeline["memory"], changes, strict=True)):
            change = max(change, -sizes[index])
            sizes[index] += change
            row[1] += change
    step = timeline["compute"][-1]
    step[1] = rounded(step[1] + streaming.optimizer_seconds)
    offloaded = {
        "resting": streaming.resting,
        "moved_bytes": streaming.moved_bytes,
        "host_bytes": streaming.host_bytes,
    }
    # The presets' estimates, and the curve, have no offloaded weights.
    return facts | {"offloaded": offloaded, "presets": [], "tradeoff": []}


def _preset(shardings: Sequence[Sharding], best: Solution, request: Request) -> dict[str, Any]:
    """A preset's time and peak within the budget; with no time, the peak that it can't get under.

    The search stops once a preset is sure to lose, so only a winner has simulated figures.
    """
    overlap = best.overlap
    if any(sharding is best.sharding for sharding in shardings):
        return {"seconds": overlap.seconds, "peak_bytes": overlap.peak_bytes, "is_estimate": False}
    goals = [Goal(recompute=r, accumulate=request.accumulate) for r in (0, RECOMPUTED_SHARE)]
    # The ILP's estimates, at the speed that the winner turned out to have.
    floor = computing_seconds(best.schedule.stages.graph) + best.schedule.resting.optimizer.seconds
    scale = floor / max(Goal().seconds(best.sharding.costs), 1e-12)
    device = request.cluster.device
    points = [
        (
            max(scale * goal.seconds(sharding.costs), overlap.seconds),
            int(goal.peak(sharding.costs)) + device.workspace_bytes,
        )
        for sharding in shardings
        for goal in goals
    ]
    fitting = [point for point in points if point[1] <= device.peak_within(request.budget)]
    seconds, peak = min(fitting) if fitting else (None, min(peak for _, peak in points))
    return {"seconds": seconds, "peak_bytes": peak, "is_estimate": True}


@dataclass
class _BlockSummary:
    stored: Counter[str] = field(default_factory=Counter)
    computed: Counter[str] = field(default_factory=Counter)
    sent: tuple[Counter[str], Counter[str]] = field(default_factory=lambda: (Counter(), Counter()))
    seconds: float = 0.0
    repeated_seconds: float = 0.0
    offloaded_bytes: int = 0


def block_name(module: str) -> str:
    """A module's path as far as its first index, which is what makes a layer of a stack."""
    indexed = re.match(r"(?:[^.]*\.)*?\d+(?=\.|$)", module)
    return indexed[0] if indexed else module


def blocks_of(
    schedules: Sequence[Plan], stored: Mapping[str, Layout], held: Iterable[HeldWeight] = ()
) -> list[dict[str, Any]]:
    """The rows of the table by block, for a graph's schedule or for those of a body's stages."""
    blocks: dict[str, _BlockSummary] = {}

    def block_of(node: fx.Node) -> _BlockSummary:
        return blocks.setdefault(block_name(node_meta(node).get("module") or ""), _BlockSummary())

    runs = Counter(node for schedule in schedules for step in schedule.steps for node in step.ran)
    for node in (node for schedule in schedules for node in schedule.stages.flow.calls):
        block, cost = block_of(node), cost_of(node)
        if not is_weight_copy(node):
            block.seconds += cost.forward_seconds
            block.repeated_seconds += cost.forward_seconds * (runs[node] - 1)
        if cost.flops and "layout" in node_meta(node).get("notes", ()):
            block.computed[re.sub(r"\(.*?\)", "", node_meta(node)["notes"]["layout"])] += 1
        for counts, messages in zip(block.sent, node_meta(node).get("messages", ()), strict=False):
            counts.update(SEND if kind == OVERLAPPED_SEND else kind for kind, *_ in messages)
    # The sharding's own list also has weights that are used as stored, and never gathered.
    regathered = {meta.get("weight") for meta in map(node_meta, runs) if meta.get("redo")}
    for name, layout in stored.items():
        owner = block_name(name.rpartition(".")[0])
        again = "*" if name in regathered else ""
        blocks.setdefault(owner, _BlockSummary()).stored[format_layout(layout) + again] += 1
    for weight, convert, _ in held:
        sent = blocks[block_name(weight.rpartition(".")[0])].sent
        for counts, way in zip(sent, (convert.forward, convert.backward), strict=True):
            counts.update(kind for kind, _ in way.collectives)
    for schedule, copy in ((each, copy) for each in schedules for copy in each.transfers):
        if copy.action is Action.OFFLOAD:
            nodes = schedule.stages.nodes[copy.stage]
            block_of(max(nodes, key=lambda n: cost_of(n).flops)).offloaded_bytes += copy.bytes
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


def timeline_of(solution: Solution) -> dict[str, list[list[Any]]]:
    """Rows of start, end, kind and label for each lane; and rows of start and bytes."""
    schedule, overlap = solution.schedule, solution.overlap
    graph, names = schedule.stages.graph, [stage.name for stage in schedule.stages.chain.stages]
    frame, cluster = example_frame(graph), cluster_of(graph)
    bucketed = {(bucket.backward, name) for bucket in overlap.buckets for name in bucket.nodes}
    lanes: dict[str, list[list[Any]]] = {"compute": [], "communication": [], "offload": []}

    def add(lane: str, start: float, end: float, kind: str, label: str) -> None:
        lanes[lane].append([rounded(start), rounded(end), kind, label])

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
        redone = 0.0
        if step.action is Action.BACKWARD:
            redone = sum(cost_of(n).forward_seconds for n in step.ran if not is_weight_copy(n))
        if redone:
            add("compute", start, start + redone, "recompute", name)
        add("compute", start + redone, start + step.seconds, kind, name)
        blocking = sum(
            link_seconds(messages_of(node, backward), frame, cluster)
            for backward, nodes in ((False, step.ran), (True, step.differentiated))
            for node in nodes
            if (backward, node.name) not in bucketed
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
    return lanes | {"memory": [[rounded(start), nbytes] for start, nbytes in pairs]}


def kinds_of(solution: Solution) -> dict[str, list[int]]:
    """For each kind, its part of each of the timeline's rows of memory."""
    steps = memory_by_kind(solution.schedule)
    # What the overlap pass adds to a step's own peak is its buckets.
    for kinds, peak in zip(steps, solution.overlap.peaks, strict=False):
        kinds["buffers"] += peak - kinds.total()
    names = dict.fromkeys(name for kinds in steps for name in +kinds)
    return {name: [kinds[name] for kinds in steps] for name in names}


def tradeoff_of(solution: Solution) -> list[list[float]]:
    """Peak and time of this sharding under other budgets, with recomputation alone."""
    schedule = solution.schedule
    resting, chain = schedule.resting, schedule.stages.chain
    points = tradeoff(chain, slots=2 * MOST_CURVE_POINTS)
    floor = resting.optimizer_peak
    waits = solution.overlap.seconds - schedule.seconds + resting.optimizer.seconds
    curve = {max(floor, resting.nbytes + p.peak_bytes): p.seconds + waits for p in points}
    return [[nbytes, rounded(seconds)] for nbytes, seconds in curve.items()]


def rounded(seconds: float) -> float:
    return float(f"{seconds:.6g}")
