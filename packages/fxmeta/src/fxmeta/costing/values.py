"""What a plan or profile says of the code in its model that looks at values."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from fxmeta.costing.estimator import op_cost
from fxmeta.costing.leaves import opaque_in
from fxmeta.costing.op_calls import OpCall
from fxmeta.graph import Size, node_meta, reads_of, signature_of
from fxmeta.hardware import Device

# Leaves with more of the work than this leave a plan little to choose.
WARNED_SHARE = 0.5
MOST_NAMED = 6


def value_facts(graph: fx.GraphModule, device: Device) -> dict[str, Any]:
    """A captured graph's reads, the leaves that capture made, and its guesses, as plain data."""
    made = {n: op for n in graph.graph.nodes if (op := opaque_in(n.target)) and op.cause}
    reads = reads_of(graph)
    return {
        "reads": _distinct(_short(str(x.question)) for x in reads if not x.question.is_of_mask),
        "unpadded": [x.question.source for x in reads if x.question.is_of_mask and x.answer],
        "leaves": {_in_any_block(op.path): _short(op.cause) for op in made.values()},
        "leaf_share": _share(graph, made, device) if made else 0.0,
        "assumed": list(map(_short, signature_of(graph).assumed)),
    }


def _short(text: str) -> str:
    """Without its files' folders, which differ from machine to machine."""
    return re.sub(r"(?<=[( ])/.*/(?=[^/]+:\d+)", "", text)


def _in_any_block(text: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=[. ]|$)", "*", text)


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(_in_any_block, texts)))


def _share(graph: fx.GraphModule, leaves: Mapping[fx.Node, Any], device: Device) -> float:
    """Of the FLOPs, or of the time if there are none."""
    costs = {
        node: node_meta(node).get("cost") or op_cost(OpCall.of(node), device)[0]
        for node in graph.graph.nodes
        if node.op == "call_function"
        if node.target is not operator.getitem and not isinstance(node.target, Size)
    }
    has_flops = any(cost.flops for cost in costs.values())
    work = {node: cost.flops if has_flops else cost.seconds for node, cost in costs.items()}
    return sum(work[node] for node in leaves) / (sum(work.values()) or 1)


def value_lines(facts: Mapping[str, Any]) -> list[str]:
    """The same in sentences."""
    lines = [
        f"{name} runs as it is: it {cause}." for name, cause in facts.get("leaves", {}).items()
    ]
    if lines:
        lines.append(f"Such leaves do {facts['leaf_share']:.0%} of the work.")
    for key, text in (
        ("reads", "Each call checks the values that are read in {}."),
        ("unpadded", "It takes {} to be all ones. A batch with padding gets a plan of its own."),
        ("assumed", "With no values to go by, it assumes that {}."),
    ):
        if found := facts.get(key):
            more = f", and {len(found) - MOST_NAMED} more" * (len(found) > MOST_NAMED)
            lines.append(text.format("; ".join(found[:MOST_NAMED]) + more))
    return lines


def warn_of_leaves(facts: Mapping[str, Any]) -> None:
    """Warn if capture has had to make a leaf of most of the model."""
    if facts.get("leaf_share", 0) > WARNED_SHARE:
        causes = "; ".join(f"{name} {cause}" for name, cause in facts["leaves"].items())
        warnings.warn(
            f"{facts['leaf_share']:.0%} of the model's work runs as it is, and can't be split over "
            f"ranks or recomputed in parts: {causes:.600}. For a better plan, turn that off or "
            "move it into a small module or method of its own.",
            stacklevel=1,
        )
