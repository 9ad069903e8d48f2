"""What one trial of a leaf can't show of its cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from fxmeta import _torch
from fxmeta.graph import Allocation, Cost, cycled, layers, spec_of, tensor_inputs, tensors_in
from fxmeta.hardware import Device
from fxmeta.tracing import Opaque


def opaque_in(op: Any) -> Opaque | None:
    """The leaf or custom function that a node's target runs, if any."""
    return next((inner for inner in layers(op) if isinstance(inner, Opaque)), None)


@dataclass(frozen=True)
class Scenario:
    """Values to cost an op on, where made-up ones may not be the most costly, or even valid.

    Attributes:
        examples: Real integers and masks, by their places from the end of the op's arguments.
        is_signed: Whether reals have both signs, which spreads tokens over a router's experts.
        coin: What each draw of a single number gives.
    """

    examples: Any = ()
    is_signed: bool = False
    coin: float | None = None

    def fill(self, arguments: Sequence[Any]) -> None:
        """Write these values into made-up arguments."""
        for tensor in tensors_in(arguments) if self.is_signed else ():
            if tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride():
                tensor.data.normal_()
        for place, real in self.examples:
            if real.size:
                shape = tuple(arguments[place].shape)
                arguments[place].data.copy_(cycled(torch.from_numpy(real), shape))

    def tossing(self) -> AbstractContextManager[Any]:
        """The context in which to run the op."""
        return nullcontext() if self.coin is None else _LoadedCoin(self.coin)


def scenarios(op: Any) -> Iterator[Scenario]:
    """Those to try an op on. Its cost is that of the one which takes the most memory."""
    yield Scenario()
    if (leaf := opaque_in(op)) and (leaf.path or leaf.examples):
        examples = tuple(leaf.examples.items())
        for coin in (0.001, 0.999) if leaf.tosses_coins else ():
            yield Scenario(examples, coin=coin)
        yield Scenario(examples, is_signed=True)
        if examples:
            yield Scenario(examples)


class _LoadedCoin(_torch.TorchDispatchMode):
    def __init__(self, value: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.value = value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_coin = op is torch.ops.aten.rand.default and result.numel() == 1
        return result.fill_(self.value) if is_coin else result


def with_untried_gradients(cost: Cost, node: fx.Node, device: Device) -> Cost:
    """On other values a leaf may use the weights and inputs that its trial left out."""
    if not any(isinstance(op, nn.Module) for op in layers(node.target)) or not any(cost.gradients):
        return cost
    specs = map(spec_of, tensor_inputs(node))
    gradients = tuple(
        found or (Allocation(device.allocated(spec.nbytes)) if spec.requires_grad else None)
        for spec, found in zip(specs, cost.gradients, strict=True)
    )
    wider = replace(cost, gradients=gradients)
    added = wider.gradient_bytes - cost.gradient_bytes
    return replace(wider, backward_peak=cost.backward_peak + added)
