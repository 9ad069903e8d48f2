"""Finds each of a model's tensors in safetensors files, from their headers alone."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor, nn

from fxmeta.hardware import read_json
from shardruntime import _torch
from shardruntime.weights.safetensors_adapters import ADAPTER_FILE, adapter_keys, fresh_adapters
from shardruntime.weights.safetensors_mapping import (
    SavedTensor,
    TensorSource,
    mapped_sources,
    pretrained_models,
)

TensorSources = dict[Tensor, list[TensorSource]]


@contextmanager
def saved_tensors(model: nn.Module, path: str | os.PathLike[str]) -> Iterator[TensorSources]:
    """Open the files, and give each tensor's entries. A tied one may have several.

    Raises:
        ValueError: Unless all are there, with their shapes. Non-persistent buffers and new
            LoRA adapters needn't be.
    """
    try:
        import safetensors
    except ImportError:
        raise ImportError("init= with a path needs safetensors: pip install safetensors") from None
    with ExitStack() as stack:
        stored: dict[str, list[SavedTensor]] = {}
        for file in _files(Path(path)):
            try:
                opened = stack.enter_context(safetensors.safe_open(file, "pt"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{file} is not a whole safetensors file: {error}") from None
            for key in opened.keys():  # noqa: SIM118
                stored.setdefault(key, []).append(SavedTensor(key, file, opened))
        found = _find(model, stored, os.fspath(path))
        _refuse_doubtful(found, stored)
        yield found


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Copying from macOS leaves a hidden companion beside each file.
    present = {f.name: f for f in sorted(path.glob("[!.]*.safetensors"))}
    listed: dict[str, Path] = {}
    for index in sorted(path.glob("[!.]*.safetensors.index.json")):
        for name in _listed_files(index):
            if name not in present:
                raise FileNotFoundError(f"init: {index} lists {name!r:.200}, which {path} lacks")
            listed[name] = present[name]
    if listed and ADAPTER_FILE in present:
        listed[ADAPTER_FILE] = present[ADAPTER_FILE]
    # `model.fp16.safetensors` is another version of `model.safetensors`.
    originals = [
        file
        for file in present.values()
        if f"{file.stem.rpartition('.')[0]}.safetensors" not in present
    ]
    if files := list(listed.values()) or originals:
        return files
    raise FileNotFoundError(f"init: {path} has no .safetensors file")


def _listed_files(index: Path) -> list[str]:
    data = read_json(index, "safetensors index")
    files = data.get("weight_map") if isinstance(data, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f'{index} is not a safetensors index: it needs a "weight_map" of files')
    return sorted(set(files.values()))


def _find(model: nn.Module, stored: dict[str, list[SavedTensor]], path: str) -> TensorSources:
    """Read the keys as the model's own names, or as transformers would: whichever has them all."""
    named = dict(model.named_parameters(remove_duplicate=False))
    tensors: dict[str, Tensor] = {**named, **dict(model.named_buffers(remove_duplicate=False))}
    keys = {key: entries[0] for key, entries in stored.items()}
    readings = [lambda: _by_own_names(tensors, keys), lambda: _by_mapping(model, tensors, keys)]
    # A conversion may keep a name and a shape, so `save_pretrained`'s folder is read its way first.
    if (Path(path) if os.path.isdir(path) else Path(path).parent).joinpath("config.json").exists():
        readings.reverse()
    failures = []
    for read in readings:
        sources: Mapping[str, TensorSource] | None = None
        try:
            found = _checked(tensors, sources := read())
            _refuse_missing(model, found, stored, path)
            return found
        except ValueError as error:
            failures.append((len(tensors if sources is None else sources), error))
    raise max(failures, key=lambda failure: failure[0])[1]


def _by_own_names(
    tensors: Collection[str], keys: dict[str, SavedTensor]
) -> Mapping[str, TensorSource]:
    prefix = _missing_prefix(tensors, keys)
    # A key serves one name: a wrapper's own `norm.weight` is not the saved model's.
    names = {name: name for name in tensors if name.removeprefix(prefix) not in keys}
    names |= {name: name for name in tensors if not name.startswith(prefix)}
    names |= {name.removeprefix(prefix): name for name in tensors if name.startswith(prefix)}
    return {name: keys[key] for key, name in names.items() if key in keys}


