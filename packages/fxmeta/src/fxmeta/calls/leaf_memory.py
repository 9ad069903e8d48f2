"""Lets a leaf notice that it takes more memory than the budget has room for.

A leaf is costed on a few sets of values, and may do more work on others.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from fxmeta.calls.plans import StepPlan
from fxmeta.costing import opaque_in
from fxmeta.graph import cost_of
from fxmeta.tracing import LeafMemory

# Predictions of the peak are no finer than this share of it.
PEAK_TOLERANCE = 0.01


def limit_leaves(graphs: Sequence[fx.GraphModule], plan: StepPlan) -> None:
    """Give each leaf of a plan's graphs its cost, and a share of what the budget has left."""
    nodes = (node for graph in graphs for node in graph.graph.nodes)
    leaves = {n: op for n in nodes if (op := opaque_in(n.target)) and op.path}
    for node, op in leaves.items() if plan.budget is not None else ():
        room = max(0, (plan.budget or 0) - plan.peak_bytes) + PEAK_TOLERANCE * plan.peak_bytes
        cost, share = cost_of(node), int(room / len(leaves))
        kept = cost.output_bytes + cost.saved_bytes + cost.retained_bytes
        op.allowed = LeafMemory(kept + share, max(cost.forward_peak, cost.no_grad_peak) + share)
