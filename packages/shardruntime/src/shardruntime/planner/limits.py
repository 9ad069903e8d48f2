"""What a job's devices and hosts really have room for."""

from __future__ import annotations

import os
import platform
from contextlib import suppress

from torch import nn

from ckptsolve.offloading import PROBE_TRIPS, default_host_budget, open_link
from fxmeta import Device
from fxmeta.hardware import available_bytes, budget_within, largest_budget, release_cached
from shardruntime.running import Peers

ScratchDir = str | os.PathLike[str] | None


def device_budget(
    peers: Peers, model: nn.Module, device: Device, wanted: int | None, unopened: int
) -> int:
    """The budget that every rank has room for.

    Args:
        peers: The ranks.
        model: Its tensors on the device count as room.
        device: The device's description.
        wanted: The budget that was asked for, if any.
        unopened: The most communicators that may yet be made.
    """
    on = peers.device
    release_cached(on)
    peers.open_communicators()
    sharers = _on_this_node(peers) if on.type == "cpu" else 1
    free = available_bytes(on, model, wanted is not None) // sharers
    free -= unopened * device.communicator_bytes
    largest = min(peers.gather(largest_budget(on, max(0, free), wanted)))
    if wanted is None or wanted > largest:
        # Rounded down, so that a repeated run finds its cached plan.
        largest -= largest % 2 ** max(0, largest.bit_length() - 7)
    return budget_within(on, largest, wanted)


def shared_host_budget(peers: Peers, wanted: int | None, scratch_dir: ScratchDir) -> int:
    """The least that any rank asks for, or else has as its share of its node."""
    share = default_host_budget(peers.device, scratch_dir, _on_this_node(peers))
    return int(min(peers.gather(share if wanted is None else wanted)))


def shared_host_bandwidth(peers: Peers, scratch_dir: ScratchDir) -> float | None:
    """The offload link's rate while all ranks use theirs, as in a step; `None` if any has none."""
    met, rate = 0, 0.0

    def meet() -> None:
        nonlocal met
        met += 1
        peers.gather_numbers([0])

    # Such a failure is reported if a plan turns out to need the link.
    with suppress(OSError, MemoryError):
        rate = open_link(peers.device, scratch_dir).shared_bandwidth(meet)
    while met < PROBE_TRIPS:
        meet()
    return float(min(peers.gather(rate))) or None


def _on_this_node(peers: Peers) -> int:
    return peers.gather(platform.node()).count(platform.node())
