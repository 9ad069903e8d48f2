"""A plan as text that fits a screen."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fxmeta.costing import value_lines
from fxmeta.hardware import format_bytes, format_seconds
from shardruntime.plans.fields import BATCH_DIM, PlanFields

MOST_ROWS, WIDEST_CELL = 14, 34
HEADINGS = ("block", "weights", "results", "forward", "backward", "redone", "offloaded")
SHORT = {"all_gather": "AG", "reduce_scatter": "RS", "all_reduce": "AR", "all_to_all": "A2A"}
LEGEND = (
    "One placement an axis: R whole, S0 split on dimension 0, P partial sum, * gathered again in "
    "backward.\nAG all-gather, RS reduce-scatter, AR all-reduce, A2A all-to-all, before merging."
)


def plan_text(plan: PlanFields) -> str:
    """The headline, a table by block, and the presets."""
    rows = [[_fitted(cell) for cell in row] for row in block_rows(plan.explanation["blocks"])]
    if len(rows) > MOST_ROWS:
        left_out = [f"... {len(rows) - MOST_ROWS + 1} more", *[""] * (len(HEADINGS) - 1)]
        rows[MOST_ROWS - 5 : -4] = [left_out]
    sections = ["\n".join(headline(plan)), _table([HEADINGS, *rows]) + "\n" + LEGEND]
    return "\n\n".join([*sections, _table(comparison_rows(plan))])


def headline(plan: PlanFields) -> list[str]:
    """The predictions, in sentences."""
    facts = plan.explanation
    fixed = ", ".join(f"{name} {format_bytes(n)}" for name, n in facts["memory"].items())
    lines = [
        f"{plan.model['name']} on {' x '.join(map(str, plan.mesh))} "
        f"{plan.cluster.device.name} devices of {format_bytes(plan.budget)}, {plan.batch} batch.",
        f"Predicted: {format_seconds(plan.seconds)} a step, "
        f"and a peak of {format_bytes(plan.peak_bytes)}.",
        f"Each device holds {fixed}.",
        f"It recomputes for {format_seconds(facts['recomputed_seconds'])} and offloads "
        f"{format_bytes(facts['offloaded_bytes'])}"
        + (", and runs the loss in chunks." if plan.decisions["chunked_loss"] else "."),
    ]
    if given := [text for text in plan.model["inputs"] if BATCH_DIM in text]:
        lines.append(f"It takes {'; '.join(given)}.")
    if facts["unruled"]:
        lines.append(f"Without a sharding rule, and so run whole: {', '.join(facts['unruled'])}.")
    lines += value_lines(facts.get("values", {}))
    if facts["gap"] > 0.01:
        lines.append(f"The sharding search stopped within {facts['gap']:.0%} of its optimum.")
    return [_printable(line) for line in lines]


def comparison_rows(plan: PlanFields) -> list[Sequence[str]]:
    """This plan beside each preset's best within the same budget."""
    rows: list[Sequence[str]] = [("predicted", "step", "peak")]
    rows.append(("this plan", format_seconds(plan.seconds), format_bytes(plan.peak_bytes)))
    for preset in plan.explanation["presets"]:
        about, seconds = "about " if preset["is_estimate"] else "", preset["seconds"]
        step = "doesn't fit" if seconds is None else about + format_seconds(seconds)
        rows.append((preset["name"], step, about + format_bytes(preset["peak_bytes"])))
    return rows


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
        extras = f"{redone:.0%}" if redone else "", format_bytes(offloaded) if offloaded else ""
        rows.append([name or "(model)", *cells, *extras])
    return rows


def _counts(counts: Mapping[str, int]) -> str:
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    short = ((SHORT.get(name, name), n) for name, n in ordered)
    return "; ".join(f"{n}x{name}" if n > 1 else name for name, n in short)


def _ranges(indices: Sequence[str]) -> str:
    runs: list[list[str]] = []
    for index in indices:
        if runs and index and runs[-1][-1] and int(index) == int(runs[-1][-1]) + 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    texts = ["-".join(run) for run in runs]
    return ",".join(texts if len(texts) < 5 else [*texts[:2], "..", texts[-1]])


def _printable(text: str) -> str:
    """A name from the user's model must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _fitted(cell: str) -> str:
    cell = _printable(cell)
    return cell if len(cell) <= WIDEST_CELL else "..." + cell[3 - WIDEST_CELL :]


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
