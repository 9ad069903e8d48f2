"""What a Hugging Face trainer does differently once its model is planned.

By default every rank runs the trainer of one process, whose batch is that of all ranks, and the
plan splits the work. So any loss is that process's, however it weighs rows or tokens, and a last
batch needs no repeated rows. With `batch="local"` each rank has its own rows and its own loss, as
with DDP. Either way the files are those of one process.
"""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers import Trainer

from fxmeta import BudgetError
from fxmeta.calls import plan_again
from shardruntime.integrations.accelerators import as_one_process, in_state, loading_whole_state
from shardruntime.integrations.trainer_calls import KeptOutput, PlannedEntry
from shardruntime.integrations.trainer_room import TrainerRoom
from shardruntime.running import assigned
from shardruntime.weights import peers_of, whole_state_dicts


@dataclass
class TrainerRun:
    """What `parallelize_trainer` has settled for one trainer.

    Attributes:
        ranks: Their number.
        is_local: Whether each loads only its own rows.
        output: What the plan keeps of the model's result.
        entries: The planned model, and then any reference model.
        wants_only_loss: Whether the evaluation that is running needs no predictions.
        room: What the trainer needs beside the plans, once that is known.
    """

    ranks: int
    is_local: bool
    output: KeptOutput = field(default_factory=KeptOutput)
    entries: list[PlannedEntry] = field(default_factory=list)
    wants_only_loss: bool = False
    room: TrainerRoom = field(init=False)

    @property
    def parts(self) -> int:
        """How many of a rank's batches make up the whole one."""
        return self.ranks if self.is_local else 1

    @contextmanager
    def step(self, trainer: Trainer, gathers: bool) -> Iterator[None]:
        """A step of training or evaluation, on the plans and held to the budget."""
        if self.room.others.have_grown(trainer):
            for entry in self.entries:
                plan_again(entry.planned, training=True)
                plan_again(entry.planned, training=False)
        with self.room.checking(self.entries[0].planned), self.on_the_plans(gathers):
            yield

    @contextmanager
    def on_the_plans(self, gathers: bool = True) -> Iterator[None]:
        """Inside, the models' calls run their plans."""
        with ExitStack() as stack:
            for entry in self.entries:
                stack.enter_context(entry.on_the_plan(gathers))
            yield


@contextmanager
def naming_evaluation() -> Iterator[None]:
    """Inside, a `BudgetError` says which setting to lower."""
    try:
        yield
    except BudgetError as error:
        error.add_note("This is a batch of evaluation. Lower per_device_eval_batch_size.")
        raise


def owner_of(trainer: Trainer, method: str) -> type:
    """The class that has given a trainer a method, other than the mixins."""
    owners = (kind for kind in type(trainer).__mro__ if method in vars(kind))
    return next(kind for kind in owners if not kind.__module__.startswith("shardruntime."))


def has_models_loss(trainer: Trainer) -> bool:
    """Whether a trainer's loss is the model's own, so that it reads no other output."""
    is_inside = trainer.label_smoother is None and trainer.compute_loss_func is None
    return is_inside and owner_of(trainer, "compute_loss") is Trainer


class StockLoss(Trainer):
    """Goes just above `Trainer`, and so sees its own `compute_loss`, whoever calls that."""

    _run: TrainerRun

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        run = self._run
        is_inside = self.label_smoother is None and self.compute_loss_func is None
        only_loss = is_inside and (not return_outputs or run.wants_only_loss)
        with ExitStack() as stack:
            stack.enter_context(assigned(run.output, only_loss=only_loss))
            if run.is_local and num_items_in_batch is not None:
                # A rank's share of the count. Multiplying the loss would multiply a router's too.
                num_items_in_batch = num_items_in_batch / run.ranks
                stack.enter_context(assigned(self.args, average_tokens_across_devices=False))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with assigned(self._run, wants_only_loss=prediction_loss_only and has_models_loss(self)):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)


