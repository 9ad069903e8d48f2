"""41 budgets for a Llama of 24 layers. Fails if more memory ever gives a slower plan."""

import itertools
import sys

from measuring import MIB

import fxmeta
from ckptsolve.staging.branching import fastest_plan, smallest_plan
from shardruntime.planner.request import described_request
from shardruntime.planner.search import plan_tree, shardings_for
from support.models import llama_3, only_loss


def sweep():
    """Its shardings have thousands of nodes each. All budgets search one tree, to be quick."""
    example = llama_3(
        "8B", layers=24, width=1024, hidden=3072, heads=8, vocab=8192, rows=8, length=1024
    )
    graph = fxmeta.capture(*example, output=only_loss)
    request = described_request(8, None, "rtx4090", None, pins=None, solver="rotor")
    root = plan_tree(graph, request, list(itertools.chain(*shardings_for(graph, request).values())))
    least = smallest_plan(root, measured=False)[1]
    most = fastest_plan(root, 2**50).overlap.peak_bytes
    return [fastest_plan(root, round(least * (most / least) ** (i / 40))) for i in range(41)]


if __name__ == "__main__":
    found = sweep()
    for plan in dict.fromkeys(found):
        print(f"{plan.overlap.peak_bytes / MIB:.0f} MiB: {plan.overlap.seconds * 1e3:.1f} ms")
    is_monotonic = all(a.overlap.seconds >= b.overlap.seconds for a, b in itertools.pairwise(found))
    sys.exit(not is_monotonic or len({id(plan.sharding) for plan in found}) < 2)
