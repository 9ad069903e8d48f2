"""What peft changes about loading: the names of wrapped layers, and weights that no file has."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

ADAPTER_FILE = "adapter_model.safetensors"
_WRAPPERS = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")
# The others start from the weights that they wrap, which aren't loaded yet.
_INDEPENDENT_INITS = (True, False, "gaussian")


class FreshAdapter(NamedTuple):
    """A layer's LoRA weights, and the function that initialises them in place."""

    weights: list[Tensor]
    reset: Callable[[], object]


def unadapted_name(name: str) -> str:
    """The name that a tensor had before peft wrapped its layer."""
    return _WRAPPERS.sub("", name)


def adapter_keys(model: nn.Module) -> dict[str, str]:
    """The key of each of an adapter's weights in the file that peft saves, by its name."""
    keys: dict[str, str] = {}
    for path, module in model.named_modules():
        if len(adapters := _adapters_of(module)) == 1 and hasattr(module, "base_model"):
            own = re.compile(rf"\.(modules_to_save\.)?{re.escape(min(adapters))}(?![^.])")
            for name, _ in module.named_parameters(remove_duplicate=False):
                if own.search(name):
                    keys.setdefault(f"{path}.{name}".removeprefix("."), own.sub("", name))
    return keys


def fresh_adapters(model: nn.Module) -> Iterator[FreshAdapter]:
    """The adapters that may start anew on the weights that are loaded."""
    configs = {name: c for module in model.modules() for name, c in _adapters_of(module).items()}
    layers: list[Any] = [m for m in model.modules() if hasattr(type(m), "reset_lora_parameters")]
    for layer in layers:
        for name, config in configs.items():
            init = getattr(config, "init_lora_weights", None)
            parts = [
                getattr(layer, f"lora_{part}") for part in ("A", "B", "embedding_A", "embedding_B")
            ]
            own = [part[name] for part in parts if name in part]
            weights = [p for x in own for p in ([x] if isinstance(x, Tensor) else x.parameters())]
            if weights and init in _INDEPENDENT_INITS:
                yield FreshAdapter(weights, partial(_reset, layer, own, name, init))


def _reset(layer: Any, parts: list[Any], name: str, init: Any) -> None:
    for part in parts:
        if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            part.reset_parameters()
    layer.reset_lora_parameters(name, init)


def _adapters_of(module: nn.Module) -> dict[str, Any]:
    configs = getattr(module, "peft_config", None)
    return configs if isinstance(configs, dict) else {}
