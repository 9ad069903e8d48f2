"""What an optimizer's step costs, found by running it on weights without data."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxmeta import _torch
from fxmeta.costing.dataless_shards import LoneRank, WeightShard
from fxmeta.costing.optimizer_building import (
    OptimizerFactory,
    Weight,
    groups_of,
    optimizers_for,
    shrunk,
    unchanged_random_state,
)
from fxmeta.costing.room import spare_bytes
from fxmeta.costing.shardwise import is_elementwise
from fxmeta.costing.watching import Watcher
from fxmeta.graph import TensorSpec, tensors_in
from fxmeta.hardware import Device, Stopwatch

TIMED_WEIGHTS = 8
# The elements of each: enough that their traffic, and not launching, is what is timed.
TIMED_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}
LEAST_ELEMENTS = 16
# The host's time for a weight that shares its kernels with others, over that to launch one.
LISTED_WEIGHT_SHARE = 2
# More tests of values than this, for each weight, are a loop that waits for real ones.
MOST_TESTS = 64
SAMPLE_SHAPE = (2048, 8)
PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm)


@dataclass(frozen=True)
class OptimizerCost:
    """What an optimizer costs.

    Attributes:
        state_bytes: The state that it keeps between steps.
        scratch_bytes: The temporaries of its step.
        seconds: The time of its step.
        name: Its class's name, or those of several; empty for no optimizer.
        state_dtypes: The dtypes of its state, step counters aside.
        host_seconds: The host's time to launch its step on a GPU.
    """

    state_bytes: int = 0
    scratch_bytes: int = 0
    seconds: float = 0.0
    name: str = ""
    state_dtypes: tuple[str, ...] = ()
    host_seconds: float = 0.0


class WeightStep(NamedTuple):
    """An optimizer's step for some of its weights.

    Attributes:
        cost: What it costs.
        at_once: Whether the temporaries of all weights exist together.
        elementwise: Whether a part of a weight costs just its share.
    """

    cost: OptimizerCost
    at_once: bool = False
    elementwise: bool = True


def optimizer_cost(
    factory: OptimizerFactory,
    weights: Iterable[TensorSpec],
    device: Device,
    measure_on: torch.device | None = None,
) -> OptimizerCost:
    """The cost of stepping these weights, in this order; timed if a real device is given."""
    specs = list(weights)
    cost = _cost(factory, specs, device, measure_on)
    if factory is not None and specs and not cost.name:
        warnings.warn(
            "optimizer= picks none of the weights that this call trains, so the budget has no room "
            "for its state. It is given stand-ins: pick by shape or dtype, not by identity.",
            stacklevel=1,
        )
    return cost


def _cost(
    factory: OptimizerFactory,
    weights: list[TensorSpec],
    device: Device,
    measure_on: torch.device | None = None,
) -> OptimizerCost:
    shards = [_as_shard(spec) for spec in weights]
    if factory is None or not shards:
        return OptimizerCost()
    listed = tuple((shard.whole, shard.dtype) for shard in shards)
    groups = _groups(factory, listed)
    # One weight stands for all that are stored and stepped as it is.
    first: dict[Any, int] = {}
    kinds = {i: first.setdefault((shards[i], g), i) for i, g in enumerate(groups) if g}
    alone = {i: _alone(factory, listed, i, shards[i], device) for i in first.values()}
    seconds = sum(alone[kind].cost.seconds for kind in kinds.values())
    at_once: Counter[int] = Counter()
    for kind, repeats in Counter(k for k in kinds.values() if alone[k].at_once).items():
        # They share the launches of the first.
        sharers = repeats if groups[kind][0].optimizer in at_once else repeats - 1
        speck = _whole((1,) * len(shards[kind].whole), shards[kind].dtype)
        seconds -= sharers * _step(factory, listed, ((kind, speck),), device).cost.seconds
        at_once[groups[kind][0].optimizer] += repeats * alone[kind].cost.scratch_bytes
    # A loop over weights holds temporaries of two neighbours at most.
    looped = sorted(
        (i for i, kind in kinds.items() if not alone[kind].at_once), key=groups.__getitem__
    )
    pairs = {(kinds[i], kinds[j]): (i, j) for i, j in pairwise(looped)}
    distinct = sorted({i for pair in pairs.values() for i in pair}) or looped
    scratch = max(at_once.values(), default=0)
    if distinct:
        together = _step(factory, listed, tuple((i, shards[i]) for i in distinct), device)
        scratch = max(scratch, together.cost.scratch_bytes)
    if measure_on is not None and kinds and all(step.elementwise for step in alone.values()):
        trial = _largest_group(groups, list(kinds), shards)
        if count := _timed_elements(factory, listed, trial[0], device, measure_on):
            per_weight, per_element = _timed(factory, listed, trial, measure_on, count)
            seconds = sum(per_weight + per_element * shards[i].numel for i in kinds)
    state = sum(alone[kind].cost.state_bytes for kind in kinds.values())
    name = " and ".join(
        dict.fromkeys(g.name for g in sorted({g for i in kinds for g in groups[i]}))
    )
    dtypes = sorted({dtype for step in alone.values() for dtype in step.cost.state_dtypes})
    host = sum(alone[kind].cost.host_seconds for kind in kinds.values())
    return OptimizerCost(state, scratch, seconds, name, tuple(dtypes), host)


def first_alike(factory: OptimizerFactory, weights: Sequence[TensorSpec]) -> list[int]:
    """For each weight, the index of the first that has its shape and is stepped as it is."""
    listed = tuple((spec.shape, spec.dtype) for spec in weights)
    groups = _groups(factory, listed) if factory is not None and listed else [()] * len(listed)
    first: dict[Any, int] = {}
    return [first.setdefault(kind, i) for i, kind in enumerate(zip(listed, groups, strict=True))]


def weight_step(
    factory: OptimizerFactory,
    weights: Sequence[TensorSpec],
    index: int,
    device: Device,
    shard: WeightShard | None = None,
) -> WeightStep:
    """The step for one of a model's whole weights, or for a shard of it."""
    listed = tuple((spec.shape, spec.dtype) for spec in weights)
    if factory is None or not _groups(factory, listed)[index]:
        return WeightStep(OptimizerCost())
    return _alone(factory, listed, index, shard or _as_shard(weights[index]), device)


