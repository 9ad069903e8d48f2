"""From a graph and decisions on micro-batches and stages to the graphs that ranks run.

The search and the restoring of a saved plan both go through here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import fx

from ckptsolve import Plan
from ckptsolve.batching import Ends, RowPlace, plain_plan, split_batch
from fxmeta import TensorSpec
from fxmeta.costing import OptimizerFactory, WeightShard, trained_weights
from fxmeta.graph import at_sizes, signature_of, symbols_in
from shardruntime.passes import StageCutter, hoist_weights, lower_part
from shardruntime.running import RankBody
from shardsolve import Cluster, Layout, Sharding, Split
from shardsolve.search import find_sites, fixed_lengths, keeps_rows_apart
from shardsolve.spmd import Mesh, R, axes_by_dim, chunks

HEAD, BODY, TAIL = 1, 2, 3
Annotate = Callable[..., fx.GraphModule]


class SplitLowering:
    """A graph of the whole batch in three parts, to be lowered in any number of ways.

    Attributes:
        split: The parts.
        fixed_lengths: With local batches, the symbols that can't differ between ranks, and why.

    Raises:
        UnsplittableError: If the graph can't run in micro-batches.
    """

    def __init__(self, graph: fx.GraphModule, cluster: Cluster, batch: str, devices: int) -> None:
        self.graph, self.cluster, self.batch, self.devices = graph, cluster, batch, devices
        self.split = split_batch(graph, cluster.device, _follows_its_rule)
        self.shapes = {name: tuple(p.shape) for name, p in graph.named_parameters()}
        self.fixed_lengths = self._fixed_lengths() if batch == "local" else {}
        self._body_with = cache(
            lambda rows: at_sizes(self.split.body.graph, {self.split.batch: rows})
        )

    def _fixed_lengths(self) -> dict[str, str]:
        """No part alone shows them all."""
        split, found = self.split, fixed_lengths(self.graph, find_sites(self.graph))
        summed = [
            *split.body.outputs,
            *(n for n in split.body.inputs if split.specs[n].requires_grad),
        ]
        sizes = (n for name in summed if split.dims[name] is None for n in split.specs[name].sizes)
        return dict.fromkeys(symbols_in(sizes), "micro-batches are summed at each position") | found

    def body_graph(self, count: int, stages: int) -> fx.GraphModule:
        """The captured body at the size of the largest of so many micro-batches."""
        if self.batch == "global":
            return self._body_with(math.ceil(self.split.rows / count))
        each = math.ceil(self.split.rows // self.devices / (count // stages))
        return self._body_with(each * self.devices // stages)

    def lowered(
        self, count: int, mesh: Mesh, sharding: Sharding, annotate: Annotate
    ) -> fx.GraphModule:
        """The per-rank body with described costs. It is a pipeline's if the meshes differ."""
        graph = self.body_graph(count, mesh[0] // sharding.mesh[0])
        return annotate(self._lower(graph, sharding, BODY), measure=False)

    def cutter(self, local: fx.GraphModule, is_pipeline: bool, holds_gathered: bool) -> StageCutter:
        """Take the weights' conversions out of a per-rank body, which is then ready to be cut."""
        return StageCutter(local, hoist_weights(local, holds_gathered, casts=is_pipeline))

    def stored(
        self, mesh: Mesh, sharding: Sharding, pinned: Mapping[str, Layout]
    ) -> dict[str, Layout]:
        """The layouts on the whole mesh. Stages split a dimension that their own ranks don't."""
        if mesh == sharding.mesh:
            return dict(sharding.stored)

        def across(name: str, layout: Layout) -> Layout:
            sizes = enumerate(self.shapes[name])
            free = (Split(dim) for dim, size in sizes if chunks(size, mesh[0])[-1])
            return next((split for split in free if split not in layout), R), *layout[1:]

        return {name: pinned.get(name) or across(name, x) for name, x in sharding.stored.items()}

    def trained(self, body: RankBody) -> dict[str, TensorSpec]:
        """The largest stored shard of each weight that the body has a gradient for."""
        reached = body.reached(body.outputs)
        names = {name for stage in body.stages for name in body.trained_by(stage, reached)}
        return {
            name: WeightShard.cut(
                shape,
                self.graph.get_parameter(name).dtype,
                body.mesh,
                axes_by_dim(body.stored[name], len(shape)),
            )
            for name, shape in self.shapes.items()
            if name in names
        }

    def ends(
        self,
        body: RankBody,
        shardings: Sequence[Sharding | None],
        annotate: Annotate,
        options: tuple[OptimizerFactory, bool, bool],
    ) -> tuple[Ends, dict[str, TensorSpec]]:
        """The head and the tail around a body, and the shards that any of the three trains.

        Args:
            body: It says how weights are stored.
            shardings: The head's, if there is one, and the tail's.
            annotate: Puts costs on their per-rank graphs.
            options: The optimizer, whether gradients accumulate, and whether to measure.
        """
        (optimizer, accumulate, measure), trained = options, self.trained(body)
        plans: list[Plan | None] = []
        parts = (self.split.head, HEAD), (self.split.tail, TAIL)
        for (part, stream), sharding in zip(parts, shardings, strict=True):
            if part is None or sharding is None:
                plans.append(None)
                continue
            fixed = {**sharding.fixed_lengths, **self.fixed_lengths}
            sharding = replace(sharding, stored=body.stored, fixed_lengths=fixed)
            local = annotate(self._lower(part.graph, sharding, stream), measure=measure)
            plans.append(plain_plan(local))
            trained |= trained_weights(local)
        specs = [trained[name] for name in self.shapes if name in trained]
        on: torch.device | None = signature_of(self.graph).device if measure else None
        assert plans[1]
        return Ends.of(self.split, (plans[0], plans[1]), specs, optimizer, accumulate, on), trained

    def _lower(self, graph: fx.GraphModule, sharding: Sharding, stream: int) -> fx.GraphModule:
        """One rank draws as the model does."""
        return lower_part(graph, sharding, self.cluster, stream if self.devices > 1 else 0)


def _follows_its_rule(node: fx.Node, places: Mapping[fx.Node, RowPlace]) -> bool:
    """The user's code works row by row if its sharding rule says so."""
    return keeps_rows_apart(node, {source: at.dim for source, at in places.items()})
