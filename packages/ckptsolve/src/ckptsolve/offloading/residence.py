"""Keeps a model's weights, gradients and optimizer state where the plans put them."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ckptsolve import _torch
from ckptsolve.offloading.homes import Home, home_of, moved_out, set_home
from ckptsolve.offloading.link import OffloadLink
from ckptsolve.offloading.opening import open_link
from ckptsolve.offloading.patches import patch_optimizers, settle_optimizers
from ckptsolve.offloading.tensors import (
    OffloadedTensor,
    can_offload,
    left_storages,
)
from ckptsolve.staging import Stepping, Streaming, WeightPlacement
from fxmeta.graph import storage_of


def fixed_values(model: nn.Module) -> frozenset[str]:
    """The parameters that have to stay: odd ones, and those that share the model's other memory."""
    owners = Counter(map(storage_of, {id(x): x for x in _tensors_of(model)}.values()))

    def is_fixed(piece: Tensor) -> bool:
        if isinstance(piece, OffloadedTensor) or piece.is_meta or not piece.numel():
            return False
        return not can_offload(piece) or owners[storage_of(piece)] > 1

    return frozenset(n for n, p in model.named_parameters() if is_fixed(_torch.local_tensor(p)))


def _tensors_of(model: nn.Module) -> Iterator[Tensor]:
    yield from (*model.parameters(), *model.buffers())
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Tensor))


class Residence:
    """Where one model's tensors rest. A later plan may offload more, and never less.

    Attributes:
        placement: What any plan so far has offloaded.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.placement = model, WeightPlacement()
        self._link: OffloadLink | None = None
        self._stepping: Stepping | None = None
        self._others_bytes, self._has_grown = 0, False

    def reserve(
        self,
        streaming: Streaming | None,
        device: torch.device,
        scratch_dir: str | os.PathLike[str] | None,
    ) -> None:
        """Make room for a plan's placement beyond the link, or raise."""
        patch_optimizers()
        if streaming is not None:
            link = open_link(device, scratch_dir)
            if not self.placement:
                self._others_bytes = link.extents.used_bytes
            link.reserve(self._others_bytes + streaming.host_bytes)
            self._link = link

    def extend(self, streaming: Streaming | None) -> None:
        """Take up a placement that has room. Nothing moves yet."""
        if streaming is None:
            return
        self.placement, self._has_grown = self.placement | streaming.placement, True
        # An optimizer's step follows calls of any plan, so it keeps to the tightest.
        if known := [x for x in (self._stepping, streaming.stepping) if x]:
            self._stepping = Stepping(
                min(x.part_bytes for x in known), all(x.overlaps for x in known)
            )

    def stored(self, name: str, piece: Tensor) -> Tensor:
        """A new value for a parameter, in its place."""
        is_away = name in self.placement.values
        return moved_out(self._link, piece) if is_away and self._link else piece

    def settle(self) -> None:
        """Move what is out of its place, as all is at first, and later whatever was replaced."""
        if self._link is None:
            return
        _warn_of_left_storages()
        link, placement = self._link, self.placement
        for name, weight in self.model.named_parameters():
            if name in placement.values and can_offload(piece := _torch.local_tensor(weight)):
                left_storages.add(piece.untyped_storage())
                if (away := moved_out(link, weight)) is not weight:
                    _torch.become(weight, away)
            if self._stepping:
                is_away = name in placement.gradients, name in placement.states
                set_home(weight, Home(link, *is_away, self._stepping))
            if name in placement.gradients and weight.requires_grad:
                _torch.hook_once_accumulated(weight, _on_gradient)
                # Gradients that an earlier plan has left may share a bucket's buffer.
                if (left := _settle_gradient(weight)) is not None and not self._has_grown:
                    left_storages.add(left)
        if self._has_grown:
            settle_optimizers()
        self._has_grown = False


def _settle_gradient(weight: Tensor) -> torch.UntypedStorage | None:
    """Offload a plain gradient, as the user or a hook makes, and give the memory that it left."""
    home, gradient = home_of(weight), weight.grad
    if not (home and home.gradient) or gradient is None or gradient.requires_grad:
        return None
    if _torch.is_view(gradient):  # Its buffer is the user's, and has to see it.
        return None
    memory = storage_of(_torch.local_tensor(gradient))
    if (away := moved_out(home.link, gradient)) is not gradient:
        _torch.become(gradient, away)
        weight.grad = gradient
    return None if memory is storage_of(_torch.local_tensor(gradient)) else memory


def _on_gradient(weight: Tensor) -> None:
    _settle_gradient(weight)


def _warn_of_left_storages() -> None:
    if left_storages:
        left_storages.clear()
        warnings.warn(
            "A weight or a gradient has been offloaded, and a tensor that shared its memory still "
            "exists, as in an earlier state_dict(). That tensor keeps the memory on the device, "
            "and no longer changes with it. Delete it, or take it again.",
            stacklevel=1,
        )
