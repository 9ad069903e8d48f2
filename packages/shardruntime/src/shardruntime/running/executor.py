"""What one rank runs for one graph."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

import ckptsolve
from ckptsolve.running import Execution, Executor, Owners, trained_inputs
from ckptsolve.staging import Streaming, merge_stages
from fxmeta import StepPlan
from fxmeta.costing import opaque_in, trained_weights
from fxmeta.graph import node_meta, read_symbols_in, tensor_specs
from shardruntime import _torch
from shardruntime.running.deferring import Deferral, Placements, deferrable_in
from shardruntime.running.dtensors import strided_as, warn_of_copied_data
from shardruntime.running.exchange import Bucket, BucketSchedule, Exchange
from shardruntime.running.ops import Seeded, StepFrame
from shardruntime.running.rank_graph import strategy_of
from shardruntime.running.user_code import watched_user_code
from shardsolve import Strategy
from shardsolve.spmd import idle_results, is_idle


class RankExecutor:
    """A scheduled per-rank graph with its buckets.

    Attributes:
        plan: What the module shows as its plan.
        summed: In a body, the weights whose gradients autograd adds to leaves.
        draws: Whether it needs a seed.
        always_draws: Whether more than its unsplit leaves may use that.
    """

    def __init__(
        self,
        schedule: ckptsolve.Plan,
        buckets: Sequence[Bucket],
        plan: StepPlan,
        scratch_dir: str | os.PathLike[str] | None = None,
        is_body: bool = False,
        streaming: Streaming | None = None,
    ) -> None:
        self.plan, self.graph = plan, schedule.stages.graph
        self.graphs = [self.graph]
        self.summed = _read_as_they_are(self.graph) if is_body else []
        if not (streaming or schedule.streaming):  # Its copies are due at any step.
            schedule, buckets = _with_fewer_stages(schedule, buckets, self.summed)
        self.bucket_schedule = BucketSchedule(self.graph, buckets)
        seeded = [node.target for node in self.graph.graph.nodes if isinstance(node.target, Seeded)]
        self.draws = bool(seeded)
        self.always_draws = any(op.axes or not opaque_in(op) for op in seeded)
        self.skippable: dict[Strategy, list[fx.Node]] = {}
        for node in self.graph.graph.nodes:
            strategy = strategy_of(self.graph, node)
            if strategy and not any(node_meta(node).get("messages", ())):
                self.skippable.setdefault(strategy, []).append(node)
        cuts = {s: [cut for f in s.part.factors for cut in f.cuts] for s in self.skippable}
        # Whether a rank has any of what a mask picks shows only as the graph runs.
        self.undecided = {s for s in cuts if read_symbols_in(n for n, _ in cuts[s])}
        known = (cut for s in cuts.keys() - self.undecided for cut in cuts[s])
        self.cuts = {cut for cut in known if not isinstance(cut[0], int)}
        self.user_code = watched_user_code(self.graph)
        late = late_deliveries(schedule, buckets, self.bucket_schedule.weight_of)
        self.executor = Executor(schedule, late=late, scratch_dir=scratch_dir, streaming=streaming)
        self.weight_names = self.executor.weight_names
        self.trained_names = self.executor.trained_names
        self.gradient_bytes = self.executor.gradient_bytes

    @cached_property
    def deferrable(self) -> dict[str, Placements]:
        """The weights whose reduction may wait under `no_sync()`."""
        return deferrable_in(self.graph, self.plan)

    def run(self, frame: StepFrame, tensors: list[Tensor], weights: Mapping[str, Tensor]) -> Any:
        """Run forward on this rank's pieces, and give the graph's flat outputs."""
        warn_of_copied_data()
        pieces = {
            name: _torch.local_tensor(weight) if isinstance(weight, DTensor) else weight
            for name, weight in weights.items()
        }
        exchange, swaps = self._hooks(frame, pieces)
        for weight in weights.values():
            _torch.reconnect_gradient_hooks(weight)
        owners = Owners(
            weights, partial(_owners_gradient, exchange.buffers, frame.deferral), _linked
        )
        return self.executor.run(frame, tensors, pieces, hooks=exchange, owners=owners, swaps=swaps)

    def start(
        self,
        frame: StepFrame,
        tensors: list[Tensor],
        pieces: Mapping[str, Tensor],
        leaves: Mapping[str, Tensor],
        sums: Mapping[str, Tensor],
        records: bool,
        draws: bool,
    ) -> tuple[Execution, list[Any]]:
        """`Executor.start` for a micro-batch, on this rank's pieces."""
        exchange, swaps = self._hooks(frame, pieces)
        return self.executor.start(
            frame,
            tensors,
            pieces,
            records=records,
            draws=draws,
            leaves=leaves,
            sums=sums,
            hooks=exchange,
            swaps=swaps,
        )

    def _hooks(
        self, frame: StepFrame, pieces: Mapping[str, Tensor]
    ) -> tuple[Exchange, dict[fx.Node, Any]]:
        # The exchange gets a frame of its own: a cycle would leave its buffers to the collector.
        own = StepFrame(frame, frame.mesh, frame.coordinate, frame.transport, frame.rows)
        frame.exchange = exchange = Exchange(self.bucket_schedule, pieces, own, frame.deferral)
        return exchange, self.bucket_schedule.skipped | self.user_code | self._idle_ops(frame)

    def _idle_ops(self, frame: StepFrame) -> dict[fx.Node, Any]:
        ways = dict.fromkeys(self.undecided, _idle_if_empty)
        if not all(frame.bounds(*cut)[1] for cut in self.cuts):
            ways |= {s: _idle for s in self.skippable if s not in ways and is_idle(s, frame)}
        return {
            node: partial(way, node, strategy, frame)
            for strategy, way in ways.items()
            for node in self.skippable[strategy]
        }


