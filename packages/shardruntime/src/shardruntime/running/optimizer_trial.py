"""Refuses an optimizer that doesn't do to a few tiny shards what it does to the whole tensors."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fxmeta import TensorSpec
from fxmeta.costing import (
    OptimizerFactory,
    groups_of,
    optimizer_cost,
    optimizers_for,
    unchanged_random_state,
)
from fxmeta.graph import default_generators
from fxmeta.hardware import describe_device
from shardruntime.running.dtensors import repair_dtensors
from shardruntime.running.optimizer_steps import NATIVE_OPTIMIZERS, RankOps
from shardruntime.running.peers import Peers

STEPS = 3
# Odd, so that shards are uneven.
SIZES = (7, 5, 3)
# Of how far the weights move. Steps in half precision come to a part of this, and a statistic of
# one shard in place of the whole tensor's to many times it.
TOLERANCE = 0.02


def check_optimizer(factory: OptimizerFactory, model: nn.Module, peers: Peers) -> None:
    """Raise on every rank unless each optimizer that `factory` builds is right on shards."""
    trained = [TensorSpec.of(p) for p in model.parameters() if p.requires_grad]
    is_known = factory is None or any(factory is known for known in NATIVE_OPTIMIZERS)
    advice = "Pass the same model and the same optimizer= on all ranks."
    peers.agree({"whether optimizer= needs a trial": not is_known and bool(trained)}, advice)
    if is_known or not trained:
        return
    weights = tuple((spec.shape, spec.dtype) for spec in trained)
    peers.together(lambda: optimizer_cost(factory, trained, describe_device(peers.device)))
    # Up to two weights of each kind in each group: a statistic may span several.
    kinds: dict[Any, list[int]] = {}
    for index, groups in enumerate(groups_of(factory, weights)):
        if groups:
            kinds.setdefault((groups, len(weights[index][0]), weights[index][1]), []).append(index)
    by_name: dict[str, list[int]] = {}
    for (groups, _, _), indices in kinds.items():
        by_name.setdefault(" and ".join(g.name for g in groups), []).extend(indices[:2])
    tried = {name: [weights[i] for i in indices] for name, indices in by_name.items()}
    peers.agree({"the optimizers and their weights": tried}, advice)
    repair_dtensors()
    for name, indices in by_name.items():
        trial = _OptimizerTrial(factory, weights, indices, peers)
        peers.together(lambda: trial.judge(name))  # noqa: B023


class _OptimizerTrial:
    def __init__(self, factory: Any, weights: Any, indices: list[int], peers: Peers) -> None:
        self.factory, self.weights, self.peers = factory, weights, peers
        generator = torch.Generator().manual_seed(0)
        # Each weight, and then its gradients.
        self.values = {
            i: _samples(weights[i][0], weights[i][1], generator).to(peers.device) for i in indices
        }

    def judge(self, name: str) -> None:
        try:
            want, again = self._trained(None), self._trained(None)
        except Exception:  # It needs larger weights, so this trial shows nothing.
            return
        is_repeatable = all(self.peers.gather(self._alike(again, want)))
        advice = "Use another optimizer, or fit the model on one device."
        try:
            results = [self._trained(first_dim) for first_dim in (0, 1)]
        except Exception as error:
            raise ValueError(
                f"optimizer={name} can't work on sharded weights: its step fails with "
                f"{type(error).__name__}: {str(error).rstrip('.'):.300}. {advice}"
            ) from error
        # One with randomness of its own can only be seen to run.
        if is_repeatable and not all(self._alike(got, want) for got in results):
            raise ValueError(
                f"optimizer={name} can't work on sharded weights: in a trial it gave other "
                f"numbers on shards than on whole tensors. {advice}"
            )

    def _trained(self, first_dim: int | None) -> dict[int, Tensor]:
        """The weights after some steps: whole, or split from this dimension on."""
        # A step may fail on only some ranks, such as those whose shards are empty.
        parameters = self.peers.together(lambda: self._stepped(first_dim))
        rules = RankOps(self.peers)
        parts: dict[int, Any] = {i: rules.unwrap(p.detach()) for i, p in parameters.items()}
        return {i: rules.gathered(part) for i, part in parts.items()}

    def _stepped(self, first_dim: int | None) -> dict[int, nn.Parameter]:
        def stored(whole: Tensor) -> Tensor:
            if first_dim is None:
                return whole.clone()
            mesh, ndim = self.peers.mesh, whole.ndim
            split = [
                Shard((first_dim + a) % ndim) if ndim else Replicate() for a in range(mesh.ndim)
            ]
            return distribute_tensor(whole.clone(), mesh, split, src_data_rank=None)

        with _seeded(self.peers.device), warnings.catch_warnings(action="ignore"):
            parameters = {i: nn.Parameter(stored(values[0])) for i, values in self.values.items()}
            optimizers = optimizers_for(self.factory, self.weights, parameters)
            for step in range(1, STEPS + 1):
                for i, parameter in parameters.items():
                    parameter.grad = stored(self.values[i][step])
                for optimizer in optimizers:
                    optimizer.step()
        return parameters

    def _alike(self, got: dict[int, Tensor], want: dict[int, Tensor]) -> bool:
        def is_close(i: int) -> bool:
            start = self.values[i][0]
            rounding = STEPS * torch.finfo(start.dtype).eps * start.norm()
            allowed = TOLERANCE * (want[i] - start).norm() + rounding
            return bool((got[i] - want[i]).norm() <= allowed or not want[i].isfinite().all())

        return all(map(is_close, want))


def _samples(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Values whose scale varies, so that no shard's statistics are like the whole's."""
    small = [min(n, SIZES[min(dim, len(SIZES) - 1)]) for dim, n in enumerate(shape)]
    # In half precision a small update would be rounded away.
    options: Any = {"generator": generator, "device": "cpu"}
    values = torch.randn(
        STEPS + 1, *small, dtype=torch.promote_types(dtype, torch.float32), **options
    )
    return values * torch.randn(small, dtype=torch.float32, **options).exp()


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """The same draws in each run and on each rank, and the user's random state afterwards."""
    with unchanged_random_state(device):
        for generator in default_generators(device):
            generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        yield
