"""Warns where local batches may not join into the batch that the user means.

Ranks' inputs are joined along their batch dimension. A wrong guess of it is harmless only if the
model treats all rows alike and apart, so a guess is doubted, in this order, if:

1. rows meet, other than in a statistic or a sum;
2. they are told apart by their place, as by a table of positions;
3. a sum over them leaves a dimension that could just as well be the batch;
4. a sum over them is scaled by another size of the inputs, and never by theirs;
5. a sum over one input's rows acts on rows that it never lines up with, as a table's would;
6. as many inputs have another first size, which could just as well be the batch;
7. they are summed into groups whose numbers are an input, and may be each rank's own.

Whether guessed or given, joined rows have new numbers, so indices from the inputs may miss them.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import fx

from fxmeta import Size
from fxmeta.graph import (
    batch_inputs,
    batch_sizes,
    input_names,
    op_name,
    origin,
    spec_of,
    symbols_in,
    tensor_specs,
)
from shardsolve.search.lengths import numbers_in
from shardsolve.search.rows import (
    ACCUMULATIONS,
    RowFlow,
    follow_rows,
    indexing,
    kind_of,
    results_of,
)
from shardsolve.search.sites import Site, Value, describe_sites, is_stored, value_of, value_spec
from shardsolve.spmd import Slice, Split, slice_of, split_of

Sites = Mapping[fx.Node, Site]
Doubt = tuple[frozenset[fx.Node], str]
COPYING = {"repeat", "tile", "repeat_interleave"}
CLASSIFYING = {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "multi_margin_loss"}
# Their integer results are places that they found, whatever numbers they were given.
FINDING = {"argsort", "argmax", "argmin", "nonzero", "searchsorted", "bucketize"}
FINDING_SECOND = {"sort", "topk", "max", "min"}


def warn_of_rows(graph: fx.GraphModule, guessed: Collection[str] | None = None) -> None:
    """Warn of the first doubt about a guess, and of the first index of rows.

    Args:
        graph: The graph of the whole batch.
        guessed: The names of the inputs whose batch dimension the user didn't give; all by default.
    """
    sites, names = describe_sites(graph), input_names(graph)
    flow = follow_rows(sites, batch_inputs(graph))
    unsaid = {node for node, name in names.items() if guessed is None or name in guessed}
    for inputs, doubt in _doubts(graph, sites, flow) if unsaid & batch_inputs(graph).keys() else ():
        if doubted := [name for node, name in names.items() if node in inputs & unsaid]:
            warnings.warn(
                f"batch='local' guesses that dimension 0 of {', '.join(doubted)} holds the rows, "
                f"and joins the ranks' inputs along it. But {doubt}. If the guess is wrong, so are "
                "the loss and the gradients. Pass batch_dims: 0 if it is right, 1 for time-major "
                "inputs, or an entry for each input, with None for one that has no rows.",
                stacklevel=1,
            )
            break
    if found := next(_row_indices(graph, sites, flow), None):
        given = ", ".join(name for node, name in names.items() if node in found[1])
        warnings.warn(
            f"{_named(found[0])} takes the values of {given} as numbers of rows. With "
            "batch='local' they count the rows of all ranks, joined along batch_dims in rank "
            "order. If each rank numbers its own from 0, the loss and the gradients are wrong: add "
            "the number of rows on earlier ranks, or make the numbers in the model with arange.",
            stacklevel=1,
        )


def _named(node: fx.Node) -> str:
    return f"{op_name(node.target)} in {origin(node)}"


def _doubts(graph: fx.GraphModule, sites: Sites, flow: RowFlow) -> Iterator[Doubt]:
    for node, inputs in flow.meetings.items():
        reason = "" if sites[node].factors else "has no sharding rule that keeps them apart, and "
        yield inputs, f"{_named(node)} {reason}may let those rows meet"
    for node in graph.graph.output_node().all_input_nodes:
        if tensor_specs(node) and (rows := flow.rows.get(value_of(node))) and rows.order:
            yield rows.inputs, f"{_named(rows.order)} reorders those rows"
    yield from _places(sites, flow)
    yield from _rival_dimensions(graph, sites, flow)
    yield from _rival_sizes(graph, sites, flow)
    yield from _tables(sites, flow)
    yield from _rival_inputs(graph, sites)
    yield from _groups(graph, sites, flow)


def _places(sites: Sites, flow: RowFlow) -> Iterator[Doubt]:
    even: set[tuple[Value, Split]] = set()

    def varies(value: Value, split: Split) -> bool:
        """Whether a tensor without rows may differ along a cut, other than at random."""
        seen, pending = set(), [(value, split)]
        while pending:
            (node, index), cut = part = pending.pop()
            site = sites.get(node)
            if part in even or part in seen or (site and kind_of(site) in COPYING):
                continue
            seen.add(part)
            if not (site and site.factors):
                return True
            if (piece := slice_of(cut, site.factors.outputs[index], site.factors)) is None:
                return True
            pending += _aligned(site, piece)
        even.update(seen)
        return False

    for node, piece in flow.slices.items():
        site = sites[node]
        if any(value not in flow.rows and varies(value, at) for value, at in _aligned(site, piece)):
            yield _inputs_of(site, flow), f"{_named(node)} treats those rows by their position"


def _aligned(site: Site, piece: Slice) -> Iterator[tuple[Value, Split]]:
    """The op's tensors that have a factor, and where."""
    assert site.factors
    inputs = site.factors.inputs
    # `x[arange(n), ...]` leaves each row where it is.
    own = {x.index for _, x in indexing(site) if x.counts and piece.factor in inputs[0]}
    for at, (source, places) in enumerate(zip(site.sources, inputs, strict=True)):
        if piece.factor in places and at not in own:
            yield source, split_of(piece, places[piece.factor])


