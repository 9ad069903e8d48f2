"""Names what a sharding does along each mesh axis, whichever strategy it was searched under.

Each parameter is judged by the ops that apply it to activations. One that cuts the parameter is
tensor parallel, or expert parallel if it cuts it into experts. One that cuts only activations is
data, sequence or spatially parallel, by what it cuts, and FSDP if the parameter is stored in shards
along that axis.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import fx

from fxmeta import Dim
from fxmeta.attention import MaskedAttention
from fxmeta.graph import batch_inputs, is_parameter, op_name, operator_of, spec_of, symbols_in
from shardsolve import Sharding
from shardsolve.search import Site, find_sites
from shardsolve.spmd import Choice, Slice, Split

EXPERT_WAYS = {("t", "e"): "sent", ("e", ""): "placed", ("h", ""): "hidden"}
ATTENTION_WAYS = {("q", "k"): "ring", ("q", ""): "gathered"}


def axis_styles(graph: fx.GraphModule, sharding: Sharding) -> list[dict[str, float]]:
    """For each axis, the share of the parameters' bytes that is used in each style."""
    sites = find_sites(graph, batch_only=True)
    lengths = {
        size
        for node, rows in batch_inputs(graph).items()
        for dim, size in enumerate(spec_of(node).sizes)
        if dim != rows
    }
    found: list[dict[str, float]] = [defaultdict(float) for _ in sharding.mesh]
    for weight in graph.graph.find_nodes(op="get_attr"):
        uses = list(_uses(weight, sites)) if is_parameter(graph, weight) else []
        for site, operand in uses:
            choices = sharding.strategies[site.node.name].choices
            stored = sharding.stored[str(weight.target)]
            for styles, choice, placement in zip(found, choices, stored, strict=True):
                style = _style(site, operand, choice, lengths)
                if style not in ("tensor", "expert") and isinstance(placement, Split):
                    style = "fsdp" if style == "data" else f"{style}_fsdp"
                styles[style] += spec_of(weight).nbytes / len(uses)
    return [_shares(styles) for styles in found]


def op_ways(sharding: Sharding) -> list[str]:
    """How it runs experts and long attention, as keys of the legend's `OP_REMARKS`."""
    found = set()
    for strategy in set(sharding.strategies.values()):
        cuts = {(c.factor, c.partner) for c in strategy.choices if isinstance(c, Slice)}
        pairing, op = strategy.factors and strategy.factors.pairing, strategy.operation.op
        if pairing and pairing.is_partner_free:
            found |= {"routed", *(way for cut, way in EXPERT_WAYS.items() if cut in cuts)}
        elif op_name(op).endswith("attention"):
            found |= {way for cut, way in ATTENTION_WAYS.items() if cut in cuts}
            found |= {"tiled"} if isinstance(op, MaskedAttention) else set()
    return sorted(found)


def _uses(weight: fx.Node, sites: Mapping[fx.Node, Site]) -> Iterator[tuple[Site, int]]:
    """The ops in which a weight, or what is made of weights alone, meets an activation."""
    made, pending = {weight}, [weight]
    while pending:
        for user in pending.pop().users:
            if (site := sites.get(user)) and not site.from_weights:
                yield from ((site, i) for i, (node, _) in enumerate(site.sources) if node in made)
            elif user not in made:
                made.add(user)
                pending.append(user)


def _style(site: Site, operand: int, choice: Choice, lengths: set[Dim]) -> str:
    if not isinstance(choice, Slice) or site.factors is None:
        return "whole"
    pairing = site.factors.pairing
    if pairing and pairing.is_partner_free and pairing.partner in (choice.factor, choice.partner):
        return "expert"
    choice = choice.alone
    if choice.factor in site.factors.inputs[operand]:
        return "tensor"
    size = choice.size(site.factors)
    # Rows that a model picks by value, as for an expert, are neither the batch nor its length.
    if site.slices.get(choice) or not (size in lengths or symbols_in([size]) & symbols_in(lengths)):
        return "data"
    return "spatial" if "conv" in op_name(operator_of(site.node)) else "sequence"


def _shares(nbytes: Mapping[str, float]) -> dict[str, float]:
    total = sum(nbytes.values())
    return {style: round(n / total, 4) for style, n in nbytes.items()} if total else {"unknown": 1}
