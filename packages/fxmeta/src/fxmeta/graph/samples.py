"""Made-up tensors to run one op on, leaving the model and the random state as they were."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fxmeta.graph.specs import TensorSpec


def preserved_random_state(device: torch.device) -> AbstractContextManager[Any]:
    """Restores the generators of the CPU and of `device` on exit."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])  # type: ignore[no-any-return]


def default_generators(device: torch.device) -> list[torch.Generator]:
    """Those of the CPU and of `device`."""
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def sample(
    spec: TensorSpec, device: torch.device, like: Tensor | None = None, fill: bool = True
) -> Tensor:
    """A tensor that any op accepts: reals in (0, 1), indices 0, masks true; or a copy of `like`."""
    tensor = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
    if like is not None and not like.is_meta and type(like) in (Tensor, torch.nn.Parameter):
        tensor.copy_(like.detach())
    elif fill:
        flat = tensor.as_strided([tensor.untyped_storage().nbytes() // spec.dtype.itemsize], [1])
        if spec.dtype.is_floating_point and spec.dtype.itemsize > 1:
            flat.uniform_(0.1, 0.9)
        else:
            flat.fill_(spec.dtype == torch.bool)
    if not spec.requires_grad:
        return tensor
    # Not a leaf, so that it may be written to in place.
    return _Computed.apply(torch.empty(0, requires_grad=True), [tensor])  # type: ignore[no-any-return]


def cycled(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor cut or repeated to these leading sizes."""
    for dim, size in enumerate(shape):
        if tensor.shape[dim] != size:
            places = torch.arange(size, device=tensor.device) % tensor.shape[dim]
            tensor = tensor.index_select(dim, places)
    return tensor


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor]) -> Tensor:
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None