def weight_steps(
    factory: OptimizerFactory, weights: Sequence[TensorSpec], device: Device
) -> list[OptimizerCost]:
    """What each of a model's weights or shards costs alone, with the name of its optimizer."""
    shards = list(map(_as_shard, weights))
    if factory is None or not shards:
        return [OptimizerCost()] * len(shards)
    listed, known = tuple((shard.whole, shard.dtype) for shard in shards), {}
    kinds = list(zip(shards, _groups(factory, listed), strict=True))
    for index, (shard, groups) in enumerate(kinds):
        if groups and (shard, groups) not in known:
            cost = _alone(factory, listed, index, shard, device).cost
            known[shard, groups] = replace(cost, name=" and ".join(g.name for g in groups))
    return [known.get(kind, OptimizerCost()) for kind in kinds]


def lasting_bytes(
    factory: OptimizerFactory, weights: list[TensorSpec], device: Device, accumulate: bool = False
) -> int:
    """What training leaves between steps: optimizer state, and gradients if they `accumulate`."""
    gradients = sum(device.allocated(spec.nbytes) for spec in weights if accumulate)
    return gradients + _cost(factory, weights, device).state_bytes


def _groups(factory: Any, listed: tuple[Weight, ...]) -> Any:
    if not callable(factory):
        raise TypeError(
            "optimizer= takes a class or a function that builds an optimizer from parameters, "
            f"such as torch.optim.AdamW, not a {type(factory).__name__}"
        )
    return groups_of(factory, listed)


def _as_shard(spec: TensorSpec) -> WeightShard:
    return spec if isinstance(spec, WeightShard) else _whole(spec.shape, spec.dtype)


@lru_cache(maxsize=4096)
def _whole(shape: tuple[int, ...], dtype: torch.dtype) -> WeightShard:
    return WeightShard.cut(shape, dtype, (), ((),) * len(shape))


