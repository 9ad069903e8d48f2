"""A plan as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from fxmeta.hardware import format_bytes, format_seconds
from shardruntime.plans.fields import PlanFields
from shardruntime.plans.printing import HEADINGS, LEGEND, block_rows, comparison_rows, headline

WIDTH, LEFT, RIGHT, LANE = 960, 110, 40, 26
COLOURS = {
    "forward": "#3b7dd8",
    "recompute": "#e69f00",
    "backward": "#2a9d78",
    "optimizer": "#888888",
    "gather": "#8e6bbf",
    "reduce": "#cc79a7",
    "blocking": "#d55e00",
    "offload": "#56b4e9",
    "prefetch": "#b5a642",
}
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em; }
h1, p, td { overflow-wrap: anywhere; }
p { margin: .2em 0; }
h2 { margin: 1.6em 0 .3em; font-size: 1.2em; }
svg { width: 100%; font-size: 13px; fill: currentColor; }
table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25em 1.4em .25em 0; border-bottom: 1px solid #8884; }
.note { opacity: .75; font-size: 13px; }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em; }
"""


def plan_page(plan: PlanFields) -> str:
    """The page. Every name and figure from the plan is escaped."""
    title = escape(f"Plan for {plan.model['name']}")
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>",
        *(f"<p>{escape(line)}</p>" for line in headline(plan)),
        "<h2>One step on one device, as predicted</h2>",
        _timeline(plan),
        "<h2>Layouts</h2>",
        _table([HEADINGS, *block_rows(plan.explanation["blocks"])]),
        f'<p class="note">{escape(LEGEND)}</p>',
        "<h2>Time against budget, as predicted</h2>",
        _tradeoff(plan),
        '<p class="note">The line is this sharding with more or less recomputation. A plan for '
        "another budget may also shard, chunk or offload differently.</p>",
        _table(comparison_rows(plan)),
    ]
    return "\n".join([*parts, "</html>\n"])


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
        unit = 1024 ** int(math.log(max(top, 1), 1024)) if self.label is format_bytes else 1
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
    return (
        f'<svg role="img" aria-label="{name}" viewBox="0 0 {WIDTH} {height}">{"".join(parts)}</svg>'
    )


def _shown_budget(plan: PlanFields, largest: float) -> float:
    """The budget, unless it is so far off that it would flatten the picture."""
    return plan.budget if plan.budget < 4 * largest else 0


def _timeline(plan: PlanFields) -> str:
    lanes = dict(plan.explanation["timeline"])
    memory = lanes.pop("memory")
    end = max(row[1] for rows in lanes.values() for row in rows)
    budget = _shown_budget(plan, plan.peak_bytes)
    x = _Axis(end, LEFT, WIDTH - RIGHT, format_seconds)
    y = _Axis(1.1 * max(budget, plan.peak_bytes), 240, 10, format_bytes)
    bottom = y.start + 14 + LANE * len(lanes)
    parts = _grid(x, y, bottom)
    stairs = [(x.start, y.start)]
    for (start, nbytes), (stop, _) in zip(memory, [*memory[1:], (end, 0)], strict=True):
        stairs += [(x(start), y(nbytes)), (x(stop), y(nbytes))]
    parts.append(_line([*stairs, (x.end, y.start)], 'fill="#3b7dd855" stroke="#3b7dd8"'))
    if budget:
        parts.append(
            _line(
                [(x.start, y(budget)), (x.end, y(budget))],
                'stroke="#d55e00" stroke-dasharray="6 4"',
            )
        )
    parts.append(
        _text(x.end, y(budget or plan.peak_bytes) - 6, f"budget {format_bytes(plan.budget)}", "end")
    )
    for index, lane in enumerate(("compute", "communication", "offload")):
        top = y.start + 14 + LANE * index
        parts.append(_text(x.start - 8, top + 15, lane, "end"))
        for start, stop, kind, label in lanes[lane]:
            tip = escape(f"{kind} {label}: {format_seconds(stop - start)}")
            parts.append(
                f'<rect x="{x(start)}" y="{top}" width="{max(0.4, x(stop) - x(start)):.2f}" '
                f'height="{LANE - 6}" fill="{COLOURS.get(kind, "gray")}">'
                f"<title>{tip}</title></rect>"
            )
    kinds = {row[2] for rows in lanes.values() for row in rows}
    keys = (
        f'<span class="key" style="background:{c}"></span>{k}'
        for k, c in COLOURS.items()
        if k in kinds
    )
    return (
        _svg("Memory and work over one step", bottom + 28, parts)
        + f'<p class="note">{"".join(keys)}</p>'
    )


def _tradeoff(plan: PlanFields) -> str:
    curve = plan.explanation["tradeoff"]
    marks = {(plan.peak_bytes, plan.seconds): ["this plan"]}
    for preset in plan.explanation["presets"]:
        # One that is far slower would flatten the curve. The table has it.
        if preset["seconds"] is not None and preset["seconds"] < 2 * curve[0][1]:
            marks.setdefault((preset["peak_bytes"], preset["seconds"]), []).append(preset["name"])
    largest, slowest = (max(column) for column in zip(*curve, *marks, strict=True))
    budget = _shown_budget(plan, largest)
    x = _Axis(1.15 * max(largest, budget), LEFT, WIDTH - RIGHT, format_bytes)
    y = _Axis(1.15 * slowest, 250, 10, format_seconds)
    parts = _grid(x, y, y.start)
    points = [(x(nbytes), y(seconds)) for nbytes, seconds in [*curve, (x.top, curve[-1][1])]]
    parts.append(_line(points, 'fill="none" stroke="#3b7dd8" stroke-width="2"'))
    if budget:
        parts.append(
            _line(
                [(x(budget), y.end), (x(budget), y.start)],
                'stroke="#d55e00" stroke-dasharray="6 4"',
            )
        )
        parts.append(_text(x(budget) + 6, y.start - 8, "budget"))
    label_y = -math.inf
    for (nbytes, seconds), names in sorted(marks.items(), key=lambda mark: -mark[0][1]):
        colour = COLOURS["blocking" if "this plan" in names else "optimizer"]
        label_y = max(y(seconds) + 16, label_y + 15)
        parts.append(f'<circle cx="{x(nbytes)}" cy="{y(seconds)}" r="5" fill="{colour}"/>')
        parts.append(_text(x(nbytes) - 8, label_y, ", ".join(names), "end"))
    return _svg("Step time against memory", y.start + 28, parts)


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return (
        "<table>"
        + row(rows[0], "th")
        + "".join(row(cells, "td") for cells in rows[1:])
        + "</table>"
    )
