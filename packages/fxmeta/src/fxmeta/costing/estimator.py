"""Costs of ops on one device, each distinct call worked out once."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from fxmeta import _torch
from fxmeta.costing.cache import load_cached, store_cached
from fxmeta.costing.probing import OpCall, estimate_cost, measure_cost, observe_cost
from fxmeta.graph import Allocation, Cost, layers, op_name
from fxmeta.hardware import Device, free_bytes, machine_name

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
    cost, spec = _estimated(call, device)
    if measure_on is not None and (cost.output_bytes or cost.gradient_bytes):
        cost = _measured(call, device, measure_on, machine_name(measure_on)) or cost
    for op in layers(call.op) if _overrides else ():
        for key in (op, getattr(op, "overloadpacket", None), type(op)):
            if key in _overrides:
                return _overrides[key](call, cost), spec
    return cost, spec


@lru_cache(maxsize=2**15)
def _estimated(call: OpCall, device: Device) -> tuple[Cost, Any]:
    with _torch.no_dispatch_modes():
        try:
            return estimate_cost(call, device)
        except Exception:
            if call.is_built_in:
                raise
            return observe_cost(call, device, call.device)


@lru_cache(maxsize=2**15)
def _measured(call: OpCall, device: Device, on: torch.device, machine: str) -> Cost | None:
    """`None` where the op doesn't fit the device, or rejects made-up values."""
    estimate, _ = _estimated(call, device)
    key = repr((call, machine))
    # A user's code can change under the same name.
    lasting = " at 0x" not in key and "Opaque" not in key and "__main__" not in key
    if lasting and (cost := _from_data(load_cached("ops", key))):
        return cost
    needed = sum(spec.nbytes for spec in call.inputs) + 2 * estimate.forward_peak
    if needed + estimate.backward_peak > free_bytes(on):
        return None
    try:
        with _torch.no_dispatch_modes():
            cost = measure_cost(call, device, on)
    except torch.OutOfMemoryError:
        return None
    except (RuntimeError, IndexError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(
            f"{op_name(call.op)} can't be measured on made-up values ({cause}), so its kernel's "
            "workspace is not counted. If that is large, add it with fxmeta.register_cost.",
            stacklevel=1,
        )
        return None
    cost = dataclasses.replace(
        cost, forward_flops=estimate.forward_flops, backward_flops=estimate.backward_flops
    )
    if lasting:
        store_cached("ops", key, dataclasses.asdict(cost))
    return cost


def _from_data(data: Any) -> Cost | None:
    try:
        indices = ("saved_inputs", "saved_outputs", "retained_inputs", "retained_outputs")
        lists = {name: tuple(data[name]) for name in indices}
        for name in ("outputs", "gradients"):
            lists[name] = tuple(entry and Allocation(**entry) for entry in data[name])
        return Cost(**data | lists)
    except (TypeError, KeyError):
        return None
