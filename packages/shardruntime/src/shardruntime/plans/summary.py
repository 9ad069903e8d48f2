"""What a plan does, in a sentence such as "FSDP over 8 GPUs, with 13% of forward recomputed".

Its subject names each mesh axis by how most of the weights are used along it, which the planner
records as shares of `STYLES`. The phrases after "with" come from `PHRASES`. To tell of something
new, such as pipeline stages or micro-batches, add a style to the first or a function to the second.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from ckptsolve.staging import saving_phrases
from fxmeta.costing import Workload, format_share, listed
from shardruntime.plans.fields import PlanFields
from shardruntime.plans.older import explanation_of

STYLES = {
    "data": "data parallel",
    "fsdp": "FSDP",
    "tensor": "tensor parallel",
    "sequence": "sequence parallel",
    "sequence_fsdp": "sequence-parallel FSDP",
    "spatial": "spatially parallel",
    "spatial_fsdp": "spatially parallel FSDP",
    "whole": "replicated work",
    "whole_fsdp": "replicated work on sharded weights",
    "unknown": "sharded",
}
# Norms and biases often go their own way, which is not worth a mention.
LEAST_NAMED_SHARE = 0.05


def _savings(plan: PlanFields, facts: Mapping[str, Any]) -> list[str]:
    is_chunked = plan.decisions["chunked_loss"]
    return saving_phrases(facts["recomputed_share"], facts["offloaded_bytes"], is_chunked)


PHRASES: list[Callable[[PlanFields, Mapping[str, Any]], list[str]]] = [_savings]


def sentence(plan: PlanFields, is_brief: bool = False) -> str:
    """The sentence; or, if `is_brief`, its words for a table that has the devices already."""
    facts, count = explanation_of(plan), math.prod(plan.mesh)
    phrases = [phrase for source in PHRASES for phrase in source(plan, facts)]
    noun = "GPU" if plan.cluster.device.kind == "cuda" else "CPU rank"
    groups = _groups(plan, facts)
    names = []
    for style, (ranks, others) in groups.items():
        name = f"{ranks}-way {STYLES[style]}" if len(groups) > 1 else STYLES[style]
        if others and is_brief:
            name = f"mostly {name}"
        elif others:
            parts = (f"{STYLES[other]} for {format_share(n)}" for other, n in others.items())
            name += f" (but {listed(parts)} of the weights)"
        names.append(name)
    if is_brief:
        return ", ".join([listed(names) or "unsharded", *phrases])
    subject = f"{listed(names)} over {count:,} {noun}s" if names else f"one {noun}"
    return f"{subject[0].upper()}{subject[1:]}, with {listed(phrases)}."


def workload_of(plan: PlanFields) -> Workload:
    """A plan's batch, dtypes and FLOPs, as far as its file has them."""
    return Workload(**explanation_of(plan)["workload"])


def _groups(plan: PlanFields, facts: Mapping[str, Any]) -> dict[str, tuple[int, dict[str, float]]]:
    """For each main style, the ranks of its axes together, and the shares of other styles there."""
    groups: dict[str, tuple[int, dict[str, float]]] = {}
    for size, shares in zip(plan.mesh, facts["axes"], strict=True):
        if size == 1:
            continue
        main, *rest = sorted(shares, key=lambda style: (-shares[style], style))
        ranks, others = groups.get(main, (1, {}))
        for style in rest:
            if shares[style] >= LEAST_NAMED_SHARE:
                others[style] = max(shares[style], others.get(style, 0))
        groups[main] = ranks * size, others
    return groups
