"""What running a plan needs that is the same for every call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import fx

from ckptsolve.chains import Action
from ckptsolve.offloading import open_link
from ckptsolve.running.codegen import StageFunction, stage_function
from ckptsolve.running.fetching import Timetable
from ckptsolve.running.functions import watched_functions
from ckptsolve.running.rereads import reread_nodes
from ckptsolve.staging import NodeSequence, Plan, Streaming
from fxmeta import RestingMemory
from fxmeta.costing import trained_weights
from fxmeta.graph import signature_of


def resident_gradient_bytes(resting: RestingMemory, streaming: Streaming | None) -> int:
    """The room that gradients from an earlier batch take on the device, at most."""
    if streaming is None:
        return resting.gradient_bytes
    return resting.gradient_bytes - streaming.resting["gradients"] + streaming.adding_bytes


class PreparedPlan:
    """A plan with its lookup tables and generated code.

    Args:
        plan: What to run.
        late: For a weight, the stage with whose backward its gradient is handed to autograd. By
            default that is the first stage that reads it, and it can't be a later one.
        scratch_dir: On a CPU, the folder that offloaded tensors go to.
        streaming: When offloaded weights and gradients travel; by default as the plan has it.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        late: Mapping[str, int] | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        streaming: Streaming | None = None,
    ) -> None:
        self.plan, stages = plan, plan.stages
        self.graph, graph = stages.graph, stages.graph.graph
        self.graphs = [self.graph]
        self.streaming = streaming or plan.streaming
        self.gradient_bytes = resident_gradient_bytes(plan.resting, self.streaming)
        self.device: torch.device = signature_of(stages.graph).device
        self.placeholders = graph.find_nodes(op="placeholder")
        self.weights: list[fx.Node] = graph.find_nodes(op="get_attr")
        self.named = {str(node.target): node for node in reversed(self.weights)}
        self.weight_names = tuple(self.named)
        self.trained_names = tuple(trained_weights(self.graph))
        self.returned: Any = graph.output_node().args[0]
        self.numbers = NodeSequence(stages.flow.numbers, stages.flow.numbers)
        self.offloaded = {copy.stage for copy in plan.transfers}
        self.offload_link = open_link(self.device, scratch_dir) if self.offloaded else None
        if self.offload_link is not None:
            self.offload_link.reserve(plan.offloaded_bytes)
        self.deliveries = self._deliveries(late or {})
        self.swaps = watched_functions(self.graph)
        self.rereads = reread_nodes(plan)
        steps = enumerate(plan.schedule)
        self.turn = plan.turn
        self.ends = {step.stage: i + 1 for i, step in steps if step.action is Action.BACKWARD}
        self._functions: dict[tuple[NodeSequence, bool, bool], StageFunction] = {}

    @cached_property
    def timetable(self) -> Timetable:
        """For calls that have offloaded weights, as a later plan may give any."""
        return Timetable(self.plan, self.streaming)

    def _deliveries(self, late: Mapping[str, int]) -> dict[int, list[fx.Node]]:
        stages = self.plan.stages
        stage_of = {n: stage for stage, nodes in enumerate(stages.finished_at()) for n in nodes}
        for name, stage in late.items():
            if name not in self.named:
                raise ValueError(f"late names {name!r}, which is not a weight of the graph")
            if not 0 <= stage <= stage_of.get(self.named[name], len(stages) - 1):
                raise ValueError(f"the gradient of {name} is not complete at stage {stage}")
            stage_of[self.named[name]] = stage
        deliveries: dict[int, list[fx.Node]] = {}
        for node, stage in stage_of.items():
            deliveries.setdefault(stage, []).append(node)
        return deliveries

    def function_of(self, sequence: NodeSequence, watched: bool, swapping: bool) -> StageFunction:
        """The generated function for one of the plan's sequences."""
        if (key := (sequence, watched, swapping)) not in self._functions:
            self._functions[key] = stage_function(*key)
        return self._functions[key]
