"""The `data`, `fsdp` and `tensor` strategies, as limits on the options of each decision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from shardsolve.candidates import Site, is_stored
from shardsolve.decisions import Decision, Decisions, Lane
from shardsolve.layouts import Split
from shardsolve.strategies import Choice, Slice

PRESETS = ("data", "fsdp", "tensor")
STRATEGIES = ("auto", *PRESETS)
# Split the batch, and store the weights in any way.
BY_ROWS = "rows"


def check_strategy(strategy: object) -> None:
    """Refuse a strategy that doesn't exist."""
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}")


def allowed_options(
    decisions: Decisions, sites: dict[fx.Node, Site], per_axis: Sequence[str]
) -> dict[Decision, list[int]]:
    """The options that come closest to the strategy named for each axis."""
    allowed: dict[Decision, list[int]] = {}

    def narrow(decision: Any, merit: Callable[[int], int]) -> None:
        options = allowed.get(decision, range(decision.size))
        best = max(map(merit, options))
        allowed[decision] = [option for option in options if merit(option) == best]

    lanes = {lane: sites[node] for node, lane in decisions.lanes.items()}
    for lane, site in lanes.items():
        weighted = _weight_factors(site, sites)
        merits = [
            sum(
                _suits(name, c, lane, weighted) for name, c in zip(per_axis, s.choices, strict=True)
            )
            for s in lane.strategies
        ]
        narrow(lane.decision, merits.__getitem__)
    for port, spec in {
        port: node.meta["spec"] for node, port in decisions.parameters.items()
    }.items():
        cut = {"data": False, "fsdp": True, "tensor": True if len(spec.shape) > 1 else None}
        merits = [
            sum(
                isinstance(p, Split) == cut.get(name)
                for name, p in zip(per_axis, s.layout, strict=True)
            )
            for s in port.layouts
        ]
        narrow(port.decision, merits.__getitem__)
    return allowed


def _weight_factors(site: Site, sites: dict[fx.Node, Site]) -> set[str]:
    """The factors of the weight matrices that a heavy op applies."""
    if not site.factors or not site.factors.proposes or site.from_weights:
        return set()
    return {
        name
        for (node, _), x, places in zip(
            site.sources, site.operation.operands, site.factors.inputs, strict=True
        )
        if x.ndim > 1
        and (
            is_stored(node) or (x.spec.requires_grad and node in sites and sites[node].from_weights)
        )
        for name in places
    }


def _suits(strategy: str, choice: Choice, lane: Lane, weighted: set[str]) -> bool:
    if strategy == "auto":
        return True
    if strategy != "tensor":
        return choice in lane.batch if lane.batch else not isinstance(choice, Slice)
    if weighted:
        return isinstance(choice, Slice) and choice.factor in weighted
    return choice not in lane.batch