def _inputs_of(site: Site, flow: RowFlow) -> frozenset[fx.Node]:
    rows = (flow.rows[source] for source in site.sources if source in flow.rows)
    return frozenset(node for each in rows for node in each.inputs)


def _rival_dimensions(graph: fx.GraphModule, sites: Sites, flow: RowFlow) -> Iterator[Doubt]:
    """Pooling over time looks like a statistic of the batch, but for the dimension it leaves."""
    sums = [
        node for node in flow.sums if value_spec((node, 0)).numel > 1 and (node, 0) not in flow.rows
    ]
    for source, dim in batch_inputs(graph).items() if sums else ():
        for other in (d for d, n in enumerate(spec_of(source).sizes) if d != dim and n != 1):
            rival = follow_rows(sites, {source: other})
            for node in (n for n in sums if (n, 0) in rival.rows and not _is_final(sites, n)):
                if not _is_features(sites, rival, node):
                    left = f"keeps dimension {other}, which could be the batch"
                    yield flow.sums[node], f"{_named(node)} reduces over those rows and {left}"


def _is_final(sites: Sites, node: fx.Node) -> bool:
    """A mean that is only summed further is the ranks' mean, whichever dimension is the batch."""
    return kind_of(sites[node]) == "mean" and all(
        user in sites and kind_of(sites[user]) in ("sum", "mean") for user in node.users
    )


def _is_features(sites: Sites, rival: RowFlow, before: fx.Node) -> bool:
    """Whether a dimension can't be the batch: it is mixed, or each place has its own weights."""
    aligned = (v for node, piece in rival.slices.items() for v, _ in _aligned(sites[node], piece))
    return any(node < before for node in rival.meetings) or any(
        is_stored(node) or (node in sites and sites[node].from_weights and _trains(node))
        for node, _ in aligned
    )


def _trains(node: fx.Node) -> bool:
    return any(spec.requires_grad for spec in tensor_specs(node))


def _rival_sizes(graph: fx.GraphModule, sites: Sites, flow: RowFlow) -> Iterator[Doubt]:
    """As in `loss.sum() / x.shape[1]`."""
    used = {node: symbols_in(numbers_in(site.operation)) for node, site in sites.items()}
    if symbols_in(batch_sizes(graph)).isdisjoint(set[str]().union(*used.values())):
        for node in filter(used.__getitem__, used):
            sums = sorted({n for value in sites[node].sources for n in flow.summed.get(value, ())})
            if inputs := [flow.sums[n] for n in sums if kind_of(sites[n]) != "mean"]:
                yield inputs[0], f"{_named(node)} scales a sum over those rows by another size"


def _tables(sites: Sites, flow: RowFlow) -> Iterator[Doubt]:
    groups: list[frozenset[fx.Node]] = []
    for inputs in {rows.inputs for rows in flow.rows.values()} | set(flow.sums.values()):
        linked = inputs.union(*(group for group in groups if group & inputs))
        groups = [linked, *(group for group in groups if not group & inputs)]
    for site in sites.values() if len(groups) > 1 else ():
        inputs = _inputs_of(site, flow)
        for node in sorted({n for source in site.sources for n in flow.summed.get(source, ())}):
            if inputs and not any(inputs | flow.sums[node] <= group for group in groups):
                table = "they never line up with the rows that the result acts on, as in a table"
                yield flow.sums[node], f"{_named(node)} reduces over those rows, and {table}"


