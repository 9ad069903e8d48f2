"""What a leaf's one trial can't show of its cost."""

from __future__ import annotations

from dataclasses import replace

from torch import fx, nn

from fxmeta.graph import Allocation, Cost, layers, spec_of, tensor_inputs
from fxmeta.hardware import Device


def with_untried_gradients(cost: Cost, node: fx.Node, device: Device) -> Cost:
    """On other values a leaf may use the weights and inputs that its trial left out."""
    if not any(isinstance(op, nn.Module) for op in layers(node.target)) or not any(cost.gradients):
        return cost
    specs = map(spec_of, tensor_inputs(node))
    gradients = tuple(
        found or (Allocation(device.allocated(spec.nbytes)) if spec.requires_grad else None)
        for spec, found in zip(specs, cost.gradients, strict=True)
    )
    wider = replace(cost, gradients=gradients)
    added = wider.gradient_bytes - cost.gradient_bytes
    return replace(wider, backward_peak=cost.backward_peak + added)
