"""Tells code that has only a weight, as an optimizer does, where its gradient and state go."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptsolve import _torch
from ckptsolve.offloading.blocks import HostBlock
from ckptsolve.offloading.link import OffloadLink
from ckptsolve.offloading.tensors import OffloadedTensor, can_offload, offloaded
from ckptsolve.staging import Stepping, WeightPlacement
from fxmeta.graph import storage_of


class Home(NamedTuple):
    """What becomes of a trained weight's gradient and state, in a model that offloads any.

    Attributes:
        link: Where they go.
        gradient: Whether the gradient is offloaded.
        state: Whether the optimizer's state is.
        stepping: How the optimizer's step is streamed.
    """

    link: OffloadLink
    gradient: bool
    state: bool
    stepping: Stepping


# By the weight's memory, which its aliases and a `DTensor`'s piece share.
_homes: weakref.WeakKeyDictionary[Any, Home] = weakref.WeakKeyDictionary()


def home_of(weight: Tensor) -> Home | None:
    """A weight's `Home`, if it has one."""
    memory = memory_of(weight) if _homes else None
    return None if memory is None else _homes.get(memory)


def placement_of(weights: Mapping[str, Tensor]) -> WeightPlacement:
    """What is offloaded of these weights."""
    homes = {name: home for name, weight in weights.items() if (home := home_of(weight))}
    return WeightPlacement(
        frozenset(n for n, x in weights.items() if isinstance(memory_of(x), HostBlock)),
        frozenset(name for name, home in homes.items() if home.gradient),
        frozenset(name for name, home in homes.items() if home.state),
    )


def set_home(weight: Tensor, home: Home) -> None:
    """Give a weight a `Home`, for as long as it keeps its memory."""
    if (memory := memory_of(weight)) is not None:
        _homes[memory] = home


def memory_of(weight: Tensor) -> Any:
    """What a tensor shares with its aliases: its storage, or its bytes beyond a link."""
    piece = _torch.local_tensor(weight)
    return piece.block if isinstance(piece, OffloadedTensor) else storage_of(piece)


def moved_out(link: OffloadLink, tensor: Tensor) -> Tensor:
    """A tensor's offloaded copy, or itself if it can't have one. A `DTensor` changes its piece."""
    piece = _torch.local_tensor(tensor)
    if piece.device != link.device or piece.grad_fn or not can_offload(piece):
        return tensor
    return _torch.with_local_tensor(tensor, offloaded(link, piece))


def settle_state(optimizer: torch.optim.Optimizer, weights: Iterable[Any] | None = None) -> None:
    """Offload the state that should be, and that has been made or loaded on the device."""
    for weight in optimizer.state if weights is None else weights:
        if isinstance(weight, Tensor) and (home := home_of(weight)) and home.state:
            for key, value in (state := optimizer.state.get(weight, {})).items():
                if isinstance(value, Tensor):
                    state[key] = moved_out(home.link, value)
