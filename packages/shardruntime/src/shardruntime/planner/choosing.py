"""Puts the plans for the whole batch and those with micro-batches into one search."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from torch import fx

from ckptsolve.batching import UnsplittableError, refuse_micro_batches
from ckptsolve.staging import Branch, fastest_leaf, smallest_leaf
from fxmeta.costing import progress_bar
from fxmeta.graph import rare_full_collections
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
    limit = request.cluster.device.peak_within(request.budget)
    with progress_bar("Scheduling") as bar:
        search = SplitSearch(graph, request, limit, bar.update)
        options: list[Branch[Any]] = [] if shardings else list(search.demanded())
        if shardings:
            timing = timing_for(graph, request, shardings)
            options.append(whole := plan_tree(graph, request, shardings, bar.update, timing))
            if request.micro_batches == "auto":
                options += search.offered(whole, shardings, timing)
        root = Branch(expand=options.copy)
        if (leaf := fastest_leaf(root, limit)) is None:
            if (leaf := smallest_leaf(root, request.measure)) is None or leaf.plan is None:
                raise UnsplittableError("the model has fewer ops than there are stages")
            smallest, peak = leaf.plan, leaf.nbytes
            if isinstance(smallest, Solution):
                raise refusal(smallest.sharding.mesh, smallest.schedule.resting, peak, request)
            raise refusal(smallest.body.mesh, smallest.costs.ends.resting, peak, request)
    if isinstance(leaf.plan, Solution):
        return within_budget(leaf.plan, request)
    assert isinstance(leaf.plan, SplitSolution)
    return replace(leaf.plan, least_seconds=leaf.seconds)
