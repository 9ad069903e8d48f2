"""Measures the devices and links that a job really has."""

from __future__ import annotations

import datetime
import math
import platform
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fxmeta import BudgetError, Device, describe_device
from fxmeta.costing import load_cached, spare_bytes, store_cached
from fxmeta.hardware import Stopwatch, clock, machine_name, product_share
from shardruntime.planner.limits import shared_host_bandwidth, shared_host_budget
from shardruntime.running import Peers
from shardsolve import Cluster, Link, describe_cluster
from shardsolve.spmd import COLLECTIVES

SMALL_BYTES = 1024
LARGE_BYTES = {"cpu": 2**22, "cuda": 2**26}
MATRIX_SIDE = {"cpu": 512, "cuda": 4096}
LEAST_ROOM = 16 * SMALL_BYTES
ROUNDS = 12
# Below this share of a stored latency, the machine was busy then. Idle, it varies by a quarter.
STALE_LATENCY_SHARE = 0.6
# A budget within this share of the least one is a retry. Descriptions move the least by less.
RETRY_SHARE = 0.05


def calibrate(mesh: DeviceMesh) -> Cluster:
    """Measure each collective on each axis of a mesh, and the device's arithmetic and memory.

    Call it on every rank. All get the same description, which `Cluster.to_toml` can save for
    planning elsewhere.
    """
    peers, shape = Peers(mesh), tuple(mesh.shape)
    cluster = guess_cluster(peers)
    room = _shared_room(peers)
    links = {(a, name): link for a in peers.groups for name, link in _links(peers, a, room)}
    # Meshes of other shapes are costed from the links inside and between nodes.
    for axis in peers.groups:
        ranks, measured = shape[axis], links[axis, "all_gather"]
        link = Link(measured.latency / (ranks - 1), measured.bandwidth * (ranks - 1) / ranks)
        if math.prod(shape[axis:]) <= cluster.devices_per_node:
            cluster = replace(cluster, inside=link)
        elif math.prod(shape[axis + 1 :]) >= cluster.devices_per_node:
            cluster = replace(cluster, between=link)
    device = _device(cluster.device, peers.device, room)
    if device.kind == "cuda":
        device = replace(
            device,
            host_bandwidth=shared_host_bandwidth(peers, None) or device.host_bandwidth,
            host_memory_bytes=shared_host_budget(peers, None, None),
        )
    cluster = replace(cluster, name="measured", device=device)
    return peers.broadcast(cluster.with_measured(shape, links))


def guess_cluster(peers: Peers) -> Cluster:
    """This job's devices, with the links that are usual for them."""
    hosts = peers.gather(platform.node())
    usual = describe_cluster("cpu" if peers.device.type == "cpu" else "a100")
    device, per_node = describe_device(peers.device), hosts.count(hosts[0])
    return peers.broadcast(
        replace(usual, name=device.name, device=device, devices_per_node=per_node)
    )


def calibrated(mesh: DeviceMesh) -> Cluster:
    """`calibrate`, remembered on disk for a day, or until the links turn out much quicker."""
    peers = Peers(mesh)
    key = repr((_job_today(peers), room := _shared_room(peers)))
    data = peers.broadcast(load_cached("clusters", key) if peers.is_leader else None)
    if data is None or _is_stale(Cluster.from_dict(data), peers, room):
        data = calibrate(mesh).to_dict()
        if peers.is_leader:
            store_cached("clusters", key, data)
    return Cluster.from_dict(data)


@contextmanager
def noting_refusal(peers: Peers, cluster: Cluster) -> Iterator[None]:
    """Keep a measured description that names a least budget, as another might not find its plan."""
    key = repr(_job_today(peers))
    try:
        yield
    except BudgetError as error:
        if peers.is_leader:
            store_cached("refusals", key, [error.minimum_bytes, cluster.to_dict()])
        raise


def retried_cluster(peers: Peers, budget: int) -> Cluster | None:
    """The description behind today's last refusal, if this is about the budget that it named."""
    key = repr(_job_today(peers))
    match peers.broadcast(load_cached("refusals", key) if peers.is_leader else None):
        case [int(least), data] if abs(budget - least) <= RETRY_SHARE * least:
            return Cluster.from_dict(data)
    return None


