"""The last pass: from a plan to the module that runs it."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor, fx, nn

from ckptsolve.batching import MicroBatchPlan
from ckptsolve.running.executor import Executor
from ckptsolve.running.micro_batching import MicroBatchExecutor, executor_for
from ckptsolve.staging import Plan
from fxmeta import PlannedModule, TensorSpec
from fxmeta.calls import Binding, Demand, Dispatcher, Variant
from fxmeta.graph import (
    attributes_of,
    graph_meta,
    is_constant,
    signature_of,
    spec_of,
)


def assemble(
    model: nn.Module, plan: Plan, *, scratch_dir: str | os.PathLike[str] | None = None
) -> PlannedModule[Plan]:
    """Make the module that runs what `solve` returned.

    It shares the model's weights, and serves the calls that the graph was captured for, up to the
    example's size. A larger input, another mode or `no_grad` raises `ValueError`.

    Example:
        ```python
        graph = fxmeta.annotate(fxmeta.capture(model, args))
        plan = ckptsolve.solve(ckptsolve.linearize(graph), budget=2**30)
        module = ckptsolve.assemble(model, plan)
        ```

    Args:
        model: The very model that the graph was captured from, with the same mode and settings.
        plan: What `solve` found for the graph.
        scratch_dir: On a CPU, the folder that offloaded tensors go to.

    Raises:
        ValueError: If the plan is for another model or a per-rank graph, or the model has changed.
    """
    dispatcher = DeviceDispatcher(model)
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be what ckptsolve.solve returned, not {type(plan).__name__}")
    _check_model(model, plan.graph if isinstance(plan, MicroBatchPlan) else plan.stages.graph)
    dispatcher.adopt(executor_for(plan, scratch_dir))
    return PlannedModule(dispatcher)


DeviceRunner = Executor | MicroBatchExecutor


class DeviceDispatcher(Dispatcher[DeviceRunner]):
    """Runs a model's calls on one device."""

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        def run(variant: Variant[DeviceRunner], inputs: Binding) -> Any:
            def forward(tensors: list[Tensor], weights: dict[str, Tensor]) -> Any:
                return variant.runner.run(inputs.numbers, tensors, weights)

            return self.run(variant, inputs, (args, kwargs), forward)

        return self.serve(Demand([(args, kwargs)]), run)


def _check_model(model: nn.Module, graph: fx.GraphModule) -> None:
    if "sharding" in graph_meta(graph):
        raise ValueError("The plan is for a per-rank graph: use shardruntime.assemble.")
    signature = signature_of(graph)

    def described(tensor: Tensor | TensorSpec, device: torch.device) -> str:
        trained = "trained" if tensor.requires_grad else "not trained"
        return f"{tensor.dtype}{list(tensor.shape)} on {device}, {trained}"

    # A node's spec is the tensor as it was captured, even if it has been frozen since.
    specs = {node.target: spec_of(node) for node in graph.graph.find_nodes(op="get_attr")}
    planned = {
        name: described(specs.get(name, tensor), signature.device)
        for name, tensor in attributes_of(graph).items()
        if not is_constant(name)
    }
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    present = {name: described(tensor, tensor.device) for name, tensor in tensors.items()}
    for name in planned | present:
        if planned.get(name) != present.get(name):
            raise ValueError(
                f"The plan is for other weights: {name} is {present.get(name, 'absent')} in the "
                f"model, and {planned.get(name, 'absent')} in the graph. Capture this model."
            )
    for name, parameter in graph.named_parameters():
        if tensors[name] is not parameter:
            raise ValueError(
                f"The graph was captured from another model: {name} is not the same tensor. "
                "Capture this one."
            )
    if change := signature.surroundings.staleness(model):
        raise ValueError(f"The graph is out of date: {change}. Capture it again.")
