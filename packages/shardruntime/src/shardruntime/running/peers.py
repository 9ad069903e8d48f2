"""How the ranks of a mesh agree on things, and fail together."""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fxmeta.graph import checksums
from shardruntime.running.meshes import device_of
from shardruntime.running.transport import open_transport

T = TypeVar("T")
HEARTBEAT_SECONDS = 0.5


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
        with self.failing_together():
            return work()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """The same for a block, which all ranks also leave together."""
        try:
            yield
        except Exception as error:
            self.share_failure(error)
            raise
        self.share_failure(None)

    def share_failure(self, error: Exception | None) -> None:
        """On ranks that have no error of their own, raise the first other rank's."""
        failures = self.gather(error and portable(error))
        for rank, failure in enumerate(failures if error is None else ()):
            if failure is not None:
                failure.add_note(f"This happened on rank {rank} of the mesh.")
                raise failure

    def lead(self, work: Callable[[], T]) -> T:
        """Do something on the leader, and give all ranks its result or its error.

        However long it takes, the others don't time out. The work must use no collective.
        """
        # Made beforehand: an allocation beside the work would disturb what that measures.
        is_working = torch.ones(1, dtype=torch.uint8, device=self.device)
        if not self.is_leader:
            while self.overwrite(is_working).item():
                pass
            result, failure = self.broadcast((None, None))
            if failure is not None:
                raise failure
            return cast(T, result)
        try:
            with self._heartbeat(is_working):
                made = work()
        except Exception as error:
            self.broadcast((None, portable(error)))
            raise
        return self.broadcast((made, None))[0]

    @contextmanager
    def _heartbeat(self, is_working: Tensor) -> Iterator[None]:
        """Send the flag from a thread now and then, and at the end send it cleared."""
        done = threading.Event()

        def beat() -> None:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            # A rank that has died makes the last send fail too, which reports it.
            with suppress(RuntimeError):
                while not done.wait(HEARTBEAT_SECONDS):
                    self.overwrite(is_working)

        thread = threading.Thread(target=beat, name="shardruntime-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self.overwrite(is_working.zero_())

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


def summaries(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """A short text for each tensor's shape and values, whatever its strides."""
    sums = checksums({name: x for name, x in tensors.items() if x.is_sparse or x.is_contiguous()})
    for name in tensors.keys() - sums.keys():  # One copy at a time.
        sums |= checksums({name: tensors[name].contiguous()})
    return {name: f"{list(x.shape)} with checksum {sums[name]:x}" for name, x in tensors.items()}


def portable(error: Exception) -> Exception:
    """The error, or as much of it as can be sent to another process."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
