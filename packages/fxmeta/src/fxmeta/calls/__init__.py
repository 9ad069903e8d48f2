"""Serves a model's calls from planned graphs, on one device or many.

`dispatch.py` finds the variant for a call or has one planned, and `module.py` is the module that
stands in for the model. The packages above say how a graph is planned and run.
"""

from fxmeta.calls.dispatch import Dispatcher, Entry
from fxmeta.calls.held_gradients import watch_held_gradients
from fxmeta.calls.module import PlannedModule

__all__ = ["Dispatcher", "Entry", "PlannedModule", "watch_held_gradients"]
