"""`shardruntime size`: which kinds and counts of devices a step fits, and how fast it is there."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from fxmeta.costing import format_rate, format_share, printable, progress_bar, text_table
from fxmeta.hardware import format_bytes, format_seconds
from shardruntime.planner import Sizer, Sizing
from shardruntime.plans import few_words, sentence, workload_of
from shardsolve import Cluster, describe_cluster
from shardsolve.search import mesh_shapes

USUAL_COUNTS, MOST_UNASKED = (1, 2, 4, 8, 16), 1024
# Twice the devices that leave more than this share of the need are no way to fit.
USEFUL_SHARE = 0.9
WHAT_TO_TRY = "Try more --devices, a smaller --batch-size or --length, or --optimizer adafactor."
FOOTNOTE = """\
All figures are predictions, and memory is for each device. `shardruntime plan` with the same
options and a row's --cluster and --mesh gives that plan in full."""


def parse_clusters(text: str) -> list[Cluster]:
    """Names or TOML files, with commas between them."""
    names = [text] if os.path.isfile(text) else [name.strip() for name in text.split(",")]
    if not all(names):
        raise ValueError(f"expected names or files, as in a100,h100, not {text!r:.80}")
    return list(map(describe_cluster, names))


def parse_counts(text: str) -> list[int]:
    """Counts of devices, with commas between them."""
    if not re.fullmatch(r"[0-9]{1,9}( *, *[0-9]{1,9})*", text.strip()):
        raise ValueError(f"expected counts such as 8 or 1,2,4,8, not {text!r:.80}")
    counts = sorted(set(map(int, text.split(","))))
    for count in counts:
        mesh_shapes(None, count, describe_cluster("cpu"), None)  # Refuses 0, and too many.
    return counts


def survey(sizer: Sizer, clusters: Sequence[Cluster], counts: Sequence[int] | None) -> list[Sizing]:
    """Every cluster at every count. With no counts given, it goes on doubling until one fits."""
    found: list[Sizing] = []
    with progress_bar("Planning", total=len(clusters) * len(counts or USUAL_COUNTS)) as bar:
        for cluster in clusters:
            pending = list(counts or USUAL_COUNTS)
            own: list[Sizing] = []
            while pending:
                bar.set_postfix_str(f"{pending[0]} x {printable(cluster.name)}")
                own.append(sizer.on(cluster, pending.pop(0)))
                if not pending and not counts and _more_may_fit(own):
                    pending.append(2 * own[-1].devices)
                    bar.total += 1
                bar.update()
            found += own
    return found


def _more_may_fit(tried: Sequence[Sizing]) -> bool:
    before, last = tried[-2:]
    if any(sizing.plan for sizing in tried) or not last.needed_bytes:
        return False
    is_comparable = before.needed_bytes and not before.is_lower_bound
    has_stalled = is_comparable and last.needed_bytes > USEFUL_SHARE * (before.needed_bytes or 0)
    return not has_stalled and last.devices < MOST_UNASKED


def survey_data(found: Sequence[Sizing]) -> dict[str, Any]:
    """What `--json` prints. Every row has every key."""
    return {"predicted": True, "rows": list(map(_row_data, found))}


def _row_data(sizing: Sizing) -> dict[str, Any]:
    plan, device = sizing.plan, sizing.cluster.device
    workload = plan and workload_of(plan)
    return {
        "cluster": sizing.cluster.name,
        "devices": sizing.devices,
        "memory_bytes": device.memory_bytes,
        "budget": sizing.budget,
        "fits": plan is not None,
        "needed_bytes": sizing.needed_bytes,
        "is_lower_bound": sizing.is_lower_bound,
        "problem": sizing.problem,
        "plan": plan and sentence(plan),
        "mesh": plan and list(plan.mesh),
        "peak_bytes": plan and plan.peak_bytes,
        "seconds": plan and plan.seconds,
        "unit": workload and workload.unit,
        "per_second": plan and workload and workload.per_second(plan.seconds),
        "mfu": plan and workload and workload.mfu(plan.seconds, device, sizing.devices),
        "workload": workload and asdict(workload),
    }


def survey_text(found: Sequence[Sizing]) -> str:
    """What the step is, a table, and how to get one of its plans."""
    plans = [sizing.plan for sizing in found if sizing.plan]
    unit = workload_of(plans[0]).unit if plans else "samples"
    headings = ("devices", "budget", "fits", "peak", "step", f"{unit}/s", "MFU", "mesh", "plan")
    rows = [headings, *map(_row_cells, found)]
    if not plans:
        table = text_table([(*row[:3], row[-1]) for row in rows])
        return f"{table}\n\nNothing is predicted to fit. {WHAT_TO_TRY}"
    first = plans[0]
    workload, is_local = workload_of(first), first.batch == "local"
    rows_given = workload.rows // math.prod(first.mesh) if is_local else workload.rows
    given = replace(workload, rows=rows_given).labelled(first.accumulate)
    if "Batch" in given:
        given["Batch"] += " on each device" if is_local else " in all, however many devices"
    model = f"{first.model['name']}, {first.model['parameters']:,} parameters"
    return "\n\n".join([
        text_table([("Model", model), *given.items()]),
        text_table(rows),
        FOOTNOTE,
    ])  # fmt: skip


def _row_cells(sizing: Sizing) -> tuple[str, ...]:
    start = f"{sizing.devices:,} x {sizing.cluster.name}", format_bytes(sizing.budget)
    if (plan := sizing.plan) is None:
        return *start, "no", *[""] * 5, _shortfall(sizing)
    data = _row_data(sizing)
    return (
        *start,
        "yes",
        format_bytes(plan.peak_bytes),
        format_seconds(plan.seconds),
        format_rate(data["per_second"]) if data["per_second"] else "",
        format_share(data["mfu"]) if data["mfu"] else "",
        "x".join(map(str, plan.mesh)),
        few_words(plan),
    )


def _shortfall(sizing: Sizing) -> str:
    if sizing.needed_bytes is None:
        return sizing.problem or ""
    needed = format_bytes(sizing.needed_bytes)
    if sizing.is_lower_bound:
        return f"needs at least {needed}, for weights, gradients and optimizer state alone"
    return f"needs {needed}"
