"""One call from a model and a budget to a module that trains within it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

import fxmeta
from ckptsolve.executor import Executor
from ckptsolve.link import open_link
from ckptsolve.module import PlannedModule
from ckptsolve.solving import check_solver, solve
from ckptsolve.stages import linearize
from fxmeta.optimizers import OptimizerFactory
from fxmeta.sandbox import Leaves
from fxmeta.signature import normalize_call
from fxmeta.sizes import Sizes
from fxmeta.specs import fetch


def fit(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | str,
    solver: str = "auto",
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = True,
    output: Callable[[Any], Any] | None = None,
    leaves: Leaves = (),
    scratch_dir: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Make a model train on one device within a memory budget, as fast as it can."""
    check_solver(solver)
    settings = _Settings(
        fxmeta.parse_bytes(budget),
        solver,
        optimizer,
        accumulate,
        measure,
        output,
        leaves,
        scratch_dir,
    )
    module = FittedModule(model, settings)
    module.create(*normalize_call(args, kwargs))
    return module


@dataclass(frozen=True)
class _Settings:
    budget: int
    solver: str
    optimizer: OptimizerFactory
    accumulate: bool
    measure: bool
    output: Callable[[Any], Any] | None
    leaves: Leaves
    scratch_dir: str | os.PathLike[str] | None


class FittedModule(PlannedModule):
    """What `fit` returns."""

    _settings: _Settings

    def __init__(self, model: nn.Module, settings: _Settings) -> None:
        super().__init__(model)
        self.keep(_settings=settings)

    def capture(self, args: Any, kwargs: Any) -> fx.GraphModule:
        output, leaves = self._settings.output, self._settings.leaves
        return fxmeta.capture(self.original, args, kwargs, output=output, leaves=leaves)

    def build(self, graph: fx.GraphModule) -> Executor:
        given = self._settings
        stages = linearize(fxmeta.annotate(graph, measure=given.measure))
        link = open_link(graph.meta["signature"].device, given.scratch_dir)
        plan = solve(
            stages,
            budget=given.budget,
            solver=given.solver,
            optimizer=given.optimizer,
            accumulate=given.accumulate,
            measure=given.measure,
            bandwidth=link.bandwidth,
        )
        return Executor(plan, offload_link=link)

    def execute(self, variant: Executor, sizes: Sizes, tensors: list[Tensor]) -> Any:
        graph = variant.plan.stages.graph
        return variant.run(sizes, tensors, {name: fetch(graph, name) for name in variant.named})
