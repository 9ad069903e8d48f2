"""What a graph takes from a model as constant, beside its arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.graph import SCALARS


def model_state(model: nn.Module) -> tuple[Any, ...]:
    """All that a graph takes from a model as constant: modes, settings, hooks, frozen weights."""
    state: list[Any] = []
    ties: dict[int, int] = {}
    for module in model.modules():
        state.append((type(module), _torch.forward_hook_ids(module)))
        state.append(_torch.has_backward_hooks(module))
        for name, value in vars(module).items():
            if isinstance(value, SCALARS):
                state.append((name, value if value == value else "nan"))
            elif isinstance(value, Tensor) and not isinstance(module, nn.RNNBase):
                state.append((name, id(value)))
            elif type(value) in (list, tuple) and all(isinstance(x, SCALARS) for x in value):
                state.append((name, tuple(value)))
        for table in (_torch.parameters_of(module), _torch.buffers_of(module)):
            for t in table.values():
                if t is not None:
                    tie = ties.setdefault(id(t), len(ties))
                    state.append((t.requires_grad, t.dtype, t.shape, t.device, tie))
    return tuple(state)
