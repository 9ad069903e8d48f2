"""What each column and symbol of a plan's tables means."""

from __future__ import annotations

import re
from collections.abc import Iterable

COLUMNS = {
    "block": "modules laid out alike",
    "weights": "layouts of stored parameters",
    "results": "layouts of heavy ops' outputs",
    "forward": "collectives, before merging",
    "backward": "likewise",
    "recomputed": "share of its forward that runs again",
    "offloaded": "bytes that leave the device",
}
COLLECTIVES = {
    "all_gather": "AG",
    "reduce_scatter": "RS",
    "all_reduce": "AR",
    "all_to_all": "A2A",
}
SYMBOLS = {
    "R": "whole on every rank",
    "V": "whole, with its gradient summed over ranks",
    "P": "partial sum",
    "S0": "split along dimension 0",
    "S0(3|64)": "that dimension as 3 x n x 64, with n split",
    "S0,R": "one for each mesh axis",
    "S0+R": "one for each output of an op",
    "*": "gathered again in backward",
    **{short: name.replace("_", "-") for name, short in COLLECTIVES.items()},
    "4x": "four of them",
    "0-7": "each of these blocks",
    "(model)": "ops outside submodules",
    "...": "more, left out",
}
COMPARISON = {
    "step": "its time",
    "peak": "most memory on a device",
    "data": "batch split, weights whole",
    "fsdp": "batch split, weights sharded",
    "tensor": "weights and their products split",
    "about": "it lost, so this is a rough estimate, without offloading or a chunked loss",
    "doesn't fit": "by that estimate",
}
LEGEND = {"Columns": COLUMNS, "Symbols": SYMBOLS, "Presets": COMPARISON}
MFU = "the model's FLOPs, without recomputation, over what the devices' peak rate would allow"
# How to spot the symbols that stand for a family, or that touch their neighbours.
FORMS = {
    "0-7": r"\d-\d",
    "...": r"\.\.\.",
    "S0,R": r",[RVPS]",
    "S0": r"S\d",
    "S0(3|64)": r"S\d+\(",
    "*": r"\*",
    "S0+R": r"\+",
    "4x": r"\dx",
}


def entries_for(cells: Iterable[str]) -> dict[str, dict[str, str]]:
    """The part of the legend that these cells need. A screen has no room for more."""
    shown = " ".join(cells)

    def is_shown(symbol: str) -> bool:
        form = FORMS.get(symbol, rf"(?:^|[ ,+]|\dx){re.escape(symbol)}(?!\w)")
        return re.search(form, shown) is not None

    parts = {name: {k: part[k] for k in part if is_shown(k)} for name, part in LEGEND.items()}
    return {name: part for name, part in parts.items() if part}
