"""A model's modules, hooks and weights: the part of its state that lives in torch's own tables."""

from __future__ import annotations

import operator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from fxmeta import _torch

_TABLES = operator.itemgetter(_torch.CHILDREN, *_torch.HOOK_TABLES, *_torch.WEIGHT_TABLES)
_WEIGHTS = operator.itemgetter(*_torch.WEIGHT_TABLES)
_FORM = operator.attrgetter("requires_grad", "dtype", "shape", "device")


class Structure:
    """A snapshot. Two are equal if the same graph serves both; weights may be other tensors.

    Attributes:
        layers: Each module and each hook, by name.
        weights: For each parameter and buffer, its form and the first name that it has.
    """

    def __init__(self, model: nn.Module) -> None:
        named = dict(model.named_modules(remove_duplicate=False))
        self._modules = list(dict.fromkeys(named.values()))
        self._dicts = list(map(vars, self._modules))
        self._types = list(map(type, self._modules))
        tables = self._filled = self._filled_tables()
        self._lengths, self._keys = list(map(len, tables)), list(chain.from_iterable(tables))
        self._values = list(chain.from_iterable(map(dict.values, tables)))
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._forms = list(map(_FORM, self._tensors))
        self.layers: dict[str, Any] = {"the global hooks": _torch.global_hooks()}
        self.weights: dict[str, Any] = {}
        first: dict[int, str] = {}
        for path, module in named.items():
            name, own = path or "the model", vars(module)
            self.layers[name] = module, type(module), tuple(own[_torch.CHILDREN])
            hooks = tuple(key for table in _torch.HOOK_TABLES for key in own[table])
            self.layers[f"the hooks of {name}"] = hooks
            for key, t in chain.from_iterable(table.items() for table in _WEIGHTS(own)):
                name = f"{path}.{key}".lstrip(".")
                form = () if t is None else (*_FORM(t), first.setdefault(id(t), name))
                self.weights[name] = isinstance(t, nn.Parameter), *form

    def is_current(self) -> bool:
        """Whether the model is as it was, down to its tensors' identities. This is quick."""
        filled = self._filled_tables()
        return (
            list(map(len, filled)) == self._lengths
            and all(map(operator.is_, filled, self._filled))
            and all(map(operator.is_, chain.from_iterable(map(dict.values, filled)), self._values))
            and list(chain.from_iterable(filled)) == self._keys
            and list(map(type, self._modules)) == self._types
            and list(map(_FORM, self._tensors)) == self._forms
            and _torch.global_hooks() == self.layers["the global hooks"]
        )

    def _filled_tables(self) -> list[dict[Any, Any]]:
        return list(filter(None, chain.from_iterable(map(_TABLES, self._dicts))))

    def changed_layer(self, now: Structure) -> str | None:
        """The first module or hook table that differs in a later snapshot."""
        return _first_difference(self.layers, now.layers)

    def changed_weight(self, now: Structure) -> str | None:
        """The first parameter or buffer that differs in a later snapshot."""
        return _first_difference(self.weights, now.weights)

    def keeps_layers_of(self, earlier: Structure) -> bool:
        """Whether every module of an earlier snapshot is still there."""
        return set(self._modules).issuperset(earlier._modules)

    def hooks(self) -> dict[str, int]:
        """How many hooks each module has."""
        return {name: len(x) for name, x in self.layers.items() if "hooks" in name.split()}


def _first_difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    return next((name for name in before | now if before.get(name) != now.get(name)), None)
