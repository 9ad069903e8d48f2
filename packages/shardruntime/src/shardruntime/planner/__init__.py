"""Finds the fastest plan within a budget, or restores a saved one.

`search.py` explains the search for a whole batch, and `split_search.py` that for micro-batches and
pipelines. `choosing.py` weighs the two. `timing.py` and `calibration.py` measure for them, and
`dispatch.py` plans on rank 0 for all ranks.
"""

from shardruntime.planner.calibration import (
    calibrate,
    calibrated,
    guess_cluster,
    noting_refusal,
    retried_cluster,
)
from shardruntime.planner.dispatch import PlanningDispatcher
from shardruntime.planner.limits import device_budget, shared_host_bandwidth, shared_host_budget
from shardruntime.planner.planning import plan
from shardruntime.planner.request import STRATEGIES, Fusions, Request, check_options, precision_name
from shardruntime.planner.room import calibration_room
from shardruntime.planner.search import Solution, solve
from shardruntime.planner.sizing import Sizer, Sizing

__all__ = [
    "STRATEGIES",
    "Fusions",
    "PlanningDispatcher",
    "Request",
    "Sizer",
    "Sizing",
    "Solution",
    "calibrate",
    "calibrated",
    "calibration_room",
    "check_options",
    "device_budget",
    "guess_cluster",
    "noting_refusal",
    "plan",
    "precision_name",
    "retried_cluster",
    "shared_host_bandwidth",
    "shared_host_budget",
    "solve",
]
