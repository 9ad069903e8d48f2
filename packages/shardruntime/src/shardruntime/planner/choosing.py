"""Puts the plans for the whole batch, with micro-batches and with placements into one search."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from ckptsolve.batching import UnsplittableError, refuse_micro_batches
from ckptsolve.placing import with_offloading
from ckptsolve.staging import Branch, fastest_leaf, smallest_leaf
from fxmeta.costing import progress_bar
from fxmeta.graph import rare_full_collections
from shardruntime.planner.placing import advice, offloading_options
from shardruntime.planner.request import PIPELINE, Request
from shardruntime.planner.search import (
    Solution,
    plan_tree,
    refusal,
    shardings_for,
    timing_for,
    within_budget,
)
from shardruntime.planner.split_costs import SplitSolution
from shardruntime.planner.split_search import SplitSearch
from shardsolve import Sharding
from shardsolve.spmd import Mesh


@rare_full_collections()
def choose(
    graph: fx.GraphModule, request: Request
) -> tuple[Solution | SplitSolution, dict[str, list[Sharding]]]:
    """The fastest plan that fits, and the whole batch's shardings that were weighed.

    Raises:
        BudgetError: If nothing fits.
        ValueError: If the graph can't have the micro-batches or the stages that are asked for.
    """
    if request.devices == 1:
        request = replace(request, strategy=request.sharding_strategy)
    if request.strategy != PIPELINE and request.micro_batches in ("auto", 1):
        shardings = shardings_for(graph, request)
        return _fastest(graph, request, list(itertools.chain(*shardings.values()))), shardings
    try:
        return _fastest(graph, request, []), {}
    except UnsplittableError as reason:
        # The first call has been served, and any plan gives a later one the right numbers.
        if request.is_later and request.micro_batches != "auto":
            return choose(graph, replace(request, micro_batches="auto"))
        if request.is_later:
            return choose(graph, replace(request, strategy="auto"))
        if request.strategy == PIPELINE:
            raise ValueError(f"strategy='pipeline' can't be used here: {reason}.") from None
        refuse_micro_batches(int(request.micro_batches), reason)


def _fastest(
    graph: fx.GraphModule, request: Request, shardings: list[Sharding]
) -> Solution | SplitSolution:
    limits, whole = request.limits, None
    with progress_bar("Scheduling") as bar:
        search = SplitSearch(graph, request, limits.limit, bar.update)
        options: list[Branch[Any]] = [] if shardings else list(search.demanded())
        if shardings:
            search.timing = timing = timing_for(graph, request, shardings)
            options.append(whole := plan_tree(graph, request, shardings, bar.update, timing))
            if request.micro_batches == "auto":
                options += search.offered(whole, shardings, timing)
        root = Branch(expand=options.copy)
        if request.offload == "all":
            placed = partial(offloading_options, search, shardings, whole)
            root = with_offloading(root, placed, limits)
        if (leaf := fastest_leaf(root, limits.limit)) is None:
            if (leaf := smallest_leaf(root, request.measure)) is None or leaf.plan is None:
                raise UnsplittableError("the model has fewer ops than there are stages")
            hint = advice(search, shardings, leaf.plan, leaf.nbytes)
            raise refusal(*_resting(leaf.plan), leaf.nbytes, request, hint)
    if isinstance(leaf.plan, Solution):
        return within_budget(leaf.plan, request)
    assert isinstance(leaf.plan, SplitSolution)
    return replace(leaf.plan, least_seconds=leaf.seconds)


def _resting(found: Solution | SplitSolution) -> tuple[Mesh, dict[str, int]]:
    """A plan's mesh, and what rests on each device."""
    if isinstance(found, Solution):
        mesh, resting, away = found.sharding.mesh, found.schedule.resting, found.schedule.streaming
    else:
        mesh, resting, away = found.body.mesh, found.costs.ends.resting, found.streaming
    parts = resting.parts.items()
    return mesh, {kind: n - (away.resting.get(kind, 0) if away else 0) for kind, n in parts}
