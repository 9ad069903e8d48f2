"""A plan as text that fits a screen."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckptsolve.staging import resting_phrase
from fxmeta.costing import format_share, printable, text_table, value_lines
from fxmeta.hardware import format_bytes, format_seconds
from shardruntime.plans.fields import BATCH_DIM, PlanFields
from shardruntime.plans.legend import (
    COLLECTIVES,
    COLUMNS,
    ESTIMATES,
    MFU,
    OP_REMARKS,
    PIPELINE,
    PRESETS,
    symbols_for,
)
from shardruntime.plans.older import EXPLAINED_SINCE
from shardruntime.plans.summary import mixes, sentence, workload_of

MOST_ROWS, WIDEST_CELL, LEGEND_WIDTH = 14, 34, 112
HEADINGS = tuple(COLUMNS)
STAGE_HEADINGS = ("stage", "from", "to", "a micro-batch", "in flight", "recomputed", "peak")


def plan_text(plan: PlanFields) -> str:
    """The sentence, the figures, a table by block, and the presets."""
    blocks = block_rows(plan.explanation["blocks"])
    rows = [[_fitted(name, keeps_end=True), *map(_fitted, cells)] for name, *cells in blocks]
    if len(rows) > MOST_ROWS:
        left_out = [f"... {len(rows) - MOST_ROWS + 1} more", *[""] * (len(HEADINGS) - 1)]
        rows[MOST_ROWS - 5 : -4] = [left_out]
    legend = {"Columns": COLUMNS, "Symbols": symbols_for(cell for row in rows for cell in row)}
    if workload_of(plan).flops:
        legend["Symbols"]["MFU"] = MFU
    if plan.pipeline_stages > 1:
        legend["Stages"] = PIPELINE
    sections = [
        sentence(plan),
        "\n".join([text_table(figure_rows(plan)), *map(printable, remarks(plan))]),
        *([text_table(_shortened(stage_rows(plan)))] if plan.pipeline_stages > 1 else []),
        text_table([HEADINGS, *rows]),
        _legend_text(legend),
        "\n".join([text_table(comparison_rows(plan)), *comparison_notes(plan)]),
    ]
    return "\n\n".join(sections)


def figure_rows(plan: PlanFields) -> list[tuple[str, str]]:
    """What the plan is for and what is predicted of it, each with a label."""
    workload, device, count = workload_of(plan), plan.cluster.device, math.prod(plan.mesh)
    given = workload.labelled(plan.accumulate)
    if "Batch" in given and count > 1:
        passed = "its own rows" if plan.batch == "local" else "the whole batch"
        given["Batch"] += f" in all; each rank is given {passed}"
    if plan.version < EXPLAINED_SINCE:
        given["Dtypes"] = f"compute {plan.precision}; the rest " if plan.precision else ""
        given["Dtypes"] += (
            f"unknown, as are the optimizer and MFU, in a file of format {plan.version}"
        )
    mesh = f" as a {' x '.join(map(str, plan.mesh))} mesh" if len(plan.mesh) > 1 else ""
    each, a_device = (" each", " a device") if count > 1 else ("", "")
    speed = workload.speed_text(plan.seconds, device, count)
    excess = ", which is more than that" if plan.budget > device.memory_bytes else ""
    held = ", ".join(f"{name} {format_bytes(n)}" for name, n in plan.explanation["memory"].items())
    away = plan.explanation.get("offloaded")
    return [
        ("Model", f"{plan.model['name']}, {plan.model['parameters']:,} parameters"),
        *given.items(),
        (
            "Hardware",
            f"{count:,} x {device.name}{mesh}, with {format_bytes(device.memory_bytes)}{each}; "
            f"the budget is {format_bytes(plan.budget)}{each}{excess}",
        ),
        *(("" if index else "Sharding", mix) for index, mix in enumerate(mixes(plan))),
        *_split_rows(plan),
        ("Stored", f"{held}, on each device" if count > 1 else held),
        *([("Offloaded", resting_phrase(away["resting"], away["moved_bytes"]))] if away else []),
        ("Predicted", f"{speed}, and a peak of {format_bytes(plan.peak_bytes)}{a_device}"),
    ]


def _split_rows(plan: PlanFields) -> list[tuple[str, str]]:
    if not (facts := plan.explanation.get("micro_batches")):
        return []
    text = f"{plan.micro_batches:,} micro-batch{'es' * (plan.micro_batches > 1)}"
    text += f" of up to {facts['rows']:,} row{'s' * (facts['rows'] > 1)}"
    if facts["repeats_forward"]:
        text += ", whose forward runs again in backward"
    if facts["weight_seconds"]:
        text += f"; {format_seconds(facts['weight_seconds'])} a step to move weights and gradients"
    rows = [("Runs in", text)]
    if pipeline := plan.explanation.get("pipeline"):
        bubble = f"a bubble of {format_share(pipeline['bubble'])}"
        rows.append(("Pipeline", f"{plan.pipeline_stages} stages in 1F1B order, with {bubble}"))
    return rows


def stage_rows(plan: PlanFields) -> list[Sequence[str]]:
    """The headings, and a row for each stage of a pipeline."""
    rows: list[Sequence[str]] = [STAGE_HEADINGS]
    for index, stage in enumerate(plan.explanation["pipeline"]["stages"]):
        ends = (_fitted(stage[end] or "(model)", keeps_end=True) for end in ("first", "last"))
        redone = format_share(stage["recomputed_share"]) if stage["recomputed_share"] else ""
        seconds, peak = format_seconds(stage["seconds"]), format_bytes(stage["peak_bytes"])
        rows.append((str(index), *ends, seconds, str(stage["in_flight"]), redone, peak))
    return rows


def _shortened(rows: list[Sequence[str]]) -> list[Sequence[str]]:
    if len(rows) <= MOST_ROWS:
        return rows
    left_out = ["...", f"{len(rows) - MOST_ROWS + 1} more", *[""] * (len(rows[0]) - 2)]
    return [*rows[: MOST_ROWS - 5], left_out, *rows[-4:]]


def remarks(plan: PlanFields) -> list[str]:
    """What else a reader should know of this plan, in sentences."""
    facts, lines = plan.explanation, []
    if given := [text for text in plan.model["inputs"] if BATCH_DIM in text]:
        lines.append(f"It takes {'; '.join(given)}.")
    if facts["unruled"]:
        lines.append(f"Without a sharding rule, and so run whole: {', '.join(facts['unruled'])}.")
    lines += (text for key, text in OP_REMARKS.items() if key in facts.get("ops", ()))
    lines += value_lines(facts.get("values", {}))
    if facts["gap"] > 0.01:
        lines.append(f"The sharding search stopped within {facts['gap']:.0%} of its optimum.")
    return lines


def comparison_rows(plan: PlanFields) -> list[Sequence[str]]:
    """This plan beside each preset's best within the same budget, and what the preset does."""
    rows: list[Sequence[str]] = [("predicted", "step", "peak", "")]
    rows.append(("this plan", format_seconds(plan.seconds), format_bytes(plan.peak_bytes), ""))
    for preset in plan.explanation["presets"]:
        about, seconds = "about " if preset["is_estimate"] else "", preset["seconds"]
        step = "doesn't fit" if seconds is None else about + format_seconds(seconds)
        if is_only_bounded(preset, plan):
            step = "no faster"
        peak = about + format_bytes(preset["peak_bytes"])
        rows.append((preset["name"], step, peak, PRESETS[preset["name"]]))
    return rows


