"""Runs an init function over a model on `meta`, with only one module's weights whole at a time.

The result is what `model.to_empty(...).apply(init)` gives on rank 0. A function may also write to
the weights of a module's children. A run in which it reaches for weights that aren't there is
repeated with them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckptsolve.offloading import fetched
from fxmeta.graph import flatten, preserved_random_state
from shardruntime import _torch
from shardruntime.weights.shards import LocalShards

BYTE_DTYPES = (torch.bool, torch.uint8, torch.int8)
UNSET_BYTE = 0xA5


def initialized_shards(
    model: nn.Module, init: Callable[[nn.Module], object], shards: LocalShards
) -> dict[Tensor, Tensor]:
    """This rank's values for every parameter and buffer. The model is left as it was."""
    peers = shards.peers
    modules: list[nn.Module] = []
    model.apply(modules.append)
    made: dict[Tensor, Tensor] = {}
    buffers = {buffer: blank(buffer, peers.device) for buffer in model.buffers()}
    slots = TensorPlaces(model)
    for module in modules:
        needed = list(module.parameters(recurse=False))
        while True:
            whole: dict[Tensor, Tensor] = {}
            for p in needed:
                known = shards.distributed(p, made[p]).full_tensor() if p in made else p
                whole[p] = nn.Parameter(blank(known, peers.device), p.requires_grad)
            missing = peers.together(lambda: _attempt(slots, module, init, whole, buffers))  # noqa: B023
            if not missing:
                break
            needed += missing
        for parameter, value in whole.items():
            made[parameter] = shards.piece(parameter, peers.overwrite(value.detach()))
    made |= {buffer: peers.overwrite(value.contiguous()) for buffer, value in buffers.items()}
    peers.together(lambda: refuse_unset(model, made, "init"))
    return made


def blank(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy of a tensor; for one on `meta`, values that show whether anything was written."""
    if not tensor.is_meta:
        return fetched(tensor.detach()).to(device, copy=True, memory_format=torch.contiguous_format)
    if tensor.dtype in BYTE_DTYPES:
        filled = torch.full(tensor.shape, UNSET_BYTE, dtype=torch.uint8, device=device)
        return filled.view(tensor.dtype)
    fill = math.nan if _has_nan(tensor) else torch.iinfo(tensor.dtype).min
    return torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)


def refuse_unset(model: nn.Module, made: Mapping[Tensor, Tensor], source: str) -> None:
    """Raise if anything that was on `meta` still has the values that `blank` gave it."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and _is_unset(fetched(made[tensor])):
            raise ValueError(f"{name} is on the meta device, and {source} gave it no values.")


def _is_unset(value: Tensor) -> bool:
    if value.dtype in BYTE_DTYPES:  # Any one byte may be a real value.
        return value.numel() > 0 and bool((value.view(torch.uint8) == UNSET_BYTE).all())
    return bool((value.isnan() if _has_nan(value) else value == torch.iinfo(value.dtype).min).any())


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class TensorPlaces:
    """Where a model keeps each of its tensors, so that others can stand in for a while."""

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[Tensor, list[tuple[nn.Module, dict[str, Any], str]]] = {}
        for module in model.modules():
            for table in _torch.tensor_tables(module):
                for name, tensor in table.items():
                    if tensor is not None:
                        self.places.setdefault(tensor, []).append((module, table, name))

    def assign(self, old: Tensor, new: Tensor) -> None:
        """Replace a tensor for good, wherever the model has it."""
        for module, _, name in self.places[old]:
            setattr(module, name, new)

    @contextmanager
    def holding(self, values: dict[Tensor, Tensor]) -> Iterator[None]:
        """Put these values in. Whatever is assigned in their place meanwhile is copied to them."""
        places = [(table, name, t) for t in values for _, table, name in self.places[t]]
        try:
            for table, name, tensor in places:
                table[name] = values[tensor]
            yield
            for table, name, tensor in places:
                if table[name] is not values[tensor]:
                    values[tensor].detach().copy_(table[name].detach())
        finally:
            for table, name, tensor in places:
                table[name] = tensor


def _attempt(
    slots: TensorPlaces,
    module: nn.Module,
    init: Callable[[nn.Module], object],
    whole: dict[Tensor, Tensor],
    buffers: dict[Tensor, Tensor],
) -> list[Any]:
    """Run the function, and list the other parameters that it reached for."""
    device = next((t.device for t in (*whole.values(), *buffers.values())), torch.device("cpu"))
    absent = {
        p: nn.Parameter(torch.empty_like(p, device="meta"))
        for p in module.parameters()
        if p not in whole
    }
    watch = _Reaching({id(stand_in): parameter for parameter, stand_in in absent.items()})
    generators = [torch, torch.cuda] if device.type == "cuda" else [torch]
    with preserved_random_state(device), slots.holding(whole | absent | buffers):
        try:
            with watch, torch.no_grad():
                init(module)
        except Exception:
            if not watch.reached:
                raise
        states = [generator.get_rng_state() for generator in generators]
    if not watch.reached:
        for generator, state in zip(generators, states, strict=True):
            generator.set_rng_state(state)
    return list(watch.reached)


class _Reaching(TorchFunctionMode):
    def __init__(self, absent: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.absent = absent
        self.reached: dict[Tensor, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in flatten((args, kwargs))[0]:
            if id(leaf) in self.absent:
                self.reached[self.absent[id(leaf)]] = None
        return func(*args, **(kwargs or {}))
