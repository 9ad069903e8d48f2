"""One call from a model and a budget to a module that trains within it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import fx, nn

import fxmeta
from ckptsolve.batching import Batchings, MicroBatches, check_micro_batches
from ckptsolve.offloading import Residence, default_host_budget, fixed_values, open_link
from ckptsolve.placing import (
    Offloading,
    OffloadingBatchings,
    check_offload,
    idle_bytes,
    with_offloading,
)
from ckptsolve.running import (
    DeviceDispatcher,
    DeviceRunner,
    executor_for,
)
from ckptsolve.staging import (
    Branch,
    Plan,
    ScheduleOptions,
    check_compile,
    check_solver,
    plan_within,
    smallest_plan,
)
from fxmeta import PlannedModule
from fxmeta.calls import Demand, beside_reserve
from fxmeta.costing import (
    OptimizerFactory,
    given_bytes,
    lasting_bytes,
    measuring_within,
    trained_weights,
    value_facts,
    warn_of_leaves,
    weight_bytes,
)
from fxmeta.graph import (
    BatchDims,
    BatchFinder,
    CallArguments,
    TensorSpec,
    mark_rows_if_suited,
    normalize_call,
    signature_of,
)
from fxmeta.hardware import (
    available_bytes,
    budget_within,
    describe_device,
    largest_budget,
    release_cached,
)
from fxmeta.tracing import TILED_MASKS_FROM, Leaves, Precision, tile_masks


def fit(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | str | None,
    batch_dims: BatchDims = None,
    solver: str = "auto",
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    measure: bool = True,
    output: Callable[[Any], Any] | None = None,
    leaves: Leaves = (),
    precision: Precision = None,
    compile: bool = False,
    scratch_dir: str | os.PathLike[str] | None = None,
    host_budget: int | str | None = None,
    micro_batches: MicroBatches = "auto",
    offload: str = "activations",
) -> PlannedModule[Plan]:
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
            activations and workspace together. `None` is what the device has free, and a GPU
            never gets more than that.
        batch_dims: As for `shardruntime.parallelize`. Micro-batches are cut along it.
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
        host_budget: The most that is offloaded, to host memory or to that folder. By default it
            is three quarters of what is free there.
        micro_batches: The number of parts to run the batch in, with the whole batch's numbers.
            `"auto"` splits it where that is faster than recomputing, and draws the same numbers.
        offload: What may leave the device: `"activations"`, `"none"`, or `"all"`, which adds
            weights, gradients and optimizer state where the budget needs that.

    Raises:
        BudgetError: If nothing fits. The model is left as it was.
        CaptureError: If the model does something that a graph can't reproduce.
    """
    check_solver(solver)
    check_offload(offload)
    check_micro_batches(micro_batches)
    check_compile(compile, measure)
    BatchFinder(batch_dims, model).check(normalize_call(args, kwargs))
    nbytes = None if budget is None else fxmeta.parse_bytes(budget)
    capture = partial(fxmeta.capture, output=output, leaves=leaves, precision=precision)
    host = None if host_budget is None else fxmeta.parse_bytes(host_budget)
    settings = _Settings(
        nbytes,
        solver,
        optimizer,
        accumulate,
        measure,
        compile,
        scratch_dir,
        host,
        micro_batches,
        batch_dims,
        offload,
    )
    fitter = _Fitter(model, capture, settings)
    if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
        raise ValueError(f"{name} is on the meta device; fit needs real weights")
    with torch.enable_grad():
        fitter.lookup(Demand([normalize_call(args, kwargs)]))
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
    host_budget: int | None = None
    micro_batches: MicroBatches = "auto"
    batch_dims: BatchDims = None
    offload: str = "activations"


