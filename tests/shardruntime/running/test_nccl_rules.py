"""What NCCL asks of a job, against stand-ins: one GPU a rank, and one communicator at a time."""

import contextlib
import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardruntime.running.meshes import _own_gpu
from shardruntime.running.transport import GroupTransport
from support.streams import Stream


@pytest.mark.parametrize(
    ("environment", "current", "weights", "bound", "expected"),
    [
        ({"LOCAL_RANK": "3", "RANK": "9"}, 0, None, None, 3),
        ({"LOCAL_RANK": "3"}, 0, "cuda:0", None, 3),
        ({"LOCAL_RANK": "3"}, 0, "cuda:2", None, 2),
        ({"LOCAL_RANK": "3"}, 1, None, None, 1),
        ({"LOCAL_RANK": "3"}, 1, "cuda:2", "cuda:0", 0),
        ({"RANK": "6"}, 0, None, None, 2),
        ({}, 0, "cuda:0", None, 0),
    ],
)
def test_a_ranks_gpu(monkeypatch, environment, current, weights, bound, expected):
    monkeypatch.setattr("os.environ", environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    world = bound and SimpleNamespace(bound_device_id=torch.device(bound))
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=world))
    assert _own_gpu(weights and torch.device(weights)) == expected


class Gpu:
    """Runs each group's collectives on a stream of its own, as `ProcessGroupNCCL` does."""

    Stream = Stream

    def __init__(self):
        self.compute = self.current = Stream()
        self.groups, self.overlaps = [Stream(), Stream(), Stream()], 0

    def current_stream(self):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.compute

    def all_reduce(self, tensor, op, group, async_op):
        group.wait_stream(self.current)
        assert group.is_after(self.compute), "its input may not be ready"
        self.overlaps += not all(map(group.is_after, self.groups))
        group.work()
        done = group.record_event()
        return SimpleNamespace(wait=lambda: self.current.wait_event(done))


@pytest.mark.parametrize("nccl_orders_them", [False, True])
def test_communicators_take_turns_without_holding_up_computation(monkeypatch, nccl_orders_them):
    gpu, rng, waits = Gpu(), random.Random(0), []
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", str(int(nccl_orders_them)))
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpu)
    monkeypatch.setattr(dist, "all_reduce", gpu.all_reduce)
    transport = GroupTransport(
        SimpleNamespace(ndim=3, device_type="cuda", get_group=gpu.groups.__getitem__)
    )
    for _ in range(300):
        gpu.compute.work()
        before = gpu.compute.record_event()
        waits.append(transport.all_reduce(None, rng.randrange(3)))
        assert gpu.compute.record_event() == before
        while waits and rng.random() < 0.45:
            waits.pop(rng.randrange(len(waits)))()
    assert bool(gpu.overlaps) == nccl_orders_them


def test_nccl_is_given_complex_gradients_as_real_ones(monkeypatch):
    def reduce_scatter(mine, rows, group, async_op):
        assert not (mine.is_complex() or rows.is_complex())
        mine.copy_(2 * rows[: len(mine)])
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr("shardruntime.running.transport._reduce_scatter", reduce_scatter)
    mesh = SimpleNamespace(ndim=1, device_type="cpu", get_group=lambda _: None)
    rows, mine = torch.randn(2, 3, dtype=torch.complex64), torch.empty(3, dtype=torch.complex64)
    GroupTransport(mesh).reduce_scatter(mine, rows, 0)()
    assert torch.equal(mine, 2 * rows[0])