def is_only_bounded(preset: Mapping[str, Any], plan: PlanFields) -> bool:
    """Whether a preset that lost was estimated to win, so that the plan's time stands for it."""
    return bool(preset["is_estimate"] and preset["seconds"] == plan.seconds)


def comparison_notes(plan: PlanFields) -> list[str]:
    """What to know of the figures of `comparison_rows`."""
    return [ESTIMATES] if any(p["is_estimate"] for p in plan.explanation["presets"]) else []


def block_rows(blocks: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """One row for each set of blocks that are laid out alike."""
    groups: dict[Any, list[Mapping[str, Any]]] = {}
    for block in blocks:
        cells = tuple(_counts(block[key]) for key in ("stored", "computed", "forward", "backward"))
        groups.setdefault((re.sub(r"\d+$", "", block["name"]), cells), []).append(block)
    rows = []
    for (stem, cells), alike in groups.items():
        name = stem + _ranges([block["name"][len(stem) :] for block in alike])
        redone = sum(block["recomputed"] for block in alike) / len(alike)
        offloaded = sum(block["offloaded_bytes"] for block in alike)
        extras = (
            format_share(redone) if redone else "",
            format_bytes(offloaded) if offloaded else "",
        )
        rows.append([name or "(model)", *cells, *extras])
    return rows


def _counts(counts: Mapping[str, int]) -> str:
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    short = ((COLLECTIVES.get(name, name.replace(" ", "+")), n) for name, n in ordered)
    return "; ".join(f"{n}x{name}" if n > 1 else name for name, n in short)


def _ranges(indices: Sequence[str]) -> str:
    runs: list[list[str]] = []
    for index in indices:
        if runs and index and runs[-1][-1] and int(index) == int(runs[-1][-1]) + 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    texts = ["-".join(run) for run in runs]
    return ",".join(texts if len(texts) < 5 else [*texts[:2], "...", texts[-1]])


def _fitted(cell: str, keeps_end: bool = False) -> str:
    """A name's end says most, and a list's start."""
    if len(cell := printable(cell)) <= WIDEST_CELL:
        return cell
    return "..." + cell[3 - WIDEST_CELL :] if keeps_end else cell[: WIDEST_CELL - 3] + "..."


def _legend_text(legend: Mapping[str, Mapping[str, str]]) -> str:
    """Under each label, as many whole entries to a line as fit."""
    rows = []
    for label, entries in legend.items():
        if not entries:
            continue
        rows.append([label, ""])
        for symbol, meaning in entries.items():
            entry = f"{symbol} = {meaning};  "
            if len(rows[-1][1] + entry) > LEGEND_WIDTH:
                rows.append(["", ""])
            rows[-1][1] += entry
        rows[-1][1] = rows[-1][1].removesuffix(";  ")
    return text_table(rows)
