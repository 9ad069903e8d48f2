"""Runs a model's calls across ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, fx, nn

from fxmeta.calls import Dispatcher, Entry, watch_held_gradients
from fxmeta.graph import Sizes
from shardruntime.running.batches import ADVICE, WholeBatch
from shardruntime.running.executor import RankExecutor, private_symbols
from shardruntime.running.ops import StepFrame
from shardruntime.running.peers import Peers, checksum


class Factory(Protocol):
    """Makes the graph and the program for a call that no variant serves yet. All ranks use it."""

    def capture(self, model: nn.Module, args: Any, kwargs: Any) -> fx.GraphModule:
        """The graph for a call of the whole batch."""

    def build(self, graph: fx.GraphModule, ragged: frozenset[str]) -> RankExecutor:
        """Its program, in which the `ragged` symbols may differ between ranks."""


class RankDispatcher(Dispatcher):
    """Every rank makes the same calls, and so has the same variants."""

    def __init__(self, model: nn.Module, peers: Peers, batch: str, factory: Factory) -> None:
        super().__init__(model)
        self._peers, self._is_local, self._factory = peers, batch == "local", factory
        self._has_rows: dict[str, bool] = {}

    def capture(self, args: Any, kwargs: Any) -> fx.GraphModule:
        return self._factory.capture(self.model, args, kwargs)

    def capture_widely(self, args: Any, kwargs: Any) -> fx.GraphModule:
        widely: Callable[..., fx.GraphModule] = super().capture_widely
        return self._peers.together(lambda: widely(args, kwargs))

    def build(self, graph: fx.GraphModule) -> RankExecutor:
        return self._factory.build(graph, frozenset())

    def plan_for(self, args: Any, kwargs: Any) -> RankExecutor:
        """The program for the example."""
        if self._is_local:
            return self._entry_for(self._whole_batch(args, kwargs)).variant  # type: ignore[no-any-return]
        return self.create(args, kwargs).entry.variant  # type: ignore[no-any-return]

    def settle(self, peers: Peers) -> None:
        """Take up the mesh that the planner chose, once the model's weights are on it."""
        self._peers = peers
        self.entries[0].state = self.state()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_local:
            return self._call_with_own_rows(args, kwargs)
        return super().call(*args, **kwargs)

    def execute(self, variant: RankExecutor, sizes: Sizes, tensors: list[Tensor]) -> Any:
        peers = self._peers
        if not variant.is_checked:
            signature = variant.graph.meta["signature"]
            facts = dict(zip(signature.tensor_names, map(checksum, tensors), strict=True))
            advice = "Give all ranks the same batch, or pass batch='local' to parallelize."
            peers.agree(facts | {"the sizes and counts": dict(sizes)}, advice)
        seed = peers.gather_numbers([_draw_seed()])[0][0] if variant.draws else 0
        return self._run(variant, sizes, tensors, seed, None)

    def _run(
        self, program: RankExecutor, sizes: Sizes, tensors: list[Tensor], seed: int, rows: Any
    ) -> Any:
        peers, program.is_checked = self._peers, True
        if getattr(program.plan, "accumulate", True) is False:
            self.watch_gradients(
                program.plan.peak_bytes + program.executor.plan.resting.gradient_bytes,
                program.plan.budget,
            )
        mesh = tuple(peers.mesh.shape)
        frame = StepFrame(sizes, mesh, peers.coordinate, peers.transport, rows, seed)
        tensors = [tensor.to(peers.device, non_blocking=True) for tensor in tensors]
        outputs = program.run(frame, tensors, self.weights(program.graph, program.executor.named))
        if self._is_local:
            outputs = [_averaged(output, 1 / peers.mesh.size()) for output in outputs]
        if budget := getattr(program.plan, "budget", None):
            watch_held_gradients(outputs, program.plan.peak_bytes, budget)
        return outputs

    def _whole_batch(self, args: Any, kwargs: Any) -> WholeBatch:
        mine = WholeBatch.of_example((args, kwargs), self._peers.mesh.size(), self._has_rows)
        # The generator moves on only if a variant draws, as it would for the model itself.
        with torch.random.fork_rng([]):
            seed = _draw_seed()
        return mine.among(self._peers, (self.model.training, torch.is_grad_enabled()), seed)

    def _call_with_own_rows(self, args: Any, kwargs: Any) -> Any:
        peers, batch = self._peers, self._whole_batch(args, kwargs)
        entry = self._entry_for(batch)
        program: RankExecutor = entry.variant
        if program.draws:
            _draw_seed()
        if not program.is_checked and len(batch.shapes) == 1:
            named = zip(entry.signature.names, batch.leaves, batch.has_rows, strict=True)
            whole = {n: checksum(t) for n, t, rows in named if isinstance(t, Tensor) and not rows}
            peers.agree(whole, ADVICE)
        match = entry.bind(*batch.calls()[0])
        assert match is not None
        rows = None
        if len(set(batch.rows)) > 1:
            rows = (
                batch.batch_symbol(entry.signature),
                torch.tensor(batch.rows).view(peers.mesh.shape),
            )
        outputs = self._run(program, match.sizes, batch.tensors, batch.seed, rows)
        return entry.signature.restore(outputs)

    def _entry_for(self, batch: WholeBatch) -> Entry:
        """Every rank knows every rank's sizes, so all choose alike."""
        state, largest = self.state(), batch.largest()

        def covers(entry: Entry) -> bool:
            is_even = len(set(batch.rows)) == 1 or batch.batch_symbol(entry.signature)
            return bool(is_even) and all(self.covers(entry, *call) for call in batch.calls())

        def keeps_apart(entry: Entry) -> bool:
            ragged = batch.ragged_symbols(entry.signature)
            return not ragged or ragged <= private_symbols(entry.variant.graph)

        for entry in self.entries:
            is_planned = entry.state == state and entry.bind(*largest, guarded=False)
            if is_planned and keeps_apart(entry) and covers(entry):
                return self.used(entry)
        graph = self.capture_widely(*batch.largest(apart=True))
        entry = Entry(state, graph, None)
        if covers(entry):
            entry.variant = self._factory.build(
                graph, frozenset(batch.ragged_symbols(entry.signature))
            )
            if keeps_apart(entry):
                return self.used(entry)
        raise ValueError(
            f"The ranks' batches differ in size (rows: {batch.rows}) in a way that this model's "
            "code doesn't allow, as when it loops over rows or calls int() on a size. Pad them to "
            "one shape, or drop the last batch."
        )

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
