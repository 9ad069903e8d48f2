"""Chooses a strategy for each op and a stored layout for each parameter.

`decisions.py` shrinks a graph to a few decisions, `problem.py` costs their options, and `search.py`
drives the integer program in `ilp.py`. `rows.py` follows the batch through a graph, from which
`row_checks.py` and `lengths.py` tell what local batches would get wrong.
"""

from shardsolve.search.costs import (
    BUCKET_BYTES,
    link_seconds,
    local_spec,
    merged_link_seconds,
    uncovered_seconds,
)
from shardsolve.search.goals import Goal
from shardsolve.search.lengths import fixed_lengths, numbers_in, refuse_ragged
from shardsolve.search.pareto import RECOMPUTED_SHARE, frontier
from shardsolve.search.presets import PRESETS, check_strategy
from shardsolve.search.row_checks import warn_of_rows
from shardsolve.search.rows import keeps_rows_apart
from shardsolve.search.search import ShardingSearch
from shardsolve.search.sharding import Sharding, check_batch, least_turn_seconds, memory_parts
from shardsolve.search.sites import Site, cast_parameter, find_sites
from shardsolve.search.solving import default_budget, mesh_shapes, solve
from shardsolve.search.stand_ins import with_stand_ins

__all__ = [
    "BUCKET_BYTES",
    "PRESETS",
    "RECOMPUTED_SHARE",
    "Goal",
    "Sharding",
    "ShardingSearch",
    "Site",
    "cast_parameter",
    "check_batch",
    "check_strategy",
    "default_budget",
    "find_sites",
    "fixed_lengths",
    "frontier",
    "keeps_rows_apart",
    "least_turn_seconds",
    "link_seconds",
    "local_spec",
    "memory_parts",
    "merged_link_seconds",
    "mesh_shapes",
    "numbers_in",
    "refuse_ragged",
    "solve",
    "uncovered_seconds",
    "warn_of_rows",
    "with_stand_ins",
]
