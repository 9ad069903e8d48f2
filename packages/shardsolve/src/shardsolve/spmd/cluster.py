"""Descriptions of clusters, and what a collective costs on one.

Links follow the alpha-beta model: a message takes a latency plus its size over a bandwidth. NCCL
reaches that bandwidth only slowly as messages grow, which a link's `ramp_bytes` describes.
Ranks fill nodes in order, and a mesh's last axis is its innermost, as in `DeviceMesh`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist
from typing import Any

from fxmeta import Device, describe_device
from fxmeta.hardware import (
    Table,
    parse_bandwidth,
    parse_bytes,
    parse_count,
    parse_seconds,
    parse_share,
    parse_text,
    read_description,
    suggest,
    to_toml,
)

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all")


@dataclass(frozen=True)
class Link:
    """The cost of sending bytes.

    Attributes:
        latency: Seconds that any message takes.
        bandwidth: Bytes a second, for one device in one direction.
        start: Seconds that a collective takes once, however many hops it has.
        ramp_bytes: The size that is sent at half the bandwidth. One 100 times larger gets 91%.
        reduce_gain: How much quicker an all-reduce of a whole node is than two rings, where a
            switch does the sums.
    """

    latency: float
    bandwidth: float
    start: float = 0.0
    ramp_bytes: int = 0
    reduce_gain: float = 1.0

    def __post_init__(self) -> None:
        # A unit left off ("latency = 5") would otherwise pass for a very slow link.
        if not 0 <= self.latency < 0.5:
            raise ValueError(f'latency of {self.latency:g} s is not plausible; try "5 us"')
        if not 0 <= self.start < 0.5:
            raise ValueError(f'start of {self.start:g} s is not plausible; try "5 us"')
        if 0 < self.ramp_bytes < 2**10:
            raise ValueError(f'ramp of {self.ramp_bytes} is too small; give a unit, as in "4 MiB"')
        if not 1e5 <= self.bandwidth < math.inf:
            raise ValueError(f'bandwidth of {self.bandwidth:g} B/s is not plausible; try "50 GB/s"')

    def seconds(self, nbytes: float) -> float:
        """Time of one message."""
        return self.start + self.latency + self._sending(nbytes)

    def _sending(self, nbytes: float) -> float:
        return (nbytes + math.sqrt(nbytes * self.ramp_bytes)) / self.bandwidth


@dataclass(frozen=True)
class Cluster:
    """Identical devices in identical nodes. `describe_cluster` makes one.

    Attributes:
        name: What to call it.
        device: Each device.
        devices_per_node: How many devices share the `inside` links.
        inside: A device's link to the others of its node.
        between: A device's link to other nodes.
        overlap: The share of the time spent gathering weights and reducing gradients that hides
            behind compute.
        measured_mesh: The mesh shape on which `measured` was taken.
        measured: Triples of an axis, a collective, and a link whose `seconds(nbytes)` is the time
            of that whole collective.
        spread: The relative standard deviation of the devices' speeds.
    """

    name: str
    device: Device
    devices_per_node: int
    inside: Link
    between: Link
    overlap: float = 0.9
    measured_mesh: tuple[int, ...] = ()
    measured: tuple[tuple[int, str, Link], ...] = ()
    spread: float = 0.0

    def __post_init__(self) -> None:
        entries = [(axis, collective) for axis, collective, _ in self.measured]
        for axis, collective in entries:
            _check_collective(collective)
            if not 0 <= axis < len(self.measured_mesh):
                raise ValueError(f"the measured mesh {self.measured_mesh} has no axis {axis}")
            if entries.count((axis, collective)) > 1:
                raise ValueError(f"{collective} on axis {axis} is measured twice")

    def slowest_device(self, mesh: tuple[int, ...]) -> Device:
        """The device, with the arithmetic that is expected of the slowest one in a mesh."""
        return _slowest(self.device, self.spread, math.prod(mesh))

    def with_measured(
        self, mesh: tuple[int, ...], links: Mapping[tuple[int, str], Link]
    ) -> Cluster:
        """This cluster with a measured link for each `(axis, collective)` of `mesh`."""
        measured = tuple((*key, links[key]) for key in sorted(links))
        return replace(self, measured_mesh=tuple(mesh), measured=measured)

    def seconds(self, collective: str, nbytes: float, mesh: tuple[int, ...], axis: int) -> float:
        """Time of one collective along an axis of a mesh.

        Args:
            collective: `"all_gather"`, `"reduce_scatter"`, `"all_reduce"` or `"all_to_all"`.
            nbytes: The larger of one rank's input and output.
            mesh: The mesh's shape.
            axis: The axis whose ranks take part.
        """
        _check_collective(collective)
        ranks, stride, world = place = _place(mesh, axis)
        if ranks == 1:
            return 0.0
        for measured_axis, name, link in self.measured:
            if name == collective and _place(self.measured_mesh, measured_axis) == place:
                return link.seconds(nbytes)

        # The slowest group sets the pace, so an axis is inside only if all its groups are.
        per_node = self.devices_per_node
        if world <= per_node or per_node % (ranks * stride) == 0:
            together = ranks
        else:
            together = max(1, math.gcd(ranks * stride, per_node) // stride)
        nodes = math.ceil(ranks / together)
        piece = nbytes / ranks
        if collective == "all_to_all":
            # Every rank sends its own pieces directly, over both kinds of link at once.
            near = self.inside.seconds((together - 1) * piece) if together > 1 else 0.0
            far = self.between.seconds((ranks - together) * piece) if nodes > 1 else 0.0
            return max(near, far)

        # Rings: the ranks that share a node each lead one ring out of it, over their own link.
        sent = (ranks - 1) * piece
        near = self.inside._sending(sent) if together > 1 else 0.0
        far = self.between._sending(sent / together) if nodes > 1 else 0.0
        if collective == "all_reduce" and together == per_node:
            near /= self.inside.reduce_gain
        start = self.between.start if nodes > 1 else self.inside.start
        latency = (ranks - nodes) * self.inside.latency + (nodes - 1) * self.between.latency
        laps = 2 if collective == "all_reduce" else 1
        return start + laps * (latency + max(near, far))

    def send_seconds(self, nbytes: float, mesh: tuple[int, ...], axis: int) -> float:
        """Time of a message to a neighbour on an axis, over the slowest link between two."""
        ranks, stride, world = place = _place(mesh, axis)
        for measured_axis, name, link in self.measured:
            if name == "all_to_all" and _place(self.measured_mesh, measured_axis) == place:
                return link.seconds(nbytes * ranks / (ranks - 1))
        per_node = self.devices_per_node
        is_inside = world <= per_node or per_node % (ranks * stride) == 0
        return (self.inside if is_inside else self.between).seconds(nbytes)

    def least_seconds(
        self, collective: str, nbytes: float, mesh: tuple[int, ...], axis: int
    ) -> float:
        """What these bytes take at the full bandwidth, which no merging with others gets under."""
        huge = 2.0**80
        return nbytes / huge * self.seconds(collective, huge, mesh, axis)

    def to_dict(self) -> dict[str, Any]:
        """Plain data with the keys of a description file."""
        data: dict[str, Any] = {
            "name": self.name,
            "devices_per_node": self.devices_per_node,
            "overlap": self.overlap,
            "device": self.device.to_dict(),
            "inside": _link_dict(self.inside),
            "between": _link_dict(self.between),
        }
        if self.spread:
            data["spread"] = self.spread
        if self.measured:
            data["measured_mesh"] = list(self.measured_mesh)
            data["measured"] = [
                {"axis": axis, "collective": collective, **_link_dict(link)}
                for axis, collective, link in self.measured
            ]
        return data

    def to_toml(self) -> str:
        """The text of a description file."""
        return to_toml(self.to_dict())

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], name: str = "cluster") -> Cluster:
        """Read the keys of a description file; `name` serves if they give none."""
        table = Table(data, _KEYS)
        base = table.get("base", _built_in) if "base" in data else None
        device = table.get("device", _parse_device, base.device if base else None)
        inside, between = (base.inside, base.between) if base else (None, None)
        return cls(
            table.get("name", parse_text, name),
            device,
            table.get("devices_per_node", parse_count, base.devices_per_node if base else None),
            table.get("inside", lambda values: _parse_link(values, inside), inside),
            table.get("between", lambda values: _parse_link(values, between), between),
            table.get("overlap", parse_share, _usual_overlap(device)),
            table.get("measured_mesh", _parse_mesh, None if "measured" in data else ()),
            table.get("measured", _parse_measured, ()),
            table.get("spread", parse_share, base.spread if base else 0.0),
        )


_KEYS = (
    "name",
    "base",
    "device",
    "devices_per_node",
    "inside",
    "between",
    "overlap",
    "spread",
    "measured_mesh",
    "measured",
)
_LINK_KEYS = ("latency", "bandwidth")
_MIB = 2**20

# Bandwidths are about what collectives reach, not the line rates: NVLink with one InfiniBand port
# for each GPU; PCIe with one 100 Gb/s port for the node; gloo over loopback and 10 Gb/s Ethernet.
_A100_LINKS = Link(1e-6, 225e9, 8e-6, 6 * _MIB, 1.1), Link(10e-6, 23e9, 8e-6, _MIB // 2)
_H100_LINKS = Link(0.85e-6, 360e9, 4.4e-6, 4 * _MIB, 1.3), Link(10e-6, 48e9, 4.4e-6, _MIB // 2)
_LINKS = {
    "a100": _A100_LINKS,
    "a100-40gb": _A100_LINKS,
    "h100": _H100_LINKS,
    "h200": _H100_LINKS,
    "b200": (Link(0.85e-6, 680e9, 4.4e-6, 12 * _MIB, 1.2), _H100_LINKS[1]),
    "l40s": (Link(5e-6, 12e9), Link(20e-6, 1.4e9)),
    "rtx4090": (Link(5e-6, 12e9), Link(20e-6, 1.4e9)),
    "cpu": (Link(150e-6, 1e9), Link(300e-6, 0.14e9)),
}
CLUSTER_NAMES = tuple(_LINKS)
# GPUs of one kind reach different clocks at the same power limit.
_GPU_SPREAD = 0.03


def describe_cluster(cluster: Cluster | str | os.PathLike[str]) -> Cluster:
    """Find a cluster's description.

    Args:
        cluster: A built-in device's name, such as `"h100"`, for nodes of 8; or a TOML file's path.

    Raises:
        ValueError: If the name is unknown or the file is wrong; the message gives the cause.
    """
    if isinstance(cluster, Cluster):
        return cluster
    if isinstance(cluster, str) and cluster.strip().lower() in CLUSTER_NAMES:
        return _built_in(cluster)
    return read_description(cluster, "cluster", CLUSTER_NAMES, Cluster.from_dict)


def _built_in(name: object) -> Cluster:
    key = parse_text(name).lower()
    if key not in CLUSTER_NAMES:
        raise ValueError(f"no cluster is named {name!r}; {suggest(key, CLUSTER_NAMES)}")
    device = describe_device(key)
    spread = _GPU_SPREAD if device.kind == "cuda" else 0.0
    return Cluster(key, device, 8, *_LINKS[key], overlap=_usual_overlap(device), spread=spread)


@lru_cache(maxsize=256)
def _slowest(device: Device, spread: float, count: int) -> Device:
    if not spread or count == 1:
        return device
    # Blom's estimate of the largest of so many normal draws.
    slowdown = 1 + spread * NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
    return replace(
        device,
        compute_efficiency=device.compute_efficiency / slowdown,
        attention_efficiency=device.attention_efficiency / slowdown,
    )


def _usual_overlap(device: Device) -> float:
    # NCCL's kernels take about a fifth of the multiprocessors, and gloo's threads whole cores.
    return 0.8 if device.kind == "cuda" else 0.0


def _place(mesh: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """An axis's size, the distance between its ranks, and the mesh's size."""
    if not 0 <= axis < len(mesh):
        raise ValueError(f"the mesh {mesh} has no axis {axis}")
    return mesh[axis], math.prod(mesh[axis + 1 :]), math.prod(mesh)


def _check_collective(name: str) -> None:
    if name not in COLLECTIVES:
        raise ValueError(f"unknown collective {name!r}; {suggest(name, COLLECTIVES)}")


def _link_dict(link: Link) -> dict[str, float]:
    finer = {key: getattr(link, name) for key, (name, _) in _FINER_KEYS.items()}
    plain = Link(link.latency, link.bandwidth)
    return {"latency": link.latency, "bandwidth": link.bandwidth} | ({} if link == plain else finer)


def _parse_device(value: Any) -> Device:
    return Device.from_dict({"base": value} if isinstance(value, str) else value)


def _parse_gain(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.1 <= value <= 2:
        raise ValueError(f"expected a number from 0.1 to 2, not {value!r}")
    return float(value)


_FINER_KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "start": ("start", parse_seconds),
    "ramp": ("ramp_bytes", parse_bytes),
    "reduce_gain": ("reduce_gain", _parse_gain),
}


def _parse_link(values: object, base: Link | None) -> Link:
    table = Table(values, (*_LINK_KEYS, *_FINER_KEYS))
    latency = table.get("latency", parse_seconds, base.latency if base else None)
    bandwidth = table.get("bandwidth", parse_bandwidth, base.bandwidth if base else None)
    # Another bandwidth is another kind of link, of which the base's finer points say nothing.
    link = base if base and "bandwidth" not in table.values else Link(latency, bandwidth)
    finer = {n: table.get(k, parse) for k, (n, parse) in _FINER_KEYS.items() if k in table.values}
    return replace(link, latency=latency, **finer)


def _parse_mesh(value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"expected a shape such as [4, 8], not {value!r}")
    return tuple(parse_count(size) for size in value)


def _parse_axis(value: object) -> int:
    if type(value) is not int:
        raise ValueError(f"expected the number of an axis, from 0, not {value!r}")
    return value


def _parse_measured(entries: object) -> tuple[tuple[int, str, Link], ...]:
    if not isinstance(entries, list):
        raise ValueError("head each entry with [[measured]], in double brackets")
    tables = [Table(entry, ("axis", "collective", *_LINK_KEYS)) for entry in entries]
    return tuple(
        (
            table.get("axis", _parse_axis),
            table.get("collective", parse_text),
            Link(table.get("latency", parse_seconds), table.get("bandwidth", parse_bandwidth)),
        )
        for table in tables
    )
