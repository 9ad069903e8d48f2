"""What a plan does, in a sentence such as "FSDP over 8 GPUs, with 13% of forward recomputed".

Its subject names each mesh axis by how most of the weights are used along it, which the planner
records as shares of `STYLES`. The phrases after "with" are those of a plan for one device.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from ckptsolve.staging import saving_phrases
from fxmeta.costing import Workload, format_share, listed
from shardruntime.plans.fields import PlanFields
from shardruntime.plans.older import explanation_of

STYLES = {
    "data": "data parallel",
    "fsdp": "FSDP",
    "tensor": "tensor parallel",
    "expert": "expert parallel",
    "sequence": "sequence parallel",
    "sequence_fsdp": "sequence-parallel FSDP",
    "spatial": "spatially parallel",
    "spatial_fsdp": "spatially parallel FSDP",
    "pipeline": "pipeline parallel",
    "whole": "replicated work",
    "whole_fsdp": "replicated work on sharded weights",
    "unknown": "sharded",
}
# Norms and biases often go their own way, which is not worth a mention.
LEAST_NAMED_SHARE = 0.05


class _AxisGroup(NamedTuple):
    """The mesh axes that have one main style: their ranks together, and their styles by share."""

    ranks: int
    shares: list[tuple[str, float]]


def sentence(plan: PlanFields) -> str:
    """How the plan shards, over what, and how it saves memory."""
    noun = "GPU" if plan.cluster.device.kind == "cuda" else "CPU rank"
    names, count = _style_names(plan), math.prod(plan.mesh)
    subject = f"{names} over {count:,} {noun}s" if names else f"one {noun}"
    return f"{subject[0].upper()}{subject[1:]}, with {listed(_savings(plan))}."


def few_words(plan: PlanFields) -> str:
    """The same for a table that has the devices already."""
    return ", ".join([_style_names(plan) or "unsharded", *_savings(plan, is_brief=True)])


def mixes(plan: PlanFields) -> list[str]:
    """For the axes that the sentence calls "mostly" or "partly" something, what else they do."""
    groups, texts = _groups(plan), []
    for ranks, ((main, share), *others) in groups:
        parts = [f"{STYLES[main]} for {format_share(share)} of the weights"]
        parts += (f"{STYLES[style]} for {format_share(n)}" for style, n in others)
        if others:
            texts.append(f"{ranks}-way: " * (len(groups) > 1) + listed(parts))
    return texts


def workload_of(plan: PlanFields) -> Workload:
    """A plan's batch, dtypes and FLOPs, as far as its file has them."""
    return Workload(**explanation_of(plan)["workload"])


def _savings(plan: PlanFields, is_brief: bool = False) -> list[str]:
    facts, is_chunked = explanation_of(plan), plan.decisions["chunked_loss"]
    return saving_phrases(
        facts["recomputed_share"],
        facts["offloaded_bytes"],
        is_chunked,
        plan.micro_batches,
        is_brief,
        facts.get("offloaded", {}).get("resting", {}),
    )


def _style_names(plan: PlanFields) -> str:
    groups, names = _groups(plan), []
    for ranks, ((main, share), *others) in groups:
        degree = "" if not others else "mostly " if share > 0.5 else "partly "
        names.append(degree + f"{ranks}-way " * (len(groups) > 1) + STYLES[main])
    return listed(names)


def _groups(plan: PlanFields) -> list[_AxisGroup]:
    axes: dict[str, list[tuple[int, dict[str, float]]]] = {}
    for size, shares in zip(plan.mesh, explanation_of(plan)["axes"], strict=True):
        if size > 1:
            axes.setdefault(max(sorted(shares), key=shares.__getitem__), []).append((size, shares))
    groups = []
    for alike in axes.values():
        sums = sum((Counter(dict(sorted(shares.items()))) for _, shares in alike), Counter[str]())
        means = [(style, total / len(alike)) for style, total in sums.most_common()]
        named = [(style, share) for style, share in means if share >= LEAST_NAMED_SHARE]
        groups.append(_AxisGroup(math.prod(size for size, _ in alike), named))
    return groups