def _by_mapping(
    model: nn.Module, tensors: Collection[str], keys: dict[str, SavedTensor]
) -> Mapping[str, TensorSource]:
    mapped = mapped_sources(model, {k: s for k, s in keys.items() if s.file.name != ADAPTER_FILE})
    used = {saved.key for source in mapped.values() for saved in source.sources}
    inside = tuple(prefix for prefix, _ in pretrained_models(model))
    beside = {
        n: keys[n] for n in tensors if n in keys and n not in used and not n.startswith(inside)
    }
    adapted = {name: keys[key] for name, key in adapter_keys(model).items() if key in keys}
    return mapped | beside | adapted


def _checked(tensors: dict[str, Tensor], sources: Mapping[str, TensorSource]) -> TensorSources:
    found: TensorSources = {}
    for name, source in sources.items():
        if source.shape != list(tensors[name].shape):
            raise ValueError(
                f"{source.key} has the shape {source.shape} in {source.file}, and "
                f"{list(tensors[name].shape)} in the model"
            )
        found.setdefault(tensors[name], []).append(source)
    return found


def _refuse_doubtful(found: TensorSources, stored: dict[str, list[SavedTensor]]) -> None:
    """Refuse files that have every tensor, and yet don't settle its values."""
    used = {s.key: t for t, sources in found.items() for source in sources for s in source.sources}
    scaled = {key.rpartition(".")[0]: key for key in stored if "scale" in key and key not in used}
    for key, tensor in used.items():
        saved, *others = stored[key]
        if others:
            raise ValueError(
                f"{key} is both in {saved.file} and in {others[0].file}. Remove the file that "
                "isn't meant, or pass the other as init=."
            )
        scale, dtype = scaled.get(key.rpartition(".")[0]), saved.opened.get_slice(key).get_dtype()
        if scale and tensor.is_floating_point() and dtype not in ("F16", "BF16", "F32", "F64"):
            raise ValueError(
                f"{key} is quantized: it is {dtype} in {saved.file}, to be scaled by {scale}. "
                "Dequantize the model and save it again."
            )
    for key, (saved, *_) in stored.items():
        if saved.file.name == ADAPTER_FILE and key not in used and "lora_" in key:
            raise ValueError(
                f"{saved.file} has {key}, which the model lacks. Wrap the model in that adapter, "
                "or remove the file."
            )


def _missing_prefix(names: Collection[str], stored: Collection[str]) -> str:
    """What the model's names have in front of the files', as when the saved model is wrapped."""
    prefixes = {"", *(name[: i + 1] for name in names for i, c in enumerate(name) if c == ".")}
    short = sorted(prefix for prefix in prefixes if prefix.count(".") <= 3)
    return max(short, key=lambda p: len([n for n in names if n.removeprefix(p) in stored]))


def _refuse_missing(
    model: nn.Module, found: TensorSources, stored: Collection[str], path: str
) -> None:
    fresh = {weight for adapter in fresh_adapters(model) for weight in adapter.weights}
    if not fresh.isdisjoint(found):  # Files that have a part of an adapter must have all of it.
        fresh = set()
    missing = [name for name, p in model.named_parameters() if p not in found and p not in fresh]
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, last = name.rpartition(".")
        if buffer not in found and _torch.is_persistent(model.get_submodule(owner), last):
            missing.append(name)
    if not missing:
        return
    used = {saved.key for sources in found.values() for s in sources for saved in s.sources}
    unused = [key for key in stored if key not in used][:1000]
    close = difflib.get_close_matches(missing[0], unused, n=1)
    raise ValueError(
        f"{path} has no tensor named {missing[0]!r}"
        + (f", and lacks {len(missing) - 1} more of the model's" if missing[1:] else "")
        + (f"; it has {close[0]!r}" if close else "")
        + ". init= needs every weight, under the model's name for it or as save_pretrained writes "
        "it. To load only some, load them into the model yourself and leave init= out."
    )
