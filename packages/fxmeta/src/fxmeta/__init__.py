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
    # Most users need only these.
    "profile",
    "Profile",
    "measure_peak",
    "BudgetError",
    "CaptureError",
    # The passes, and what they give.
    "capture",
    "fuse_activations",
    "annotate",
    "timeline",
    "Timeline",
    "TensorSpec",
    "Cost",
    # Describing and overriding.
    "describe_device",
    "Device",
    "register_cost",
    "parse_bytes",
    # What fit, parallelize and assemble return.
    "PlannedModule",
    "StepPlan",
    # The parts of results, and what callbacks are given.
    "ModuleProfile",
    "Lifetime",
    "Allocation",
    "RestingMemory",
    "OptimizerCost",
    "OpCall",
    "Input",
    "Dim",
    "Size",
]
