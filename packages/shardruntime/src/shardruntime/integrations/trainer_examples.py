"""Gets the calls to plan from a trainer's own code, and leaves no trace in it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from fxmeta.costing import unchanged_random_state
from shardruntime.integrations.trainer_batches import batch_bytes, largest_batch
from shardruntime.integrations.trainer_calls import COUNT, EntryCall, KeptOutput, first_call
from shardruntime.integrations.trainer_mixins import owner_of, share_random_state
from shardruntime.running import assigned


def training_call(
    trainer: Trainer, output: KeptOutput, batch: Mapping[str, Any] | None
) -> tuple[EntryCall, int]:
    """The model's call for the largest batch, and that batch's bytes."""
    with _without_traces(trainer):
        if batch is None:
            if trainer.train_dataset is None and trainer.eval_dataset is None:
                raise ValueError("The trainer has no dataset. Pass the largest batch as kwargs=.")
            trains = trainer.train_dataset is not None
            loader = trainer.get_train_dataloader() if trains else trainer.get_eval_dataloader()
            batch = _largest(trainer, loader)
        nbytes = batch_bytes(batch)
        (inputs,), count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
        inputs = trainer._prepare_inputs(inputs)
        step = partial(trainer.compute_loss, trainer.model, inputs, **{COUNT: count})
        with (
            assigned(trainer, current_gradient_accumulation_steps=1),
            trainer.compute_loss_context_manager(),
        ):
            return first_call(trainer.model, step, output), nbytes


def try_evaluating(trainer: Trainer) -> None:
    """Run the largest batch that training will evaluate, so that one too large shows now."""
    settings, data = trainer.args, trainer.eval_dataset
    # Another step may need what its `evaluate` sets up, and a stream may be used up.
    owner = owner_of(trainer, "prediction_step")
    is_plain = owner is Trainer or owner.__name__ in ("SFTTrainer", "DPOTrainer")
    if settings.eval_strategy == "no" or not is_plain or not hasattr(data, "__len__"):
        return
    only_loss = trainer.compute_metrics is None or settings.prediction_loss_only
    with _without_traces(trainer), in_mode(trainer.model, training=False):
        for name in data if isinstance(data, dict) else [None]:
            batch = _largest(trainer, trainer.get_eval_dataloader(name))
            trainer.prediction_step(trainer.model, batch, only_loss)


def _largest(trainer: Trainer, loader: Any) -> Any:
    large = trainer.processing_class, *trainer.model.modules()
    return largest_batch(loader, trainer.args.train_batch_size, large)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Inside, a model trains or evaluates, as a trainer would have it."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        with torch.set_grad_enabled(training):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def _without_traces(trainer: Trainer) -> Iterator[None]:
    """A subclass may count, log and draw in its steps."""
    own = {k: _copied(v) for k, v in vars(trainer).items() if not k.endswith("dataset")}
    with unchanged_random_state(trainer.args.device), assigned(trainer, **own):
        share_random_state()
        yield


def _copied(value: Any) -> Any:
    """New containers around the same things."""
    if type(value) not in (dict, defaultdict, list, deque):
        return value
    copied = copy(value)
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        copied[key] = _copied(value[key])
    return copied
