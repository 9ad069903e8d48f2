"""Holders for the tensors that wait for a later step. They can be emptied, or sent away."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ckptsolve import _torch
from ckptsolve.offloading import OffloadedTensor, OffloadHandle, OffloadLink
from fxmeta.graph import storage_of


class Slot:
    """One tensor, without its history. Like autograd, it notices in-place writes."""

    __slots__ = ("__weakref__", "dtype", "handle", "layout", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.handle: OffloadHandle | None = None
        self.fill(tensor)

    def fill(self, tensor: Tensor) -> None:
        """Hold this tensor."""
        self.tensor: Tensor | None = tensor.detach()
        self.version = _torch.version(tensor)

    def empty(self) -> None:
        """Let go of the tensor, and remember where in its storage it lay."""
        tensor, self.tensor = self.get(), None
        self.dtype = tensor.dtype
        self.layout = tensor.shape, tensor.stride(), tensor.storage_offset()

    def get(self) -> Tensor:
        """The tensor, once it is back if it was offloaded."""
        if self.handle is not None:
            self.fill(self._in(self.handle.wait()))
            self.handle = None
        if self.tensor is None:
            raise RuntimeError("A tensor that was dropped in forward was not recomputed")
        self.check(self.tensor)
        return self.tensor

    def _in(self, storage: torch.UntypedStorage) -> Tensor:
        shape, stride, offset = self.layout
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, offset, shape, stride)  # type: ignore[call-overload, no-any-return]

    def check(self, tensor: Tensor) -> None:
        """Raise if the tensor that this stands for has been written to."""
        if _torch.version(tensor) != self.version:
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that backward needs has been "
                "modified by an inplace operation since forward. It is a weight, an input or an "
                "output of the model: change it after backward, or change a clone."
            )


class WeightSlot(Slot):
    """A view of an offloaded weight. It is always empty, and has the weight fetched to be read."""

    __slots__ = ("fetch", "weight")

    def __init__(
        self,
        view: Tensor,
        weight: OffloadedTensor,
        fetch: Callable[[OffloadedTensor], torch.UntypedStorage],
    ) -> None:
        self.weight, self.fetch, self.version = weight, fetch, _torch.version(weight)
        self.tensor = self.handle = None
        self.dtype, self.layout = view.dtype, (view.shape, view.stride(), view.storage_offset())

    def get(self) -> Tensor:
        self.check(self.weight)
        return self._in(self.fetch(self.weight))


class OffloadedProduct:
    """The storages of one stage's product, on their way out and back."""

    def __init__(self, link: OffloadLink, storages: Iterable[torch.UntypedStorage]) -> None:
        movable = (s for s in dict.fromkeys(storages) if s.device == link.device and s.nbytes())
        self._leaving = {storage: link.send(storage) for storage in movable}
        self._away: dict[OffloadHandle, None] = {}

    def release(self, slots: Iterable[Slot]) -> None:
        """Wait for the copies, and swap each tensor in these storages for its handle."""
        for handle in self._leaving.values():
            handle.release()
        for slot in slots:
            storage = storage_of(slot.tensor)
            if storage is not None and storage in self._leaving:
                slot.empty()
                slot.handle = self._leaving[storage]
                self._away[slot.handle] = None
        self._leaving.clear()

    def prefetch(self) -> None:
        """Start the copies back, first of what backward needs first."""
        for handle in reversed(self._away):
            handle.prefetch()
