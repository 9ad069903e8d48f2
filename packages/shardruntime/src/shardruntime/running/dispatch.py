"""Runs a model's calls across ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fxmeta.calls import PLAINLY, Binding, Demand, Dispatcher, Variant
from fxmeta.graph import BatchDims, BatchFinder, CallArguments
from fxmeta.state import Structure
from shardruntime.running.agreement import Agreement
from shardruntime.running.batches import FAILED, LocalDemand, WholeBatch
from shardruntime.running.deferring import Deferral
from shardruntime.running.eager import eager_use
from shardruntime.running.gathering import stored_weights, whole_value, with_gradient
from shardruntime.running.local_gradients import (
    inputs_averaged_later,
    joined_rows,
    with_scaled_gradient,
)
from shardruntime.running.ops import StepFrame
from shardruntime.running.peers import Peers, number_for, summaries
from shardruntime.running.split_executor import RankRunner
from shardruntime.running.wrappers import refuse_wrapper

UNPLANNED, UNCAPTURED = -1, -2
Chosen = tuple[Variant[RankRunner], Binding]


class Proposal(NamedTuple):
    """What one rank is about to run, as numbers that the ranks compare."""

    graph: int
    values: int
    batch: int
    runner: int
    seed: int


class RankDispatcher(Dispatcher[RankRunner]):
    """Every rank makes the same calls, and all run the same plan or all raise."""

    def __init__(
        self, model: nn.Module, peers: Peers, batch: str, batch_dims: BatchDims = None
    ) -> None:
        super().__init__(model)
        self.peers, self._is_local = peers, batch == "local"
        self.finder = BatchFinder(batch_dims, model)
        self._agreement = Agreement(model, self._is_local)
        self._stored: dict[str, Any] | None = None
        # Ranks plan together, so a runner has the same number on all.
        self._serials: WeakKeyDictionary[RankRunner, int] = WeakKeyDictionary()
        self._runners = self._seed = 0
        self._batches_differ = self._defers = self._has_deferred = False

    def adopt(self, runner: RankRunner) -> None:
        self.finder.follow(runner.graph)
        super().adopt(runner)
        self._stored, self._agreement.has_buffers = _stored_layouts(self.model), True

    def accept_weights(self) -> None:
        """Go on with the shards that have just replaced the weights of the first variant."""
        graph = self.variants[0].graph
        # The old ones are empty now, and the graph may be planned again.
        for name in dict(graph.named_parameters()):
            owner, _, leaf = name.rpartition(".")
            graph.get_submodule(owner).register_parameter(leaf, self.model.get_parameter(name))
        self.variants[0].structure = self.structure = Structure(self.model)
        self.variants[0].signature.surroundings.guards.accept_tensors()
        self._stored, self._agreement.has_buffers = _stored_layouts(self.model), True

    def check_weights(self) -> None:
        before, now = self._stored, _stored_layouts(self.model)
        for name in before | now if before is not None else ():
            if before is not None and before.get(name) != now.get(name):
                raise ValueError(
                    f"The parameter {name} has been added, removed, replaced or tied since the "
                    "model was sharded. Change layers before parallelize, and set values with "
                    "copy_ or load_state_dict."
                )

    def lookup(self, demand: Demand) -> tuple[Variant[RankRunner], Binding]:
        """Each rank chooses by itself, and then all compare what they are about to run."""
        if self.peers.mesh.size() == 1:
            self._seed = _next_seed()
            return super().lookup(demand)
        variant, inputs, rows = self._propose(demand, lambda: self.find(demand))
        if len({row.graph for row in rows}) > 1:
            # Their histories may differ, and with them their examples and scheduled numbers.
            self.changing.update(*self.peers.gather(self.changing))
            # And so may their own rows' values. Those are checked, so any rank's will do.
            answers = self.peers.gather(variant.answers)
            if any(other != answers[0] for other in answers):
                masks = {q: x for q, x in demand.answers.items() if q.is_of_mask}
                demand.switches_masks = bool(masks)
                demand.answers = {q: x for q, x in answers[0].items() if not q.is_of_mask} | masks
            variant, inputs, rows = self._propose(demand, lambda: None)
        if len({(row.graph, row.values) for row in rows}) > 1:
            self._agreement.name_difference(self.peers, variant, inputs, demand.calls[demand.own])
        self._seed = rows[0].seed
        # Ranks may plan from different examples, so this is raised only when a call runs.
        self._batches_differ = len({row.batch for row in rows}) > 1
        plan_anew = any(row.runner != rows[0].runner or row.runner == UNPLANNED for row in rows)
        self.complete(variant, demand, plan_anew)
        if plan_anew:
            self._serials[variant.runner] = self._runners = self._runners + 1
        return variant, inputs

    def _propose(
        self, demand: Demand, find: Callable[[], Chosen | None]
    ) -> tuple[Variant[RankRunner], Binding, list[Proposal]]:
        found, rows = self._exchange(find)
        if any(row.graph == UNCAPTURED for row in rows):
            if isinstance(demand, LocalDemand):
                demand.gather_values(self.peers)
            found, rows = self._exchange(lambda: found or self.draft(demand))
        assert found
        return *found, rows

    def _exchange(
        self, choose: Callable[[], Chosen | None]
    ) -> tuple[Chosen | None, list[Proposal]]:
        try:
            mine = Proposal(UNCAPTURED, 0, 0, UNPLANNED, 0)
            if found := choose():
                variant, inputs = found
                serial = self._serials.get(variant.runner, 0) if variant.is_planned else UNPLANNED
                numbers = self._agreement.numbers(variant, inputs)
                batch = 0 if self._is_local else number_for(_batch_facts(variant, inputs))
                mine = Proposal(*numbers, batch, serial, _next_seed())
        except Exception as error:  # The others are waiting for this rank's proposal.
            self.peers.gather_numbers([FAILED] * len(Proposal._fields))
            self.peers.share_failure(error)
            raise
        rows = [Proposal(*row) for row in self.peers.gather_numbers(mine)]
        if any(row.graph == FAILED for row in rows):
            self.peers.share_failure(None)
        return found, rows

    def plan_for(self, call: CallArguments) -> Variant[RankRunner]:
        """The variant for a call, without running it."""
        demand = LocalDemand(self._whole_batch(call)) if self._is_local else Demand([call])
        return self.lookup(demand)[0]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self._call_with_own_rows if self._is_local else self._call_with_whole_batch
        with stored_weights():
            return run((args, kwargs))

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        use = eager_use(self.model)
        return (
            use.call_method(self.model, method, *args, **kwargs) if use else method(*args, **kwargs)
        )

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._defers, self._has_deferred = self._defers, True, True
        try:
            yield
        finally:
            self._defers = before

    def check_attribute(self, name: str) -> None:
        if self.peers.mesh.size() > 1:
            refuse_wrapper(self.model, name)

    def _call_with_whole_batch(self, call: CallArguments) -> Any:
        def run(variant: Variant[RankRunner], inputs: Binding) -> Any:
            if self._batches_differ:
                advice = "Give all ranks the same batch, or pass batch='local' to parallelize."
                self.peers.name_difference(_batch_facts(variant, inputs), advice)
            return self._run_on_rank(variant, inputs, call)

        return self.serve(Demand([call]), run)

    def _call_with_own_rows(self, call: CallArguments) -> Any:
        batch = self._whole_batch(call)

        def run(variant: Variant[RankRunner], inputs: Binding) -> Any:
            return self._run_on_rank(variant, inputs._replace(tensors=batch.tensors), call, batch)

        return self.serve(LocalDemand(batch), run)

    def _whole_batch(self, call: CallArguments) -> WholeBatch:
        mode = self.model.training, torch.is_grad_enabled()
        return WholeBatch.among(call, self.finder, self.peers, mode)

    def _run_on_rank(
        self,
        variant: Variant[RankRunner],
        inputs: Binding,
        call: CallArguments,
        batch: WholeBatch | None = None,
    ) -> Any:
        """`batch` is given if `inputs` has only this rank's rows."""
        peers, runner = self.peers, variant.runner
        mesh, ranks = tuple(peers.mesh.shape), peers.mesh.size()
        rows = batch.differences(variant, mesh) if batch else None
        batch = batch if ranks > 1 else None
        seed, has_drawn = self._seed if runner.draws else 0, False
        defers = self._defers
        averaged_later = inputs_averaged_later(batch) if batch else ()

        def forward(tensors: list[Tensor], weights: dict[str, Tensor]) -> Any:
            nonlocal has_drawn
            frame = StepFrame(inputs.numbers, mesh, peers.coordinate, peers.transport, rows, seed)
            frame.device = peers.device
            if self._has_deferred and torch.is_grad_enabled():
                frame.deferral = Deferral(runner.deferrable, weights, defers)
            tensors = [tensor.to(peers.device, non_blocking=True) for tensor in tensors]
            for index in averaged_later:
                tensors[index] = with_scaled_gradient(tensors[index], ranks)
            outputs = runner.run(frame, tensors, weights)
            self._agreement.confirm(peers)
            # An idle rank skips its draws, so only leaves, which all ranks run, can go without.
            if has_drawn := frame.has_drawn or runner.always_draws:
                _draw_seed()
            # Each rank's loss counts for its share, as with DDP.
            return [with_scaled_gradient(y, 1 / ranks) for y in outputs] if batch else outputs

        def plain(tensors: list[Tensor], weights: dict[str, Tensor]) -> Any:
            if has_drawn:
                raise RuntimeError(
                    "On several ranks create_graph=True can't repeat the random numbers that the "
                    f"plan has drawn, as for dropout. {PLAINLY}"
                )
            tensors = [tensor.to(peers.device) for tensor in tensors]
            whole = {
                name: with_gradient(x, whole_value(x), name) if isinstance(x, DTensor) else x
                for name, x in weights.items()
            }
            tensors = joined_rows(batch, tensors, peers) if batch else tensors
            return self.run_plainly(variant, inputs, tensors, whole)

        return self.run(variant, inputs, call, forward, plain)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A parallel module can't be copied or pickled. Save its state_dict with "
            "torch.distributed.checkpoint."
        )


def _batch_facts(variant: Variant[RankRunner], inputs: Binding) -> dict[str, Any]:
    batch = dict(zip(variant.signature.tensor_names, inputs.tensors, strict=True))
    return summaries(batch) | {"the sizes and counts": dict(inputs.sizes)}


def _stored_layouts(model: nn.Module) -> dict[str, Any]:
    first: dict[int, str] = {}
    return {
        name: (first.setdefault(id(p), name), p.shape, getattr(p, "placements", None))
        for name, p in model.named_parameters(remove_duplicate=False)
    }


def _next_seed() -> int:
    """The generator moves on only if a variant draws, as it would for the model itself."""
    with torch.random.fork_rng([]):
        return _draw_seed()


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))
