"""One rank's passes over a call's micro-batches, alone or as a stage of a pipeline.

Every stage has the batch, so only what weights have gone into is sent from one to the next. With
local batches a pipeline first shares each rank's rows along the first axis. Those are its
*sources*: a micro-batch is of one source, and so keeps that rank's length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from ckptsolve.batching import count_for, part_bounds, sum_dtype
from ckptsolve.running import Execution, MicroBatch, Named, Sweep, add_weight_gradient, summing
from fxmeta.graph import node_meta, spec_of
from shardruntime import _torch
from shardruntime.running.dtensors import strided_as
from shardruntime.running.executor import RankExecutor
from shardruntime.running.one_f_one_b import Handover, Turn, stage_order
from shardruntime.running.ops import StepFrame
from shardruntime.running.rank_body import RankBody
from shardruntime.running.rank_graph import sharding_of
from shardruntime.running.stage_weights import StageWeights
from shardsolve.spmd import RankBatches, reduced


class RankSweep(Sweep):
    """Runs this rank's stage of a body.

    Args:
        body: The stages.
        executor: Runs this rank's.
        frame: The call's frame, on the whole mesh.
        weights: The parameters, buffers and constants that any stage reads.
        reached: Gives `body.reached` for some outputs.
    """

    def __init__(
        self,
        body: RankBody,
        executor: RankExecutor,
        frame: StepFrame,
        weights: Mapping[str, Tensor],
        reached: Callable[[frozenset[str]], frozenset[str]],
    ) -> None:
        trainable = reached(frozenset(body.outputs))
        trained = (name for stage in body.stages for name in body.trained_by(stage, trainable))
        super().__init__(body.split, weights, list(dict.fromkeys(trained)))
        self.body, self.executor, self.frame, self.reached_by = body, executor, frame, reached
        self.pieces = {
            name: _torch.local_tensor(x).detach() if isinstance(x, DTensor) else x.detach()
            for name, x in weights.items()
        }
        self.is_local = sharding_of(body.graph).batch == "local"
        self.position = frame.coordinate[0] if body.is_pipeline else 0
        self.sources = len(body.stages) if self.is_local else 1
        self.parts = [part for source in range(self.sources) for part in self._parts_of(source)]
        self.stage, self.reached = body.stages[self.position], frozenset[str]()
        self.stage_weights = StageWeights(body, self._frame(frame), self.position, self.pieces)

    def source_sizes(self, source: int) -> Mapping[str, int]:
        if not self.is_local:
            return self.frame
        rows, sizes = self._ranks_of(source)
        own = self._inner_coordinate()
        flat = int(torch.arange(rows.numel()).view(rows.shape)[own])
        return {**self.frame, **(sizes[flat] if sizes else {}), self.split.batch: int(rows[own])}

    def run(self, inputs: Named, seeds: Named | None, is_first: bool) -> Named:
        self.begin(self._spread(inputs))
        self.reached = self.reached_by(frozenset(seeds or ()))
        self._run_stage(self._spread(seeds or {}), is_first)
        self.batches = []
        return self._outputs() if is_first else {}

    def _run_stage(self, seeds: list[Named], is_first: bool) -> None:
        weights = self.stage_weights.gather()
        with summing({name: weights[name] for name in self.executor.summed}, self.sums) as leaves:
            state = _StagePass(self, weights, leaves, seeds, is_first)
            for step in stage_order(
                self.position, len(self.body.stages), len(self.parts), any(seeds)
            ):
                if isinstance(step, Turn):
                    (state.backward if step.backward else state.forward)(step.micro_batch)
                else:
                    state.hand_over(step)

    def gradients(self, scale: Tensor | None) -> tuple[Named, Named]:
        readers = {
            name: self._stages(lambda part, node=node: node.name in part.inputs)  # type: ignore[misc]
            for name, node in self.body.inputs.items()
            if node.name in self.reached
        }
        inputs = self.scaled(self._shared(self.input_gradients, readers), scale)
        for total in self.sums.values() if scale is not None else ():
            total.mul_(scale)  # type: ignore[arg-type]
        waiting = self._deferred() if self.frame.deferral else {}
        found = self.stage_weights.reduce(self.sums, self.reached)
        for name in found:
            if isinstance(weight := self.weights[name], DTensor):
                found[name] = _torch.like(weight, strided_as(self.pieces[name], found[name]))
        return inputs, found | waiting

    def _deferred(self) -> Named:
        """Take out the sums whose reduction waits, and give the others those that have waited."""
        deferral, found = self.frame.deferral, {}
        for name, (weight, _, _) in self.stage.held.items():
            if name in self.sums and weight in deferral.waiting:
                own = self.sums.pop(name).to(self.weights[weight].dtype).contiguous()
                found[weight] = deferral.partial(self.weights[weight], own)
            elif name in self.sums:
                self.sums[name] = deferral.with_earlier(weight, self.sums[name])
        return found

    def _outputs(self) -> Named:
        inner = sharding_of(self.body.graph).mesh
        axes = [axis for axis, ranks in enumerate(inner) if ranks > 1]
        for name, total in self.results[0].items():
            if self.split.dims[name] is None:
                self.results[0][name] = reduced(total, self.frame, axes)
        makers = {
            name: self._stages(lambda part, node=node: node.name in part.outputs)  # type: ignore[misc]
            for name, node in self.body.outputs.items()
        }
        return self.scaled(self._shared(self.results, makers), None)

    def _stages(self, test: Callable[[Any], bool]) -> list[int]:
        return [index for index, stage in enumerate(self.body.stages) if test(stage.part)]

    def _inner_coordinate(self) -> tuple[int, ...]:
        coordinate = self.frame.coordinate
        return (0, *coordinate[1:]) if self.body.is_pipeline else coordinate

    def _frame(
        self, sizes: Mapping[str, int], rows: RankBatches | None = None, seed: int = 0
    ) -> StepFrame:
        """A frame of the body's graph, in which a stage's ranks are the whole mesh."""
        mesh = sharding_of(self.body.graph).mesh
        frame = StepFrame(sizes, mesh, self._inner_coordinate(), self.frame.transport, rows, seed)
        frame.device = self.frame.device
        return frame

    def _ranks_of(self, source: int) -> tuple[Tensor, Sequence[Mapping[str, int]]]:
        """The rows of the ranks that make up a source, and their sizes if those differ."""
        frame, batch = self.frame, self.split.batch
        rows = torch.full(frame.mesh, frame[batch] // math.prod(frame.mesh))
        rows, sizes = (frame.rows.rows, frame.rows.sizes) if frame.rows else (rows, ())
        if not self.body.is_pipeline:
            return rows, sizes
        each = rows[0].numel()
        return rows[source : source + 1], sizes[source * each : (source + 1) * each]

    def _parts_of(self, source: int) -> list[MicroBatch]:
        batch, planned = self.split.batch, (self.split.rows, self.body.count)
        ranks = torch.tensor([self.frame[batch]])
        lengths: Sequence[Mapping[str, int]] = ()
        own: Any = 0
        if self.is_local:
            (ranks, lengths), own = self._ranks_of(source), self._inner_coordinate()
            planned = planned[0] // math.prod(self.frame.mesh), planned[1] // self.sources
        count, parts = count_for(int(ranks.max()), *planned), []
        for index in range(count):
            rows = ranks // count + (index < ranks % count)
            total, differences = {batch: int(rows.sum())}, None
            if lengths or len(rows.unique()) > 1:
                symbols = frozenset(
                    self.split.specs[n].sizes[d]
                    for n, d in self.split.dims.items()
                    if d is not None
                )
                differences = RankBatches(symbols, rows, [{**each, **total} for each in lengths])
            sizes = {**self.source_sizes(source), **total}
            frame = self._frame(sizes, differences, hash((self.frame.seed, source, index)))
            parts.append(MicroBatch(source, *part_bounds(int(ranks[own]), count, index), frame))
        return parts

    def _spread(self, own: Named) -> list[Named]:
        """Each source's tensors, from this rank's."""
        tables = [dict(own) for _ in range(self.sources)]
        others = [source for source in range(self.sources) if source != self.position]
        sends, receives = [], []
        for name, tensor in own.items() if self.sources > 1 else ():
            shapes = {self.shape_of(name, source) for source in range(self.sources)}
            for other in others if self.split.dims[name] is not None or len(shapes) > 1 else ():
                tables[other][name] = self.blank(name, other)
                sends.append((other, tensor))
                receives.append((other, tables[other][name]))
        self.frame.transport.send_and_receive(sends, receives, 0)
        return tables

    def _shared(self, tables: list[Named], holders: Mapping[str, Sequence[int]]) -> Named:
        """On every rank, its own part of values that some stages have terms of."""
        if not self.body.is_pipeline:
            return tables[0]

        def source_of(name: str, stage: int) -> int:
            return stage if self.is_local and self.split.dims[name] is not None else 0

        def term(name: str, stage: int, holder: int) -> Tensor:
            source, dtype = source_of(name, stage), self.split.specs[name].dtype
            if holder == self.position and name in tables[source]:
                return tables[source][name]
            dtype = sum_dtype(dtype) if self.split.dims[name] is None else dtype
            return self.blank(name, source).zero_().to(dtype)

        others = [stage for stage in range(len(self.body.stages)) if stage != self.position]
        pairs = [(name, holder) for name, stages in holders.items() for holder in stages]
        terms = {(name, holder): term(name, self.position, holder) for name, holder in pairs}
        sends = [(s, term(name, s, h)) for name, h in pairs if h == self.position for s in others]
        receives = [(h, x) for (_, h), x in terms.items() if h != self.position]
        self.frame.transport.send_and_receive(sends, receives, 0)
        found: Named = {}
        for (name, _), x in terms.items():
            found[name] = found[name].add_(x) if name in found else x
        for table in tables:
            table.clear()
        return found


class _StagePass:
    """The state of one stage during one pass. Values go by the names of the body's nodes."""

    def __init__(
        self, sweep: RankSweep, weights: Named, leaves: Named, seeds: list[Named], is_first: bool
    ) -> None:
        self.sweep, self.seeds, self.is_first = sweep, seeds, is_first
        self.weights, self.leaves = weights, leaves
        self.values: dict[int, Named] = {}
        self.gradients: dict[int, Named] = {}
        self.calls: dict[int, Execution] = {}
        later = sweep.body.stages[sweep.position + 1 :]
        self.sent = later[0].received if later else ()
        self.inputs = {node.name: name for name, node in sweep.body.inputs.items()}
        self.outputs = {node.name: name for name, node in sweep.body.outputs.items()}

    def forward(self, index: int) -> None:
        sweep, names = self.sweep, self.sweep.stage.part
        part, values = sweep.parts[index], self.values.pop(index, {})
        for key in self.inputs.keys() & names.inputs:
            name = self.inputs[key]
            values[key] = sweep.part_of(name, sweep.batches[part.source][name], part)
        trains, frame = any(self.seeds), part.sizes
        assert isinstance(frame, StepFrame)
        tensors = [values[key] for key in names.inputs]
        call, outputs = sweep.executor.start(
            frame, tensors, self.weights, self.leaves, sweep.sums, trains, bool(sweep.split.draws)
        )
        values.update(zip(names.outputs, outputs, strict=True))
        for key in names.outputs if self.is_first else ():
            if key in self.outputs:
                sweep.collect(sweep.results, self.outputs[key], part, values[key])
        self.values[index] = {node.name: values[node.name] for node in self.sent}
        self.calls[index] = call
        if not trains:
            self.backward(index)

    def backward(self, index: int) -> None:
        sweep, names = self.sweep, self.sweep.stage.part
        part, gradients = sweep.parts[index], self.gradients.setdefault(index, {})
        for key in self.outputs.keys() & names.outputs:
            if (seed := self.seeds[part.source].get(self.outputs[key])) is not None:
                _add(gradients, key, sweep.part_of(self.outputs[key], seed, part))
        inputs = dict(zip(sweep.executor.executor.placeholders[1:], names.inputs, strict=True))

        call = self.calls.pop(index)

        def deliver(node: fx.Node, gradient: Tensor) -> None:
            if node.op == "get_attr":
                name = str(node.target)
                add_weight_gradient(sweep.sums, call, name, gradient, self.weights[name])
            elif inputs[node] in self.inputs:
                sweep.collect(sweep.input_gradients, self.inputs[inputs[node]], part, gradient)
            else:
                _add(gradients, inputs[node], gradient)

        seeds = [gradients.pop(key, None) for key in names.outputs]
        sweep.executor.executor.finish(call, seeds, deliver)
        part.sizes.exchange = None  # type: ignore[attr-defined]

    def hand_over(self, step: Handover) -> None:
        sweep = self.sweep
        is_onward = step.peer > sweep.position
        crossing = self.sent if is_onward else sweep.stage.received
        trained = [node for node in crossing if node.name in sweep.reached]
        out, back = (self.values, crossing, step.values), (self.gradients, trained, step.gradients)
        sending, receiving = (out, back) if is_onward else (back, out)
        sends = [(step.peer, tensor) for tensor in self._taken(*sending)]
        receives = [(step.peer, tensor) for tensor in self._expected(*receiving)]
        sweep.frame.transport.send_and_receive(sends, receives, 0)

    def _taken(
        self, table: dict[int, Named], nodes: Iterable[fx.Node], index: int | None
    ) -> list[Tensor]:
        if index is None:
            return []
        found = table.pop(index)
        return [found[n.name] if n.name in found else self._blank(n, index).zero_() for n in nodes]

    def _expected(
        self, table: dict[int, Named], nodes: Iterable[fx.Node], index: int | None
    ) -> list[Tensor]:
        if index is None:
            return []
        table[index] = {node.name: self._blank(node, index) for node in nodes}
        return list(table[index].values())

    def _blank(self, node: fx.Node, index: int) -> Tensor:
        frame: Any = self.sweep.parts[index].sizes
        spec = spec_of(node).resized(frame.shape(*node_meta(node)["piece"]))
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)


def _add(gradients: Named, key: str, gradient: Tensor) -> None:
    gradients[key] = gradients[key] + gradient if key in gradients else gradient
