"""How much memory measuring may take: what a budget leaves beside all that is there already."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from fxmeta.graph import (
    TensorSpec,
    attributes_of,
    is_constant,
    is_offloaded,
    signature_of,
    tensor_specs,
)
from fxmeta.hardware import free_bytes


@dataclass(frozen=True, eq=False)
class Room:
    """The bytes that one planning call has for its measurements."""

    nbytes: float


_room: ContextVar[Room | None] = ContextVar("room", default=None)


@contextmanager
def measuring_within(nbytes: float) -> Iterator[None]:
    """Make each measurement in the block allocate at most this much.

    A budget that leaves nothing is broken already, and can only ask for the least one that works.
    That answer has to be exact, so measuring then takes what it needs.
    """
    token = _room.set(Room(nbytes if nbytes > 0 else math.inf))
    try:
        yield
    finally:
        _room.reset(token)


def current_room() -> Room | None:
    """The room of the planning call in progress, if there is one."""
    return _room.get()


def spare_bytes(on: torch.device) -> int:
    """What a measurement may allocate on a device now."""
    room = _room.get()
    return int(min(free_bytes(on), room.nbytes if room else math.inf))


def weight_bytes(model: nn.Module, on: torch.device) -> int:
    """What a model's parameters, their gradients and its buffers take on a device now."""
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    tensors = map(local_part, (*model.parameters(), *gradients, *model.buffers()))
    return sum(
        tensor.nbytes for tensor in tensors if tensor.device == on and not is_offloaded(tensor)
    )


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, or else the tensor."""
    if not hasattr(tensor, "to_local"):
        return tensor
    with torch.inference_mode(tensor.is_inference()):  # A `DTensor` can't be viewed across modes.
        return tensor.detach().to_local()  # type: ignore[attr-defined, no-any-return]


def given_bytes(graph: fx.GraphModule) -> int:
    """What a graph's inputs and constants take on its device."""
    specs = [s for node in graph.graph.find_nodes(op="placeholder") for s in tensor_specs(node)]
    specs += [TensorSpec.of(t) for name, t in attributes_of(graph).items() if is_constant(name)]
    on = signature_of(graph).device
    return sum(spec.nbytes for spec in specs if spec.device == on)
