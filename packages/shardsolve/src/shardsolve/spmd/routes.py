"""The cheapest sequence of collectives and local steps from one layout to another."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

from fxmeta import Dim, TensorSpec
from fxmeta.graph import Message
from shardsolve.spmd.cluster import COLLECTIVES, Cluster
from shardsolve.spmd.frames import Frame
from shardsolve.spmd.layouts import (
    Layout,
    P,
    Placement,
    R,
    Split,
    canonical,
    gradient_layout,
    is_valid,
    value_layout,
)


@dataclass(frozen=True)
class Transform:
    """A change of placement on one axis.

    Attributes:
        kind: A collective, `"slice"`, `"pad"` (with zeros) or `"mask"` (zeros on all but one rank).
        axis: The mesh axis.
        before: The layout before.
        after: The layout after.
    """

    kind: str
    axis: int
    before: Layout
    after: Layout


@dataclass(frozen=True)
class Redistribution:
    """Transforms in order, with their cost on the rank that has the largest pieces.

    Attributes:
        transforms: The transforms.
        messages: The collectives among them.
        link_seconds: The time of those.
        copy_seconds: The time of local copies.
        result_bytes: The size of the result, or 0 if it is the input itself.
        peak_bytes: The most that is allocated on the way, the result included.
    """

    transforms: tuple[Transform, ...] = ()
    messages: tuple[Message, ...] = ()
    link_seconds: float = 0.0
    copy_seconds: float = 0.0
    result_bytes: int = 0
    peak_bytes: int = 0

    @property
    def seconds(self) -> float:
        """The whole time."""
        return self.link_seconds + self.copy_seconds

    @property
    def pads(self) -> bool:
        """Whether it puts a piece among zeros, which takes the others' sizes with no collective."""
        return any(transform.kind == "pad" for transform in self.transforms)


def conversion(
    spec: TensorSpec, source: Layout, target: Layout, frame: Frame, cluster: Cluster
) -> tuple[Redistribution, Redistribution]:
    """The routes of a tensor's value in forward and of its gradient in backward."""
    tensor = (spec.sizes, spec.dtype.itemsize, frame, cluster)
    forward = find_redistribution(value_layout(source), value_layout(target), *tensor)
    if not spec.requires_grad:
        return forward, Redistribution()
    return forward, find_redistribution(gradient_layout(target), gradient_layout(source), *tensor)


@lru_cache(maxsize=2**17)
def find_redistribution(
    source: Layout,
    target: Layout,
    sizes: tuple[Dim, ...],
    itemsize: int,
    frame: Frame,
    cluster: Cluster,
) -> Redistribution:
    """Dijkstra's search over the layouts that mix the two ends' placements with replication."""
    source, target = (canonical(layout, sizes, frame.mesh) for layout in (source, target))
    order = count()
    queue, settled = [(0.0, next(order), source, Redistribution())], set()
    while True:
        _, _, layout, so_far = heapq.heappop(queue)
        if layout == target:
            return so_far
        if layout in settled:
            continue
        settled.add(layout)
        for transform in _transforms(layout, target, sizes):
            if transform.after not in settled:
                longer = _extended(so_far, transform, sizes, itemsize, frame, cluster)
                heapq.heappush(queue, (longer.seconds, next(order), transform.after, longer))


def _transforms(layout: Layout, target: Layout, sizes: tuple[Dim, ...]) -> Iterator[Transform]:
    for axis, old in enumerate(layout):
        for new in dict.fromkeys((target[axis], R)):
            # A later axis cuts the pieces of an earlier one, so it must come off first.
            nested = any(isinstance(p, Split) and p in layout[axis + 1 :] for p in (old, new))
            after = (*layout[:axis], new, *layout[axis + 1 :])
            if new != old and not nested and (kind := _kind(old, new)) and is_valid(after, sizes):
                yield Transform(kind, axis, layout, after)


def _kind(old: Placement, new: Placement) -> str | None:
    if isinstance(old, Split):
        if isinstance(new, Split):
            return "all_to_all" if old.dim != new.dim else None
        return "all_gather" if new is R else "pad"
    if old is P:
        return "all_reduce" if new is R else "reduce_scatter"
    return "mask" if new is P else "slice"


@lru_cache(maxsize=2**16)
def local_numel(sizes: tuple[Dim, ...], layout: Layout, frame: Frame) -> int:
    """The elements in a rank's piece."""
    return math.prod(frame.shape(sizes, layout))


def _extended(
    so_far: Redistribution,
    transform: Transform,
    sizes: tuple[Dim, ...],
    itemsize: int,
    frame: Frame,
    cluster: Cluster,
) -> Redistribution:
    before, after = (
        itemsize * local_numel(sizes, x, frame) for x in (transform.before, transform.after)
    )
    held, copied, staging = so_far.result_bytes, after, 0
    messages, link_seconds = so_far.messages, so_far.link_seconds
    if transform.kind in COLLECTIVES:
        nbytes = max(before, after)
        messages += (Message(transform.kind, nbytes, transform.axis),)
        link_seconds += cluster.seconds(transform.kind, nbytes, frame.mesh, transform.axis)
        cuts = [
            p
            for p in (transform.before[transform.axis], transform.after[transform.axis])
            if isinstance(p, Split)
        ]
        # Pieces of any but the leading factor are packed into, or out of, rows.
        staging = sum(nbytes for cut in cuts if cut.dim > 0 or cut.outer != 1)
        copied = staging + (after if transform.kind == "all_reduce" else 0)
    copy_seconds = so_far.copy_seconds
    peak = max(so_far.peak_bytes, held + staging + after)
    if transform.kind == "slice" and so_far.transforms and so_far.transforms[-1].kind == "slice":
        # Slices in a row are views, copied once at the end.
        copy_seconds -= _copy_seconds(before, cluster)
        peak = after if len(so_far.messages) == 0 else so_far.peak_bytes
    copy_seconds += _copy_seconds(copied, cluster)
    return Redistribution(
        (*so_far.transforms, transform), messages, link_seconds, copy_seconds, after, peak
    )


def _copy_seconds(nbytes: int, cluster: Cluster) -> float:
    device = cluster.device
    return device.launch_seconds + 2 * nbytes / (device.bandwidth * device.bandwidth_efficiency)
