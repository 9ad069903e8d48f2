"""What `explanation.py` gives, for a plan with micro-batches or stages.

The timeline is that of one micro-batch, on the stage with the highest peak.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torch import fx

from ckptsolve.batching import fixed_bytes, forward_seconds
from fxmeta.costing import Workload, value_facts
from fxmeta.graph import cost_of, node_meta, signature_of
from shardruntime.planner.explanation import (
    block_name,
    blocks_of,
    kinds_of,
    rounded,
    timeline_of,
    tradeoff_of,
)
from shardruntime.planner.request import Request
from shardruntime.planner.split_costs import SplitSolution
from shardruntime.planner.styles import axis_styles, op_ways
from shardruntime.running import sharding_of

# More would be too thin to see. The rest repeat.
MOST_DRAWN_TURNS = 2048


def explain_split(graph: fx.GraphModule, found: SplitSolution, request: Request) -> dict[str, Any]:
    """The figures, by block, by stage and over time."""
    body, ends, device = found.body, found.costs.ends, request.cluster.device
    sharding, schedules = sharding_of(body.graph), [stage.schedule for stage in found.stages]
    axes = axis_styles(body.split.body.graph, sharding)
    forwards = [forward_seconds(schedule.stages.graph) for schedule in schedules]
    shares = (
        x * schedule.recomputed_share for x, schedule in zip(forwards, schedules, strict=True)
    )
    again = [
        s.recomputed_seconds + ends.repeats_forward * x
        for s, x in zip(schedules, forwards, strict=True)
    ]
    held = (each for stage in body.stages for each in stage.held.values())
    parts = [sharding, *filter(None, found.end_shardings)]
    return {
        "workload": asdict(Workload.of(graph, ends.resting.optimizer, device)),
        "axes": [{"pipeline": 1.0}, *axes[1:]] if body.is_pipeline else axes,
        "memory": ends.resting.parts,
        "recomputed_share": sum(shares) / (sum(forwards) or 1) + ends.repeats_forward,
        "recomputed_seconds": body.count * max(again),
        "offloaded_bytes": found.offloaded_bytes,
        "ops": sorted({way for part in parts for way in op_ways(part)}),
        "unruled": sorted({name for part in parts for name in part.unruled}),
        "values": value_facts(graph, device),
        "gap": sharding.gap,
        "blocks": blocks_of(schedules, body.stored, held),
        "presets": [],
        "micro_batches": {
            "rows": signature_of(body.graph).example[body.split.batch],
            "repeats_forward": ends.repeats_forward,
            "weight_seconds": found.costs.weight_seconds,
        },
        **({"pipeline": _pipeline(found)} if body.is_pipeline else {}),
        **_fullest_stage(found),
    }


def _pipeline(found: SplitSolution) -> dict[str, Any]:
    seconds, spans = found.costs.played(found.times, found.costs.stages[0].trains)
    busy = sum(span.end - span.start for span in spans)
    stages = []
    for solution, costs, times, peak in zip(
        found.stages, found.costs.stages, found.times, found.peaks, strict=True
    ):
        calls = solution.schedule.stages.flow.calls
        heavy = [node for node in calls if cost_of(node).flops or "weight" in node_meta(node)]
        names = [block_name(node_meta(node).get("module") or "") for node in heavy or calls]
        stages.append({
            "first": names[0], "last": names[-1], "seconds": sum(times),
            "peak_bytes": peak + found.peak_bytes - max(found.peaks),
            "in_flight": costs.in_flight, "recomputed_share": solution.schedule.recomputed_share,
        })  # fmt: skip
    drawn = sorted(spans, key=lambda span: span.start)[:MOST_DRAWN_TURNS]
    turns = [[s.stage, rounded(s.start), rounded(s.end), *s.turn] for s in drawn]
    return {"bubble": 1 - busy / (len(stages) * seconds or 1), "stages": stages, "turns": turns}


def _fullest_stage(found: SplitSolution) -> dict[str, Any]:
    index = found.fullest
    solution, costs, ends = found.stages[index], found.costs.stages[index], found.costs.ends
    timeline, kinds = timeline_of(solution), kinds_of(solution)
    steps, own = len(timeline["memory"]), solution.schedule.resting.parts
    own["gradients"] = solution.schedule.resting.accumulated_bytes
    # The schedule knows only a micro-batch's own memory, and counts the rest in its own way.
    fixed = ends.resting.parts | {"weight copies": costs.held_bytes}
    fixed["gradients"] = costs.sums.nbytes + ends.accumulate * ends.resting.accumulated_bytes
    fixed["activations"] = ends.beside_bytes + costs.others_bytes(solution.schedule)
    for kind, nbytes in fixed.items():
        kinds[kind] = [n - own.get(kind, 0) + nbytes for n in kinds.get(kind, [0] * steps)]
    shift = sum(fixed.values()) + solution.schedule.stages.device.workspace_bytes
    shift -= fixed_bytes(solution.schedule)
    timeline["memory"] = [[start, nbytes + shift] for start, nbytes in timeline["memory"]]
    now, scale = solution.overlap.seconds, found.body.count
    curve = [
        [
            nbytes + found.peak_bytes - solution.overlap.peak_bytes + own["gradients"],
            rounded(found.seconds + scale * (seconds - now)),
        ]
        for nbytes, seconds in tradeoff_of(solution)
    ]
    return {
        "timeline": timeline,
        "memory_by_kind": {k: v for k, v in kinds.items() if any(v)},
        "tradeoff": curve,
    }
