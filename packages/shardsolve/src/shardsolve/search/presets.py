"""The `data`, `fsdp` and `tensor` strategies, as limits on the options of each decision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fxmeta.graph import spec_of
from shardsolve.search.decisions import Decision, Decisions, NodeOptions
from shardsolve.search.sites import Site, is_stored
from shardsolve.spmd import Choice, Slice, Split

PRESETS = ("data", "fsdp", "tensor")
STRATEGIES = ("auto", *PRESETS)
# Split the batch, and store the weights in any way.
BY_ROWS = "rows"


def check_strategy(strategy: object) -> None:
    """Refuse a strategy that doesn't exist."""
    if strategy not in STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(STRATEGIES)}, not {strategy!r}")


def allowed_options(
    decisions: Decisions,
    sites: dict[fx.Node, Site],
    strategy: str,
    preferred: Mapping[str, Sequence[str]],
) -> dict[Decision, list[int]]:
    """The options that come closest to some nodes' `preferred` choices, and then to a strategy."""
    allowed: dict[Decision, list[int]] = {}

    def narrow(decision: Any, merits: list[int]) -> None:
        options = allowed.get(decision, range(decision.size))
        best = max(merits[option] for option in options)
        allowed[decision] = [option for option in options if merits[option] == best]

    votes: dict[Decision, Counter[int]] = {}
    for node, node_options in decisions.nodes.items():
        if wanted := preferred.get(node.name):
            labels = ([str(choice) for choice in s.choices] for s in node_options.strategies)
            matching = (option for option, found in enumerate(labels) if found == list(wanted))
            votes.setdefault(node_options.decision, Counter()).update(matching)
    for decision, counts in votes.items():
        narrow(decision, [counts[option] for option in range(decision.size)])

    for node_options, site in {
        node_options: sites[node] for node, node_options in decisions.nodes.items()
    }.items():
        weighted = _weight_factors(site, sites)
        choices = (option.choices for option in node_options.strategies)
        narrow(
            node_options.decision,
            [len([c for c in cs if _suits(strategy, c, node_options, weighted)]) for cs in choices],
        )
    for node, port in decisions.parameters.items():
        is_matrix = len(spec_of(node).shape) > 1
        cut = {"data": False, "fsdp": True, "tensor": is_matrix or None}.get(strategy)
        layouts = (storage.layout for storage in port.layouts)
        narrow(port.decision, [len([p for p in x if isinstance(p, Split) == cut]) for x in layouts])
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
            is_stored(node)
            or (node in sites and sites[node].from_weights and sites[node].from_trained)
        )
        for name in places
    }


def _suits(strategy: str, choice: Choice, node_options: NodeOptions, weighted: set[str]) -> bool:
    if strategy == "auto":
        return True
    if strategy == BY_ROWS and isinstance(choice, Slice):
        choice = choice.alone
    if strategy != "tensor":
        return choice in node_options.batch if node_options.batch else not isinstance(choice, Slice)
    if weighted:
        return isinstance(choice, Slice) and choice.factor in weighted
    return choice not in node_options.batch
