"""Capture a PyTorch model as a graph, and find what each node costs."""

from fxmeta.activations import fuse_activations
from fxmeta.annotating import annotate
from fxmeta.capturing import capture
from fxmeta.cost import Cost
from fxmeta.devices import Device, describe_device
from fxmeta.errors import BudgetError, CaptureError
from fxmeta.estimator import register_cost
from fxmeta.peak import measure_peak
from fxmeta.profiling import Profile, profile
from fxmeta.simulation import Timeline, timeline
from fxmeta.specs import TensorSpec
from fxmeta.units import parse_bytes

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
]
