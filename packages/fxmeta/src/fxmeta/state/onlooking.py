"""Checks that the hooks which run after the graph leave alone all that forward used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxmeta import _torch
from fxmeta._torch import local_storage_id, pytree
from fxmeta.state.glance import Glance
from fxmeta.state.holders import KEYS, StateSlot

# Takes a problem and its remedy, which is a leaf if it is empty.
Refuse = Callable[[str, str], NoReturn]
OnWrite = Callable[[Tensor], None]
BETWEEN_STEPS = "change it between steps"
SETS_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Onlooking:
    """Watches some hooks that run in a row.

    Args:
        slots: What forward read.
        outputs: The graph's, which an earlier hook may have handed to a later one.
        may_draw: Whether the graph leaves the random numbers to the hooks.
    """

    def __init__(self, slots: Sequence[StateSlot], outputs: Sequence[Any], may_draw: bool) -> None:
        self.may_draw = may_draw
        self._outputs = {local_storage_id(x) for x in outputs if isinstance(x, Tensor)}
        self._slots, self._values = slots, [holder.get(key) for holder, key in slots]
        self._glance = Glance(slots, self._values)

    @cached_property
    def storages(self) -> dict[int, tuple[StateSlot, Tensor]]:
        """The tensors in the slots, by storage."""
        pairs = zip(self._slots, self._values, strict=True)
        return {local_storage_id(x): (slot, x) for slot, x in pairs if isinstance(x, Tensor)}

    @contextmanager
    def hook(
        self, given: Sequence[Tensor], ahead: Sequence[StateSlot], refuse: Refuse
    ) -> Iterator[None]:
        """Run one hook, which has these tensors and comes before the updates of those slots."""
        storages = set(map(local_storage_id, given))
        late = {holder.label(key): holder.get(key) for holder, key in ahead}
        early = {local_storage_id(t): name for name, t in late.items() if isinstance(t, Tensor)}
        refusals: list[tuple[str, str]] = []

        def stop(problem: str, remedy: str) -> NoReturn:
            refusals.append((problem, remedy))
            refuse(problem, remedy)

        def before_writing(tensor: Tensor) -> None:
            if found := self.storages.get(local_storage_id(tensor)):
                (holder, key), old = found
                is_weight = isinstance(old, nn.Parameter)
                stop(f"changes {holder.label(key)}", BETWEEN_STEPS * is_weight)
            if local_storage_id(tensor) in storages | self._outputs:
                stop("changes what the module takes or gives", "")

        with _Ops(before_writing, early, self.may_draw, stop), _Methods(before_writing) as methods:
            yield
        for tensor, array, checksum in methods.arrays:
            if hash(array.tobytes()) != checksum:
                before_writing(tensor)
        if refusals:  # The hook has caught it.
            refuse(*refusals[0])
        if name := self._changed():
            refuse(f"changes {name}, which forward reads", f"keep it a tensor, or {BETWEEN_STEPS}")

    def _changed(self) -> str | None:
        for index in self._glance.suspects():
            (holder, key), old = self._slots[index], self._values[index]
            new = holder.get(key)
            if new is not old and not ((key is KEYS or holder.kind.by_value) and new == old):
                return holder.label(key)
        return None


class _Ops(_torch.TorchDispatchMode):
    """Sees draws, writes, and reads of the tensors that are updated too `early`."""

    def __init__(self, on_write: OnWrite, early: dict[int, str], may_draw: bool, stop: Refuse):
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_write, self.early, self.may_draw, self.stop = on_write, early, may_draw, stop

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_seeded = torch.Tag.nondeterministic_seeded in op.tags
        if is_seeded and not self.may_draw and kwargs.get("generator") is None:
            self.stop("draws random numbers, and so does the model", "")
        for tensor in _torch.written_tensors(op, args, kwargs):
            self.on_write(tensor)
        for given in pytree.tree_leaves((args, kwargs)) if self.early else ():
            if isinstance(given, Tensor) and (name := self.early.get(local_storage_id(given))):
                problem = f"reads the value of {name}, which forward goes on to update"
                self.stop(problem, "keep a clone of it in the hook, and read that after the call")
        return op(*args, **kwargs)


class _Methods(TorchFunctionMode):
    """Sees the writes that are no ops: `.data = ...`, and those through NumPy."""

    def __init__(self, on_write: OnWrite) -> None:
        super().__init__()
        self.on_write = on_write
        self.arrays: list[tuple[Tensor, Any, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == SETS_DATA:
            self.on_write(args[0])
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.numpy, Tensor.__array__):
            self.arrays.append((args[0], result, hash(result.tobytes())))
        return result
