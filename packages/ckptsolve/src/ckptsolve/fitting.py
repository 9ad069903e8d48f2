"""One call from a model and a budget to a module that trains within it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

import fxmeta
from ckptsolve.running import Executor, open_link
from ckptsolve.staging import (
    Plan,
    charge_at_least,
    check_compile,
    check_solver,
    chunk_loss,
    compile_stages,
    linearize,
    solve,
)
from fxmeta.calls import Dispatcher, PlannedModule, watch_held_gradients
from fxmeta.costing import OptimizerFactory
from fxmeta.graph import Sizes, normalize_call
from fxmeta.hardware import available_bytes
from fxmeta.tracing import Leaves, Precision


def fit(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | str | None,
    solver: str = "auto",
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = True,
    output: Callable[[Any], Any] | None = None,
    leaves: Leaves = (),
    precision: Precision = None,
    compile: bool = False,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Make a model train on one device within a memory budget, as fast as it can.

    The result shares the model's weights, is called like it, and gives the same numbers. Its
    `plan` holds the predictions. Smaller inputs run on the same plan; a larger one, `eval()` or
    autocast gets a plan of its own when it is first met.

    Example:
        ```python
        model = ckptsolve.fit(model, kwargs=batch, budget="20GiB", output=lambda out: out.loss)
        model(**batch).backward()
        ```

    Args:
        model: The model, on the device where it is to train.
        args: Positional arguments of the largest batch.
        kwargs: Its keyword arguments.
        budget: Bytes, or text such as `"20GiB"`, for weights, gradients, optimizer state, inputs,
            activations and workspace together. `None` is what the device has free.
        solver: `"rotor"` recomputes, `"pofo"` also offloads, `"chen"` is the square-root baseline,
            and `"auto"` offloads where that clearly gains.
        optimizer: Builds the optimizer that you will use from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        measure: Run each distinct op once on the device, for its time and workspace.
        output: Picks the part of the model's result to keep, so that the rest is never held.
        leaves: Submodules that run as they are: paths, patterns or classes.
        precision: A dtype, such as `"bf16"`, to compute in. Weights and gradients keep theirs.
        compile: Run the light ops of each stage through `torch.compile`.
        scratch_dir: On a CPU, the folder that offloaded tensors go to.

    Raises:
        BudgetError: If nothing fits. The model is left as it was.
        CaptureError: If the model does something that a graph can't reproduce.
    """
    check_solver(solver)
    check_compile(compile, measure)
    nbytes = None if budget is None else fxmeta.parse_bytes(budget)
    capture = partial(fxmeta.capture, output=output, leaves=leaves, precision=precision)
    settings = _Settings(nbytes, solver, optimizer, accumulate, measure, compile, scratch_dir)
    fitter = _Fitter(model, capture, settings)
    if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
        raise ValueError(f"{name} is on the meta device; fit needs real weights")
    with torch.enable_grad():
        fitter.create(*normalize_call(args, kwargs))
    return PlannedModule(fitter)


@dataclass
class _Settings:
    budget: int | None
    solver: str
    optimizer: OptimizerFactory
    accumulate: bool
    measure: bool
    compile: bool
    scratch_dir: str | os.PathLike[str] | None


class _Fitter(Dispatcher):
    def __init__(self, model: nn.Module, capture: Callable[..., Any], settings: _Settings) -> None:
        super().__init__(model)
        self._capture, self._settings = capture, settings

    def capture(self, args: Any, kwargs: Any) -> fx.GraphModule:
        return self._capture(self.model, args, kwargs)

    def build(self, graph: fx.GraphModule) -> Executor:
        given, device = self._settings, graph.meta["signature"].device
        if given.budget is None:
            given.budget = available_bytes(device, self.model)
        offloads = given.solver in ("auto", "pofo")
        plans: list[Plan] = []
        refusals: list[fxmeta.BudgetError] = []

        def annotated(form: fx.GraphModule) -> fx.GraphModule:
            if given.compile:
                form = compile_stages(fxmeta.annotate(form))
            return fxmeta.annotate(form, measure=given.measure)

        def schedule(form: fx.GraphModule) -> None:
            try:
                plans.append(
                    solve(
                        linearize(form),
                        budget=given.budget or 0,
                        solver=given.solver,
                        optimizer=given.optimizer,
                        accumulate=given.accumulate,
                        measure=given.measure,
                        bandwidth=lambda: (
                            offloads and open_link(device, given.scratch_dir).bandwidth
                        ),
                    )
                )
            except fxmeta.BudgetError as error:
                refusals.append(error)

        schedule(plain := annotated(graph))
        if (
            not (plans and plans[0].keeps_everything)
            and (chunked := chunk_loss(graph)) is not graph
        ):
            charge_at_least(chunked := annotated(chunked), plain)
            schedule(chunked)
        if not plans:
            raise min(refusals, key=lambda error: error.minimum_bytes)
        plan = min(plans, key=lambda plan: plan.seconds)
        return Executor(
            plan, offload_link=open_link(device, given.scratch_dir) if plan.transfers else None
        )

    def execute(self, variant: Executor, sizes: Sizes, tensors: list[Tensor]) -> Any:
        plan, given = variant.plan, self._settings
        if not given.accumulate:
            self.watch_gradients(plan.peak_bytes + plan.resting.gradient_bytes, given.budget)
        outputs = variant.run(sizes, tensors, self.weights(plan.stages.graph, variant.named))
        watch_held_gradients(outputs, plan.peak_bytes, given.budget)
        return outputs
