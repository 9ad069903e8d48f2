"""Plans a trainer's models, and leaves room in the budget for what the trainer itself holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import Trainer

import ckptsolve
from fxmeta import BudgetError, PlannedModule, TensorSpec, parse_bytes
from fxmeta.costing import lasting_bytes, weight_bytes
from fxmeta.graph import tensor_specs
from fxmeta.hardware import available_bytes, describe_device, format_bytes
from shardruntime.integrations.accelerators import unwrapped
from shardruntime.parallelizing import free_budget, parallelize
from shardruntime.planner import precision_name, whole_graph
from shardruntime.running import Peers, join_world, open_mesh
from shardruntime.weights import load_whole_state

# A cross-entropy keeps a shifted copy of its logits and their log-softmax, and makes a gradient.
LOSS_COPIES = 3
# For the scalars of a step: losses, counts, norms and metrics.
SCALAR_BYTES = 2**14
_FIT_OPTIONS = set(inspect.signature(ckptsolve.fit).parameters)
_MOOT_ALONE = {"strategy", "batch", "time_limit"}


def plan_beside(
    held: int, model: nn.Module, args: Any, kwargs: Any, ranks: int, options: dict[str, Any]
) -> PlannedModule[Any]:
    """Plan a model in what a budget leaves beside `held` bytes."""
    plan: Callable[..., Any] = parallelize
    if ranks == 1 and options.keys() <= _FIT_OPTIONS | _MOOT_ALONE:  # Its weights stay plain.
        plan, options = ckptsolve.fit, {k: v for k, v in options.items() if k in _FIT_OPTIONS}
    if options.get("plan") is not None:  # It must stay the one that was saved.
        return parallelize(model, args, kwargs, **options)
    try:
        rest: dict[str, Any] = {"budget": max(1, options["budget"] - held)}
        return plan(model, args, kwargs, **options | rest)  # type: ignore[no-any-return]
    except BudgetError as error:
        least = error.minimum_bytes + held
        raise BudgetError(
            f"{error}\nThat is beside {format_bytes(held)} that the trainer holds outside this "
            f"model, so parallelize_trainer needs budget={least} ({format_bytes(least)}).",
            least,
        ) from None


def budget_of(trainer: Trainer, given: int | str | None) -> int:
    """The budget in bytes. By default it is what every rank has free."""
    model, device = trainer.model, trainer.args.device
    if given is not None:
        return parse_bytes(given)
    if trainer.accelerator.num_processes == 1:
        return available_bytes(device, model)
    return free_budget(Peers(open_mesh(join_world(device))), model)


def loss_bytes(
    model: nn.Module, args: Any, kwargs: Any, device: torch.device, options: dict[str, Any]
) -> int:
    """An estimate for a loss that is computed from the model's outputs."""
    graph = whole_graph(
        model, args, kwargs, ranks=1, output=options["output"], leaves=options.get("leaves", ()),
        precision=precision_name(options.get("precision")), device=device,
    )  # fmt: skip
    outputs = (s for node in graph.graph.output_node().all_input_nodes for s in tensor_specs(node))
    return LOSS_COPIES * sum(4 * spec.numel for spec in outputs if spec.requires_grad)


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
