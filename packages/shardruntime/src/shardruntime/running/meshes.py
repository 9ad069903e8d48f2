"""From what the user gives as `mesh=` to a `DeviceMesh`, and to this rank's device."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardsolve.spmd import check_mesh

MeshLike = DeviceMesh | Sequence[int] | int | None

# Each mesh opens connections of its own, so keep one for each shape while the world lives.
_opened: weakref.WeakKeyDictionary[Any, dict[Any, DeviceMesh]] = weakref.WeakKeyDictionary()


def shape_of(mesh: MeshLike) -> tuple[int, ...] | None:
    """The shape of a mesh, if one is given."""
    if mesh is None:
        return None
    return check_mesh(tuple(mesh.shape) if isinstance(mesh, DeviceMesh) else mesh)


def join_world(on: torch.device | None = None) -> str:
    """Start the default process group unless there is one, and give its ranks' kind of device.

    Args:
        on: Where the model's weights are, if anywhere.
    """
    is_on_cuda = on is not None and on.type == "cuda"
    if dist.is_initialized():
        kind = "cuda" if is_on_cuda or "nccl" in dist.get_backend_config() else "cpu"
    else:
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cuda":
        # Before any collective: NCCL binds its communicators to the current device.
        torch.cuda.set_device(_own_gpu(on if is_on_cuda else None))
    if not dist.is_initialized():
        backend = "nccl" if kind == "cuda" else "gloo"
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return kind


def _own_gpu(weights_on: torch.device | None) -> int:
    """The GPU that the script chose for this rank, or else the one for its place on the node."""
    world: Any = dist.group.WORLD
    if world is not None and world.bound_device_id is not None:
        return int(world.bound_device_id.index)
    rank = dist.get_rank() if world is not None else os.environ.get("RANK", 0)
    usual = int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count()
    # GPU 0 is no sign of a choice: that is where every rank starts.
    return (weights_on and weights_on.index) or torch.cuda.current_device() or usual


def open_mesh(kind: str, shape: Sequence[int] | None = None) -> DeviceMesh:
    """A mesh over all ranks; by default of one axis."""
    world = dist.get_world_size()
    shape = tuple(shape or (world,))
    if math.prod(shape) != world:
        raise ValueError(
            f"the mesh {shape} has {math.prod(shape)} devices, and this job has {world} rank(s). "
            f"Start it with torchrun --nproc-per-node={math.prod(shape)}."
        )
    known = _opened.setdefault(dist.group.WORLD, {})
    if (kind, shape) not in known:
        known[kind, shape] = init_device_mesh(kind, shape)
    return known[kind, shape]


def device_of(mesh: DeviceMesh) -> torch.device:
    """This rank's device."""
    if mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    if mesh.device_type != "cpu":
        raise ValueError(f"a mesh of cpu or cuda devices is needed, not of {mesh.device_type}")
    return torch.device("cpu")
