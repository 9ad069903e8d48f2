"""What an ATen call does beside giving results: the arguments it writes, the numbers it draws."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from fxmeta import _torch
from fxmeta._torch import OpOverload
from fxmeta.graph import bind_arguments, is_random, op_name

aten = torch.ops.aten

# Their schemas don't say that they update running statistics when this flag is set.
STATISTICS_FLAGS = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten.instance_norm.default: "use_input_stats",
}


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> tuple[int | str, ...]:
    names = _written_names(op)
    if not names and op not in STATISTICS_FLAGS:
        return ()
    bound = bind_arguments(op, args, kwargs)
    if op in STATISTICS_FLAGS and bound[STATISTICS_FLAGS[op]]:
        names = ("running_mean", "running_var")
    positions = {name: i for i, name in enumerate(bound) if i < len(args)}
    return tuple(positions.get(name, name) for name in names if bound[name] is not None)


@cache
def _written_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(
        a.name for a in _torch.schema(op).arguments if a.alias_info and a.alias_info.is_write
    )


@cache
def pure_variant(op: OpOverload) -> OpOverload | None:
    """`add` for `add_`. Random fills have none that draws the same numbers."""
    name = op_name(op)
    if op.namespace != "aten" or (is_random(op) and name != "dropout_"):
        return None
    packet = getattr(aten, name.replace("__i", "__") if name.endswith("__") else name[:-1], None)
    if packet is None or not name.endswith("_"):
        return None

    def types(overload: OpOverload) -> list[str]:
        return [str(argument.type) for argument in _torch.schema(overload).arguments]

    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return next((pure for pure in overloads if types(pure) == types(op)), None)


def draws(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether this call draws random numbers."""
    if not is_random(op):
        return False
    bound = bind_arguments(op, args, kwargs)
    if bound.get("train") is False or bound.get("training") is False:
        return False
    return bool(bound.get("dropout_p", bound.get("dropout", 1)))
