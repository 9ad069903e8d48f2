"""Keeps room in the budget for what a trainer holds beside its model's plan.

A loss that is computed outside the model is the user's code, and running it ahead of time could
change its state. So its room starts as an estimate, and real steps are measured against the budget.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from transformers import Trainer

from ckptsolve.offloading import OffloadedTensor, placement_of
from ckptsolve.placing import idle_bytes
from fxmeta import PlannedModule, TensorSpec, parse_bytes
from fxmeta.calls import PEAK_TOLERANCE, last_plan, plan_again
from fxmeta.costing import local_part, weight_bytes
from fxmeta.graph import tensor_specs
from fxmeta.hardware import Rise, describe_device, format_bytes
from shardruntime.integrations.trainer_batches import batch_bytes
from shardruntime.integrations.trainer_others import OtherModels
from shardruntime.weights import peers_of

# A cross-entropy keeps a shifted copy of its logits and their log-softmax, and makes a gradient.
LOSS_COPIES = 3
# For the scalars of a step: losses, counts, norms and metrics.
SCALAR_BYTES = 2**14


class _MeasuredStep(NamedTuple):
    """One step's. `kind` says whether it trains, and whether gradients were there before it."""

    kind: tuple[bool, bool]
    batch_bytes: int
    resting_bytes: int
    rise: Rise


class TrainerRoom:
    """What one trainer needs beside the plan.

    Args:
        trainer: The trainer.
        options: Those for `parallelize`.
        batch: The bytes of its largest batch.
        reference: A second model that will be sharded too, if there is one.
        loss_share: The part of a loss on the graph's outputs that this rank computes; 0 if the
            loss is the model's own.
    """

    def __init__(
        self,
        trainer: Trainer,
        options: dict[str, Any],
        batch: int,
        reference: nn.Module | None,
        loss_share: float,
    ) -> None:
        self._model, self._options, self._loss_share = trainer.model, options, loss_share
        # With the index that tensors there have, or lack.
        self._device = torch.empty(0, device=trainer.args.device).device
        # The trainer fetches all of a step's batches at once, and its loader one more.
        self._batches = batch * (trainer.args.gradient_accumulation_steps + 1) + SCALAR_BYTES
        self.others = OtherModels(trainer, reference, self._device)
        ranks = trainer.accelerator.num_processes
        self._reference = 0 if reference is None else _sharded_bytes(reference, ranks)
        # What the loss has turned out to need, by whether the model trains.
        self._needed = {True: 0, False: 0}
        # The largest batch that has kept the budget, for each kind of step.
        self._passed: dict[tuple[bool, bool], int] = {}
        self._step: ExitStack | None = None
        self._measured: _MeasuredStep | None = None

    def beside_model(self, graph: fx.GraphModule) -> int:
        """The bytes to leave beside the plan of one of the model's graphs."""
        estimate = int(self._loss_share * _loss_bytes(graph))
        return self._held + self._reference + max(estimate, self._needed[self._model.training])

    def beside_reference(self, graph: fx.GraphModule) -> int:
        """The same for the reference. It runs first, beside what the model keeps between steps."""
        lasting = self._lasting_bytes(self._options["accumulate"])
        return self._held + self._weight_bytes() - self._gradient_bytes() + lasting

    @contextmanager
    def checking(self, planned: PlannedModule[Any]) -> Iterator[None]:
        """Run a step. If its loss takes it over the budget, plan again with room for that."""
        if not self._loss_share or self._options.get("budget") is None:
            yield
            return
        self._measured = None
        try:
            with ExitStack() as self._step:
                yield
        finally:
            self._step = None
        self._judge(planned)

    def begin_loss(self, inputs: Any) -> None:
        """Measure the rest of the step, unless one with as large a batch has kept the budget."""
        step, self._step = self._step, None
        kind, batch = (self._model.training, bool(self._gradient_bytes())), batch_bytes(inputs)
        if step is not None and batch > self._passed.get(kind, -1):
            resting = self._held + self._reference + self._weight_bytes() + self._lasting_bytes()
            with suppress(RuntimeError):  # On the CPU, while torch.profiler is running.
                rise = step.enter_context(Rise(self._device))
                self._measured = _MeasuredStep(kind, batch, resting, rise)

    def _judge(self, planned: PlannedModule[Any]) -> None:
        budget, is_training, peak = parse_bytes(self._options["budget"]), self._model.training, 0
        if self._measured:
            kind, batch, resting, rise = self._measured
            if (peak := resting + rise.peak_bytes) <= (1 + PEAK_TOLERANCE) * budget:
                self._passed[kind], peak = batch, 0
        if peers := peers_of(self._model.parameters()):
            (peak,) = max(peers.gather_numbers([peak]))
        if not peak:
            return
        # A plan for evaluation doesn't count what training has left.
        idle = 0 if is_training else self._lasting_bytes(self._options["accumulate"])
        needed = peak - self._held - self._reference - idle - last_plan(planned).peak_bytes
        self._needed[is_training] = max(needed, self._needed[is_training] + peak - budget)
        plan_again(planned, is_training)
        warnings.warn(
            f"This step took {format_bytes(peak)} of a budget of {format_bytes(budget)}, as "
            f"compute_loss needs {format_bytes(self._needed[is_training])} beside the model. The "
            "next is planned with room for that.",
            stacklevel=1,
        )

    @property
    def _held(self) -> int:
        return self._batches + self.others.nbytes

    def _weight_bytes(self) -> int:
        return weight_bytes(self._model, self._device)

    def _gradient_bytes(self) -> int:
        gradients = (p.grad for p in self._model.parameters() if p.grad is not None)
        pieces = (local_part(gradient) for gradient in gradients)
        return sum(piece.nbytes for piece in pieces if not isinstance(piece, OffloadedTensor))

    def _lasting_bytes(self, accumulate: bool = False) -> int:
        weights = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        specs = {
            n: replace(TensorSpec.of(local_part(p)), requires_grad=True) for n, p in weights.items()
        }
        device, placed = describe_device(self._device), placement_of(weights)
        return idle_bytes(specs, placed, self._options["optimizer"], device, accumulate)


def _loss_bytes(graph: fx.GraphModule) -> int:
    outputs = (s for node in graph.graph.output_node().all_input_nodes for s in tensor_specs(node))
    return LOSS_COPIES * sum(4 * spec.numel for spec in outputs if spec.dtype.is_floating_point)


def _sharded_bytes(model: nn.Module, ranks: int) -> int:
    """What a model takes on each rank, at most, with every weight split on its first dimension."""
    weights = (p.nbytes * -(-len(p) // ranks) // len(p) for p in model.parameters() if p.ndim)
    return sum(weights) + sum(buffer.nbytes for buffer in model.buffers())