def _rival_inputs(graph: fx.GraphModule, sites: Sites) -> Iterator[Doubt]:
    chosen, names = batch_inputs(graph), input_names(graph)
    firsts = {n: spec_of(n).sizes[0] for n in names if n not in chosen and spec_of(n).sizes}
    for size, count in Counter(firsts.values()).items():
        rivals = {node: 0 for node, first in firsts.items() if first == size}
        if size != 1 and count >= len(chosen) and any(node.users for node in rivals):
            rival = follow_rows(sites, rivals)
            if not (rival.meetings or any(_places(sites, rival))):
                others = ", ".join(names[node] for node in rivals)
                yield frozenset(chosen), f"dimension 0 of {others} could as well be the batch"


def _groups(graph: fx.GraphModule, sites: Sites, flow: RowFlow) -> Iterator[Doubt]:
    """As when the nodes of several graphs are pooled by the number of their graph."""
    given = {(node, 0) for node in input_names(graph) if _is_integer((node, 0))}
    for node, site in sites.items():
        indices = [site.sources[index.index] for _, index in indexing(site)]
        if node in flow.sums and kind_of(site) in ACCUMULATIONS and not given.isdisjoint(indices):
            shared = "a group with the same number on two ranks is one group"
            yield flow.sums[node], f"{_named(node)} sums those rows into groups, and {shared}"
        if not given.isdisjoint(site.sources):
            results = filter(_is_integer, results_of(site))
            given.update(value for value in results if not _is_found(site, value, flow))


def _row_indices(
    graph: fx.GraphModule, sites: Sites, flow: RowFlow
) -> Iterator[tuple[fx.Node, frozenset[fx.Node]]]:
    """The ops that pick rows by numbers from the inputs, and those inputs."""
    batch = symbols_in(batch_sizes(graph))
    given = {(n, 0): frozenset([n]) for n in input_names(graph) if _is_integer((n, 0))}
    # From `arange(rows)`. Numbers that the model adds to those are the whole batch's already.
    counted: set[Value] = set()
    for node, site in sites.items():
        kind, operation = kind_of(site), site.operation
        inputs = frozenset(n for source in site.sources for n in given.get(source, ()))
        is_counted = not counted.isdisjoint(site.sources)
        picks = [index for dim, index in indexing(site) if _is_batch(site, dim, flow, batch)]
        if kind in CLASSIFYING and _is_batch(site, min(1, operation["self"].ndim - 1), flow, batch):
            picks.append(operation["target"])
        if kind == "one_hot" and batch & _symbols(operation["num_classes"]):
            picks.append(operation["self"])
        if kind in ("eq", "ne") and is_counted:
            picks += operation.operands
        if found := frozenset(n for x in picks for n in given.get(site.sources[x.index], ())):
            yield node, found
        for value in filter(_is_integer, results_of(site)):
            if (kind == "arange" and batch & symbols_in(operation.results[0])) or (
                is_counted and not indexing(site)
            ):
                counted.add(value)
            elif inputs and not _is_found(site, value, flow):
                given[value] = inputs


def _is_found(site: Site, value: Value, flow: RowFlow) -> bool:
    """Whether integers are the model's own work on the whole batch."""
    kind = kind_of(site)
    is_offset = kind == "cumsum" and site.node in flow.meetings
    is_blank = kind.endswith("_like") or kind.startswith("new_")
    return kind in FINDING or (kind in FINDING_SECOND and value[1] == 1) or is_offset or is_blank


def _is_integer(value: Value) -> bool:
    dtype = value_spec(value).dtype
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def _symbols(argument: object) -> set[str]:
    return symbols_in([argument.expr]) if isinstance(argument, Size) else set()


def _is_batch(site: Site, dim: int, flow: RowFlow, batch: set[str]) -> bool:
    """Whether a dimension of the op's first tensor runs over the whole batch."""
    source, x = site.sources[0], site.operation.operands[0]
    if (rows := flow.rows.get(source)) and rows.split.dim == dim:
        return True
    # Similarities have the batch twice, and a table that is filled in has it only as a size.
    return source[0].op == "call_function" and bool(batch & symbols_in([x.sizes[dim]]))
