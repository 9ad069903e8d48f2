"""What each column and symbol of a plan's tables means."""

from __future__ import annotations

import re
from collections.abc import Iterable

COLUMNS = {
    "block": "modules laid out alike",
    "weights": "layouts of their stored parameters",
    "results": "layouts of products, convolutions and attention",
    "forward": "its collectives, before merging",
    "backward": "likewise",
    "recomputed": "share of forward that runs again",
    "offloaded": "activations that leave",
}
COLLECTIVES = {
    "all_gather": "AG",
    "reduce_scatter": "RS",
    "all_reduce": "AR",
    "all_to_all": "A2A",
    "send": "P2P",
}
SYMBOLS = {
    "R": "whole on every rank",
    "V": "whole, with its gradient summed over ranks",
    "P": "partial sum",
    "Sn": "split along dimension n",
    "S0,R": "one for each mesh axis",
    "S0+R": "one for each result of an op",
    "*": "gathered again in backward",
    **{short: name.replace("_", "-") for name, short in COLLECTIVES.items()},
    "4x": "four in each block",
    "0-7": "each of these blocks",
    "(model)": "ops outside submodules",
    "...": "more, left out",
}
# How to spot the symbols that stand for a family, or that touch their neighbours.
FORMS = {
    "0-7": r"\d[-,]\d",
    "...": r"\.\.\.",
    "S0,R": r",[RVPS]",
    "Sn": r"S\d",
    "*": r"\*",
    "S0+R": r"\+",
    "4x": r"\dx",
}
PRESETS = {
    "data": "the batch split, the weights whole",
    "fsdp": "the batch split, the weights stored in shards",
    "tensor": "the weights and their products split",
}
PIPELINE = {
    "1F1B": "one forward, then one backward",
    "bubble": "share of the micro-batches' time in which a stage waits or sends",
    "in flight": "micro-batches that wait for their backward",
}
ESTIMATES = "A preset that lost has only rough estimates, without offloading or a chunked loss."
# By the keys of `explanation.ops`.
OP_REMARKS = {
    "sent": "Tokens are sent to the ranks that hold their experts.",
    "placed": "Ranks with the same tokens each run some of the experts.",
    "hidden": "Experts are split by their hidden features.",
    "routed": "The time is predicted for even routing. The peak holds for any routing.",
    "ring": "Attention passes keys and values around a ring.",
    "gathered": "Attention is split by position, with all keys gathered.",
    "tiled": "Masks are computed in tiles. The time is predicted for one unpadded document a row.",
}
MFU = "the share of the devices' peak FLOP rate that does the model's work, without recomputation"


def symbols_for(cells: Iterable[str]) -> dict[str, str]:
    """The symbols that these cells use. A screen has no room for more."""
    shown = " ".join(cells)

    def is_shown(symbol: str) -> bool:
        form = FORMS.get(symbol, rf"(?:^|[ ,+]|\dx){re.escape(symbol)}(?!\w)")
        return re.search(form, shown) is not None

    return {symbol: meaning for symbol, meaning in SYMBOLS.items() if is_shown(symbol)}
