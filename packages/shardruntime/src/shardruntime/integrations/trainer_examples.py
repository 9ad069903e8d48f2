"""Gets the calls to plan from a trainer's own code, and leaves no trace in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from fxmeta.costing import unchanged_random_state
from fxmeta.state import dry_run
from shardruntime.integrations.trainer_batches import batch_bytes, datasets_of, largest_batch
from shardruntime.integrations.trainer_calls import (
    COUNT,
    EntryCall,
    KeptOutput,
    Reached,
    first_call,
)
from shardruntime.integrations.trainer_mixins import (
    TrainerRun,
    naming_evaluation,
    owner_of,
    share_random_state,
)
from shardruntime.running import assigned


def training_call(
    trainer: Trainer, output: KeptOutput, batch: Mapping[str, Any] | None
) -> tuple[EntryCall, int]:
    """The model's call for the largest batch, and that batch's bytes."""
    with _with_shared_randomness(trainer):
        if batch is None:
            if trainer.train_dataset is None and trainer.eval_dataset is None:
                raise ValueError("The trainer has no dataset. Pass the largest batch as kwargs=.")
            trains = trainer.train_dataset is not None
            batch = _largest(
                trainer, trainer.get_train_dataloader if trains else trainer.get_eval_dataloader
            )
        nbytes = batch_bytes(batch)
        with assigned(trainer, current_gradient_accumulation_steps=1), _without_traces(trainer):
            (inputs,), count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
            inputs = trainer._prepare_inputs(inputs)
            step = partial(trainer.compute_loss, trainer.model, inputs, **{COUNT: count})
            with trainer.compute_loss_context_manager():
                return first_call(trainer.model, step, output), nbytes


def try_evaluating(trainer: Trainer, run: TrainerRun) -> None:
    """Plan the largest batch that training will evaluate, so that one too large shows now."""
    settings, data = trainer.args, trainer.eval_dataset
    # Another step may need what its `evaluate` sets up, and a stream may be used up.
    owner = owner_of(trainer, "prediction_step")
    is_plain = owner is Trainer or owner.__name__ in ("SFTTrainer", "DPOTrainer")
    if settings.eval_strategy == "no" or not is_plain or not hasattr(data, "__len__"):
        return
    with _with_shared_randomness(trainer), in_mode(trainer.model, training=False):
        for name in data if isinstance(data, dict) else [None]:
            batch = _largest(trainer, partial(trainer.get_eval_dataloader, name))
            if call := _evaluation_call(trainer, run, batch):
                with (
                    naming_evaluation(),
                    assigned(run.output, only_loss=call.only_loss),
                    run.on_the_plans(),
                    trainer.compute_loss_context_manager(),
                ):
                    for entry in run.entries:
                        entry.entry(*call.args, **call.kwargs)


def _evaluation_call(trainer: Trainer, run: TrainerRun, batch: Any) -> EntryCall | None:
    """The first call of a planned model in a step of evaluation. The step ends there."""
    only_loss = trainer.compute_metrics is None or trainer.args.prediction_loss_only
    try:
        with ExitStack() as stack:
            for entry in run.entries:
                stack.enter_context(entry.stopping(run.output))
            with _without_traces(trainer):
                trainer.prediction_step(trainer.model, batch, only_loss)
    except Reached as reached:
        return reached.args[0]  # type: ignore[no-any-return]
    return None


def _largest(trainer: Trainer, get_loader: Callable[[], Any]) -> Any:
    with _without_traces(trainer):  # Or the trainer would keep this loader.
        loader = get_loader()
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
def _with_shared_randomness(trainer: Trainer) -> Iterator[None]:
    """Inside, all ranks draw alike. Afterwards, none has drawn."""
    with unchanged_random_state(trainer.args.device):
        share_random_state()
        yield


def _without_traces(trainer: Trainer) -> AbstractContextManager[None]:
    """A subclass may count, log and update its own state in its steps."""
    return dry_run([trainer, trainer.state, trainer.control], datasets_of(trainer))
