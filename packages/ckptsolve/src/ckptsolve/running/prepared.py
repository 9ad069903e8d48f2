"""What running a plan needs that is the same for every call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ckptsolve.chains import Action
from ckptsolve.running.codegen import Runner, runner_of
from ckptsolve.running.link import OffloadLink
from ckptsolve.running.opening import open_link
from ckptsolve.staging import NodeSequence, Plan


class PreparedPlan:
    """A plan with its lookup tables and generated code.

    Args:
        plan: What to run.
        late: For a weight, the stage with whose backward its gradient is handed to autograd. By
            default that is the first stage that reads it, and it can't be a later one.
        offload_link: Where offloaded tensors go; by default `open_link` of the graph's device.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        late: Mapping[str, int] | None = None,
        offload_link: OffloadLink | None = None,
    ) -> None:
        self.plan, stages = plan, plan.stages
        graph = stages.graph.graph
        self.device: torch.device = stages.graph.meta["signature"].device
        self.placeholders = graph.find_nodes(op="placeholder")
        self.weights: list[fx.Node] = graph.find_nodes(op="get_attr")
        self.named = {str(node.target): node for node in reversed(self.weights)}
        self.returned: Any = graph.output_node().args[0]
        self.numbers = NodeSequence(stages.flow.numbers, stages.flow.numbers)
        self.offloaded = {copy.stage for copy in plan.transfers}
        self.offload_link = offload_link or (open_link(self.device) if self.offloaded else None)
        self.deliveries = self._deliveries(late or {})
        steps = enumerate(plan.schedule)
        self.turn = plan.turn
        self.ends = {step.stage: i + 1 for i, step in steps if step.action is Action.BACKWARD}
        self._runners: dict[tuple[NodeSequence, bool, bool], Runner] = {}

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

    def runner(self, program: NodeSequence, watched: bool, swapping: bool) -> Runner:
        """The generated function for one of the plan's programs."""
        if (key := (program, watched, swapping)) not in self._runners:
            self._runners[key] = runner_of(*key)
        return self._runners[key]
