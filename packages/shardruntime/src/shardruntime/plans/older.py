"""What plans of older formats lack: parts of their explanation, and of their device."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from shardruntime.plans.fields import BATCH_DIM, PlanFields
from shardsolve import Cluster

EXPLAINED_SINCE, HOST_SINCE = 3, 4
DEVICE_KEYS_SINCE_HOST = (
    "attention_efficiency", "cudnn_attention", "multiprocessors", "dispatch", "context",
    "communicator", "host_memory",
)  # fmt: skip


def cluster_of_version(cluster: Cluster, version: int) -> dict[str, Any]:
    """A cluster as a file of that format has it, so that an older release still opens that."""
    data = cluster.to_dict()
    for key in DEVICE_KEYS_SINCE_HOST if version < HOST_SINCE else ():
        del data["device"][key]
    return data


def explanation_of(plan: PlanFields) -> Mapping[str, Any]:
    """A plan's explanation, with the keys of the present format."""
    facts = plan.explanation
    if plan.version >= EXPLAINED_SINCE:
        return facts
    timeline = facts["timeline"]
    forward = sum(end - start for start, end, kind, _ in timeline["compute"] if kind == "forward")
    totals = [nbytes for _, nbytes in timeline["memory"]]
    fixed = {kind: n for kind, n in facts["memory"].items() if kind != "gradients"}
    kinds = {kind: [nbytes] * len(totals) for kind, nbytes in fixed.items()}
    return {
        **facts,
        "workload": _batch(plan),
        "axes": [{_style(plan, axis): 1.0} for axis in range(len(plan.mesh))],
        # Rounding leaves a trace where nothing is recomputed.
        "recomputed_share": round(facts["recomputed_seconds"] / (forward or 1), 6),
        "memory_by_kind": kinds | {"the rest": [n - sum(fixed.values()) for n in totals]},
    }


def _batch(plan: PlanFields) -> dict[str, Any]:
    """From the inputs' descriptions, if they leave no doubt of where the rows are."""
    found = (re.fullmatch(r"(.*): \w+\[([0-9, ]+)\]", text) for text in plan.model["inputs"])
    shapes = {match[1]: list(map(int, match[2].split(","))) for match in found if match}
    if _has_unusual_rows(plan) or len({shape[0] for shape in shapes.values()}) != 1:
        return {}
    if len(tokens := shapes.get("input_ids", [])) == 2:
        return {"rows": tokens[0], "length": tokens[1]}
    return {"rows": next(iter(shapes.values()))[0]}


def _has_unusual_rows(plan: PlanFields) -> bool:
    return any(BATCH_DIM in text for text in plan.model["inputs"])


def _style(plan: PlanFields, axis: int) -> str:
    """From the placements that the weights and the heavy ops' results have along an axis."""
    stored: Counter[str] = Counter()
    results: Counter[str] = Counter()
    for block in plan.explanation["blocks"]:
        for counts, key in ((stored, "stored"), (results, "computed")):
            for layout, count in block[key].items():
                counts[layout.split(" ")[0].split(",")[axis].rstrip("*")] += count
    is_sharded, half = 2 * stored["R"] < stored.total(), results.total() / 2
    if results["S0"] > half and not _has_unusual_rows(plan):
        return "fsdp" if is_sharded else "data"
    if results["R"] > half:
        return "whole_fsdp" if is_sharded else "whole"
    # Only a product that splits its weight's inputs leaves partial sums.
    return "tensor" if results["P"] else "unknown"
