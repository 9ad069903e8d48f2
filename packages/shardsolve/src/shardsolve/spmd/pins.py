"""Stored layouts that the user fixes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from shardsolve.spmd.layouts import Layout, Mesh, Placement, R, Split, format_layout

Pins = Mapping[str, str | Sequence[Any]]


def parse_layout(layout: Any, mesh: Mesh) -> Layout:
    """A stored layout from text such as `"S0,R"`, or from `Shard` and `Replicate` placements."""
    parts = layout.split(",") if isinstance(layout, str) else layout
    parts = parts if isinstance(parts, tuple | list) else [parts]
    if len(parts) != len(mesh):
        raise ValueError(
            f"the layout {layout!r} needs one placement for each axis of the mesh {mesh}"
        )
    return tuple(_placement(part) if n > 1 else R for part, n in zip(parts, mesh, strict=True))


def _placement(part: Any) -> Placement:
    # `Shard(0)` prints as "S(0)", and `Replicate()` as "R".
    text = str(part).strip().upper()
    if match := re.fullmatch(r"S(\d+)|S\((\d+)\)", text):
        return Split(int(match[1] or match[2]))
    if text == "R":
        return R
    raise ValueError(f"a stored placement is 'R' or a dimension such as 'S0', not {part!r}")


def resolve_pins(
    pins: Pins | None, shapes: Mapping[str, tuple[int, ...]], mesh: Mesh
) -> dict[str, Layout]:
    """Each pinned parameter's layout. Later patterns win."""
    pinned: dict[str, Layout] = {}
    for pattern, text in (pins or {}).items():
        try:
            layout = parse_layout(text, mesh)
        except ValueError as error:
            raise ValueError(f"pins[{pattern!r}]: {error}") from None
        if pattern in shapes:
            named, inside = [pattern], []
        else:
            named = [name for name in shapes if fnmatchcase(name, pattern)]
            inside = [name for name in shapes if fnmatchcase(name, f"{pattern}.*")]
        if not named and not inside:
            close = difflib.get_close_matches(pattern, list(shapes), 1, 0.4)
            hint = f"; names look like {(close or list(shapes))[0]!r}" if shapes else ""
            raise ValueError(f"pins: {pattern!r} matches no parameter or module{hint}")
        # A bias that lacks the dimension stays whole on that axis.
        fitted = {
            name: tuple(
                R if isinstance(p, Split) and p.dim >= len(shapes[name]) else p for p in layout
            )
            for name in (*named, *inside)
        }
        if layout not in fitted.values():
            raise ValueError(
                f"pins: nothing that {pattern!r} matches has the dimensions for "
                f"{format_layout(layout)}"
            )
        pinned |= fitted
    return pinned
