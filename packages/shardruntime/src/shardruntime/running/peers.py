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

from fxmeta.graph import start_checksums
from fxmeta.hardware import clock
from shardruntime.running.meshes import device_of
from shardruntime.running.side_group import SideGroup, side_group
from shardruntime.running.transport import open_transport

T = TypeVar("T")
HEARTBEAT_SECONDS = 0.5
# Where a collective waits its turn behind kernels.
QUEUED_DEVICES = ("cuda",)
# An all-to-all takes buffers for each pair of ranks, which a larger axis is unlikely to need.
MOST_CONNECTED = 16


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
        for axis, group in reversed(self.groups.items()):
            rows: list[Any] = [None] * group.size()
            if side := self._side_group(axis):
                rows = side.all_gather_objects(values)
            else:
                dist.all_gather_object(rows, values, group)
            values = [item for row in rows for item in row]
        return values

    def gather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """The same for a few integers, quickly enough for every step."""
        mine = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        for axis, group in reversed(self.groups.items()):
            if side := self._side_group(axis):
                rows = side.all_gather(mine.cpu())
            else:
                rows = mine.new_empty((group.size(), len(mine)), device=self.device)
                self.transport.all_gather(rows, mine.to(self.device), axis)()
            mine = rows.view(-1)
        return mine.view(-1, len(numbers)).tolist()

    def _side_group(self, axis: int) -> SideGroup | None:
        is_needed = self.device.type in QUEUED_DEVICES
        return side_group(self.groups[axis], self.device) if is_needed else None

    def open_communicators(self) -> None:
        """Use each axis in both of NCCL's ways, as it takes its memory only then."""
        for axis, group in self.groups.items() if self.device.type in QUEUED_DEVICES else ():
            rows = torch.zeros((group.size(), 1), device=self.device)
            self.transport.all_reduce(rows, axis)()
            if group.size() <= MOST_CONNECTED:
                self.transport.all_to_all(torch.empty_like(rows), rows, axis)()
        clock(self.device)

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
    return start_summaries(tensors)()


def start_summaries(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, str]]:
    """The same, of the values that they have now. Only the function that this gives waits."""
    dense = {name: x for name, x in tensors.items() if x.is_sparse or x.is_contiguous()}
    started = [start_checksums(dense)]
    for name in tensors.keys() - dense.keys():  # One copy at a time.
        started.append(start_checksums({name: tensors[name].contiguous()}))
    shapes = {name: list(x.shape) for name, x in tensors.items()}

    def finish() -> dict[str, str]:
        sums = {name: total for each in started for name, total in each().items()}
        return {name: f"{shape} with checksum {sums[name]:x}" for name, shape in shapes.items()}

    return finish


def portable(error: Exception) -> Exception:
    """The error, or as much of it as can be sent to another process."""
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
