"""Finds each of a model's tensors in safetensors files, from their headers alone."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxmeta.hardware import read_json
from shardruntime import _torch


class SavedTensor(NamedTuple):
    """A tensor in an open file."""

    key: str
    file: Path
    opened: Any

    @property
    def shape(self) -> list[int]:
        """Its whole shape."""
        return list(self.opened.get_slice(self.key).get_shape())

    def read(self, index: tuple[slice, ...]) -> Tensor:
        """A part of it, which is valid while the file is open."""
        if not index:
            return self.opened.get_tensor(self.key)  # type: ignore[no-any-return]
        return self.opened.get_slice(self.key)[index]  # type: ignore[no-any-return]


@contextmanager
def saved_tensors(
    model: nn.Module, path: str | os.PathLike[str]
) -> Iterator[dict[Tensor, list[SavedTensor]]]:
    """Open the files, and give each tensor's entries. A tied one may have several.

    Raises:
        ValueError: Unless all are there, with their shapes. Non-persistent buffers needn't be.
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
        found = _match(model, stored)
        _refuse_missing(model, found, stored, os.fspath(path))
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


def _match(
    model: nn.Module, stored: dict[str, list[SavedTensor]]
) -> dict[Tensor, list[SavedTensor]]:
    named = dict(model.named_parameters(remove_duplicate=False))
    tensors: dict[str, Tensor] = {**named, **dict(model.named_buffers(remove_duplicate=False))}
    prefix = _missing_prefix(tensors, stored)
    # A key serves one name: a wrapper's own `norm.weight` is not the saved model's.
    names = {name: name for name in tensors if name.removeprefix(prefix) not in stored}
    names |= {name: name for name in tensors if not name.startswith(prefix)}
    names |= {name.removeprefix(prefix): name for name in tensors if name.startswith(prefix)}
    found: dict[Tensor, list[SavedTensor]] = {}
    for key, name in names.items():
        if key not in stored:
            continue
        saved, *others = stored[key]
        if others:
            raise ValueError(
                f"{key} is both in {saved.file} and in {others[0].file}. Remove the file that "
                "isn't meant, or pass the other as init=."
            )
        if saved.shape != list(tensors[name].shape):
            raise ValueError(
                f"{key} has the shape {saved.shape} in {saved.file}, and "
                f"{list(tensors[name].shape)} in the model"
            )
        found.setdefault(tensors[name], []).append(saved)
    return found


def _missing_prefix(names: Collection[str], stored: Collection[str]) -> str:
    """What the model's names have in front of the files', as when the saved model is wrapped."""
    prefixes = {"", *(name[: i + 1] for name in names for i, c in enumerate(name) if c == ".")}
    short = sorted(prefix for prefix in prefixes if prefix.count(".") <= 3)
    return max(short, key=lambda p: len([n for n in names if n.removeprefix(p) in stored]))


def _refuse_missing(
    model: nn.Module, found: dict[Tensor, list[SavedTensor]], stored: Collection[str], path: str
) -> None:
    missing = [name for name, p in model.named_parameters() if p not in found]
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, last = name.rpartition(".")
        if buffer not in found and _torch.is_persistent(model.get_submodule(owner), last):
            missing.append(name)
    if not missing:
        return
    used = {saved.key for entries in found.values() for saved in entries}
    unused = [key for key in stored if key not in used][:1000]
    close = difflib.get_close_matches(missing[0], unused, n=1)
    raise ValueError(
        f"{path} has no tensor named {missing[0]!r}"
        + (f", and lacks {len(missing) - 1} more of the model's" if missing[1:] else "")
        + (f"; it has {close[0]!r}" if close else "")
        + ". init= needs every weight under the model's name for it. To load only some, or renamed "
        "ones, load them into the model yourself and leave init= out."
    )
