"""Measures the devices and links that a job really has."""

from __future__ import annotations

import datetime
import math
import platform
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fxmeta import Device, describe_device
from fxmeta.costing import load_cached, store_cached
from fxmeta.hardware import clock, machine_name
from shardruntime.running import Peers
from shardsolve import Cluster, Link, describe_cluster
from shardsolve.spmd import COLLECTIVES

SMALL_BYTES = 1024
LARGE_BYTES = {"cpu": 2**22, "cuda": 2**26}
MATRIX_SIDE = {"cpu": 512, "cuda": 4096}
ROUNDS = 12
# Below this share of a stored latency, the machine was busy then. Idle, it varies by a quarter.
STALE_LATENCY_SHARE = 0.6


def calibrate(mesh: DeviceMesh) -> Cluster:
    """Measure each collective on each axis of a mesh, and the device's arithmetic and memory.

    Call it on every rank. All get the same description, which `Cluster.to_toml` can save for
    planning elsewhere.
    """
    peers, shape = Peers(mesh), tuple(mesh.shape)
    cluster = guess_cluster(peers)
    links = {(axis, name): link for axis in peers.groups for name, link in _links(peers, axis)}
    # Meshes of other shapes are costed from the links inside and between nodes.
    for axis in peers.groups:
        ranks, measured = shape[axis], links[axis, "all_gather"]
        link = Link(measured.latency / (ranks - 1), measured.bandwidth * (ranks - 1) / ranks)
        if math.prod(shape[axis:]) <= cluster.devices_per_node:
            cluster = replace(cluster, inside=link)
        elif math.prod(shape[axis + 1 :]) >= cluster.devices_per_node:
            cluster = replace(cluster, between=link)
    cluster = replace(cluster, name="measured", device=_device(cluster.device, peers.device))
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
    backend = dist.get_backend_config(mesh.get_group(0))
    about = machine_name(peers.device), backend, tuple(mesh.shape)
    key = repr((about, peers.gather(platform.node()), datetime.date.today()))
    data = peers.broadcast(load_cached("clusters", key) if peers.is_leader else None)
    if data is None or _is_stale(Cluster.from_dict(data), peers):
        data = calibrate(mesh).to_dict()
        if peers.is_leader:
            store_cached("clusters", key, data)
    return Cluster.from_dict(data)


def _is_stale(stored: Cluster, peers: Peers) -> bool:
    before = {axis: link.latency for axis, _, link in stored.measured}
    return any(_latency(peers, axis) < STALE_LATENCY_SHARE * before[axis] for axis in before)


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
    return statistics.median(_samples(run, on, lambda: None))


def _collective_seconds(peers: Peers, axis: int, collective: str, nbytes: int) -> float:
    """Timed as a step meets it: after work, which no two ranks end together. All get one figure."""
    ranks, on = peers.mesh.size(axis), peers.device
    matrix = torch.full((MATRIX_SIDE["cpu"],) * 2, 0.01, device=on)
    rows = torch.zeros((ranks, -(-nbytes // (4 * ranks))), device=on)
    buffers = {
        "all_gather": (rows, rows[peers.coordinate[axis]]),
        "reduce_scatter": (rows[0].clone(), rows),
        "all_reduce": (rows,),
        "all_to_all": (rows.clone(), rows),
    }[collective]
    start = getattr(peers.transport, collective)
    samples = _samples(lambda: start(*buffers, axis)(), on, lambda: matrix @ matrix)
    return statistics.mean(peers.gather(statistics.mean(sorted(samples)[:-1])))


def _latency(peers: Peers, axis: int) -> float:
    """Mostly waiting, and far too noisy to tell the collectives apart by."""
    times = [_collective_seconds(peers, axis, name, SMALL_BYTES) for name in COLLECTIVES]
    return min(0.1, statistics.mean(times))


def _links(peers: Peers, axis: int) -> Iterator[tuple[str, Link]]:
    latency, nbytes = _latency(peers, axis), LARGE_BYTES[peers.device.type]
    for name in COLLECTIVES:
        whole = _collective_seconds(peers, axis, name, nbytes)
        yield name, Link(latency, max(1e5, nbytes / max(whole - latency, whole / 2)))


def _device(device: Device, on: torch.device) -> Device:
    """The description, with the shares of its peak rates that kernels reach."""
    dtype = torch.float32 if on.type == "cpu" else torch.float16
    side = MATRIX_SIDE[on.type]
    matrix = torch.full((side, side), 0.01, dtype=dtype, device=on)
    source, target = (
        torch.zeros(4 * LARGE_BYTES[on.type], dtype=torch.uint8, device=on) for _ in "ab"
    )
    flops = 2 * side**3 / _seconds(lambda: matrix @ matrix, on)
    bandwidth = 2 * source.nbytes / _seconds(lambda: target.copy_(source), on)
    scale = flops / (device.flop_rate(dtype) * device.compute_efficiency)
    return replace(
        device,
        flop_rates=tuple((name, rate * scale) for name, rate in device.flop_rates),
        bandwidth=bandwidth / device.bandwidth_efficiency,
    )
