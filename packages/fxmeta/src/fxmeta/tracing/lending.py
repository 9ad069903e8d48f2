"""Lends a leaf the weights of one call, which may be gathered or cast copies of its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import write_back
from fxmeta.tracing.scopes import Method

GETS_DATA, SETS_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
DESCRIBING = [getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape")]
DESCRIBING += [Tensor.is_floating_point]


@contextmanager
def holding(module: nn.Module, state: dict[str, Tensor], leaf: str) -> Iterator[None]:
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
        with _Unwritten(weights, set(map(id, foreign)), leaf):
            yield
        for table, name, _, tensor in slots:
            if table[name] is not tensor:
                write_back(tensor, table[name])
    finally:
        for table, name, before, _ in reversed(slots):
            table[name] = before


class _Unwritten(TorchFunctionMode):
    """Refuses a write to a parameter, also through `.data`. It would be lost, or done twice.

    It also refuses any use of the `foreign` weights, which the plan doesn't bring to this place.
    """

    def __init__(self, weights: dict[str, Tensor], foreign: set[int], leaf: str) -> None:
        super().__init__()
        self.leaf, self.weights, self.foreign = leaf, weights, foreign
        self.names = {id(tensor): name for name, tensor in weights.items()}
        self.versions = {name: _torch.version(tensor) for name, tensor in weights.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and args and id(args[0]) in self.names:
            if func == SETS_DATA:
                self._refuse(self.names[id(args[0])])
            if func == GETS_DATA:
                return args[0].detach()  # Writes to this are counted.
        given = _torch.pytree.tree_leaves((args, kwargs)) if self.foreign else ()
        if not self.foreign.isdisjoint(map(id, given)) and func not in DESCRIBING:
            raise CaptureError(f"{self.leaf} uses the weights of a submodule.")
        return func(*args, **(kwargs or {}))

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
