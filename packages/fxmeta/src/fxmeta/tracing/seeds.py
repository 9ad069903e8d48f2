"""Notices a forward that seeds torch's generator, or saves and restores it.

A trace draws nothing, so each draw gives the generator a new seed instead, which must last until
the next.
"""

from __future__ import annotations

import torch

FIRST_SEED = 0x5EED_0F_7ACE


class SeedWatch:
    """The generators of the CPU and of one device. The caller puts their state back."""

    def __init__(self, device: torch.device) -> None:
        self.generators = [torch.default_generator]
        if device.type == "cuda" and torch.cuda.is_initialized():
            self.generators.append(torch.cuda.default_generators[device.index])
        self.seed = FIRST_SEED
        self.advance()

    def advance(self) -> bool:
        """Say whether the last seed has lasted, and give the next."""
        has_lasted = all(each.initial_seed() == self.seed for each in self.generators)
        self.seed += 1
        for generator in self.generators:
            generator.manual_seed(self.seed)
        return has_lasted
