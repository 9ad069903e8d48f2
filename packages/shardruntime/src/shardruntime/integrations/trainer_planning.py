"""Plans a trainer's models, for the trainer's own optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Trainer

import ckptsolve
from fxmeta import PlannedModule
from shardruntime.integrations.accelerators import unwrapped
from shardruntime.parallelizing import parallelize
from shardruntime.weights import load_whole_state

_FIT_OPTIONS = set(inspect.signature(ckptsolve.fit).parameters)
_MOOT_ALONE = {"strategy", "batch", "time_limit"}


def plan_call(
    model: nn.Module, args: Any, kwargs: Any, ranks: int, options: dict[str, Any]
) -> PlannedModule[Any]:
    """Plan a model. On one process its weights stay plain, unless an option needs a mesh."""
    if ranks == 1 and options.keys() <= _FIT_OPTIONS | _MOOT_ALONE:
        own: dict[str, Any] = {k: v for k, v in options.items() if k in _FIT_OPTIONS}
        return ckptsolve.fit(model, args, kwargs, budget=own.pop("budget", None), **own)
    return parallelize(model, args, kwargs, **options)


def optimizer_factory(trainer: Trainer) -> Callable[..., torch.optim.Optimizer]:
    """Builds one like the optimizer that the trainer has, or would make."""
    given, (_, keywords) = trainer.optimizer, trainer.optimizer_cls_and_kwargs or (None, {})
    count = len(keywords)
    if given is None:
        trainer.create_optimizer()
    optimizer = unwrapped(trainer.optimizer)
    # The trainer makes it again from its arguments then, unless this has used up their `params`.
    if len(keywords) == count:
        trainer.optimizer = given
    accepted = inspect.signature(type(optimizer)).parameters
    return partial(
        type(optimizer), **{k: v for k, v in optimizer.defaults.items() if k in accepted}
    )


def follow_weights(optimizer: Any, successors: dict[int, nn.Parameter]) -> None:
    """Point an optimizer at the shards that have replaced its parameters, which are by `id`."""
    optimizer = unwrapped(optimizer)
    state = optimizer.state_dict()
    for group in optimizer.param_groups:
        group["params"] = [successors.get(id(p), p) for p in group["params"]]
    optimizer.state.clear()
    if state["state"]:
        optimizer.load_state_dict(load_whole_state(optimizer, state))
