"""The pass that has attention over long rows compute its mask in tiles, and skip hidden ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.attention import (
    Band,
    Mask,
    MaskedAttention,
    MaskFormula,
    Tile,
    TileKind,
    as_rows,
    dense_tile,
    documents_in,
    formula_of,
)
from fxmeta.graph import (
    Sizes,
    ancestors,
    arguments,
    attributes_of,
    copy_graph,
    in_context_of,
    is_read_size,
    node_meta,
    operator_of,
    remove_dead_nodes,
    signature_of,
    spec_of,
)
from fxmeta.tracing.attention import ATTENTION, grouped

# The shortest row has this many tiles of queries.
LEAST_TILES = 4
# Over fewer keys a dense mask is small, and quicker than the kernel launches for its tiles.
TILED_MASKS_FROM = {"cpu": 2048, "cuda": 8192}
CPU = torch.device("cpu")


def tile_masks(graph: fx.GraphModule, length: int) -> fx.GraphModule:
    """Give attention the formula of each mask over at least so many keys, in a copy if any."""
    if not any(_is_long(node, length) for node in graph.graph.nodes):
        return graph
    result = copy_graph(graph)

    @cache
    def read(mask: fx.Node) -> tuple[Mask, list[fx.Node]] | None:
        if (found := formula_of(mask)) is None:
            return None
        tiled = Mask(Band(), found[0], max(LEAST_TILES, length // LEAST_TILES))
        with _torch.no_dispatch_modes(), torch.no_grad(), CPU:
            band = _usual_band(result, tiled, found[1], spec_of(mask).shape[-2:])
        return replace(tiled, band=band), found[1]

    for node in result.graph.nodes:
        if _is_long(node, length) and (found := read((call := arguments(node))["attn_mask"])):
            call |= grouped(call)
            node.target = in_context_of(node.target, MaskedAttention(found[0], call["scale"]))
            node.args, node.kwargs = (call["query"], call["key"], call["value"], *found[1]), {}
            node_meta(node)["random"] = False
    remove_dead_nodes(result.graph)
    result.recompile()
    return result


def _is_long(node: fx.Node, length: int) -> bool:
    if node.op != "call_function" or operator_of(node) is not ATTENTION:
        return False
    call = arguments(node)
    if call["attn_mask"] is None or call["is_causal"] or call["dropout_p"] != 0:
        return False
    query, key, value, mask = (spec_of(call[x]) for x in ("query", "key", "value", "attn_mask"))
    is_plain = len(query.shape) == 4 and key.sizes[:-1] == value.sizes[:-1]
    is_plain &= key.sizes[:-3] == query.sizes[:1] and query.shape[1] % key.shape[-3] == 0
    is_square = mask.sizes[-2:] == (query.sizes[-2], key.sizes[-2])
    is_fixed = not isinstance(call["scale"], fx.Node) and mask.device == query.device
    return is_plain and is_square and is_fixed and min(mask.shape[-2:]) >= length


def _usual_band(
    graph: fx.GraphModule, mask: Mask, vectors: list[fx.Node], shape: tuple[int, ...]
) -> Band:
    """That of one long document. Inputs are tried as positions, and as masks without padding."""
    assert mask.formula
    # Which documents or groups are the same can't be known.
    steps = (
        (name, args) if name != "eq" else ("eq", args[:1] * 2) for name, args in mask.formula.steps
    )
    ordered = replace(mask, formula=MaskFormula(tuple(steps)))
    queries, keys = map(range, shape)
    fills: Any = (lambda n: torch.arange(1, n + 1)), (lambda n: torch.ones(n, dtype=torch.long))
    for fill in fills:
        try:
            values = [as_rows(x)[:1] for x in _evaluated(graph, vectors, fill)]
        except (RuntimeError, IndexError, KeyError):
            continue
        first, last = (
            dense_tile(ordered, values, Tile(TileKind.DENSE, ours, keys), CPU).flatten().nonzero()
            for ours in (queries[:1], queries[-1:])
        )
        if len(first) and len(last) > 1:
            behind, ahead = queries[-1] - int(last[0]), int(first[-1])
            band = Band(behind if last[0] else None, ahead if ahead < keys[-1] else None)
            rows = [x[0] for x in values]
            found = queries == keys and documents_in(mask.formula, rows, len(keys), band.behind)
            return band._replace(has_documents=bool(found))
    return Band()


def _evaluated(
    graph: fx.GraphModule, wanted: list[fx.Node], fill: Callable[[int], Tensor]
) -> list[Tensor]:
    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.device):
            return CPU
        return values[value] if isinstance(value, fx.Node) else value

    values: dict[fx.Node, Any] = {}
    for node in ancestors(*wanted):
        meta, spec = node_meta(node), node_meta(node)["spec"]
        is_unknown = meta.get("opaque") or meta.get("random") or meta.get("once")
        if is_unknown or is_read_size(node) or getattr(spec, "requires_grad", False):
            raise KeyError(node.name)
        if isinstance(spec, Sizes):
            values[node] = Sizes(signature_of(graph).example)
        elif node.op == "placeholder":
            shape = spec_of(node).shape
            values[node] = fill(shape[-1]).to(spec_of(node).dtype).expand(shape)
        elif node.op == "get_attr":
            values[node] = attributes_of(graph)[str(node.target)].cpu()
        else:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), on_cpu)  # type: ignore[misc]
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return [values[node] for node in wanted]
