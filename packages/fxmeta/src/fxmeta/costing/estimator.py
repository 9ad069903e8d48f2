"""Costs of ops on one device, each distinct call worked out once."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any

import torch

from fxmeta import _torch
from fxmeta.costing.cache import load_cached, store_cached
from fxmeta.costing.op_calls import OpCall
from fxmeta.costing.origins import code_version, runs_users_code
from fxmeta.costing.probing import estimate_cost, measure_cost, observe_cost, unlogged
from fxmeta.costing.room import current_room, spare_bytes
from fxmeta.costing.scaling import BYTES, KEPT, Rung, cost_within
from fxmeta.costing.shrinking import halves
from fxmeta.graph import Allocation, Case, Cost, InCase, has_cases, layers, op_name
from fxmeta.hardware import Device, machine_name

# An op is measured at once if the room is this many times its tensors. Workspace can be far larger
# than those: a convolution may unfold its input, and a user's kernel may do anything.
CAUTION_POINTWISE, CAUTION_BUILT_IN, CAUTION_USERS = 3, 16, 4096
# Halving a size is worth it if it leaves at most this share of the memory.
USEFUL_SHARE = 0.8
# What a run on fake tensors counts, and a real one doesn't.
COUNTED = ("forward_flops", "backward_flops", "forward_host_seconds", "backward_host_seconds")


Override = Callable[[OpCall, Cost], Cost]
_overrides: dict[Any, Override] = {}


def register_cost(op: Any) -> Callable[[Override], Override]:
    """Override the cost of an op.

    The function gets the call, whose `inputs` are `TensorSpec`s, and the cost that was found.

    Example:
        ```python
        @fxmeta.register_cost(torch.ops.aten.gelu)
        def slow_gelu(call, cost):
            return dataclasses.replace(cost, forward_seconds=call.inputs[0].numel * 1e-9)
        ```

    Args:
        op: An op, one overload of it, a custom `autograd.Function` or a leaf module's class.
    """

    def register(function: Override) -> Override:
        _overrides[op] = function
        return function

    return register


def has_overrides() -> bool:
    """Whether any cost comes from the user's code."""
    return bool(_overrides)


def op_cost(
    call: OpCall, device: Device, measure_on: torch.device | None = None
) -> tuple[Cost, Any]:
    """The cost of a call and the spec of its result; measured if a real device is given."""
    if has_cases(call.op):
        cases = (dataclasses.replace(call, op=InCase(call.op, case)) for case in Case)
        (usual, spec), (worst, _) = (_found(each, device, measure_on) for each in cases)
        cost = _with_memory_of(usual, worst)
    else:
        cost, spec = _found(call, device, measure_on)
    for op in layers(call.op) if _overrides else ():
        for key in (op, getattr(op, "overloadpacket", None), type(op)):
            if key in _overrides:
                return _overrides[key](call, cost), spec
    return cost, spec


def _found(call: OpCall, device: Device, measure_on: torch.device | None) -> tuple[Cost, Any]:
    cost, spec = _estimated(call, device, _epoch(call.op))
    if measure_on is not None and (cost.output_bytes or cost.gradient_bytes):
        cost = _real_cost(Rung(call, cost), device, measure_on) or cost
    return cost, spec


def _with_memory_of(usual: Cost, worst: Cost) -> Cost:
    changes = {name: max(getattr(usual, name), getattr(worst, name)) for name in BYTES}
    changes |= {n: tuple(sorted({*getattr(usual, n), *getattr(worst, n)})) for n in KEPT}
    return dataclasses.replace(usual, **changes)


_is_users = lru_cache(maxsize=4096)(runs_users_code)


def _epoch(op: Any) -> object:
    """How long an op's costs hold: a user's code may have changed by the next planning call."""
    return (current_room() or object()) if _is_users(op) else None


@lru_cache(maxsize=2**15)
def _on_fakes(call: OpCall, device: Device, epoch: object) -> tuple[Cost, Any]:
    with _torch.no_dispatch_modes():
        return estimate_cost(call, device)


@lru_cache(maxsize=2**15)
def _estimated(call: OpCall, device: Device, epoch: object) -> tuple[Cost, Any]:
    try:
        return _on_fakes(call, device, epoch)
    except Exception as error:
        # The backward of `index_fill` needs values, and that of `mse_loss` fake elements.
        is_empty = any(spec.numel == 0 for spec in call.inputs)
        if call.is_built_in and not (is_empty or isinstance(error, _torch.NEEDS_VALUES)):
            raise
    with _torch.no_dispatch_modes():
        return observe_cost(call, device, call.device)