def _alone(
    factory: Any, listed: tuple[Weight, ...], index: int, shard: WeightShard, device: Device
) -> WeightStep:
    step = _step(factory, listed, ((index, shard),), device)
    groups = groups_of(factory, listed)
    fellows = [i for i, group in enumerate(groups) if group == groups[index]][:4]
    if step.at_once or len(fellows) < 3:
        return step
    # A loop, too, may keep something of every weight until it ends.
    sample = _whole((*SAMPLE_SHAPE, *(1,) * len(shard.whole))[: len(shard.whole)], shard.dtype)
    two, more = (
        _step(factory, listed, tuple((i, sample) for i in some), device).cost.scratch_bytes
        for some in (fellows[:2], fellows)
    )
    return step._replace(at_once=more - two > max(sample.nbytes // 4, 8 * device.allocated(8)))


class _StepWatcher(Watcher):
    """Answers reads of values that aren't there, and notes what kinds of op run."""

    def __init__(self, device: Device, answer: bool, most_tests: int) -> None:
        super().__init__(device)
        self.answer, self.most_tests, self.tests = answer, most_tests, 0
        self.at_once, self.elementwise = False, True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _torch.SCALAR_READS and args[0].is_meta:
            if args[0].is_floating_point():
                return 1.0
            self.tests += 1
            if args[0].dtype != torch.bool or self.tests > self.most_tests:
                raise RuntimeError("the step needs real values")
            return self.answer
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self.at_once |= op.__name__.startswith(_torch.FOREACH) and is_elementwise(op)
        if not (is_elementwise(op) or op.is_view):
            self.elementwise &= not any(t.ndim for t in (*tensors_in(args), *tensors_in(result)))
            self.elementwise &= not op.__name__.startswith(_torch.FOREACH)
        if self.device.kind == "cpu":
            self.peak_bytes = max(self.peak_bytes, self.net_bytes + _hidden_bytes(op, args, result))
        return result


def _hidden_bytes(op: Any, args: Any, result: Any) -> int:
    """What a CPU kernel takes for copies in the dtype that it computes in."""
    if op.overloadpacket in PRODUCTS and result.itemsize < torch.float32.itemsize:
        return int(result.numel() * torch.float32.itemsize)
    operands = [t for t in tensors_in(args) if t.ndim]
    if torch.Tag.pointwise not in op.tags or len({t.dtype for t in operands}) < 2:
        return 0
    reals = [t for t in operands if t.is_floating_point()]
    size = max((t.itemsize for t in reals), default=0)
    return sum(t.numel() * size for t in (*reals, *tensors_in(result)) if 1 < t.itemsize < size)


@lru_cache(maxsize=4096)
def _step(
    factory: Any,
    listed: tuple[Weight, ...],
    chosen: tuple[tuple[int, WeightShard], ...],
    device: Device,
) -> WeightStep:
    """The step for the weights at these indices, stored as these shards."""
    with _torch.no_dispatch_modes(), unchanged_random_state(torch.device("cpu")):
        try:
            step, has_tests = _watch_step(factory, listed, dict(chosen), device, "meta", 1.0, False)
            if not has_tests:
                return step
            # Either branch may be the one that skips the update.
            other, _ = _watch_step(factory, listed, dict(chosen), device, "meta", 1.0, True)
            costs = zip(vars(step.cost).values(), vars(other.cost).values(), strict=True)
            return WeightStep(OptimizerCost(*map(max, costs)), step.at_once or other.at_once, False)
        except (RuntimeError, TypeError):  # It needs real values, so scale up a small run.
            small = {
                i: WeightShard.cut(shrunk(s.whole), s.dtype, s.mesh, s.axes) for i, s in chosen
            }
            scale = sum(s.numel for _, s in chosen) / max(1, sum(s.numel for s in small.values()))
        try:
            return _watch_step(factory, listed, small, device, "cpu", scale, False)[0]
        except (RuntimeError, TypeError) as error:
            names = sorted({g.name for i in small for g in groups_of(factory, listed)[i]})
            raise ValueError(
                f"optimizer={' and '.join(names)} can't be planned for, as its step() fails on "
                f"dense gradients with no closure: {error}. Pass optimizer=None and leave room in "
                "the budget for its state, or use another."
            ) from error


def _watch_step(
    factory: Any,
    listed: tuple[Weight, ...],
    shards: dict[int, WeightShard],
    device: Device,
    on: str,
    scale: float,
    answer: bool,
) -> tuple[WeightStep, bool]:
    """The step, and whether it tests a value that isn't there."""
    rank = LoneRank(max(shard.mesh for shard in shards.values()))
    rules = rank if any(any(shard.axes) for shard in shards.values()) else nullcontext()

    def ones(shard: WeightShard) -> Tensor:
        if any(shard.axes):
            return rank.ones(shard, on)
        return torch.ones(shard.shape, dtype=shard.dtype, device=on)

    watcher, fused = _StepWatcher(device, answer, MOST_TESTS * len(shards)), False
    with warnings.catch_warnings(action="ignore"), watcher:
        with rules:
            stand_ins = {i: nn.Parameter(ones(shard)) for i, shard in shards.items()}
            for i, parameter in stand_ins.items():
                parameter.grad = ones(shards[i])
            optimizers = optimizers_for(factory, listed, stand_ins)
            watcher.elementwise = True
            for optimizer in optimizers:
                for group in (group for group in optimizer.param_groups if group["params"]):
                    if group.get("fused"):
                        fused, group["fused"] = True, False
                    if device.kind == "cuda" and group.get("foreach", False) is None:
                        # Its default on CUDA. Adafactor's is the loop, which needs less memory.
                        group["foreach"] = not isinstance(optimizer, torch.optim.Adafactor)
                optimizer.step()
        # The second step is the one that counts, and it may free what the first has left.
        resting = watcher.peak_bytes = watcher.net_bytes
        watcher.seconds = watcher.host_seconds = 0.0
        with rules:
            for optimizer in optimizers:
                optimizer.step()
    stepped = {id(p) for p in stand_ins.values()}
    states = [
        value
        for optimizer in optimizers
        for key, value in getattr(optimizer, "state", {}).items()
        if id(key) in stepped or not isinstance(key, Tensor)
    ]
    tensors = [
        rank.unwrap(t).local for t in _torch.pytree.tree_leaves(states) if isinstance(t, Tensor)
    ]
    state = sum(device.allocated(round(t.nbytes * scale)) for t in tensors if t.ndim)
    if fused or device.kind == "cpu":  # Otherwise step counters aren't on the device.
        state += sum(device.allocated(t.nbytes) for t in tensors if not t.ndim)
    scratch, seconds = round((watcher.peak_bytes - resting) * scale), watcher.seconds * scale
    if fused:
        moved = 3 * sum(shard.nbytes for shard in shards.values()) * scale + 2 * state
        scratch, seconds = 0, device.seconds(0, moved, torch.float32)
    dtypes = sorted({str(t.dtype).removeprefix("torch.") for t in tensors if t.ndim})
    host = watcher.host_seconds
    if fused or watcher.at_once:
        host = LISTED_WEIGHT_SHARE * device.dispatch_seconds * len(shards)
    cost = OptimizerCost(state, scratch, seconds, state_dtypes=tuple(dtypes), host_seconds=host)
    step = WeightStep(cost, fused or watcher.at_once, watcher.elementwise)
    return step, bool(watcher.tests)


def _largest_group(groups: Any, stepped: list[int], shards: list[WeightShard]) -> tuple[int, ...]:
    """Some weights of the group that has the most elements, for trial weights to stand in for."""
    sizes: Counter[Any] = Counter()
    for i in stepped:
        sizes[groups[i], shards[i].dtype] += shards[i].numel
    largest = sizes.most_common(1)[0][0]
    return tuple(i for i in stepped if (groups[i], shards[i].dtype) == largest)[:TIMED_WEIGHTS]


def _timed_elements(
    factory: Any, listed: tuple[Weight, ...], index: int, device: Device, on: Any
) -> int:
    """The size of the largest trial weights that there is room for; 0 if there is none."""
    count, dtype, room = TIMED_ELEMENTS[on.type], listed[index][1], spare_bytes(on)
    cost = _step(factory, listed, ((index, _whole(_matrix(count), dtype)),), device).cost
    each = (2 * count * dtype.itemsize + cost.state_bytes + cost.scratch_bytes) / count
    while count > LEAST_ELEMENTS and TIMED_WEIGHTS * count * each > room / 2:
        count //= 2
    return count if count > LEAST_ELEMENTS else 0


def _matrix(elements: int) -> tuple[int, int]:
    rows = 2 ** (elements.bit_length() // 2)
    return elements // rows, rows


@lru_cache(maxsize=64)
def _timed(
    factory: Any, listed: tuple[Weight, ...], trial: tuple[int, ...], on: torch.device, count: int
) -> tuple[float, float]:
    """Seconds for each weight, and for each element."""
    times = []
    with _torch.no_dispatch_modes(), unchanged_random_state(on):
        for elements in (LEAST_ELEMENTS, count):
            shape, dtype = _matrix(elements), listed[trial[0]][1]
            stand_ins = {i: nn.Parameter(torch.ones(shape, dtype=dtype, device=on)) for i in trial}
            for parameter in stand_ins.values():
                parameter.grad = torch.ones_like(parameter)
            optimizers, watch = optimizers_for(factory, listed, stand_ins), Stopwatch(on)
            for _ in range(3):
                with watch.lap():
                    for optimizer in optimizers:
                        optimizer.step()
            times.append(min(watch.laps) / len(trial))
    return times[0], max(0.0, times[1] - times[0]) / count
