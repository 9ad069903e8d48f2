"""Hugging Face's `Trainer` and its subclasses, TRL's among them."""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import partial
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import Trainer

from fxmeta.costing import unchanged_random_state
from shardruntime.integrations.accelerators import check_accelerator, prepare_unwrapped
from shardruntime.integrations.trainer_batches import batch_bytes, largest_batch
from shardruntime.integrations.trainer_calls import (
    COUNT,
    EntryCall,
    PlannedEntry,
    first_call,
    scaled_count,
)
from shardruntime.integrations.trainer_mixins import (
    AsOneProcess,
    OnThePlan,
    OwnRows,
    StockLoss,
    TrainerRun,
    share_random_state,
)
from shardruntime.integrations.trainer_planning import (
    SCALAR_BYTES,
    budget_of,
    follow_weights,
    loss_bytes,
    optimizer_factory,
    plan_beside,
    resting_bytes,
    sharded_bytes,
)
from shardruntime.parallelizing import parallelize
from shardruntime.running import assigned
from shardruntime.weights import peers_of

__all__ = ["parallelize_trainer"]

T = TypeVar("T", bound=Trainer)
# What code that exchanges between ranks without Accelerate would name.
COLLECTIVES = {"get_world_size", "all_gather", "all_gather_into_tensor", "all_reduce"}
SHARED_WITH_REFERENCE = ("batch", "batch_dims", "measure", "precision", "cluster", "scratch_dir")


def parallelize_trainer(trainer: T, **options: Any) -> T:
    """Make a trainer run its steps on a plan, within a memory budget, on one process or many.

    Call it on every rank, after building the trainer and before training. The largest batch, the
    optimizer, accumulation and precision are the trainer's own. What it logs and saves is that of
    one process whose batch is all ranks' together. `trainer.model` stays your model, with sharded
    weights, and `trainer.plan` has the predictions. If the model can't be planned, both are left
    as they were.

    Example:
        ```python
        from shardruntime.integrations.transformers import parallelize_trainer

        parallelize_trainer(trainer, budget="38GiB")
        trainer.train()
        ```

    Args:
        trainer: A `Trainer`, or an instance of a subclass such as TRL's `SFTTrainer`.
        **options: Those of [`parallelize`][shardruntime.parallelize]. `kwargs=` is the largest
            collated batch, in place of a search of the dataset. With `batch="local"` each rank
            loads only its own rows, and their losses are averaged as with DDP.

    Returns:
        The same trainer.

    Raises:
        BudgetError: If nothing fits. The same call succeeds with its `minimum_bytes`.
        ValueError: If the trainer also uses FSDP, DeepSpeed, `DataParallel` or `model_init`.
    """
    _check(trainer, options)
    model, settings = trainer.model, trainer.args
    ranks = trainer.accelerator.num_processes
    run = TrainerRun(ranks, is_local=options.get("batch") == "local" and ranks > 1)
    trl = _trl_support(trainer)
    before = dict(model.named_parameters())
    with ExitStack() as undo:
        prepare_unwrapped(trainer.accelerator, model, options, undo)
        _adopt(trainer, run, [trl.TRLSteps] if trl else [], undo)
        options.setdefault("output", run.output)
        options.setdefault("accumulate", settings.gradient_accumulation_steps > 1)
        options["budget"] = budget_of(trainer, options.get("budget"))
        if "optimizer" not in options:
            options["optimizer"] = optimizer_factory(trainer)
        reference = trl.reference_of(trainer) if trl else None
        with _training(model), trl.head_on_all_tokens() if trl else nullcontext():
            call, held = _example(trainer, run, options.pop("kwargs", None))
            with assigned(run.output, only_loss=call.only_loss):
                held += _plan_model(trainer, run, call, held, reference, options)
            undo.pop_all()
            if trainer.optimizer is not None:
                after = dict(model.named_parameters())
                follow_weights(trainer.optimizer, {id(p): after[n] for n, p in before.items()})
            if reference is not None:
                _plan_reference(trainer, run, call, held, reference, options)
    return trainer


