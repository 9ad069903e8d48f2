"""Finds a Hugging Face model's tensors under the keys that `from_pretrained` would read them from.

`save_pretrained` renames keys, and splits or merges tensors. The rules are transformers' own, and
so are the conversions, which run first on `meta` to give names and shapes.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardruntime import _torch
from shardruntime.weights.safetensors_adapters import unadapted_name


class SavedTensor(NamedTuple):
    """A tensor in an open file."""

    key: str
    file: Path
    opened: Any

    @property
    def shape(self) -> list[int]:
        """Its whole shape."""
        return list(self.opened.get_slice(self.key).get_shape())

    @property
    def sources(self) -> list[SavedTensor]:
        """What is read to get it."""
        return [self]

    def read(self, index: tuple[slice, ...]) -> Tensor:
        """A part of it. The file is mapped anew, or all that was read would stay resident."""
        with type(self.opened)(self.file, "pt") as file:
            return file.get_slice(self.key)[index] if index else file.get_tensor(self.key)  # type: ignore[no-any-return]


@dataclass(eq=False)
class KeyConversion:
    """One run of a `WeightConverter`: some saved tensors in, and some of the model's out."""

    converter: Any
    target: str
    owner: _Unadapted
    dtype: torch.dtype
    # Shared by all conversions, and holds the results of only the latest.
    latest: dict[KeyConversion, dict[str, Tensor]]
    sources: list[tuple[str, SavedTensor]] = field(default_factory=list)

    def results(self) -> dict[str, Tensor]:
        """The whole tensors, by the model's names."""
        if self not in self.latest:
            self.latest.clear()
            self.latest[self] = self._run(lambda saved: saved.read(()).to(self.dtype))
        return self.latest[self]

    def shapes(self) -> dict[str, list[int]]:
        """Their shapes, from the files' headers where the conversion needs no values."""
        try:
            try:
                made = self._run(lambda s: torch.empty(s.shape, dtype=self.dtype, device="meta"))
            except RuntimeError:
                made = self.results()
        except (RuntimeError, ValueError, LookupError) as error:
            raise ValueError(f"{self} don't make up {self.target}: {error}") from error
        return {name: list(tensor.shape) for name, tensor in made.items()}

    def _run(self, read: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, saved in self.sources:
            converter.add_tensor(self.target, saved.key, pattern, partial(read, saved))
        made = converter.convert(self.target, model=self.owner, config=self.owner.config)
        if isinstance(made, tuple):  # Version 5.0 returns its errors too.
            made = made[0]
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def __str__(self) -> str:
        (_, first), *others = self.sources
        return first.key + (f" and {len(others)} more" if others else "")


class ConvertedTensor(NamedTuple):
    """A tensor that is made from saved ones."""

    conversion: KeyConversion
    name: str
    shape: list[int]

    @property
    def key(self) -> str:
        """What to call it in a message."""
        return f"{self.name}, made from {self.conversion},"

    @property
    def file(self) -> Path:
        """The file of its first source."""
        return self.sources[0].file

    @property
    def sources(self) -> list[SavedTensor]:
        """What is read to get it."""
        return [saved for _, saved in self.conversion.sources]

    def read(self, index: tuple[slice, ...]) -> Tensor:
        """A part of it, which is valid until another conversion runs."""
        return self.conversion.results()[self.name][index]


TensorSource = SavedTensor | ConvertedTensor


def pretrained_models(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost Hugging Face models in a module, each with the prefix of its tensors' names."""
    # If it hasn't been imported, no model can be of that class.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is not None and isinstance(model, modeling.PreTrainedModel):
        yield path, model
    elif modeling is not None:
        for name, child in model.named_children():
            yield from pretrained_models(child, f"{path}{name}.")


def mapped_sources(model: nn.Module, stored: Mapping[str, SavedTensor]) -> dict[str, TensorSource]:
    """Where each tensor of the Hugging Face models in a module comes from, by its name."""
    latest: dict[KeyConversion, dict[str, Tensor]] = {}
    found: dict[str, TensorSource] = {}
    unprefixed = []
    for prefix, owner in pretrained_models(model):
        inside = {k.removeprefix(prefix): s for k, s in stored.items() if k.startswith(prefix)}
        mine = _sources_in(owner, inside, latest)
        # The files may be those of this model alone, with nothing of the module around it.
        alone = _sources_in(owner, stored, latest) if prefix else {}
        if len(alone) > len(mine):
            unprefixed.append({prefix + name: source for name, source in alone.items()})
        else:
            found |= {prefix + name: source for name, source in mine.items()}
    # A key serves one name, so they are the files of only one.
    return found | max(unprefixed, key=len, default={})


class _Unadapted:
    """A model with its tensors under the names that they had before peft wrapped its layers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.tensors: dict[str, Tensor] = {}
        self.names: dict[str, list[str]] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for table in _torch.tensor_tables(module):
                for last, tensor in table.items():
                    if tensor is not None and _torch.is_persistent(module, last):
                        name = f"{path}.{last}".removeprefix(".")
                        self.tensors.setdefault(unadapted_name(name), tensor)
                        self.names.setdefault(unadapted_name(name), []).append(name)

    def get_parameter(self, name: str) -> Tensor:
        return self.tensors[name]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _sources_in(
    model: Any, stored: Mapping[str, SavedTensor], latest: dict[KeyConversion, dict[str, Tensor]]
) -> dict[str, TensorSource]:
    """Follows `convert_and_load_state_dict_in_model`, which would load the whole model."""
    try:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # Before version 5 the keys were the model's own names.
        return {}
    owner, rules = _Unadapted(model), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    def renamed(key: str, renamings: Sequence[Any], converters: Sequence[Any]) -> Any:
        rename: Any = loading.rename_source_key
        return rename(key, renamings, converters, model.base_model_prefix, owner.tensors)

    found: dict[str, TensorSource] = {}
    conversions: dict[str, KeyConversion] = {}
    # The order is that of the experts in a stack.
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = renamed(key, renamings, converters)
        if name not in owner.tensors and key in owner.tensors:
            name, pattern = renamed(key, [], [])
        if name not in owner.tensors:
            continue
        if pattern is None:
            found.setdefault(name, stored[key])
            continue
        if name not in conversions:
            dtype = owner.tensors[name].dtype
            conversions[name] = KeyConversion(by_pattern[pattern], name, owner, dtype, latest)
        conversions[name].sources.append((pattern, stored[key]))
    for conversion in conversions.values():
        for name, shape in conversion.shapes().items():
            found[name] = ConvertedTensor(conversion, name, shape)
    return {own: source for name, source in found.items() for own in owner.names.get(name, ())}
