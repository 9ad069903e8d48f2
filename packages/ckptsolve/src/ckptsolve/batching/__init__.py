"""Micro-batches: which part of a graph can run on a few rows at a time, and what that costs.

`splitting.py` cuts a graph into a head, a body and a tail, by what `rows.py` knows of each op.
`footprint.py` predicts the step around the body's schedule, and `planning.py` is the search for
one device.
"""

from ckptsolve.batching.counts import (
    MicroBatches,
    check_micro_batches,
    count_for,
    halvings,
    part_bounds,
    refuse_micro_batches,
)
from ckptsolve.batching.footprint import (
    Ends,
    GradientSums,
    copied_input_bytes,
    fixed_bytes,
    plain_plan,
    sum_dtype,
    waiting_bytes,
)
from ckptsolve.batching.planning import (
    SPLITTING_SOLVERS,
    Batchings,
    MicroBatchPlan,
    MicroBatchStep,
    forward_seconds,
)
from ckptsolve.batching.rows import RowPlace
from ckptsolve.batching.splitting import BatchSplit, GraphPart, UnsplittableError, split_batch

__all__ = [
    "SPLITTING_SOLVERS",
    "BatchSplit",
    "Batchings",
    "Ends",
    "GradientSums",
    "GraphPart",
    "MicroBatchPlan",
    "MicroBatchStep",
    "MicroBatches",
    "RowPlace",
    "UnsplittableError",
    "check_micro_batches",
    "copied_input_bytes",
    "count_for",
    "fixed_bytes",
    "forward_seconds",
    "halvings",
    "part_bounds",
    "plain_plan",
    "refuse_micro_batches",
    "split_batch",
    "sum_dtype",
    "waiting_bytes",
]
