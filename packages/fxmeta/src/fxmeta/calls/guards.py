"""What a graph takes from a model as constant, beside its arguments."""

from __future__ import annotations

from typing import Any

from torch import nn

from fxmeta import _torch
from fxmeta.graph import module_settings


def model_state(model: nn.Module) -> tuple[Any, ...]:
    """All that a graph takes from a model as constant: modes, settings, hooks, frozen weights."""
    state: list[Any] = []
    ties: dict[int, int] = {}
    for module in model.modules():
        state += module_settings(module)
        for table in (_torch.parameters_of(module), _torch.buffers_of(module)):
            for t in table.values():
                if t is not None:
                    tie = ties.setdefault(id(t), len(ties))
                    state.append((t.requires_grad, t.dtype, t.shape, t.device, tie))
    return tuple(state)
