"""Runs neighbouring stages as one, where the cut between them serves nothing.

Each stage costs the host an autograd graph and a call of the engine. If every stage is recorded
once and nothing happens at a cut, one graph runs the same kernels in the same order, and holds the
same tensors meanwhile.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace

from ckptsolve.chains import keep_everything
from ckptsolve.staging.plan import Plan
from ckptsolve.staging.prediction import predict
from ckptsolve.staging.stages import Stages
from fxmeta.graph import cost_of


def merge_stages(plan: Plan, needed: Collection[int]) -> tuple[Plan, list[int]]:
    """The plan with fewer stages, and for each of its old steps the position of the new one.

    Args:
        plan: Any plan. Only one that runs each stage once is changed.
        needed: The stages before which the cut has to stay.
    """
    stages, count = plan.stages, len(plan.stages)
    starts = list(range(count))
    if len(plan.steps) == 2 * count:
        is_plain = [_is_plain(plan, stage) for stage in starts]
        starts = [s for s in starts if not s or s in needed or not all(is_plain[s - 1 : s + 1])]
    if len(starts) == count:
        return plan, list(range(len(plan.steps)))
    firsts = [0, *itertools.accumulate(map(len, stages.nodes))]
    choices = [[stages.choices[s][plan.schedule.steps[s].recording]] for s in starts]
    merged = Stages(stages.graph, stages.flow, [firsts[s] for s in starts[1:]], choices)
    made = predict(merged, keep_everything(merged.chain), plan.resting, plan.accumulate, 0.0)
    forward = list(itertools.accumulate(int(0 < s in starts) for s in range(count)))
    backward = [2 * len(starts) - 1 - position for position in reversed(forward)]
    return replace(made, budget=plan.budget), forward + backward


def _is_plain(plan: Plan, stage: int) -> bool:
    """Whether it redoes nothing, and holds nothing that goes only when its graph ends."""
    stages, redo = plan.stages, plan.forwards[stage].redo
    segment = stages.segments[stage]
    if segment.is_frozen or redo is None or redo.sequence.nodes:
        return False
    # A gradient from a later stage is added to this one's only then.
    spans = (stages.gradient_stages.get(node, (0, 0)) for node in segment.inputs)
    costs = map(cost_of, segment.nodes)
    return all(first == last for first, last in spans) and not any(
        cost.retained_bytes or cost.retained_inputs or cost.retained_outputs for cost in costs
    )
