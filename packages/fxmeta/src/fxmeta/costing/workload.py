"""What a step trains on and in which dtypes, and the throughput and MFU that its time amounts to.

MFU is the time that the model's FLOPs take at the devices' peak rate, over the step's time. Those
FLOPs are of the products, convolutions and attention in one forward and one backward of the whole
batch. What is recomputed, or repeated on several ranks, doesn't count. Nor does the masked half of
causal attention, with which a long context would pass 100%.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fxmeta.costing.estimator import op_cost
from fxmeta.costing.op_calls import OpCall
from fxmeta.costing.optimizers import OptimizerCost
from fxmeta.costing.text import listed
from fxmeta.graph import (
    Size,
    ancestors,
    arguments,
    batch_inputs,
    input_names,
    node_meta,
    op_name,
    operator_of,
    spec_of,
    tensor_inputs,
    tensor_specs,
)
from fxmeta.hardware import Device, format_seconds

HALF_DTYPES = ("bfloat16", "float16")
# Most models do a little in float32, such as a table of rotations.
LEAST_NAMED_SHARE = 0.01


@dataclass(frozen=True)
class Workload:
    """A step's batch, dtypes and arithmetic, as plain data. What isn't known is empty.

    Attributes:
        rows: The rows of the whole batch.
        length: The tokens in a row, if the model takes tokens.
        sample_shape: If it doesn't, the shape of a row of its largest input.
        weight_dtypes: The dtypes of the parameters, the one with most bytes first.
        flops: The FLOPs that count for MFU, by the dtype that they are computed in.
        optimizer: The name of the optimizer's class; `None` if it isn't known.
        state_dtypes: The dtypes of its state.
    """

    rows: int = 0
    length: int = 0
    sample_shape: Sequence[int] = ()
    weight_dtypes: Sequence[str] = ()
    flops: Mapping[str, int] = field(default_factory=dict)
    optimizer: str | None = None
    state_dtypes: Sequence[str] = ()

    @classmethod
    def of(cls, graph: fx.GraphModule, optimizer: OptimizerCost, device: Device) -> Workload:
        """That of a graph of the whole batch."""
        weights: Counter[str] = Counter()
        for parameter in graph.parameters():
            weights[_name(parameter.dtype)] += parameter.nbytes
        dtypes = [name for name, _ in weights.most_common()]
        flops, state = _model_flops(graph, device), list(optimizer.state_dtypes)
        return cls(*_batch(graph), dtypes, flops, optimizer.name, state)

    @property
    def unit(self) -> str:
        """What throughput counts."""
        return "tokens" if self.length else "samples"

    @property
    def compute_dtypes(self) -> list[str]:
        """The dtypes of the arithmetic, the one with most FLOPs first."""
        least = LEAST_NAMED_SHARE * sum(self.flops.values())
        return [name for name, flops in Counter(self.flops).most_common() if flops >= least]

    def per_second(self, seconds: float) -> float | None:
        """Tokens or samples a second, padding included, if a step takes this long."""
        return self.rows * (self.length or 1) / seconds if self.rows and seconds else None

    def mfu(self, seconds: float, device: Device, devices: int = 1) -> float | None:
        """Model FLOPs utilization, if a step takes this long."""
        least = sum(n / device.flop_rate(getattr(torch, name)) for name, n in self.flops.items())
        return least / (devices * seconds) if least and seconds else None

    def speed_text(self, seconds: float, device: Device, devices: int = 1) -> str:
        """Such as `1.61 s a step, 81,400 tokens/s, 48% MFU`."""
        parts = [f"{format_seconds(seconds)} a step"]
        if rate := self.per_second(seconds):
            each = f" ({format_rate(rate / devices)} a device)" if devices > 1 else ""
            parts.append(f"{format_rate(rate)} {self.unit}/s{each}")
        if mfu := self.mfu(seconds, device, devices):
            parts.append(f"{format_share(mfu)} MFU")
        return ", ".join(parts)

    def labelled(self, accumulate: bool = False) -> dict[str, str]:
        """The batch, the dtypes and the optimizer in words, by label."""
        found = {}
        if self.rows:
            noun = ("row" if self.length else "sample") + "s" * (self.rows != 1)
            size = f"{self.length:,} tokens" if self.length else _shape_text(self.sample_shape)
            found["Batch"] = f"{self.rows:,} {noun}" + (f" of {size}" if size else "")
        dtypes = {
            "weights": self.weight_dtypes,
            "compute": self.compute_dtypes,
            "optimizer state": self.state_dtypes,
        }
        if any(dtypes.values()):
            found["Dtypes"] = ", ".join(
                f"{k} {listed(names)}" for k, names in dtypes.items() if names
            )
        if self.optimizer is not None:
            found["Optimizer"] = self._optimizer_text(accumulate)
        return found

    def _optimizer_text(self, accumulate: bool) -> str:
        text = (self.optimizer or "none") + (", with gradients accumulated" if accumulate else "")
        if self.state_dtypes and all(name in HALF_DTYPES for name in self.state_dtypes):
            short = "bf16" if self.state_dtypes[0] == "bfloat16" else "fp16"
            text += f". Its state has 16 bits; for 32, use fp32 weights and precision {short}"
        return text


def format_rate(rate: float) -> str:
    """Three digits, as in `81,400`: a prediction has no more."""
    rounded = float(f"{rate:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def format_share(share: float) -> str:
    """A percentage that is 0% only for nothing."""
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def _shape_text(shape: Sequence[int]) -> str:
    return f"shape {list(shape)}" if shape else ""


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _batch(graph: fx.GraphModule) -> tuple[int, int, list[int]]:
    """Rows, length and a sample's shape. Tokens are integers that an embedding looks up."""
    dims, names = batch_inputs(graph), input_names(graph)
    if not dims:
        return 0, 0, []
    lookups = (n for n in graph.graph.nodes if op_name(operator_of(n)) == "embedding")
    read = set(ancestors(*(n.all_input_nodes[-1] for n in lookups if n.op == "call_function")))
    matrices = [
        n for n in dims if len(spec_of(n).shape) == 2 and not spec_of(n).dtype.is_floating_point
    ]
    # The name serves where a leaf hides the embedding.
    tokens = [n for n in matrices if names[n] == "input_ids"] or [n for n in matrices if n in read]
    largest = max(tokens or dims, key=lambda node: spec_of(node).numel)
    shape = list(spec_of(largest).shape)
    rows = shape.pop(dims[largest])
    return (rows, shape[0], []) if tokens else (rows, 0, shape)


def _model_flops(graph: fx.GraphModule, device: Device) -> dict[str, int]:
    found: Counter[str] = Counter()
    for node in graph.graph.nodes:
        is_op = node.target is not operator.getitem and not isinstance(node.target, Size)
        if node.op != "call_function" or not is_op:
            continue
        cost = node_meta(node).get("cost") or op_cost(OpCall.of(node), device)[0]
        if not (flops := cost.flops):
            continue
        if op_name(operator_of(node)) in ("scaled_dot_product_attention", "masked_attention"):
            # A fused kernel's backward makes the scores again.
            flops = min(flops, 3 * cost.forward_flops)
            flops //= 2 if arguments(node).get("is_causal") is True else 1
        specs = [*map(spec_of, tensor_inputs(node)), *tensor_specs(node)]
        dtypes = [spec.dtype for spec in specs if spec.dtype.is_floating_point]
        found[_name(min(dtypes, key=lambda d: d.itemsize, default=torch.float32))] += flops
    return dict(found)
