"""Hugging Face's `Trainer` and its subclasses, TRL's among them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import Trainer

from fxmeta.state import names_in
from shardruntime.integrations.accelerators import check_accelerator, prepare_unwrapped
from shardruntime.integrations.trainer_calls import (
    EntryCall,
    PlannedEntry,
    scaled_count,
)
from shardruntime.integrations.trainer_examples import in_mode, training_call, try_evaluating
from shardruntime.integrations.trainer_mixins import (
    AsOneProcess,
    LocalBatches,
    OnThePlan,
    StockLoss,
    TrainerRun,
    has_models_loss,
)
from shardruntime.integrations.trainer_planning import follow_weights, optimizer_factory, plan_call
from shardruntime.integrations.trainer_room import TrainerRoom
from shardruntime.parallelizing import parallelize
from shardruntime.running import assigned
from shardruntime.weights import peers_of

__all__ = ["parallelize_trainer"]

T = TypeVar("T", bound=Trainer)
# What code that exchanges between ranks without Accelerate would name.
COLLECTIVES = {"get_world_size", "all_gather", "all_gather_into_tensor", "all_reduce"}
SHARED_WITH_REFERENCE = (
    "budget",
    "batch",
    "batch_dims",
    "measure",
    "precision",
    "cluster",
    "scratch_dir",
    "host_budget",
    "offload",
)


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
        BudgetError: If nothing fits. If that is a training step, the same call succeeds with its
            `minimum_bytes`. The largest batch of evaluation is tried too, after planning.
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
        if "optimizer" not in options:
            options["optimizer"] = optimizer_factory(trainer)
        reference = trl.reference_of(trainer) if trl else None
        with in_mode(model, training=True), trl.head_on_all_tokens() if trl else nullcontext():
            call, nbytes = training_call(trainer, run.output, options.pop("kwargs", None))
            loss_share = 0 if has_models_loss(trainer) else 1 / run.parts
            run.room = TrainerRoom(trainer, options, nbytes, reference, loss_share)
            _plan_model(trainer, run, call, options)
            undo.pop_all()
            if trainer.optimizer is not None:
                after = dict(model.named_parameters())
                follow_weights(trainer.optimizer, {id(p): after[n] for n, p in before.items()})
            if reference is not None:
                _plan_reference(trainer, run, call, reference, options)
    try_evaluating(trainer, run)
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
    return (name for code in codes if code for name in names_in(code))


def _trl_support(trainer: Trainer) -> Any:
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return None
    from shardruntime.integrations import trainer_trl

    return trainer_trl


def _adopt(trainer: Trainer, run: TrainerRun, mixins: list[type], undo: ExitStack) -> None:
    """Give the trainer its new methods, and turn off what the plan now decides."""
    kind, settings = type(trainer), trainer.args
    rows = [] if run.ranks == 1 else [LocalBatches if run.is_local else AsOneProcess]
    bases = (*rows, OnThePlan, *mixins, *([] if kind is Trainer else [kind]), StockLoss)
    undo.callback(setattr, trainer, "__class__", kind)
    trainer.__class__ = type(kind.__name__, bases, {"_run": run, "__module__": kind.__module__})
    changes = dict.fromkeys(("activation_checkpointing", "gradient_checkpointing"), False)
    changes |= {"average_tokens_across_devices": True} if run.is_local else {}
    for name, value in changes.items():
        undo.callback(setattr, settings, name, getattr(settings, name, value))
        setattr(settings, name, value)


def _plan_model(
    trainer: Trainer, run: TrainerRun, call: EntryCall, options: dict[str, Any]
) -> None:
    model, factor = trainer.model, run.parts
    plan = partial(
        plan_call, model, call.args, scaled_count(call.kwargs, factor), run.ranks, options
    )
    with assigned(run.output, only_loss=call.only_loss):
        run.entries.append(PlannedEntry(model, call.module, plan, run.room.beside_model, factor))


def _plan_reference(
    trainer: Trainer,
    run: TrainerRun,
    call: EntryCall,
    reference: nn.Module,
    options: dict[str, Any],
) -> None:
    own = {name: options[name] for name in SHARED_WITH_REFERENCE if name in options}
    own |= {"optimizer": None, "strategy": "fsdp"}
    if peers := peers_of(trainer.model.parameters()):
        own["mesh"] = peers.mesh
    kwargs = {name: value for name, value in call.kwargs.items() if name != "output_router_logits"}
    reference.requires_grad_(False)
    plan = partial(plan_call, reference, call.args, kwargs, run.ranks, own)
    run.entries.append(PlannedEntry(reference, reference, plan, run.room.beside_reference))