def _real_cost(whole: Rung, device: Device, on: torch.device) -> Cost | None:
    """`None` where the op can't be run at any size, or rejects made-up values."""
    machine, epoch = machine_name(on), _epoch(whole.call.op)
    if (known := _measured(whole.call, device, on, machine, epoch)).is_tried:
        return known.cost
    room, ladder = spare_bytes(on), [whole]
    while ladder[-1].nbytes * _caution(whole.call) > room:
        if not (half := _half(ladder[-1], device, epoch)):
            break
        ladder.append(half)

    def measure(call: OpCall) -> Cost | None:
        known = _measured(call, device, on, machine, epoch)
        if not known.is_tried:
            # A smaller call may fail only for being smaller, which is not worth a warning.
            with nullcontext() if call is whole.call else _quietly():
                known.take(partial(_run, call, device, on))
        return known.cost

    return cost_within(ladder, room, measure)


def _caution(call: OpCall) -> int:
    if _is_users(call.op):
        return CAUTION_USERS
    is_pointwise = torch.Tag.pointwise in getattr(call.op, "tags", ())
    return CAUTION_POINTWISE if is_pointwise else CAUTION_BUILT_IN


@lru_cache(maxsize=2**15)
def _half(rung: Rung, device: Device, epoch: object) -> Rung | None:
    """The first smaller call that the op takes and that saves much, or else that saves most."""
    if getattr(rung.call.op, "has_fixed_shapes", False):
        return None
    # Only code that needs values gets real tensors, and not each call that has wrong sizes.
    best, probe = rung, _estimated
    with suppress(Exception), _quietly():
        _on_fakes(rung.call, device, epoch)
        probe = _on_fakes
    for call in halves(rung.call):
        with suppress(Exception), _quietly():
            half = Rung(call, probe(call, device, epoch)[0])
            if half.nbytes <= USEFUL_SHARE * rung.nbytes:
                return half
            best = min(best, half, key=lambda option: option.nbytes)
    return None if best is rung else best


@contextmanager
def _quietly() -> Iterator[None]:
    with unlogged(), warnings.catch_warnings(action="ignore"):
        yield


class _Measurement:
    """One call's measured cost, which is kept on disk if it has a key."""

    def __init__(self, key: str | None) -> None:
        self.key = key
        self.cost = _from_data(load_cached("ops", key)) if key else None
        self.is_tried = self.cost is not None

    def take(self, run: Callable[[], Cost | None]) -> None:
        # There may be more memory another time.
        with suppress(torch.OutOfMemoryError):
            self.cost, self.is_tried = run(), True
        if self.key and self.cost:
            store_cached("ops", self.key, dataclasses.asdict(self.cost))


@lru_cache(maxsize=2**15)
def _measured(
    call: OpCall, device: Device, on: torch.device, machine: str, epoch: object
) -> _Measurement:
    key = repr((call, machine, code_version(call.op)))
    return _Measurement(None if _is_users(call.op) or " at 0x" in key else key)


def _run(call: OpCall, device: Device, on: torch.device) -> Cost | None:
    estimate, _ = _estimated(call, device, _epoch(call.op))
    is_roomy = Rung(call, estimate).nbytes * _caution(call) <= spare_bytes(on)
    try:
        with _torch.no_dispatch_modes():
            cost = measure_cost(call, device, on, reuse=is_roomy)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(
            f"{op_name(call.op)} can't be measured on made-up values ({cause}), so its kernel's "
            "workspace is not counted. If that is large, add it with fxmeta.register_cost.",
            stacklevel=1,
        )
        return None
    return dataclasses.replace(cost, **{name: getattr(estimate, name) for name in COUNTED})


def _from_data(data: Any) -> Cost | None:
    try:
        indices = ("saved_inputs", "saved_outputs", "retained_inputs", "retained_outputs")
        lists = {name: tuple(data[name]) for name in indices}
        for name in ("outputs", "gradients"):
            lists[name] = tuple(entry and Allocation(**entry) for entry in data[name])
        return Cost(**data | lists)
    except (TypeError, KeyError):
        return None
