"""Capture a PyTorch model as a graph, and find what each node costs."""

from fxmeta.calls import PlannedModule, StepPlan
from fxmeta.costing import (
    Input,
    Lifetime,
    ModuleProfile,
    OpCall,
    OptimizerCost,
    Profile,
    RestingMemory,
    Timeline,
    annotate,
    profile,
    register_cost,
    timeline,
)
from fxmeta.errors import BudgetError, CaptureError
from fxmeta.graph import Allocation, Cost, Dim, Size, TensorSpec
from fxmeta.hardware import Device, describe_device, measure_peak, parse_bytes
from fxmeta.tracing import capture, fuse_activations

__all__ = [
    "Allocation",
    "BudgetError",
    "CaptureError",
    "Cost",
    "Device",
    "Dim",
    "Input",
    "Lifetime",
    # The parts of results, and what callbacks are given.
    "ModuleProfile",
    "OpCall",
    "OptimizerCost",
    # What fit, parallelize and assemble return.
    "PlannedModule",
    "Profile",
    "RestingMemory",
    "Size",
    "StepPlan",
    "TensorSpec",
    "Timeline",
    "annotate",
    # The passes, and what they give.
    "capture",
    # Describing and overriding.
    "describe_device",
    "fuse_activations",
    "measure_peak",
    "parse_bytes",
    # Most users need only these.
    "profile",
    "register_cost",
    "timeline",
]
