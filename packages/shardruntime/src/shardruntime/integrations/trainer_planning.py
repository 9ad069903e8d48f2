"""Plans a trainer's models, and leaves room in the budget for what the trainer itself holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer

import ckptsolve
from fxmeta import PlannedModule, TensorSpec
from fxmeta.costing import lasting_bytes, weight_bytes
from fxmeta.graph import tensor_specs
from fxmeta.hardware import describe_device
from shardruntime.integrations.accelerators import unwrapped
from shardruntime.parallelizing import parallelize
from shardruntime.weights import load_whole_state

# A cross-entropy keeps a shifted copy of its logits and their log-softmax, and makes a gradient.
LOSS_COPIES = 3
# For the scalars of a step: losses, counts, norms and metrics.
SCALAR_BYTES = 2**14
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


def loss_bytes(graph: fx.GraphModule) -> int:
    """An estimate for a loss that is computed from a graph's outputs."""
    outputs = (s for node in graph.graph.output_node().all_input_nodes for s in tensor_specs(node))
    return LOSS_COPIES * sum(4 * spec.numel for spec in outputs if spec.dtype.is_floating_point)


def resting_bytes(model: nn.Module, device: torch.device, options: dict[str, Any]) -> int:
    """What a planned model holds between its steps."""
    shards = (p.to_local() if isinstance(p, DTensor) else p for p in model.parameters())
    trained = [TensorSpec.of(shard) for shard in shards if shard.requires_grad]
    optimizer, accumulate = options["optimizer"], options["accumulate"]
    lasting = lasting_bytes(optimizer, trained, describe_device(device), accumulate)
    return weight_bytes(model, device) + lasting


def sharded_bytes(model: nn.Module, ranks: int) -> int:
    """What a model takes on each rank, at most, with every weight split on its first dimension."""
    weights = (p.nbytes * -(-len(p) // ranks) // len(p) for p in model.parameters() if p.ndim)
    return sum(weights) + sum(buffer.nbytes for buffer in model.buffers())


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