class _Fitter(DeviceDispatcher):
    """Plans each new way of calling the model."""

    # The weights that any plan has trained. The optimizer has state for them from then on.
    _trained: frozenset[str] = frozenset()

    # Modules that users have pickled name this class, `_Settings`, and their attributes.
    def __init__(self, model: nn.Module, capture: Callable[..., Any], settings: _Settings) -> None:
        super().__init__(model)
        self._capture, self._settings = capture, settings

    def _start(self) -> None:
        super()._start()
        self._residence = Residence(self.model)

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in super().__getstate__().items() if key != "_residence"}

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._residence.settle()
        return super().call(*args, **kwargs)

    def capture(self, call: CallArguments) -> fx.GraphModule:
        graph = self._capture(self.model, *call)
        return tile_masks(graph, TILED_MASKS_FROM[describe_device(signature_of(graph).device).kind])

    def spare_bytes(self) -> float:
        budget, on = self._settings.budget, next((p.device for p in self.model.parameters()), None)
        room = 0 if budget is None or on is None else self._room(budget, on)
        return room if room > 0 else math.inf

    def _room(self, budget: int, on: torch.device) -> int:
        """What the budget leaves beside the model and its optimizer."""
        device, optimizer = describe_device(on), self._settings.optimizer
        held = weight_bytes(self.model, on)
        held += lasting_bytes(
            optimizer, self._specs(self._trained - self._residence.placement.states), device
        )
        return budget - device.reserve_bytes(budget) - held

    def build(self, graph: fx.GraphModule, ragged: frozenset[str]) -> DeviceRunner:
        given, on = self._settings, signature_of(graph).device
        if given.budget is None or not self.variants:
            available = available_bytes(on, self.model, is_given=given.budget is not None)
            largest = largest_budget(on, available, given.budget)
            given.budget = budget_within(on, largest, given.budget)
        if given.host_budget is None:
            given.host_budget = default_host_budget(on, given.scratch_dir)

        def bandwidth() -> float:
            return open_link(on, given.scratch_dir).bandwidth

        options = ScheduleOptions(
            given.solver,
            given.optimizer,
            given.accumulate,
            given.measure,
            bandwidth,
            0 if given.offload == "none" else given.host_budget,
        )
        device = describe_device(on)
        with (
            beside_reserve(graph, given.budget) as budget,
            measuring_within(self._room(budget, on) - given_bytes(graph)),
        ):
            mark_rows_if_suited(graph, BatchFinder(given.batch_dims, self.model))
            batchings = Batchings(fxmeta.annotate(graph), options, given.compile)
            warn_of_leaves(value_facts(graph, device))
            trained = frozenset(trained_weights(graph))
            plan = self._plan(batchings, budget, self._trained - trained)
        release_cached(on)
        runner = executor_for(plan, given.scratch_dir)
        if given.offload == "all":
            self._residence.reserve(plan.streaming, on, given.scratch_dir)
            self._residence.extend(plan.streaming)
            self._residence.settle()
        self._trained |= trained
        return runner

    def _plan(self, batchings: Batchings, budget: int, untrained: frozenset[str]) -> Plan:
        """The `untrained` weights keep what earlier calls have left for them."""
        given, device, placed = self._settings, batchings.device, self._residence.placement
        specs = {n: TensorSpec.of(p) for n, p in self.model.named_parameters() if n in untrained}
        idle = idle_bytes(specs, placed, given.optimizer, device, given.accumulate)
        host = batchings.options.host_budget
        limits = Offloading(
            device.peak_within(budget) - idle, host, placed, fixed_values(self.model)
        )
        branches = methodcaller("branches", given.micro_batches, not self.variants)
        root = Branch(expand=partial(branches, batchings))
        if given.offload == "all":
            root = with_offloading(
                root, lambda: branches(OffloadingBatchings(batchings, limits)), limits
            )

        def advice(smallest: Plan) -> str:
            unlimited = replace(limits, limit=0, host_bytes=math.inf)
            found = OffloadingBatchings(batchings, unlimited)
            plan, peak = smallest_plan(
                Branch(expand=partial(found.branches, smallest.micro_batches)), given.measure
            )
            has_all = given.offload == "all"
            return found.placer.advice(
                peak, plan.host_bytes, smallest.peak_bytes, has_all, host, idle
            )

        return plan_within(root, budget, device, given.measure, idle, advice)

    def _specs(self, names: frozenset[str]) -> list[TensorSpec]:
        return [TensorSpec.of(p) for name, p in self.model.named_parameters() if name in names]