def _job_today(peers: Peers) -> object:
    backend, hosts = dist.get_backend_config(peers.mesh.get_group(0)), peers.gather(platform.node())
    return machine_name(peers.device), backend, peers.mesh.shape, hosts, datetime.date.today()


def _shared_room(peers: Peers) -> int:
    """The bytes that every rank can spare, as a power of two, and no more than is of use."""
    spare = min(peers.gather(spare_bytes(peers.device)))
    useful = min(max(spare, LEAST_ROOM), 8 * LARGE_BYTES[peers.device.type])
    return 1 << (useful.bit_length() - 1)


def _is_stale(stored: Cluster, peers: Peers, room: int) -> bool:
    before = {axis: link.latency for axis, _, link in stored.measured}
    return any(_latency(peers, axis, room) < STALE_LATENCY_SHARE * before[axis] for axis in before)


def _samples(
    run: Callable[[], object], on: torch.device, between: Callable[[], object]
) -> list[float]:
    samples = []
    for _ in range(1 + ROUNDS):
        between()
        start = clock(on)
        run()
        samples.append(clock(on) - start)
    return samples[1:]


def _seconds(run: Callable[[], object], on: torch.device) -> float:
    watch = Stopwatch(on)
    for _ in range(1 + ROUNDS):
        with watch.lap():
            run()
    return statistics.median(watch.laps[1:])


def _collective_seconds(peers: Peers, axis: int, collective: str, nbytes: int, room: int) -> float:
    """Timed as a step meets it: after work, which no two ranks end together. All get one figure."""
    ranks, on = peers.mesh.size(axis), peers.device
    side = min(MATRIX_SIDE["cpu"], math.isqrt(room // 32))
    matrix = torch.full((side, side), 0.01, device=on)
    rows = torch.zeros((ranks, -(-nbytes // (4 * ranks))), device=on)
    other = torch.zeros_like(rows)
    buffers = {
        "all_gather": (rows, rows[peers.coordinate[axis]]),
        "reduce_scatter": (other[0], rows),
        "all_reduce": (rows,),
        "all_to_all": (other, rows),
    }[collective]
    start = getattr(peers.transport, collective)
    samples = _samples(lambda: start(*buffers, axis)(), on, lambda: matrix @ matrix)
    return statistics.mean(peers.gather(statistics.mean(sorted(samples)[:-1])))


def _latency(peers: Peers, axis: int, room: int) -> float:
    """Mostly waiting, and far too noisy to tell the collectives apart by."""
    times = [_collective_seconds(peers, axis, name, SMALL_BYTES, room) for name in COLLECTIVES]
    return min(0.1, statistics.mean(times))


def _links(peers: Peers, axis: int, room: int) -> Iterator[tuple[str, Link]]:
    latency, nbytes = _latency(peers, axis, room), min(LARGE_BYTES[peers.device.type], room // 4)
    for name in COLLECTIVES:
        whole = _collective_seconds(peers, axis, name, nbytes, room)
        yield name, Link(latency, max(1e5, nbytes / max(whole - latency, whole / 2)))


def _device(device: Device, on: torch.device, room: int) -> Device:
    """The description, with the rates that kernels reach. Small ones would say nothing of those."""
    dtype = torch.float32 if on.type == "cpu" else torch.float16
    side, nbytes = MATRIX_SIDE[on.type], 4 * LARGE_BYTES[on.type]
    if 4 * side**2 * dtype.itemsize <= room:
        flops = 2 * side**3 / _product_seconds(side, dtype, on)
        share = device.compute_efficiency * product_share(device, dtype, side, side, side)
        scale = flops / (device.flop_rate(dtype) * share)
        rates = tuple((name, rate * scale) for name, rate in device.flop_rates)
        device = replace(device, flop_rates=rates)
    if 2 * nbytes <= room:
        source, target = (torch.zeros(nbytes, dtype=torch.uint8, device=on) for _ in "ab")
        bandwidth = 2 * nbytes / _seconds(lambda: target.copy_(source), on)
        device = replace(device, bandwidth=bandwidth / device.bandwidth_efficiency)
    return device


def _product_seconds(side: int, dtype: torch.dtype, on: torch.device) -> float:
    # Varied values: on constant ones a GPU draws less power, and runs faster than it will.
    matrix = torch.empty((side, side), dtype=dtype, device=on)
    matrix.normal_(generator=torch.Generator(on))
    return _seconds(lambda: matrix @ matrix, on)
