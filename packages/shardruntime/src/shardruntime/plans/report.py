"""A plan as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from fxmeta.hardware import format_bytes, format_seconds
from shardruntime.plans.fields import PlanFields
from shardruntime.plans.legend import COLUMNS, MFU, PIPELINE, SYMBOLS
from shardruntime.plans.older import explanation_of
from shardruntime.plans.printing import (
    HEADINGS,
    block_rows,
    comparison_notes,
    comparison_rows,
    figure_rows,
    is_only_bounded,
    remarks,
    stage_rows,
)
from shardruntime.plans.summary import sentence

WIDTH, LEFT, RIGHT, LANE = 960, 110, 40, 26
RECOMPUTED, MARKED = "#f0a202", "#e0482d"
# The bands of the memory curve from the bottom up, with their colours and what they hold.
BANDS = {
    "weights": ("#4b5fa8", "this device's parameters and buffers, as stored"),
    "optimizer state": ("#8a8f98", "what the optimizer keeps between steps"),
    "inputs": ("#8c6d4f", "the batch"),
    "gradients": ("#2a9d78", "the weights' gradients"),
    "weight copies": ("#a27fd6", "weights that are gathered, or cast to compute in"),
    "activations": ("#6db3ee", "what forward makes and keeps for backward"),
    "recomputed": (RECOMPUTED, "activations that are made again"),
    "buffers": ("#e58bb8", "collectives' scratch, and their buckets"),
    "temporaries": ("#b9c46a", "activations' gradients, and other scratch"),
    "the rest": ("#6db3ee", "gradients, activations and buffers, which this file has as one"),
}
WORK = {
    "forward": ("#6db3ee", "forward's first run"),
    "recompute": (RECOMPUTED, "forward, run again"),
    "backward": ("#2a9d78", "computing gradients"),
    "optimizer": ("#8a8f98", "the optimizer's step"),
    "gather": ("#a27fd6", "weights, fetched ahead of use"),
    "reduce": ("#e58bb8", "gradients, summed in the background"),
    "blocking": (MARKED, "collectives that their op waits for"),
    "offload": ("#4b5fa8", "a copy off the device"),
    "prefetch": ("#b9c46a", "a copy back"),
}
DASHED = f'stroke="{MARKED}" stroke-width="1.5" stroke-dasharray="6 4"'
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1, p, td, dd { overflow-wrap: anywhere; }
h1 { font-size: 1.6em; line-height: 1.25; margin: .1em 0 .6em; }
p { margin: .3em 0; }
h2 { margin: 1.6em 0 .3em; font-size: 1.2em; }
h3 { margin: .6em 0 .1em; font-size: 1em; }
svg { width: 100%; min-width: 700px; font-size: 13px; fill: currentColor; }
table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25em 1.4em .25em 0; border-bottom: 1px solid #8884; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1em 1em; margin: 0; }
dt { font-weight: 600; }
dd { margin: 0; }
.wide { overflow-x: auto; }
.wide td { min-width: 5em; }
.note { opacity: .8; font-size: 13px; }
.legend { display: flex; flex-wrap: wrap; gap: 0 3em; font-size: 13px; }
.legend section { flex: 1 1 auto; max-width: 44em; }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
"""


def plan_page(plan: PlanFields) -> str:
    """The page. Every name and figure from the plan is escaped."""
    title = escape(f"Plan for {plan.model['name']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{escape(sentence(plan))}</h1>",
        _definitions(figure_rows(plan)),
        *(f"<p>{escape(line)}</p>" for line in remarks(plan)),
        f'<p class="note">Times and memory are predictions. MFU is {escape(MFU)}.</p>',
        *(_pipeline(plan) if plan.pipeline_stages > 1 else ()),
        f"<h2>{_timeline_heading(plan)}, as predicted</h2>",
        _timeline(plan),
        "<h2>Layouts</h2>",
        _table([HEADINGS, *block_rows(plan.explanation["blocks"])]),
        _legend(
            {"Columns": _definitions(COLUMNS.items()), "Symbols": _definitions(SYMBOLS.items())}
        ),
        *(_comparison(plan) if plan.explanation["tradeoff"] else ()),
    ]
    return "\n".join([*parts, "</html>\n"])


def _comparison(plan: PlanFields) -> list[str]:
    return [
        "<h2>Time against budget, as predicted</h2>",
        _tradeoff(plan),
        '<p class="note">The line is this sharding with more or less recomputation. A plan for '
        "another budget may also shard, chunk or offload differently.</p>",
        _table(comparison_rows(plan)),
        *(f'<p class="note">{escape(line)}</p>' for line in comparison_notes(plan)),
    ]


