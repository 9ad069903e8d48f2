"""Reads only this rank's shards from safetensors files."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardruntime import _torch
from shardruntime.weights.initialization import TensorPlaces, blank, refuse_unset
from shardruntime.weights.shards import LocalShards


def loaded_shards(
    model: nn.Module, path: str | os.PathLike[str], shards: LocalShards
) -> dict[Tensor, Tensor]:
    """This rank's values for every parameter and buffer. The model is left as it was."""
    try:
        import safetensors
    except ImportError:
        raise ImportError("init= with a path needs safetensors: pip install safetensors") from None
    aliases: dict[Tensor, list[str]] = {}
    for table in (model.named_parameters, model.named_buffers):
        for name, tensor in table(remove_duplicate=False):
            aliases.setdefault(tensor, []).append(name)
    device, made = shards.peers.device, {}
    with ExitStack() as stack:
        stored: dict[str, Any] = {}
        for file in _files(Path(path)):
            try:
                opened = stack.enter_context(safetensors.safe_open(file, "pt"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
            stored |= dict.fromkeys(opened.keys(), opened)
        prefix = _missing_prefix([name for names in aliases.values() for name in names], stored)
        for tensor, names in aliases.items():
            keys = (key for name in names for key in (name, name.removeprefix(prefix)))
            if (key := next((key for key in keys if key in stored), None)) is None:
                owner, _, last = names[0].rpartition(".")
                if tensor.is_meta and _torch.is_persistent(model.get_submodule(owner), last):
                    raise ValueError(f"{os.fspath(path)} has no tensor named {names[0]!r}")
                made[tensor] = shards.piece(tensor, blank(tensor, device))
                continue
            source = stored[key].get_slice(key)
            if tuple(source.get_shape()) != tensor.shape:
                raise ValueError(
                    f"{key} has the shape {source.get_shape()} in {os.fspath(path)}, and "
                    f"{list(tensor.shape)} in the model"
                )
            piece = source[shards.index(tensor)] if tensor.ndim else stored[key].get_tensor(key)
            made[tensor] = piece.to(
                device, tensor.dtype, copy=True, memory_format=torch.contiguous_format
            )
    _fill_unsaved_buffers(model, made)
    refuse_unset(model, made, "neither the files nor its module's init")
    return made


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(path.glob("*.safetensors"))
    for index in path.glob("*.safetensors.index.json"):
        listed = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [file for file in files if file.name in listed]
    if not files:
        raise FileNotFoundError(f"init: {path} has no .safetensors file")
    return files


def _missing_prefix(names: Collection[str], stored: Collection[str]) -> str:
    """What the model's names have in front of the files', as when the saved model is wrapped."""
    prefixes = {"", *(name[: i + 1] for name in names for i, c in enumerate(name) if c == ".")}
    short = sorted(prefix for prefix in prefixes if prefix.count(".") <= 3)
    return max(short, key=lambda p: len([n for n in names if n.removeprefix(p) in stored]))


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
