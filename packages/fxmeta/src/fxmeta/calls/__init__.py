"""Serves a model's calls from planned graphs, on one device or many.

`dispatch.py` finds the variant for a call or has one planned, and `module.py` is the module that
stands in for the model. `divergences.py` learns from calls whose values lead another way, and
`backward_again.py` serves `retain_graph` and `create_graph`. The packages above say how a graph is
planned and run.
"""

from fxmeta.calls.backward_again import PLAINLY
from fxmeta.calls.dispatch import Dispatcher
from fxmeta.calls.leaf_memory import PEAK_TOLERANCE
from fxmeta.calls.module import PlannedModule, last_plan, plan_again
from fxmeta.calls.outside import OutsideUses
from fxmeta.calls.plans import StepPlan
from fxmeta.calls.reserves import Reserve, beside_reserve, reserving
from fxmeta.calls.variants import Binding, Demand, Variant

__all__ = [
    "PEAK_TOLERANCE",
    "PLAINLY",
    "Binding",
    "Demand",
    "Dispatcher",
    "OutsideUses",
    "PlannedModule",
    "Reserve",
    "StepPlan",
    "Variant",
    "beside_reserve",
    "last_plan",
    "plan_again",
    "reserving",
]
