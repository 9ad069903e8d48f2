"""Runs a user's code on real values, and then undoes what it wrote to objects and tensors."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxmeta import _torch
from fxmeta.state.holders import ATTRIBUTES, ENTRIES, ITEMS, MEMBERS, Holder
from fxmeta.state.reach import is_users


@contextmanager
def dry_run(owners: Iterable[Any], skipped: Iterable[Any] = ()) -> Iterator[None]:
    """Undo the block's writes to any tensor, to some objects, and to what those lead to.

    That is containers, modules and instances of the user's classes, but not those in `skipped`.
    Other libraries' objects are left alone, as a thread or a file may depend on their state.
    """
    with ExitStack() as undo:
        for holder in _holders(list(owners), set(map(id, skipped))):
            undo.callback(holder.put_back, holder.before)
        with _InPlaceWrites(undo), _DataAssignments(undo):
            yield


def _holders(owners: list[Any], seen: set[int]) -> Iterator[Holder]:
    pending, given = list(owners), set(map(id, owners))
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind is set:
            yield Holder(MEMBERS, value, "")
        elif issubclass(kind, dict | list | tuple | deque):
            yield (holder := Holder(ENTRIES if issubclass(kind, dict) else ITEMS, value, ""))
            pending += holder.before.values()
        elif id(value) in given or issubclass(kind, nn.Module) or _is_users_object(kind):
            yield (holder := Holder(ATTRIBUTES, getattr(value, "__dict__", {}), ""))
            pending += holder.before.values()


def _is_users_object(kind: type) -> bool:
    return not issubclass(kind, type) and is_users(kind)


class _InPlaceWrites(_torch.TorchDispatchMode):
    """Copies a tensor only when it is about to change, so a frozen model costs nothing."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo, self._new = undo, set[int]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _torch.written_tensors(op, args, kwargs or {}):
            if _torch.local_storage_id(tensor) not in self._new and not tensor.is_inference():
                self._undo.callback(tensor.data.copy_, tensor.detach().to("cpu", copy=True))
        result = op(*args, **(kwargs or {}))
        self._new |= _storages(result) - _storages((args, kwargs))
        return result


def _storages(value: Any) -> set[int]:
    leaves = _torch.pytree.tree_leaves(value)
    return {_torch.local_storage_id(leaf) for leaf in leaves if isinstance(leaf, Tensor)}


class _DataAssignments(TorchFunctionMode):
    """Assigning to `.data` is not an op."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            self._undo.callback(func, args[0], args[0].data)
        return func(*args, **(kwargs or {}))
