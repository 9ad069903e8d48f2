"""Accelerate, for a loop of your own."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from accelerate import Accelerator
from torch import nn

from fxmeta import PlannedModule
from shardruntime.integrations.accelerators import (
    check_accelerator,
    loading_whole_state,
    prepare_unwrapped,
)
from shardruntime.parallelizing import parallelize
from shardruntime.plans import Plan
from shardruntime.running import assigned
from shardruntime.weights import on_the_host, peers_of, whole_state_dicts, with_ties_only

__all__ = ["parallelize_model"]


def parallelize_model(
    accelerator: Accelerator,
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> PlannedModule[Plan]:
    """Take the place of `accelerator.prepare(model)`. Build the optimizer afterwards.

    The plan has the accelerator's mixed precision and accumulation. `save_state`, `load_state`,
    `save_model` and `get_state_dict` then use the formats of one process; call them on every rank.

    Example:
        ```python
        from shardruntime.integrations.accelerate import parallelize_model

        model = parallelize_model(accelerator, model, kwargs=batch, budget="38GiB")
        optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
        ```

    Args:
        accelerator: The script's.
        model: The model, which it has not prepared.
        args: Positional arguments of the largest batch that a prepared loader gives.
        kwargs: Its keyword arguments.
        **options: Those of [`parallelize`][shardruntime.parallelize], with `batch="local"`.
    """
    check_accelerator(accelerator, model)
    options.setdefault("batch", "local")
    options.setdefault("accumulate", accelerator.gradient_accumulation_steps > 1)
    if accelerator.num_processes > 1 and "num_items_in_batch" in (kwargs or {}):
        warnings.warn(
            "Given num_items_in_batch, this model returns the loss of all ranks' rows. Don't "
            "multiply it by num_processes, as you would under DDP.",
            stacklevel=2,
        )
    with ExitStack() as undo:
        prepare_unwrapped(accelerator, model, options, undo)
        planned = parallelize(model, args, kwargs, **options)
        undo.pop_all()
    # Or `prepare` would add the result beside the model, and both would be saved.
    accelerator._models[:] = [planned if each is model else each for each in accelerator._models]
    if "save_state" not in vars(accelerator):
        _use_whole_files(accelerator)
    return planned


def _use_whole_files(accelerator: Accelerator) -> None:
    save_state, load_state = accelerator.save_state, accelerator.load_state
    save_model, get_state_dict = accelerator.save_model, accelerator.get_state_dict

    @contextmanager
    def saving(models: list[nn.Module], optimizers: list[Any], folder: Any) -> Iterator[None]:
        if (peers := peers_of(p for model in models for p in model.parameters())) is None:
            yield
            return
        on_each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        with whole_state_dicts([*models, *optimizers], peers, folder, writes):
            yield

    @wraps(save_state)
    def save_whole_state(output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_named = accelerator.project_configuration.automatic_checkpoint_naming
        folder = accelerator.project_dir if is_named else output_dir
        with saving(accelerator._models, accelerator._optimizers, folder):
            return save_state(output_dir, *args, **kwargs)

    @wraps(save_model)
    def save_whole_model(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        with saving([model], [], os.fspath(save_directory)):
            return save_model(model, save_directory, *args, **kwargs)

    @wraps(load_state)
    def load_whole_state(*args: Any, **kwargs: Any) -> Any:
        with loading_whole_state(accelerator._optimizers), ExitStack() as stack:
            for model in accelerator._models:
                ties = with_ties_only(model.state_dict())
                stack.enter_context(assigned(model, state_dict=ties.copy))
            return load_state(*args, **{"map_location": "cpu"} | kwargs)

    @wraps(get_state_dict)
    def get_whole_state_dict(model: Any, *args: Any, **kwargs: Any) -> Any:
        return on_the_host(get_state_dict(model, *args, **kwargs))

    vars(accelerator).update(
        save_state=save_whole_state,
        save_model=save_whole_model,
        load_state=load_whole_state,
        get_state_dict=get_whole_state_dict,
    )
