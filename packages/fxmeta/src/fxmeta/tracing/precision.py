"""Computing in a narrower dtype than the weights are stored in."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx, nn

from fxmeta.graph import node_meta, reset_meta, spec_of

PRECISIONS = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("float64", "fp64"), torch.float64),
}
Precision = torch.dtype | str | None


def parse_precision(precision: Precision) -> torch.dtype | None:
    """A dtype, from itself or from a name such as `"bf16"`."""
    if precision is None:
        return None
    name = str(precision).lower().removeprefix("torch.")
    if name not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    return PRECISIONS[name]


def narrowed_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters that are cast. Those beside running statistics must match them."""
    exempt = {
        id(parameter)
        for module in model.modules()
        if getattr(module, "running_mean", None) is not None
        for parameter in module.parameters(recurse=False)
    }
    return {id(p) for p in model.parameters() if p.is_floating_point()} - exempt


def insert_cast(node: fx.Node, stored: torch.dtype) -> None:
    """Make a weight or input that was traced in another dtype come from one in `stored`."""
    spec = spec_of(node)
    node_meta(node)["spec"] = replace(spec, dtype=stored)
    if spec.dtype == stored or not node.users:
        return
    first = min(node.users)
    with node.graph.inserting_before(first):
        cast = node.graph.call_function(torch.ops.aten.to.dtype, (node, spec.dtype), name="to")
    node.replace_all_uses_with(cast, lambda user: user is not cast)
    reset_meta(cast, like=first)
    node_meta(cast).update({"spec": spec, "attached": True})
