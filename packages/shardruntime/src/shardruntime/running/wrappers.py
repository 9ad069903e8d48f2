"""Refuses the libraries that would take a sharded model for a replica, and scale or reduce again.

None of them offers a hook. But each first reads an attribute of the model that nothing else does.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from shardruntime import _torch

TRAINER = (
    "For a Hugging Face trainer, give it the original model, and then call "
    "shardruntime.integrations.transformers.parallelize_trainer(trainer, budget=...)."
)
ACCELERATE = (
    "For Accelerate, call shardruntime.integrations.accelerate.parallelize_model(accelerator, "
    "model, ...) in place of parallelize."
)
NO_DDP = (
    f"A model that is parallel already needs no DistributedDataParallel. {TRAINER} {ACCELERATE} "
    "For Lightning, use the strategies in shardruntime.integrations.lightning."
)
READERS = {
    "accepts_loss_kwargs": f"A stock Trainer would multiply this model's loss. {TRAINER}",
    "_is_accelerate_prepared": f"Accelerate would wrap this model in DDP. {ACCELERATE} {TRAINER}",
}


def refuse_wrapper(model: nn.Module, attribute: str) -> None:
    """Raise if reading this of a planned module shows that it is being wrapped."""
    if attribute in READERS and not vars(model).get("_is_accelerate_prepared"):
        raise RuntimeError(f"This model is parallel already. {READERS[attribute]}")


def refuse_ddp(model: nn.Module) -> None:
    """Make DDP raise if it is given the model, or the module that stands in for it."""
    vars(model)[_torch.READ_BY_DDP] = _NotForDDP()
    # Given a module that only contains the model, DDP first shows by broadcasting the weights.
    _torch.handle_op(torch.ops.c10d.broadcast_.default, _refuse_broadcast)


def _refuse_broadcast(*_: Any) -> NoReturn:
    raise RuntimeError(f"A sharded tensor can't be broadcast, as DDP would. {NO_DDP}")


class _NotForDDP:
    def __iter__(self) -> Iterator[str]:
        raise RuntimeError(NO_DDP)

    def __reduce__(self) -> Any:
        """A copy of the model is not parallel."""
        return list, ()
