"""Makes a budget one that CUDA's caching allocator can really hand out.

A budget bounds the bytes of live tensors. The allocator holds more: free blocks that are of no use
for the next request, in segments that it can't give back. With expandable segments it gives back
any free page, which a device's `headroom` covers. So they are turned on for a budget that comes
close to the card's memory. Where that can't be done, more is left free.
"""

from __future__ import annotations

import sys
import warnings

import torch

from fxmeta import _torch
from fxmeta.hardware.units import format_bytes

# What fixed segments lose, beyond the headroom. `test_allocator.py` replays steps to check it.
FRAGMENTED_SHARE = 0.15
EXPANDABLE = "expandable_segments"


def largest_budget(device: torch.device, available: int, wanted: int | None) -> int:
    """The most that can be planned for in `available` bytes, if `wanted` or else all is asked."""
    fixed = int((1 - FRAGMENTED_SHARE) * available)
    if device.type != "cuda":
        return available
    return available if (wanted is None or wanted > fixed) and _expand_segments() else fixed


def budget_within(device: torch.device, largest: int, wanted: int | None) -> int:
    """The budget to plan for. A CPU may swap, but a GPU has only what is free."""
    if wanted is None:
        return largest
    if wanted <= largest or device.type != "cuda":
        return wanted
    warnings.warn(
        f"The budget of {format_bytes(wanted)} is more than the {format_bytes(largest)} that the "
        "GPU has room for now, so the plan keeps to that.",
        stacklevel=1,
    )
    return largest


def release_cached(device: torch.device) -> None:
    """Give back what measuring has reserved: NCCL and other processes can't take it from torch."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _expand_segments() -> bool:
    """Turn expandable segments on, unless the user has chosen. Says whether they are on."""
    if sys.platform != "linux" or torch.cuda.get_allocator_backend() != "native":
        return False
    settings = _torch.allocator_settings().replace(" ", "")
    if EXPANDABLE in settings:
        return f"{EXPANDABLE}:True" in settings
    _torch.set_allocator_settings(",".join(filter(None, (settings, f"{EXPANDABLE}:True"))))
    return True
