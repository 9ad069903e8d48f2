"""Lends a leaf the weights of one call, which may be gathered or cast copies of its own."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import storage_of, tensors_in, write_back
from fxmeta.tracing.scopes import Method

GETS_DATA, SETS_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
DESCRIBING = [getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape")]
DESCRIBING += [Tensor.is_floating_point]


@dataclass
class LeafMemory:
    """The bytes of a leaf's tensors: at present, and at their peak."""

    live: int = 0
    peak: int = 0

    def add(self, nbytes: int) -> None:
        """Count an allocation, or with a negative number its end."""
        self.live += nbytes
        self.peak = max(self.peak, self.live)


@contextmanager
def holding(module: nn.Module, state: dict[str, Tensor], leaf: str) -> Iterator[LeafMemory]:
    """Put other tensors in a module's slots; a buffer it assigns anew is written to its tensor."""
    slots, weights = [], {}
    for path, tensor in state.items():
        prefix, _, name = path.rpartition(".")
        owner = module.get_submodule(prefix)
        parameters = _torch.parameters_of(owner)
        table = parameters if name in parameters else _torch.buffers_of(owner)
        slots.append((table, name, table[name], tensor))
        table[name] = tensor
        if table is parameters and not tensor.is_inference():
            weights[path] = tensor
    try:
        foreign = module.foreign_weights() if isinstance(module, Method) else []
        with _LeafWatch(weights, set(map(id, foreign)), leaf) as watch:
            yield watch.memory
        for table, name, _, tensor in slots:
            if table[name] is not tensor:
                write_back(tensor, table[name])
    finally:
        for table, name, before, _ in reversed(slots):
            table[name] = before


class _LeafWatch(TorchFunctionMode):
    """Refuses a write to a parameter, also through `.data`. It would be lost, or done twice.

    It also refuses any use of the `foreign` weights, which the plan doesn't bring to this place.
    And it counts the `memory` of what the ops give.
    """

    def __init__(self, weights: dict[str, Tensor], foreign: set[int], leaf: str) -> None:
        super().__init__()
        self.leaf, self.weights, self.foreign = leaf, weights, foreign
        self.memory = LeafMemory()
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.versions = {name: _torch.version(tensor) for name, tensor in weights.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and args and id(args[0]) in self.names:
            if func == SETS_DATA and args[1] is args[0]:  # As a cast that changes nothing does.
                return None
            if func == SETS_DATA:
                self._refuse(self.names[id(args[0])])
            if func == GETS_DATA:
                return args[0].detach()  # Writes to this are counted.
        given = _torch.pytree.tree_leaves((args, kwargs))
        if not self.foreign.isdisjoint(map(id, given)) and func not in DESCRIBING:
            raise CaptureError(f"{self.leaf} uses the weights of a submodule.")
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._count(tensors_in(result), tensors_in(given))
        return result

    def _count(self, results: list[Tensor], given: list[Tensor]) -> None:
        known = set(map(storage_of, given)) if results else set()
        for storage in set(map(storage_of, results)) - known:
            if storage is not None:
                self.memory.add(storage.nbytes())
                weakref.finalize(storage, self.memory.add, -storage.nbytes())

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        for name, tensor in self.weights.items() if kind is None else ():
            if _torch.version(tensor) != self.versions[name]:
                self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        raise CaptureError(
            f"{self.leaf} writes in place to its parameter {name}, which a plan can't reproduce."
            "\nTo go on, write to a clone of it, make it a buffer, or change it outside forward "
            "(for max_norm, after the optimizer's step)."
        )
