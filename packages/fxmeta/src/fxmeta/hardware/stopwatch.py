"""Times work as a device runs it in a step, where the host is ahead."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fxmeta import _torch
from fxmeta.hardware.machine import clock

# No GPU's clock is much quicker.
CYCLES_A_SECOND = 2.5e9
LONGEST_LEAD = 0.002


class Stopwatch:
    """Times repeats of the same work.

    Between two waits for a GPU, a small kernel's time is nearly all the host's. So the GPU is kept
    busy while the host launches the work, and events on it mark the start and the end.

    Attributes:
        laps: The device's seconds for each repeat.
        waits: How long each repeat took the caller.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.laps: list[float] = []
        self.waits: list[float] = []
        self._lead = 0.0

    @contextmanager
    def lap(self) -> Iterator[None]:
        """Time the block."""
        begun = clock(self.device)
        if self.device.type != "cuda":
            yield
            self.laps.append(time.perf_counter() - begun)
            self.waits.append(self.laps[-1])
            return
        with torch.cuda.device(self.device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            _torch.keep_gpu_busy(int(CYCLES_A_SECOND * self._lead))
            start.record()
            yield
            end.record()
        self._lead = min(LONGEST_LEAD, 1.5 * (time.perf_counter() - begun))
        self.waits.append(clock(self.device) - begun)
        self.laps.append(start.elapsed_time(end) / 1000)
