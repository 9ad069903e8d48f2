"""What an optimizer's step costs, found by running it on weights without data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.costing.room import spare_bytes
from fxmeta.costing.watching import Watcher
from fxmeta.graph import TensorSpec, preserved_random_state
from fxmeta.hardware import Device, clock

OptimizerFactory = Callable[[list[Any]], torch.optim.Optimizer] | None
Weight = tuple[tuple[int, ...], torch.dtype]
TIMED_WEIGHTS = 8
# The elements of each: enough that their traffic, and not launching, is what is timed.
TIMED_ELEMENTS = {"cpu": 2**19, "cuda": 2**23}
LEAST_ELEMENTS = 16


@dataclass(frozen=True)
class OptimizerCost:
    """What an optimizer costs.

    Attributes:
        state_bytes: The state that it keeps between steps.
        scratch_bytes: The temporaries of its step.
        seconds: The time of its step.
    """

    state_bytes: int = 0
    scratch_bytes: int = 0
    seconds: float = 0.0


def optimizer_cost(
    factory: OptimizerFactory,
    weights: Iterable[TensorSpec],
    device: Device,
    measure_on: torch.device | None = None,
) -> OptimizerCost:
    """The cost of stepping these weights, in this order; timed if a real device is given."""
    listed = tuple((spec.shape, spec.dtype) for spec in weights)
    if factory is None or not listed:
        return OptimizerCost()
    if not callable(factory):
        raise TypeError(
            "optimizer= takes a class or a function that builds an optimizer from parameters, "
            f"such as torch.optim.AdamW, not a {type(factory).__name__}"
        )
    alone = {weight: _step(factory, (weight,), device)[0] for weight in set(listed)}
    # A loop over weights holds temporaries of two neighbours at most.
    distinct = tuple(w for pair in dict.fromkeys(pairwise(listed)) for w in pair) or listed
    together, all_at_once = _step(factory, distinct, device)
    scratch = together.scratch_bytes
    seconds = sum(alone[weight].seconds for weight in listed)
    if all_at_once:
        scratch = sum(alone[weight].scratch_bytes for weight in listed)
        launches = _step(factory, (((1,), listed[0][1]),), device)[0].seconds
        seconds -= launches * (len(listed) - 1)
    if measure_on is not None and (count := _timed_elements(factory, listed, device, measure_on)):
        per_weight, per_element = _timed(factory, listed[0][1], measure_on, count)
        seconds = sum(per_weight + per_element * torch.Size(shape).numel() for shape, _ in listed)
    return OptimizerCost(sum(alone[weight].state_bytes for weight in listed), scratch, seconds)


def lasting_bytes(
    factory: OptimizerFactory, weights: list[TensorSpec], device: Device, accumulate: bool = False
) -> int:
    """What training leaves between steps: optimizer state, and gradients if they `accumulate`."""
    gradients = sum(device.allocated(spec.nbytes) for spec in weights if accumulate)
    return gradients + optimizer_cost(factory, weights, device).state_bytes


def _build(
    factory: Any, weights: Iterable[Weight], on: torch.device | str
) -> torch.optim.Optimizer:
    parameters = [torch.nn.Parameter(torch.ones(s, dtype=dtype, device=on)) for s, dtype in weights]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer = factory(parameters)
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if not stepped <= set(map(id, parameters)):
        raise ValueError("optimizer= must build its optimizer from the parameters that it is given")
    return optimizer  # type: ignore[no-any-return]


@lru_cache(maxsize=4096)
def _step(factory: Any, weights: tuple[Weight, ...], device: Device) -> tuple[OptimizerCost, bool]:
    """The cost, and whether the optimizer takes all weights in one call."""
    with _torch.no_dispatch_modes(), preserved_random_state(torch.device("cpu")):
        try:
            return _watch_step(_build(factory, weights, "meta"), device, 1.0)
        except (RuntimeError, NotImplementedError):  # It reads values, so scale up a small run.
            small = [(tuple(min(n, 64) for n in shape), dtype) for shape, dtype in weights]
            total, part = (sum(torch.Size(s).numel() for s, _ in ws) for ws in (weights, small))
            return _watch_step(_build(factory, small, "cpu"), device, total / max(1, part))


def _watch_step(optimizer: Any, device: Device, scale: float) -> tuple[OptimizerCost, bool]:
    fused = all_at_once = False
    for group in optimizer.param_groups:
        if group.get("fused"):
            fused, group["fused"] = True, False
        if device.kind == "cuda" and group.get("foreach", False) is None:
            group["foreach"] = True  # Its default on CUDA.
        all_at_once |= bool(group.get("foreach"))
    optimizer.step()
    with Watcher(device) as watcher:
        optimizer.step()
    tensors = [
        t
        for t in _torch.pytree.tree_leaves(list(optimizer.state.values()))
        if isinstance(t, Tensor)
    ]
    state = sum(device.allocated(round(t.nbytes * scale)) for t in tensors if t.ndim)
    if fused or device.kind == "cpu":  # Otherwise step counters aren't on the device.
        state += sum(device.allocated(t.nbytes) for t in tensors if not t.ndim)
    if fused:
        weights = sum(p.nbytes for group in optimizer.param_groups for p in group["params"])
        return OptimizerCost(
            state, 0, device.seconds(0, 3 * weights * scale + 2 * state, torch.float32)
        ), True
    return OptimizerCost(
        state, round(watcher.peak_bytes * scale), watcher.seconds * scale
    ), all_at_once


def _timed_elements(factory: Any, listed: tuple[Weight, ...], device: Device, on: Any) -> int:
    """The size of the largest trial weights that there is room for; 0 if there is none."""
    count, dtype, room = TIMED_ELEMENTS[on.type], listed[0][1], spare_bytes(on)
    cost, _ = _step(factory, (_matrix(count, dtype),), device)
    each = (2 * count * dtype.itemsize + cost.state_bytes + cost.scratch_bytes) / count
    while count > LEAST_ELEMENTS and TIMED_WEIGHTS * count * each > room / 2:
        count //= 2
    return count if count > LEAST_ELEMENTS else 0


def _matrix(elements: int, dtype: torch.dtype) -> Weight:
    rows = 2 ** (elements.bit_length() // 2)
    return (elements // rows, rows), dtype


@lru_cache(maxsize=64)
def _timed(factory: Any, dtype: torch.dtype, on: torch.device, count: int) -> tuple[float, float]:
    """Seconds for each weight, and for each element."""
    times = []
    with _torch.no_dispatch_modes(), preserved_random_state(on):
        for elements in (LEAST_ELEMENTS, count):
            optimizer, runs = _build(factory, [_matrix(elements, dtype)] * TIMED_WEIGHTS, on), []
            for _ in range(3):
                start = clock(on)
                optimizer.step()
                runs.append((clock(on) - start) / TIMED_WEIGHTS)
            times.append(min(runs))
    return times[0], max(0.0, times[1] - times[0]) / count
