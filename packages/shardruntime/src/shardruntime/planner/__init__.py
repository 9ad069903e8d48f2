"""Finds the fastest plan within a budget, or restores a saved one.

`search.py` explains the search. `timing.py` and `calibration.py` measure for it, and `factory.py`
plans on rank 0 for all ranks.
"""

from shardruntime.planner.calibration import calibrate, calibrated, guess_cluster
from shardruntime.planner.candidates import Request
from shardruntime.planner.factory import PlanningFactory
from shardruntime.planner.planning import check_options, plan, precision_name

__all__ = [
    "PlanningFactory",
    "Request",
    "calibrate",
    "calibrated",
    "check_options",
    "guess_cluster",
    "plan",
    "precision_name",
]