def _check(trainer: Any, options: dict[str, Any]) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"parallelize_trainer takes a Trainer, not a {type(trainer).__name__}")
    if isinstance(trainer, OnThePlan):
        raise ValueError("This trainer is planned already. Build it anew to plan it again.")
    known = set(inspect.signature(parallelize).parameters) - {"model", "args"}
    for name in options.keys() - known:
        raise TypeError(f"parallelize_trainer has no option {name!r}")
    if options.get("batch", "global") not in ("global", "local"):
        raise ValueError(f"batch must be 'global' or 'local', not {options['batch']!r}")
    check_accelerator(trainer.accelerator, trainer.model_wrapped)
    if trainer.model_init is not None:
        raise ValueError("With model_init, train() would replace the planned model. Pass model=.")
    if trainer.args.n_gpu > 1:
        raise ValueError(
            f"This process sees {trainer.args.n_gpu} GPUs, so the trainer would use DataParallel. "
            "Start the script with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if options.get("batch") == "local" and getattr(trainer, "padding_free", False):
        raise ValueError("batch='local' can't join packed or padding-free rows. Leave it out.")
    found = sorted(COLLECTIVES.intersection(_names_in_loss(trainer)))
    if found and trainer.accelerator.num_processes > 1 and "batch" not in options:
        raise ValueError(
            f"The trainer's loss uses torch.distributed ({found[0]}), and by default every rank "
            "has the whole batch. Pass batch='local' if it is written for DDP, or else "
            "batch='global'."
        )


def _names_in_loss(trainer: Trainer) -> Iterator[str]:
    """Those in the code that a subclass or the user has given for a step."""
    added = (kind for kind in type(trainer).__mro__ if kind not in Trainer.__mro__)
    steps: list[Any] = [
        vars(kind).get(name) for kind in added for name in ("compute_loss", "training_step")
    ]
    codes = [
        getattr(inspect.unwrap(f), "__code__", None) for f in (*steps, trainer.compute_loss_func)
    ]
    while codes:
        if isinstance(code := codes.pop(), CodeType):
            yield from code.co_names
            codes += code.co_consts


def _trl_support(trainer: Trainer) -> Any:
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return None
    from shardruntime.integrations import trainer_trl

    return trainer_trl


def _adopt(trainer: Trainer, run: TrainerRun, mixins: list[type], undo: ExitStack) -> None:
    """Give the trainer its new methods, and turn off what the plan now decides."""
    kind, settings = type(trainer), trainer.args
    rows = [] if run.ranks == 1 else [OwnRows if run.is_local else AsOneProcess]
    bases = (*rows, OnThePlan, *mixins, *([] if kind is Trainer else [kind]), StockLoss)
    undo.callback(setattr, trainer, "__class__", kind)
    trainer.__class__ = type(kind.__name__, bases, {"_run": run, "__module__": kind.__module__})
    changes = dict.fromkeys(("activation_checkpointing", "gradient_checkpointing"), False)
    changes |= {"average_tokens_across_devices": True} if run.is_local else {}
    for name, value in changes.items():
        undo.callback(setattr, settings, name, getattr(settings, name, value))
        setattr(settings, name, value)


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.train()
    try:
        with torch.enable_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _example(
    trainer: Trainer, run: TrainerRun, batch: Mapping[str, Any] | None
) -> tuple[EntryCall, int]:
    """The call for the largest batch, and the bytes that the trainer holds beside the model."""
    settings = trainer.args
    # A subclass may count or log before it calls the model.
    own = {k: _copied(v) for k, v in vars(trainer).items() if not k.endswith("dataset")}
    with unchanged_random_state(settings.device), assigned(trainer, **own):
        share_random_state()
        if batch is None:
            if trainer.train_dataset is None and trainer.eval_dataset is None:
                raise ValueError("The trainer has no dataset. Pass the largest batch as kwargs=.")
            trains = trainer.train_dataset is not None
            loader = trainer.get_train_dataloader() if trains else trainer.get_eval_dataloader()
            large = trainer.processing_class, *trainer.model.modules()
            batch = largest_batch(loader, settings.train_batch_size, large)
        nbytes = batch_bytes(batch)
        (inputs,), count = trainer.get_batch_samples(iter([batch]), 1, settings.device)
        inputs = trainer._prepare_inputs(inputs)
        with assigned(trainer, current_gradient_accumulation_steps=1):
            step = partial(trainer.compute_loss, trainer.model, inputs, **{COUNT: count})
            with trainer.compute_loss_context_manager():
                call = first_call(trainer.model, step, run.output)
    # The trainer fetches all of a step's batches at once, and its loader one more.
    return call, nbytes * (settings.gradient_accumulation_steps + 1) + SCALAR_BYTES


def _copied(value: Any) -> Any:
    """New containers around the same things."""
    if type(value) not in (dict, defaultdict, list, deque):
        return value
    copied = copy(value)
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        copied[key] = _copied(value[key])
    return copied


def _plan_model(
    trainer: Trainer,
    run: TrainerRun,
    call: EntryCall,
    held: int,
    reference: nn.Module | None,
    options: dict[str, Any],
) -> int:
    """Plan the trainer's model. Gives the bytes that it then holds between steps."""
    model, device, factor = trainer.model, trainer.args.device, run.ranks if run.is_local else 1
    kwargs = scaled_count(call.kwargs, factor)

    def plan() -> Any:
        beside = held if reference is None else held + sharded_bytes(reference, run.ranks)
        if not run.output.only_loss:
            beside += loss_bytes(model, call.args, kwargs, device, options)
        return plan_beside(beside, model, call.args, kwargs, run.ranks, options)

    run.entries.append(PlannedEntry(model, call.module, plan, factor))
    return 0 if reference is None else resting_bytes(model, device, options)


def _plan_reference(
    trainer: Trainer,
    run: TrainerRun,
    call: EntryCall,
    held: int,
    reference: nn.Module,
    options: dict[str, Any],
) -> None:
    """It runs before the model's forward, and so needs room only beside what that keeps."""
    own = {name: options[name] for name in SHARED_WITH_REFERENCE if name in options}
    own |= {"budget": options["budget"], "optimizer": None, "strategy": "fsdp"}
    if peers := peers_of(trainer.model.parameters()):
        own["mesh"] = peers.mesh
    kwargs = {name: value for name, value in call.kwargs.items() if name != "output_router_logits"}
    reference.requires_grad_(False)
    plan = partial(plan_beside, held, reference, call.args, kwargs, run.ranks, own)
    run.entries.append(PlannedEntry(reference, reference, plan))
