"""What the adapters need of an `Accelerator`, which a Hugging Face trainer has too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import DynamoBackend
from torch import nn

from fxmeta import PlannedModule
from shardruntime import _torch
from shardruntime.running import assigned
from shardruntime.weights import load_whole_state

RIVALS = {
    DistributedType.FSDP: "FSDP",
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
}


def as_one_process(accelerator: Accelerator) -> AbstractContextManager[None]:
    """Inside, Accelerate neither splits nor gathers anything, as every rank has all of it."""
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1, "process_index": 0}
    return in_state(accelerator, **alone)


@contextmanager
def in_state(accelerator: Accelerator, **values: Any) -> Iterator[None]:
    """Inside, both of Accelerate's records of this process say so."""
    with assigned(PartialState(), **values), assigned(accelerator.state, **values):
        yield


def check_accelerator(accelerator: Accelerator, model: nn.Module) -> None:
    """Refuse one that would also shard the model, and a model that is wrapped already."""
    config = accelerator.parallelism_config
    splits_more = config is not None and config.total_size > config.dp_replicate_size
    if rival := RIVALS.get(accelerator.distributed_type, splits_more and "parallelism_config"):
        raise ValueError(f"{rival} can't be used as well: the plan shards the model. Turn it off.")
    if isinstance(model, PlannedModule | nn.parallel.DistributedDataParallel):
        raise ValueError(f"Give the original model, and not a {type(model).__name__}.")


def prepare_unwrapped(
    accelerator: Accelerator, model: nn.Module, options: dict[str, Any], undo: ExitStack
) -> None:
    """Give a model the accelerator's autocast, but not DDP. Its compiling becomes an option."""
    dynamo = accelerator.state.dynamo_plugin
    if dynamo.backend != DynamoBackend.NO:
        options.setdefault("compile", True)
        undo.callback(setattr, dynamo, "backend", dynamo.backend)
        dynamo.backend = DynamoBackend.NO
    own, models = dict(vars(model)), accelerator._models
    undo.callback(models.__setitem__, slice(None), list(models))
    undo.callback(vars(model).update, own)
    undo.callback(vars(model).clear)
    accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)


@contextmanager
def loading_whole_state(optimizers: list[Any]) -> Iterator[None]:
    """Inside, these optimizers load one process's files, and read only their own parts."""
    with ExitStack() as stack:
        stack.enter_context(_torch.mapping_loaded_files())
        for optimizer in map(unwrapped, optimizers):
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(load_whole_state))
        yield


def unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside Accelerate's."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]