class OnThePlan(Trainer):
    """Runs steps on the plan, and saves and loads whole files."""

    _run: TrainerRun

    @property
    def plan(self) -> Any:
        """That of the largest training batch."""
        return self._run.entries[0].planned.plan

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._run.room.others.steps_to_skip = 0
        return super().train(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._run.entries:
            self._run.room.begin_loss(inputs)
        with self._run.on_the_plans():
            return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with naming_evaluation(), self._run.step(self, gathers=True):
            return super().prediction_step(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._run.step(self, gathers=False):  # Backward must find the weights as stored.
            return super().training_step(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with self._saving(self.model, output_dir or self.args.output_dir):
            super().save_model(output_dir, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._saving(self.optimizer, output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # As one process, the trainer leaves the whole state on the host.
        with as_one_process(self.accelerator), loading_whole_state([self.optimizer]):
            super()._load_optimizer_and_scheduler(checkpoint)

    @contextmanager
    def _saving(self, owner: Any, folder: str) -> Iterator[None]:
        if (peers := peers_of(self.model.parameters())) is None:
            yield
            return
        with whole_state_dicts([owner], peers, folder, self.args.should_save, as_peft=True):
            yield


class LocalBatches(Trainer):
    """Each rank loads its own rows."""

    def get_train_dataloader(self) -> Any:
        return _with_warning(super().get_train_dataloader())

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return _with_warning(super().get_eval_dataloader(*args, **kwargs))


def _with_warning(loader: Any) -> Any:
    sampler: Any = getattr(loader, "batch_sampler", None)
    is_filled = getattr(sampler, "even_batches", False) and not sampler.drop_last
    if is_filled and len(loader.dataset) % (loader.total_batch_size or 1):
        warnings.warn(
            "With batch='local', Accelerate fills the last batch with repeated rows, which count "
            "in its loss. Pass dataloader_drop_last=True, or leave out batch=.",
            stacklevel=1,
        )
    return loader


class AsOneProcess(Trainer):
    """Every rank loads the whole batch, and takes itself for the only process meanwhile."""

    _run: TrainerRun

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Inside, the batch sizes are those of all ranks together."""
        accelerator, args = self.accelerator, self.args
        factor = 1 if accelerator.split_batches else accelerator.num_processes
        with (
            as_one_process(accelerator),
            assigned(self, _train_batch_size=self._train_batch_size * factor),
            assigned(
                args,
                per_device_train_batch_size=args.per_device_train_batch_size * factor,
                per_device_eval_batch_size=args.per_device_eval_batch_size * factor,
            ),
        ):
            yield

    def get_train_dataloader(self) -> Any:
        with self._alone():
            return super().get_train_dataloader()

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._alone():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._alone():
            return super().get_test_dataloader(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        share_random_state()
        with self._alone():
            return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._alone():
            return super().training_step(*args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._alone():
            return super().compute_loss(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        share_random_state()
        # Metrics may write files on the main process.
        as_itself = in_state(self.accelerator, process_index=self.args.process_index)
        metrics = self.compute_metrics and as_itself(self.compute_metrics)
        with self._alone(), assigned(self, compute_metrics=metrics):
            return super().evaluation_loop(*args, **kwargs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        with self._alone():
            super()._track_num_input_tokens(inputs)

    def store_flos(self) -> None:
        with self._alone():
            super().store_flos()

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            with self._alone():
                super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self._alone():
            super()._load_rng_state(checkpoint)


def share_random_state() -> None:
    """Give all ranks the first one's generators, so that they shuffle, mask and augment alike."""
    states: list[Any] = [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()]
    states.append(torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None)
    of_python, of_numpy, of_cpu, of_cuda = broadcast_object_list([states])[0]
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(torch.from_numpy(of_cpu))
    if of_cuda is not None:
        torch.cuda.set_rng_state(torch.from_numpy(of_cuda))
