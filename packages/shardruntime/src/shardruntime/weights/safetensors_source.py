"""Reads only this rank's shards from safetensors files."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, nn

from shardruntime import _torch
from shardruntime.weights.initialization import TensorPlaces, blank, refuse_unset
from shardruntime.weights.safetensors_adapters import fresh_adapters
from shardruntime.weights.safetensors_files import saved_tensors
from shardruntime.weights.safetensors_mapping import TensorSource
from shardruntime.weights.shards import LocalShards


def loaded_shards(
    model: nn.Module, path: str | os.PathLike[str], shards: LocalShards
) -> dict[Tensor, Tensor]:
    """This rank's values for every parameter and buffer. The model is left as it was."""
    peers = shards.peers

    def load() -> tuple[dict[Tensor, Tensor], dict[str, Tensor]]:
        with saved_tensors(model, path) as found:
            made = {tensor: _piece(tensor, entries, shards) for tensor, entries in found.items()}
        tensors = (*model.named_parameters(), *model.named_buffers())
        unsaved = {name: tensor for name, tensor in tensors if tensor not in made}
        made |= {tensor: blank(tensor, peers.device) for tensor in unsaved.values()}
        _fill_unsaved_buffers(model, made)
        _fill_new_adapters(model, {tensor: made[tensor] for tensor in unsaved.values()})
        refuse_unset(model, made, "neither the files nor its module's init")
        return made, unsaved

    made, unsaved = peers.together(load)
    peers.agree({"the tensors that the files lack": list(unsaved)}, "Give all the same files.")
    for tensor in unsaved.values():  # It may be random.
        made[tensor] = shards.piece(tensor, peers.overwrite(made[tensor]))
    return made


def _piece(tensor: Tensor, entries: list[TensorSource], shards: LocalShards) -> Tensor:
    first, *tied = entries
    piece = first.read(index := shards.index(tensor))
    for other in tied:
        if not torch.equal(other.read(index).to(piece.dtype), piece):
            raise ValueError(
                f"{first.key} and {other.key} are one tensor in the model, and differ in "
                f"{other.file}. Build the model without that tie."
            )
    device = shards.peers.device
    piece = piece.to(device, tensor.dtype, copy=True, memory_format=torch.contiguous_format)
    return shards.stored(tensor, piece)


def _fill_new_adapters(model: nn.Module, unsaved: dict[Tensor, Tensor]) -> None:
    slots = TensorPlaces(model)
    for weights, reset in fresh_adapters(model):
        if values := {p: unsaved[p] for p in weights if p.is_meta and p in unsaved}:
            with slots.holding(values), torch.no_grad():
                reset()


def _fill_unsaved_buffers(model: nn.Module, made: dict[Tensor, Tensor]) -> None:
    """Non-persistent buffers, such as rotary tables, are in no file: ask their module for them."""
    slots = TensorPlaces(model)
    for path, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        unsaved = [
            b for n, b in buffers.items() if b.is_meta and not _torch.is_persistent(module, n)
        ]
        if not unsaved:
            continue
        # Whatever else the init writes goes to stand-ins.
        others = (t for t in (*module.parameters(), *module.buffers()))
        values = {t: torch.empty_like(t, device="meta") for t in others}
        parts = path.split(".")
        owners = [model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]
        # Hugging Face models keep the init of all their parts in one method.
        init: Any = next((m._init_weights for m in owners if hasattr(m, "_init_weights")), None)
        with slots.holding(values | {b: made[b] for b in unsaved}), torch.no_grad():
            if init is not None:
                init(module)
            elif hasattr(module, "reset_parameters"):
                module.reset_parameters()
