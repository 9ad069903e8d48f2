"""A body as ranks run it: its per-rank graph, cut into stages, and the weights that it holds."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from ckptsolve.batching import BatchSplit, GraphPart
from fxmeta import TensorSpec
from fxmeta.costing import differentiated
from fxmeta.graph import attributes_of
from shardruntime.running.ops import Convert
from shardsolve import Layout, Split
from shardsolve.search import BUCKET_BYTES


class HeldWeight(NamedTuple):
    """A weight's conversion that runs once a step, and whose result serves all micro-batches.

    Attributes:
        weight: The parameter's name.
        convert: The conversion.
        spec: Its result.
    """

    weight: str
    convert: Convert
    spec: TensorSpec


class PipelineStage(NamedTuple):
    """What the ranks at one place on the first mesh axis run. Without a pipeline there is one.

    Attributes:
        part: Its graph, with its inputs and outputs under the names of the body's nodes.
        received: The values that come from the stage before, some only to be passed on.
        held: The conversions that it holds, by the name that its graph reads each under.
        weights: The parameters that it reads, each as it reaches the stage, the largest first.
    """

    part: GraphPart
    received: tuple[fx.Node, ...]
    held: dict[str, HeldWeight]
    weights: dict[str, TensorSpec]


@dataclass(frozen=True, eq=False)
class RankBody:
    """All that is decided of a step in micro-batches, short of its schedules.

    Attributes:
        split: The whole batch's graph in three parts.
        count: The number of micro-batches.
        graph: The per-rank graph of one micro-batch, with described costs.
        stages: Its stages.
        mesh: The whole mesh. A pipeline's graph is sharded over all its axes but the first.
        stored: Each parameter's stored layout on the whole mesh.
    """

    split: BatchSplit
    count: int
    graph: fx.GraphModule
    stages: Sequence[PipelineStage]
    mesh: tuple[int, ...]
    stored: Mapping[str, Layout]

    @property
    def is_pipeline(self) -> bool:
        """Whether there are several stages."""
        return len(self.stages) > 1

    @cached_property
    def inputs(self) -> dict[str, fx.Node]:
        """The node for each of the body's inputs."""
        nodes = self.graph.graph.find_nodes(op="placeholder")[1:]
        return dict(zip(self.split.body.inputs, nodes, strict=True))

    @cached_property
    def outputs(self) -> dict[str, fx.Node]:
        """The node for each of its outputs."""
        nodes: Any = self.graph.graph.output_node().args[0]
        return dict(zip(self.split.body.outputs, nodes, strict=True))

    @cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """A stand-in for the largest piece of each parameter that a stage has."""
        return {name: x for name, x in attributes_of(self.graph).items() if name in self.stored}

    def reached(self, seeded: Iterable[str]) -> frozenset[str]:
        """The nodes by name, and the weights, that get a gradient if these outputs have one."""
        nodes = differentiated(self.outputs[name] for name in seeded)
        names = {str(node.target) if node.op == "get_attr" else node.name for node in nodes}
        return frozenset(names)

    def trained_by(self, stage: PipelineStage, reached: frozenset[str]) -> list[str]:
        """The parameters that a stage then has a gradient for, in its order."""
        sources = {held.weight for name, held in stage.held.items() if name in reached}
        direct = {str(node.target) for node in stage.part.graph.graph.find_nodes(op="get_attr")}
        return [name for name in stage.weights if name in sources or name in direct & reached]

    def rounds(self, reached: frozenset[str] | None) -> list[list[tuple[int, str]]]:
        """Pairs of a stage and a weight that travel together: all, or those with a gradient."""
        sizes = (spec.nbytes for stage in self.stages for spec in stage.weights.values())
        most, rounds = max(BUCKET_BYTES, *sizes, 0), defaultdict(list)
        for index, stage in enumerate(self.stages):
            filled: Counter[int] = Counter()
            for name in stage.weights if reached is None else self.trained_by(stage, reached):
                nbytes = stage.weights[name].nbytes
                number = next(n for n in itertools.count() if filled[n] + nbytes <= most)
                filled[number] += nbytes
                rounds[number].append((index, name))
        return [rounds[number] for number in sorted(rounds)]

    def round_bytes(self, reached: frozenset[str] | None) -> list[int]:
        """For each of those, the most that goes to one stage, or comes from it."""
        totals = [Counter[int]() for _ in self.rounds(reached)]
        for total, moves in zip(totals, self.rounds(reached), strict=True):
            for stage, name in moves:
                total[stage] += self.stages[stage].weights[name].nbytes
        return [max(total.values()) for total in totals]

    def stage_dim(self, weight: str) -> int | None:
        """The dimension along which the stages each store a part of a weight, if they do."""
        placement = self.stored[weight][0]
        return placement.dim if isinstance(placement, Split) else None


def held_buckets(held: Mapping[str, HeldWeight], backward: bool) -> Iterator[list[str]]:
    """Groups of conversions that share their collectives, each about as large as a bucket."""
    groups: dict[Any, tuple[list[str], int]] = {}
    for name, (_, convert, spec) in held.items():
        kind = (convert.backward if backward else convert.forward).collectives, convert.dtypes
        names, nbytes = groups.get(kind, ([], 0))
        if names and nbytes + spec.nbytes > BUCKET_BYTES:
            yield names
            names, nbytes = [], 0
        groups[kind] = [*names, name], nbytes + spec.nbytes
    yield from (names for names, _ in groups.values())
