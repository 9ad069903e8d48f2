"""The settings of a model that its graph takes as constant: classes, modes, attributes, hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fxmeta import _torch

SCALARS = (bool, int, float, str, type(None))


def module_settings(module: nn.Module) -> list[tuple[str, Any]]:
    """One module's own settings, by name."""
    found: list[tuple[str, Any]] = [
        ("__class__", type(module)),
        ("hooks", (_torch.forward_hook_ids(module), _torch.has_backward_hooks(module))),
    ]
    for name, value in vars(module).items():
        if isinstance(value, SCALARS):
            found.append((name, value if value == value else "nan"))
        elif isinstance(value, Tensor) and not isinstance(module, nn.RNNBase):
            found.append((name, id(value)))
        elif type(value) in (list, tuple) and all(isinstance(x, SCALARS) for x in value):
            found.append((name, tuple(value)))
    return found


def model_settings(model: nn.Module) -> dict[str, Any]:
    """The settings of all of a model's modules, by dotted name, as plain data."""
    return {
        f"{path}.{name}" if path else name: value.__qualname__ if name == "__class__" else value
        for path, module in model.named_modules()
        for name, value in module_settings(module)
    }


def changed_setting(before: Mapping[str, Any], model: nn.Module) -> str | None:
    """Says which of the settings that a graph was captured with a model no longer has, if any."""
    now = model_settings(model)
    for name, value in before.items():
        if name not in now or now[name] != value:
            return (
                f"{name} was {value!r:.80} when the graph was captured, and is "
                f"{now.get(name, 'absent')!r:.80} in this model"
            )
    return None