def _definitions(rows: Iterable[tuple[str, str]], colours: Mapping[str, str] | None = None) -> str:
    def entry(term: str, meaning: str) -> str:
        key = f'<span class="key" style="background:{colours[term]}"></span>' if colours else ""
        return f"<dt>{key}{escape(term)}</dt><dd>{escape(meaning)}</dd>"

    return f"<dl>{''.join(entry(*row) for row in rows)}</dl>"


def _legend(sections: Mapping[str, str]) -> str:
    parts = (f"<section><h3>{name}</h3>{content}</section>" for name, content in sections.items())
    return f'<div class="legend">{"".join(parts)}</div>'


@dataclass(frozen=True)
class _Axis:
    """Maps 0 to `top` onto the pixels from `start` to `end`."""

    top: float
    start: float
    end: float
    label: Callable[[float], str]

    def __call__(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / (self.top or 1), 2)

    def ticks(self) -> list[float]:
        """Round values, in the unit that they are printed in."""
        top = self.top or 1
        unit = 1024 ** int(math.log(max(top / 4, 1), 1024)) if self.label is format_bytes else 1
        power = unit * 10 ** math.floor(math.log10(top / unit / 4))
        step = next(power * n for n in (1, 2, 5, 10) if top / (power * n) <= 7)
        return [step * i for i in range(int(top / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(points: Sequence[tuple[float, float]], style: str) -> str:
    return f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" {style}/>'


def _grid(x: _Axis, y: _Axis, bottom: float) -> list[str]:
    faint, parts = 'stroke="#8884"', []
    for value in y.ticks():
        parts.append(_line([(x.start, y(value)), (x.end, y(value))], faint))
        parts.append(_text(x.start - 8, y(value) + 4, y.label(value), "end"))
    for value in x.ticks():
        parts.append(_line([(x(value), y.end), (x(value), bottom)], faint))
        parts.append(_text(x(value), bottom + 18, x.label(value), "middle"))
    return parts


def _svg(name: str, height: float, parts: Sequence[str]) -> str:
    start = f'<svg role="img" aria-label="{name}" viewBox="0 0 {WIDTH} {height}">'
    return f'<div class="wide">{start}{"".join(parts)}</svg></div>'


def _shown_budget(plan: PlanFields, largest: float) -> float:
    """The budget, unless it is so far off that it would flatten the picture."""
    return plan.budget if plan.budget < 4 * largest else 0


def _timeline(plan: PlanFields) -> str:
    facts = explanation_of(plan)
    timeline, kinds = facts["timeline"], facts["memory_by_kind"]
    lanes = {
        "compute": [row for row in timeline["compute"] if row[2] != "recompute"],
        # Between backward's bars, short ones would blend into another colour.
        "recompute": [row for row in timeline["compute"] if row[2] == "recompute"],
        "communication": timeline["communication"],
        "offload": timeline["offload"],
    }
    lanes = {name: rows for name, rows in lanes.items() if rows}
    end = max(row[1] for rows in lanes.values() for row in rows)
    starts, totals = zip(*timeline["memory"], strict=True)
    budget = _shown_budget(plan, plan.peak_bytes)
    x = _Axis(end, LEFT, WIDTH - RIGHT, format_seconds)
    y = _Axis(1.1 * max(budget, plan.peak_bytes), 290, 10, format_bytes)
    bottom = y.start + 14 + LANE * len(lanes)
    bands = {kind: kinds[kind] for kind in BANDS if kind in kinds}
    parts = [*_grid(x, y, bottom), *_stack(bands, [*starts, end], x, y)]
    if budget:
        parts.append(_line([(x.start, y(budget)), (x.end, y(budget))], DASHED))
    label = f"budget {format_bytes(plan.budget)}" + ("" if budget else ", far above")
    parts.append(_text(x.end, y(budget or plan.peak_bytes) - 6, label, "end"))
    for index, (lane, rows) in enumerate(lanes.items()):
        top = y.start + 14 + LANE * index
        parts.append(_text(x.start - 8, top + 15, lane, "end"))
        parts += (_bar(row, x, top) for row in rows)
    peak = totals.index(max(totals))
    held = [(k, f"{format_bytes(bands[k][peak])}; {BANDS[k][1]}") for k in reversed(bands)]
    done = {row[2] for rows in lanes.values() for row in rows}
    work = [(kind, meaning) for kind, (_, meaning) in WORK.items() if kind in done]
    keys = {
        "Memory, and its size at the peak": _definitions(held, _colours(BANDS)),
        "Work": _definitions(work, _colours(WORK)),
    }
    return (
        _svg("Memory and work over one step", bottom + 28, parts)
        + '<p class="note">Memory is drawn as it is at the peak of each stage\'s forward or '
        f"backward.</p>{_legend(keys)}"
    )


def _timeline_heading(plan: PlanFields) -> str:
    if plan.pipeline_stages > 1:
        return "One micro-batch on the fullest stage"
    return f"One {'micro-batch' if plan.micro_batches > 1 else 'step'} on one device"


def _pipeline(plan: PlanFields) -> list[str]:
    """A lane for each stage, in which the gaps are the bubble."""
    turns, stages = plan.explanation["pipeline"]["turns"], plan.pipeline_stages
    x = _Axis(max(turn[2] for turn in turns), LEFT, WIDTH - RIGHT, format_seconds)
    bottom = LANE * stages + 4
    parts = [_text(x(value), bottom + 14, x.label(value), "middle") for value in x.ticks()]
    parts += (_text(LEFT - 8, LANE * s + 19, f"stage {s}", "end") for s in range(stages))
    for stage, start, end, index, is_backward in turns:
        row = start, end, "backward" if is_backward else "forward", f"of micro-batch {index}"
        parts.append(_bar(row, x, LANE * stage + 4))
    work = [(kind, WORK[kind][1]) for kind in ("forward", "backward")]
    keys = {"Work": _definitions(work, _colours(WORK)), "Stages": _definitions(PIPELINE.items())}
    is_cut = max(turn[3] for turn in turns if turn[4] or turn[0] == 0) + 1 < plan.micro_batches
    return [
        "<h2>The pipeline, as predicted</h2>",
        _svg("The stages' work over time", bottom + 24, parts),
        *(['<p class="note">Only the first micro-batches are drawn.</p>'] if is_cut else ()),
        _table(stage_rows(plan)),
        _legend(keys),
    ]


def _colours(table: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    return {kind: colour for kind, (colour, _) in table.items()}


def _stack(
    bands: Mapping[str, Sequence[int]], edges: Sequence[float], x: _Axis, y: _Axis
) -> list[str]:
    """A staircase for each kind, on top of those before it."""
    parts, levels = [], [0] * (len(edges) - 1)
    below = [(x(edges[0]), y(0)), (x(edges[-1]), y(0))]
    for kind, sizes in bands.items():
        levels = [level + nbytes for level, nbytes in zip(levels, sizes, strict=True)]
        above = [(x(edge), y(n)) for i, n in enumerate(levels) for edge in edges[i : i + 2]]
        points = " ".join(f"{left},{top}" for left, top in [*above, *reversed(below)])
        tip = f"<title>{kind}: up to {format_bytes(max(sizes))}</title>"
        parts.append(f'<polygon points="{points}" fill="{BANDS[kind][0]}">{tip}</polygon>')
        below = above
    return parts


def _bar(row: Sequence[Any], x: _Axis, top: float) -> str:
    start, stop, kind, label = row
    tip = escape(f"{kind} {label}: {format_seconds(stop - start)}")
    return (
        f'<rect x="{x(start)}" y="{top}" width="{max(0.4, x(stop) - x(start)):.2f}" '
        f'height="{LANE - 6}" fill="{WORK.get(kind, ["gray"])[0]}"><title>{tip}</title></rect>'
    )


def _tradeoff(plan: PlanFields) -> str:
    curve = plan.explanation["tradeoff"]
    marks = {(plan.peak_bytes, plan.seconds): ["this plan"]}
    for preset in plan.explanation["presets"]:
        # One that is far slower would flatten the curve. The table has it.
        is_near = preset["seconds"] is not None and preset["seconds"] < 2 * curve[0][1]
        if is_near and not is_only_bounded(preset, plan):
            marks.setdefault((preset["peak_bytes"], preset["seconds"]), []).append(preset["name"])
    largest, slowest = (max(column) for column in zip(*curve, *marks, strict=True))
    budget = _shown_budget(plan, largest)
    x = _Axis(1.15 * max(largest, budget), LEFT, WIDTH - RIGHT, format_bytes)
    y = _Axis(1.15 * slowest, 250, 10, format_seconds)
    parts = _grid(x, y, y.start)
    points = [(x(nbytes), y(seconds)) for nbytes, seconds in [*curve, (x.top, curve[-1][1])]]
    parts.append(_line(points, 'fill="none" stroke="#3b7dd8" stroke-width="2"'))
    if budget:
        parts.append(_line([(x(budget), y.end), (x(budget), y.start)], DASHED))
        parts.append(_text(x(budget) + 6, y.start - 8, "budget"))
    label_y = -math.inf
    for (nbytes, seconds), names in sorted(marks.items(), key=lambda mark: -mark[0][1]):
        colour = MARKED if "this plan" in names else "gray"
        label_y = max(y(seconds) + 16, label_y + 15)
        parts.append(f'<circle cx="{x(nbytes)}" cy="{y(seconds)}" r="5" fill="{colour}"/>')
        parts.append(_text(x(nbytes) - 8, label_y, ", ".join(names), "end"))
    return _svg("Step time against memory", y.start + 28, parts)


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return (
        '<div class="wide"><table>'
        + row(rows[0], "th")
        + "".join(row(cells, "td") for cells in rows[1:])
        + "</table></div>"
    )
