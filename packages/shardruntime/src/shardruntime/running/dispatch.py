"""Runs a model's calls across ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from fxmeta.calls import Binding, Demand, Dispatcher, Variant
from fxmeta.graph import BatchDims, BatchFinder, CallArguments
from shardruntime.running.batches import ADVICE, LocalDemand, WholeBatch
from shardruntime.running.executor import RankExecutor
from shardruntime.running.ops import StepFrame
from shardruntime.running.peers import Peers, checksum


class RankDispatcher(Dispatcher[RankExecutor]):
    """Every rank makes the same calls, and so has the same variants."""

    def __init__(
        self, model: nn.Module, peers: Peers, batch: str, batch_dims: BatchDims = None
    ) -> None:
        super().__init__(model)
        self.peers, self._is_local = peers, batch == "local"
        self.finder = BatchFinder(batch_dims, model)

    def adopt(self, runner: RankExecutor) -> None:
        self.finder.follow(runner.graph)
        super().adopt(runner)

    def capture_widely(self, call: CallArguments) -> fx.GraphModule:
        return self.peers.together(partial(super().capture_widely, call))

    def plan_for(self, call: CallArguments) -> Variant[RankExecutor]:
        """The variant for a call, without running it."""
        demand = LocalDemand(self._whole_batch(call)) if self._is_local else Demand([call])
        return self.lookup(demand)[0]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self._call_with_own_rows if self._is_local else self._call_with_whole_batch
        return run((args, kwargs))

    def _call_with_whole_batch(self, call: CallArguments) -> Any:
        variant, (sizes, tensors) = self.lookup(Demand([call]))
        if not variant.runner.is_checked:
            names = variant.signature.tensor_names
            facts = dict(zip(names, map(checksum, tensors), strict=True))
            advice = "Give all ranks the same batch, or pass batch='local' to parallelize."
            self.peers.agree(facts | {"the sizes and counts": dict(sizes)}, advice)
        seed = self.peers.gather_numbers([_draw_seed()])[0][0] if variant.runner.draws else 0
        return self._run_on_rank(variant, Binding(sizes, tensors), seed, None)

    def _call_with_own_rows(self, call: CallArguments) -> Any:
        batch = self._whole_batch(call)
        variant, (sizes, _) = self.lookup(LocalDemand(batch))
        if variant.runner.draws:
            _draw_seed()
        if not variant.runner.is_checked:
            self.peers.agree(batch.checksums(math.inf), ADVICE)
        rows = batch.differences(variant, self.peers.mesh.shape)
        return self._run_on_rank(variant, Binding(sizes, batch.tensors), batch.seed, rows)

    def _whole_batch(self, call: CallArguments) -> WholeBatch:
        # The generator moves on only if a variant draws, as it would for the model itself.
        with torch.random.fork_rng([]):
            seed = _draw_seed()
        mode = self.model.training, torch.is_grad_enabled()
        return WholeBatch.among(call, self.finder, self.peers, mode, seed)

    def _run_on_rank(
        self, variant: Variant[RankExecutor], inputs: Binding, seed: int, rows: Any
    ) -> Any:
        peers, variant.runner.is_checked = self.peers, True
        mesh = tuple(peers.mesh.shape)
        frame = StepFrame(inputs.sizes, mesh, peers.coordinate, peers.transport, rows, seed)
        tensors = [tensor.to(peers.device, non_blocking=True) for tensor in inputs.tensors]

        def forward(weights: Mapping[str, Tensor]) -> Any:
            outputs = variant.runner.run(frame, tensors, weights)
            if self._is_local:
                return [_averaged(output, 1 / peers.mesh.size()) for output in outputs]
            return outputs

        return self.run(variant, forward)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A parallel module can't be copied or pickled. Save its state_dict with "
            "torch.distributed.checkpoint."
        )


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _averaged(output: Any, share: float) -> Any:
    """Each rank's loss counts for its share, as with DDP."""
    needs_gradient = isinstance(output, Tensor) and output.requires_grad and share != 1
    return _ScaledGradient.apply(output, share) if needs_gradient else output


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, share: float) -> Tensor:
        ctx.share = share
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.share, None
