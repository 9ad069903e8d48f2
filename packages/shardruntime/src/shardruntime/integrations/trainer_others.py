"""Counts the models that a trainer holds beside those that are planned, such as a teacher."""

from __future__ import annotations

import time

import torch
from torch import nn
from transformers import Trainer

from fxmeta.costing import weight_bytes
from fxmeta.state import modules_reached
from shardruntime.integrations.trainer_batches import datasets_of
from shardruntime.weights import peers_of

# What counting may take of a step, on average. It walks the user's objects, which may be many.
SECONDS_PER_STEP = 0.005


class OtherModels:
    """Their weights, which may also arrive after planning.

    Attributes:
        nbytes: The most that they have taken on the device.
        steps_to_skip: How many steps pass before they are counted again.
    """

    def __init__(self, trainer: Trainer, reference: nn.Module | None, on: torch.device) -> None:
        planned = [trainer.model] if reference is None else [trainer.model, reference]
        self._planned, self._device = nn.ModuleList(planned), on
        self.nbytes, self.steps_to_skip = self._count(trainer), 0

    def have_grown(self, trainer: Trainer) -> bool:
        """Whether they now take more on any rank. Every rank asks before each step."""
        before = most = self.nbytes
        if self.steps_to_skip:
            self.steps_to_skip -= 1
        else:
            start = time.thread_time()
            most = max(most, self._count(trainer))
            self.steps_to_skip = int((time.thread_time() - start) / SECONDS_PER_STEP)
        peers = peers_of(self._planned.parameters())
        counts = peers.gather_numbers([most, before]) if peers else [[most, before]]
        self.nbytes = max(now for now, _ in counts)
        return any(earlier < self.nbytes for _, earlier in counts)

    def _count(self, trainer: Trainer) -> int:
        roots = type(trainer), *vars(trainer).values(), *trainer.callback_handler.callbacks
        every = nn.ModuleList(modules_reached(roots, datasets_of(trainer)))
        return weight_bytes(every, self._device) - weight_bytes(self._planned, self._device)
