"""How the ranks of a mesh agree on things, and fail together."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardruntime.running.meshes import device_of
from shardruntime.running.transport import open_transport

T = TypeVar("T")


class Peers:
    """Messages among all ranks of a mesh. They go axis by axis, so no other group is needed."""

    def __init__(self, mesh: DeviceMesh) -> None:
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"rank {dist.get_rank()} is not in the mesh")
        self.mesh, self.coordinate, self.device = mesh, tuple(coordinate), device_of(mesh)
        self.is_leader = not any(coordinate)
        self.transport = open_transport(mesh)
        self.groups = {a: mesh.get_group(a) for a in range(mesh.ndim) if mesh.size(a) > 1}

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in the mesh's order."""
        values = [value]
        for group in reversed(self.groups.values()):
            rows: list[Any] = [None] * group.size()
            dist.all_gather_object(rows, values, group)
            values = [item for row in rows for item in row]
        return values

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """The same for a few integers, quickly enough for every step."""
        mine = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        for axis, group in reversed(self.groups.items()):
            rows = mine.new_empty((group.size(), len(mine)))
            self.transport.all_gather(rows, mine, axis)()
            mine = rows.view(-1)
        return mine.view(-1, len(numbers)).tolist()

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        for group in self.groups.values():
            dist.broadcast_object_list(box, group=group, group_src=0)
        return box[0]

    def overwrite(self, tensor: Tensor) -> Tensor:
        """Fill a contiguous tensor on this rank's device with the leader's."""
        for group in self.groups.values() if tensor.numel() else ():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=group, group_src=0)
        return tensor

    def together(self, work: Callable[[], T]) -> T:
        """Do something on every rank. If it fails on any, it fails on all."""
        try:
            result = work()
        except Exception as error:
            self.gather(portable(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                failure.add_note(f"This happened on rank {rank} of the mesh.")
                raise failure
        return result

    def lead(self, work: Callable[[Callable[[], None]], T]) -> T:
        """Do something on the leader, and give all ranks its result or its error.

        The work gets a function to call now and then, which keeps the others from timing out.
        """
        message: tuple[str, Any] = ("working", None)
        if self.is_leader:
            try:
                result = work(lambda: self.broadcast(message) and None)  # type: ignore[arg-type]
            except Exception as error:
                self.broadcast(("error", portable(error)))
                raise
            return self.broadcast(("result", result))[1]
        while message[0] == "working":
            message = self.broadcast(message)
        if message[0] == "error":
            raise message[1]
        return message[1]  # type: ignore[no-any-return]

    def agree(self, facts: Mapping[str, Any], advice: str) -> None:
        """Raise on every rank, naming the first fact on which any differs from the leader."""
        if len({row[0] for row in self.gather_numbers([number_for(facts)])}) > 1:
            self.name_difference(facts, advice)

    def name_difference(self, facts: Mapping[str, Any], advice: str) -> None:
        """Raise the error for facts that are known to differ."""
        first, *others = self.gather(dict(facts))
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                ours, theirs = first.get(name, "absent"), other.get(name, "absent")
                if repr(ours) != repr(theirs):
                    raise ValueError(
                        f"Ranks disagree on {name}: it is {ours!s:.200} on rank 0 and "
                        f"{theirs!s:.200} on rank {rank}. {advice}"
                    )
        raise ValueError(f"Ranks disagree on the order of {', '.join(first):.200}. {advice}")


def number_for(value: Any) -> int:
    """A number that is the same in every process for values that print alike."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def checksum(tensor: Tensor) -> str:
    """A short text for a tensor's shape and values."""
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{list(tensor.shape)} with checksum {hashlib.sha256(data.data).hexdigest()[:12]}"


def portable(error: Exception) -> Exception:
    """The error, or as much of it as can be sent to another process."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
