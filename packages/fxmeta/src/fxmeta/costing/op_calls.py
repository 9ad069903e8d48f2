"""An op with its arguments' forms, which is what costs are found and remembered for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import TensorSpec, node_meta


@dataclass(frozen=True)
class Input:
    """Stands for a tensor among the arguments of an `OpCall`.

    Attributes:
        index: Its position in the call's `inputs`.
    """

    index: int


@dataclass(frozen=True)
class OpCall:
    """An op and all that its cost depends on. A `register_cost` function is given one.

    Attributes:
        op: What the node calls.
        args: Its positional arguments, with an `Input` for each tensor.
        kwargs: Its keyword arguments likewise, as pairs of name and value.
        inputs: The specs of its distinct tensor arguments.
    """

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    inputs: tuple[TensorSpec, ...]
    number_types: tuple[type, ...] = ()

    @classmethod
    def of(cls, node: fx.Node) -> OpCall:
        """A node's call."""
        inputs: dict[fx.Node, TensorSpec] = {}
        numbers: list[type] = []

        def frozen(value: Any) -> Any:
            if isinstance(value, fx.Node):
                spec = node_meta(value)["spec"]
                if not isinstance(spec, TensorSpec):
                    return spec
                inputs[value] = spec
                return Input(list(inputs).index(value))
            if isinstance(value, list | tuple):
                return tuple(map(frozen, value))
            if isinstance(value, int | float):
                numbers.append(type(value))  # 1 and 1.0 are equal, but promote differently.
            return value

        args = frozen(node.args)
        kwargs = tuple((name, frozen(value)) for name, value in node.kwargs.items())
        op: Any = node.target
        return cls(op, args, kwargs, tuple(inputs.values()), tuple(numbers))

    @property
    def device(self) -> torch.device:
        """Where it was captured: on a GPU if any input is."""
        devices = (spec.device for spec in self.inputs)
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    @property
    def is_built_in(self) -> bool:
        """Whether it is one of PyTorch's own ops."""
        return isinstance(self.op, _torch.OpOverload) and self.op.namespace == "aten"

    def run(self, tensors: list[Tensor], device: torch.device) -> Any:
        """Call the op with these tensors for its `inputs`."""
        args, kwargs = real_arguments(self, tensors, device)
        return self.op(*args, **kwargs)


def real_arguments(
    call: OpCall, tensors: list[Tensor], device: torch.device
) -> tuple[Any, dict[str, Any]]:
    """A call's `args` and `kwargs`, with these tensors for its `inputs`."""
    kwargs = {name: _thawed(value, tensors, device) for name, value in call.kwargs}
    return _thawed(call.args, tensors, device), kwargs


def _thawed(value: Any, tensors: list[Tensor], device: torch.device) -> Any:
    # As a recursive closure this would be a cycle, and hold the tensors until it is collected.
    if isinstance(value, Input):
        return tensors[value.index]
    if isinstance(value, torch.device) and value.type != "cpu":
        return device
    return [_thawed(part, tensors, device) for part in value] if isinstance(value, tuple) else value
