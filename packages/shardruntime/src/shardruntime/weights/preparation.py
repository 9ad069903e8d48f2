"""The preparation pass: turns a model's parameters into the `DTensor`s that a sharding stores."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NoReturn

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardruntime import _torch
from shardruntime.running import Peers, allow_eager_use, refuse_ddp, repair_dtensors
from shardruntime.weights.initialization import TensorPlaces, initialized_shards
from shardruntime.weights.safetensors_files import saved_tensors
from shardruntime.weights.safetensors_source import loaded_shards
from shardruntime.weights.saving import allow_whole_files
from shardruntime.weights.shards import LocalShards, Store
from shardsolve import Sharding

Init = Callable[[nn.Module], object] | str | os.PathLike[str] | None


def prepare(model: nn.Module, sharding: Sharding, mesh: DeviceMesh, *, init: Init = None) -> None:
    """Leave each rank with only its shards of a model's parameters. Call it on every rank.

    All ranks start from the weights and buffers of rank 0. Ties hold, and the whole
    parameters are freed; an optimizer that was built from them raises at its next step. If this
    function raises, the model is as it was.

    Args:
        model: The model, changed in place.
        sharding: Gives each parameter's stored layout.
        mesh: The devices, in the sharding's shape.
        init: Where weights come from, for a model on `meta`. Either a function that is applied to
            every submodule, as by `Module.apply`, or a safetensors file or folder that has
            every parameter and persistent buffer.
    """
    prepare_shards(model, sharding, mesh, init, lambda name, piece: piece)


def prepare_shards(
    model: nn.Module, sharding: Sharding, mesh: DeviceMesh, init: Init, store: Store
) -> None:
    """`prepare`, with each shard put in its resting place as soon as it is made."""
    peers = Peers(mesh)
    peers.together(lambda: check_preparable(model, init))
    if tuple(mesh.shape) != sharding.mesh:
        raise ValueError(f"the sharding is for the mesh {sharding.mesh}, not {tuple(mesh.shape)}")
    if odd := sharding.stored.keys() ^ dict(model.named_parameters()).keys():
        raise ValueError(f"only one of the model and the sharding has the parameter {min(odd)!r}")
    repair_dtensors()
    shards = LocalShards(model, sharding, peers, store)
    if init is None:
        made = _from_leader(model, shards)
    elif callable(init):
        made = iter(initialized_shards(model, init, shards).items())
    else:
        made = iter(loaded_shards(model, init, shards).items())
    slots = TensorPlaces(model)
    for tensor, local in made:
        if isinstance(tensor, nn.Parameter):
            slots.assign(tensor, _succeed(tensor, shards.distributed(tensor, local)))
        elif local.device != tensor.device or not local.is_set_to(tensor):
            slots.assign(tensor, local)
    allow_whole_files(model)
    allow_eager_use(model, peers)
    if mesh.size() > 1:
        refuse_ddp(model)


def check_preparable(model: nn.Module, init: Init) -> None:
    """Refuse, before any planning, a model that `prepare` would fail on."""
    if not (init is None or callable(init) or isinstance(init, str | os.PathLike)):
        raise TypeError(f"init must be a function or a path, not {type(init).__name__}")
    if isinstance(init, str | os.PathLike) and not os.path.exists(init):
        raise FileNotFoundError(f"init: there is no file or folder {os.fspath(init)!r}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, DTensor):
            raise ValueError(f"{name} is sharded already. Build the model anew to plan it again.")
        if tensor.is_meta and init is None:
            raise ValueError(
                f"{name} is on the meta device. Pass init=, with a function that initialises one "
                "module, or with the path of safetensors weights."
            )
    if isinstance(init, str | os.PathLike):
        with saved_tensors(model, init):  # Opening them looks for every tensor.
            pass


def _from_leader(model: nn.Module, shards: LocalShards) -> Iterator[tuple[Tensor, Tensor]]:
    """One tensor at a time, so that each whole one is freed before the next shard is made."""
    for tensor in (*model.parameters(), *model.buffers()):
        whole = tensor.detach().to(shards.peers.device).contiguous()
        yield tensor, shards.piece(tensor, shards.peers.overwrite(whole))


class _Replaced(nn.Parameter):
    """What is left of a parameter that an optimizer may still hold. It must not update nothing."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            "This parameter has been replaced by its shard. Build the optimizer after "
            "parallelize, from the parameters of the module that it returns."
        )


def _succeed(parameter: nn.Parameter, distributed: DTensor) -> nn.Parameter:
    new = nn.Parameter(distributed, parameter.requires_grad)
    vars(new).update({k: v for k, v in vars(parameter).items() if k not in vars(new)})
    _torch.copy_gradient_hooks(parameter, new)
    parameter.grad, parameter.data = None, parameter.new_empty(0)
    parameter.__class__ = _Replaced
    return new
