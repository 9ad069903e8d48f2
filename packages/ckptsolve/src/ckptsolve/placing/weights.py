"""What a model's weights and its optimizer offer for offloading."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx, optim

from ckptsolve.batching import sum_dtype
from ckptsolve.staging import WeightPlacement
from fxmeta import Device, TensorSpec
from fxmeta.costing import OptimizerFactory, lasting_bytes, weight_steps

OFFLOADS = ("activations", "all", "none")
# By exact type: a subclass may do anything. The first treat each element alone.
ELEMENTWISE_OPTIMIZERS = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop,
    optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop,
)  # fmt: skip
WEIGHTWISE_OPTIMIZERS = (optim.Adafactor, optim.Muon)
# A weight has up to this many counters, which stay where they are.
MOST_COUNTERS = 3


def check_offload(offload: object) -> None:
    """Refuse a setting that doesn't exist."""
    if not isinstance(offload, str) or offload not in OFFLOADS:
        choices = ", ".join(map(repr, OFFLOADS))
        raise ValueError(f"offload must be one of {choices}, not {offload!r:.80}")


def unsteppable(optimizer: str) -> str:
    """Why an optimizer keeps its weights on the device."""
    known = ", ".join(kind.__name__ for kind in (*ELEMENTWISE_OPTIMIZERS, *WEIGHTWISE_OPTIMIZERS))
    return (
        f"{optimizer} can't be stepped in parts, as offloading the weights that it trains, their "
        f"gradients or its state needs. These classes of torch.optim can: {known}."
    )


def idle_bytes(
    specs: Mapping[str, TensorSpec],
    placed: WeightPlacement,
    optimizer: OptimizerFactory,
    device: Device,
    accumulate: bool,
) -> int:
    """What training has left on the device for these weights: state, and maybe gradients."""
    stateful = [spec for name, spec in specs.items() if name not in placed.states]
    kept = (spec for name, spec in specs.items() if accumulate and name not in placed.gradients)
    return lasting_bytes(optimizer, stateful, device) + sum(
        device.allocated(x.nbytes) for x in kept
    )


@dataclass(frozen=True)
class Offloading:
    """What limits a placement.

    Attributes:
        limit: The highest peak that fits the device.
        host_bytes: The most that may be off the device, activations included.
        placed: What earlier plans have offloaded.
        fixed: The parameters whose values have to stay.
    """

    limit: int
    host_bytes: float = math.inf
    placed: WeightPlacement = WeightPlacement()  # noqa: RUF009
    fixed: frozenset[str] = frozenset()


class StoredWeight(NamedTuple):
    """The bytes of one parameter on one device.

    Attributes:
        nbytes: Its value.
        gradient_bytes: Its gradient; 0 if it isn't trained.
        sum_bytes: The sum of its gradients over micro-batches.
        state_bytes: The optimizer's state, without counters.
    """

    nbytes: int
    gradient_bytes: int = 0
    sum_bytes: int = 0
    state_bytes: int = 0


class StoredWeights:
    """The parameters of a graph that have memory to offload.

    Args:
        graph: A graph that has all of a model's parameters, as one device stores them.
        trained: Those that get a gradient, as `trained_weights` gives them.
        optimizer: Builds the optimizer.
        device: Their device.

    Attributes:
        sizes: Each one's bytes, in the model's order.
        is_elementwise: Whether the optimizer can step a range of elements alone.
        unsteppable: The optimizer's name, if it can't even step one weight alone.
        scratch_share: The temporaries of its step, over the bytes of the weights in it.
    """

    def __init__(
        self,
        graph: fx.GraphModule,
        trained: Mapping[str, TensorSpec],
        optimizer: OptimizerFactory,
        device: Device,
    ) -> None:
        self.device, parameters = device, dict(graph.named_parameters())
        specs = {name: trained[name] for name in parameters if name in trained}
        steps = dict(zip(specs, weight_steps(optimizer, list(specs.values()), device), strict=True))
        names = {name for step in steps.values() for name in step.name.split(" and ") if name}
        others = names - {kind.__name__ for kind in ELEMENTWISE_OPTIMIZERS}
        self.is_elementwise = not others
        others -= {kind.__name__ for kind in WEIGHTWISE_OPTIMIZERS}
        self.unsteppable = " and ".join(sorted(others))
        largest = max(specs, key=lambda name: specs[name].nbytes, default=None)
        # A loop over weights still holds a temporary of the last one.
        self.scratch_share = 1.0
        if largest is not None:
            self.scratch_share += steps[largest].scratch_bytes / max(1, specs[largest].nbytes)
        counters = MOST_COUNTERS * device.allocated(8)
        self.sizes: dict[str, StoredWeight] = {}
        for name, p in parameters.items():
            nbytes, wide = device.allocated(p.nbytes), p.numel() * sum_dtype(p.dtype).itemsize
            if not (p.ndim and nbytes) or (name in specs and self.unsteppable):
                continue
            self.sizes[name] = StoredWeight(nbytes)
            if name in specs:
                state = max(0, steps[name].state_bytes - counters)
                self.sizes[name] = StoredWeight(nbytes, nbytes, device.allocated(wide), state)

    def total(self, field: str) -> int:
        """The sum of one of `StoredWeight`'s fields."""
        return sum(getattr(weight, field) for weight in self.sizes.values())

    def least_seconds(self, limit: int, bandwidth: float) -> float:
        """The time to fetch what the optimizer's step needs, and can't have within a peak."""
        trained = (w for w in self.sizes.values() if w.gradient_bytes)
        return max(0, sum(2 * w.nbytes + w.state_bytes for w in trained) - limit) / bandwidth
