"""Brings a stage its weights once a step, and takes their gradients back to where they are stored.

A pipeline's parameters are stored in shards over the whole mesh, like any others. Along the first
axis each rank sends its shards to the stages that read them, in rounds that bring each stage about
as many bytes, so that all links are busy and few buffers are needed. A weight that several stages
read, as a tied one is, goes to each, and its gradients add up on the way back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ckptsolve.offloading import fetched
from ckptsolve.running import Named
from shardruntime.running.ops import redistribute_gradients, redistribute_values
from shardruntime.running.rank_body import RankBody, held_buckets
from shardruntime.running.redistributing import finish
from shardsolve.spmd import Frame, chunks


class StageWeights:
    """The weights of this rank's stage, in one call.

    Args:
        body: The stages.
        frame: The frame of the stage's graph.
        position: This rank's stage.
        shards: Its piece of each parameter and buffer, as stored.
    """

    def __init__(
        self, body: RankBody, frame: Frame, position: int, shards: Mapping[str, Tensor]
    ) -> None:
        self.body, self.frame, self.position, self.shards = body, frame, position, shards
        self.stage = body.stages[position]

    def gather(self) -> Named:
        """What the stage's graph reads."""
        found = dict(self.shards) | (self._fetch() if self.body.is_pipeline else {})
        held = self.stage.held
        for names in held_buckets(held, backward=False):
            converts, tensors = (
                [held[n].convert for n in names],
                [found[held[n].weight] for n in names],
            )
            arrived = finish(redistribute_values(converts, tensors, self.frame))
            found.update(zip(names, arrived, strict=True))
        read = self.stage.part.graph.graph.find_nodes(op="get_attr")
        return {node.target: found[node.target] for node in read}

    def reduce(self, sums: Named, reached: frozenset[str]) -> Named:
        """The stored pieces' gradients. The sums are taken out of their table as they are used."""
        held = {name: each for name, each in self.stage.held.items() if name in sums}
        for names in held_buckets(held, backward=True):
            converts, tensors = [held[n].convert for n in names], []
            for name in names:
                tensors.append(fetched(sums.pop(name)).to(held[name].spec.dtype))
            arrived = finish(redistribute_gradients(converts, tensors, self.frame))
            for name in reversed(names):
                weight = held[name].weight
                sums[weight] = sums[weight] + arrived.pop() if weight in sums else arrived.pop()
        if self.body.is_pipeline:
            return self._scatter(sums, reached)
        return {name: sums.pop(name).to(self.shards[name].dtype) for name in list(sums)}

    def _fetch(self) -> Named:
        found: Named = {}
        for moves in self.body.rounds(None):
            sends, receives = [], []
            for stage, name in moves:
                dtype, is_split = self._dtype(stage, name), self.body.stage_dim(name) is not None
                if stage != self.position:
                    sends += [(stage, fetched(self.shards[name]).to(dtype))] if is_split else []
                elif not is_split:
                    found[name] = fetched(self.shards[name]).to(dtype)
                else:
                    found[name] = self.shards[name].new_empty(self._shape(name), dtype=dtype)
                    parts = list(enumerate(self._parts(name, found[name])))
                    parts.pop(stage)[1].copy_(self.shards[name])
                    receives += parts
            self.frame.transport.send_and_receive(sends, receives, 0)
        return found

    def _scatter(self, sums: Named, reached: frozenset[str]) -> Named:
        found: Named = {}
        for moves in self.body.rounds(reached):
            sends, terms = [], {}
            for stage, name in moves:
                shard, dtype = self.shards[name], self._dtype(stage, name)
                if stage != self.position:
                    terms[stage, name] = torch.empty(shard.shape, dtype=dtype, device=shard.device)
                    continue
                if name not in sums:  # The others can't know that, and wait.
                    sums[name] = shard.new_zeros(self._shape(name))
                parts = list(enumerate(self._parts(name, fetched(sums.pop(name)).to(dtype))))
                terms[stage, name] = parts.pop(stage)[1]
                sends += parts
            receives = [(stage, x) for (stage, _), x in terms.items() if stage != self.position]
            self.frame.transport.send_and_receive(sends, receives, 0)
            for (stage, name), term in terms.items():
                if name in found:
                    found[name] += term
                else:  # The own part is a view, which would keep the whole alive.
                    found[name] = term.to(self.shards[name].dtype, copy=stage == self.position)
        return found

    def _dtype(self, stage: int, name: str) -> torch.dtype:
        return self.body.stages[stage].weights[name].dtype

    def _shape(self, name: str) -> list[int]:
        """That of all stages' shards together."""
        shape, dim = list(self.shards[name].shape), self.body.stage_dim(name)
        if dim is not None:
            shape[dim] = self.body.parameters[name].shape[dim]
        return shape

    def _parts(self, name: str, joined: Tensor) -> Sequence[Tensor]:
        """What each stage stores of that."""
        dim, stages = self.body.stage_dim(name), len(self.body.stages)
        return (
            [joined] * stages
            if dim is None
            else joined.split(chunks(joined.shape[dim], stages), dim)
        )