def _read_as_they_are(graph: fx.GraphModule) -> list[str]:
    """The trained weights that no conversion reads."""
    converted = {node_meta(node).get("weight") for node in graph.graph.nodes}
    return [name for name in trained_weights(graph) if name not in converted]


def _with_fewer_stages(
    schedule: ckptsolve.Plan, buckets: Sequence[Bucket], summed: Container[str]
) -> tuple[ckptsolve.Plan, list[Bucket]]:
    """Keep only the cuts at which a bucket moves, or at which gradients have to be handed over."""
    steps, needed = schedule.steps, set()
    for bucket in buckets:
        for step in (steps[bucket.start], steps[bucket.finish]):
            # A gather comes before its step, and a reduction after.
            is_on_the_right = not (bucket.backward or step.action.is_forward)
            needed.add(step.stage + is_on_the_right)
    delayed = {name for bucket in buckets if bucket.backward for name in bucket.nodes}
    for stage, sources in enumerate(schedule.stages.finished_at()):
        # Without a bucket, a gradient is added to the last step's, and freed, at this cut.
        readers = (
            user.name for node in sources if node.target not in summed for user in node.users
        )
        if schedule.accumulate and not delayed.issuperset(readers):
            needed.add(stage)
    merged, moved = merge_stages(schedule, needed)
    return merged, [b._replace(start=moved[b.start], finish=moved[b.finish]) for b in buckets]


def late_deliveries(
    schedule: ckptsolve.Plan, buckets: Sequence[Bucket], weight_of: Mapping[str, str]
) -> dict[str, int]:
    """For each weight that buckets reduce, the stage after whose backward its gradient is whole."""
    first_reader = {
        str(node.target): stage
        for node, (stage, _) in schedule.stages.gradient_stages.items()
        if node.op == "get_attr"
    }
    late: dict[str, int] = {}
    for bucket in buckets:
        if bucket.backward:
            stage = schedule.steps[bucket.finish].stage
            for name in map(weight_of.__getitem__, bucket.nodes):
                late[name] = min(late.get(name, first_reader[name]), stage)
    return late


def _idle(node: fx.Node, strategy: Strategy, frame: StepFrame, *args: Any, **kwargs: Any) -> Any:
    # Exactly the inputs that get a gradient on other ranks must get one here.
    inputs = trained_inputs(node, (*args, *kwargs.values()))
    results = idle_results(strategy, frame, inputs, tensor_specs(node)[0].device)
    return tuple(results) if isinstance(node_meta(node)["spec"], tuple) else results[0]


def _idle_if_empty(
    node: fx.Node, strategy: Strategy, frame: StepFrame, *args: Any, **kwargs: Any
) -> Any:
    if is_idle(strategy, frame):
        return _idle(node, strategy, frame, *args, **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _linked(weight: Tensor) -> Tensor:
    """A rank's piece, through which a gradient reaches the parameter."""
    return _Piece.apply(weight) if isinstance(weight, DTensor) else weight


def _owners_gradient(
    buffers: Container[Any], deferral: Deferral | None, weight: Tensor, found: list[Tensor]
) -> Tensor:
    if deferral is None or not deferral.waits(weight):
        return _stored_as(buffers, weight, found)
    own = found.pop().to(weight.dtype).contiguous().data
    return deferral.partial(weight, own.clone() if _torch.shares_storage(own) else own)


def _stored_as(buffers: Container[Any], weight: Tensor, found: list[Tensor]) -> Tensor:
    """A weight's gradient, from that of this rank's piece, which is taken out of the list.

    Autograd copies a gradient that something else holds too, as both terms of a sum do. It can't
    see that inside a `DTensor`. Only the gradients in a bucket's buffer may share a storage.
    """
    if not isinstance(weight, DTensor):
        return found.pop()
    piece = strided_as(_torch.local_tensor(weight), found.pop()).data
    if piece.untyped_storage() not in buffers and _torch.shares_storage(piece):
        piece = piece.clone()
    return _torch.like(weight, piece)


class _Piece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.parameter = parameter
        return _torch.local_tensor(parameter).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else _stored_as((), ctx.parameter, [gradient])
