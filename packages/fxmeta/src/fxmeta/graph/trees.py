"""Flatten nested inputs and outputs, plain objects that hold tensors included."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxmeta._torch import pytree
from fxmeta.state import is_scheduled

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
MAX_DEPTH = 8


@dataclass
class _Fields:
    cls: type
    values: dict[str, Any]


def _rebuild(values: Any, context: tuple[type, tuple[str, ...]]) -> Any:
    cls, names = context
    instance: Any = object.__new__(cls)
    vars(instance).update(zip(names, values, strict=True))
    return instance


pytree.register_pytree_node(
    _Fields, lambda f: (list(f.values.values()), (f.cls, tuple(f.values))), _rebuild
)


def _opened(leaf: Any, depth: int = 0) -> Any:
    plain = hasattr(leaf, "__dict__") and type(leaf).__new__ is object.__new__  # type: ignore[comparison-overlap]
    closed = isinstance(leaf, (Tensor, enum.Enum, ModuleType, *SYMBOLIC)) or callable(leaf)
    if closed or not plain or depth > MAX_DEPTH:
        return leaf
    fields = _Fields(type(leaf), pytree.tree_map(lambda x: _opened(x, depth + 1), vars(leaf)))
    return fields if any(isinstance(x, Tensor) for x in pytree.tree_leaves(fields)) else leaf


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of `tree`, and its structure."""
    leaves, structure = pytree.tree_flatten(tree)
    if all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves):
        return leaves, structure
    return pytree.tree_flatten(pytree.tree_map(_opened, tree))


def unflatten(leaves: Any, structure: Any) -> Any:
    """The inverse of `flatten`."""
    return pytree.tree_unflatten(leaves, structure)


def is_dynamic(leaf: Any) -> bool:
    """Whether a leaf is a value of the graph, as opposed to a constant."""
    return isinstance(leaf, (Tensor, *SYMBOLIC)) or is_scheduled(leaf)


class _Hole:
    def __repr__(self) -> str:
        return "<value>"


HOLE = _Hole()


@dataclass(frozen=True, eq=False)
class Template:
    """A nested value with holes where its tensors and symbolic numbers go."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def split(cls, tree: Any) -> tuple[Template, list[Any]]:
        """The template of `tree`, and what goes in its holes."""
        leaves, structure = flatten(tree)
        template = cls(structure, tuple(HOLE if is_dynamic(x) else x for x in leaves))
        return template, [x for x in leaves if is_dynamic(x)]

    @property
    def holes(self) -> int:
        """How many values it takes."""
        return sum(leaf is HOLE for leaf in self.leaves)

    def fill(self, values: Any) -> Any:
        """The nested value with these in its holes."""
        remaining = iter(values)
        return unflatten([next(remaining) if x is HOLE else x for x in self.leaves], self.structure)

    def __deepcopy__(self, memo: Any) -> Template:
        return self
