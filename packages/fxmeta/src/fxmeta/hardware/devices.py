"""Descriptions of devices: how long a kernel takes, and how memory is handed out."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fxmeta.hardware.descriptions import (
    Table,
    parse_count,
    parse_flag,
    parse_share,
    parse_text,
    read_description,
    suggest,
    to_toml,
)
from fxmeta.hardware.machine import host_bytes
from fxmeta.hardware.units import parse_bandwidth, parse_bytes, parse_flop_rate, parse_seconds

_MIB, _GIB = 2**20, 2**30
_DTYPES = ("float64", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Device:
    """What the planners know about one device. `describe_device` makes one.

    Attributes:
        name: What to call it.
        kind: Whose kernels and allocator it has: `"cuda"` or `"cpu"`.
        memory_bytes: Its memory.
        bandwidth: Peak memory bandwidth, in bytes a second.
        flop_rates: Pairs of a dtype's name and its peak FLOPs a second. A dtype that is not
            listed runs at the rate of `float32`.
        launch_seconds: The fixed cost of one kernel.
        compute_efficiency: The share of the peak FLOP rate that a large kernel reaches.
        bandwidth_efficiency: The same for memory bandwidth.
        host_bandwidth: Bytes a second to or from where activations are offloaded, each way.
        workspace_bytes: What math libraries take once and keep.
        headroom: The share of a budget that is left for the allocator's fragmentation.
        attention_efficiency: The share of the peak FLOP rate that long fused attention reaches.
        cudnn_attention: Whether PyTorch prefers cuDNN's attention kernel there.
        multiprocessors: How many blocks of a kernel run side by side.
        dispatch_seconds: The host's time to launch one kernel; zero if the device is the host.
        context_bytes: What the CUDA context takes, outside PyTorch's allocator.
        communicator_bytes: The same for each NCCL communicator.
        host_memory_bytes: The device's share of the memory that offloading may fill.
    """

    name: str
    kind: Literal["cuda", "cpu"]
    memory_bytes: int
    bandwidth: float
    flop_rates: tuple[tuple[str, float], ...]
    launch_seconds: float = 4e-6
    compute_efficiency: float = 0.7
    bandwidth_efficiency: float = 0.85
    host_bandwidth: float = 24e9
    workspace_bytes: int = 0
    headroom: float = 0.0
    attention_efficiency: float = 0.55
    cudnn_attention: bool = False
    multiprocessors: int = 1
    dispatch_seconds: float = 0.0
    context_bytes: int = 0
    communicator_bytes: int = 0
    host_memory_bytes: int = 128 * _GIB

    def __post_init__(self) -> None:
        # A unit left off ("memory = 80") would otherwise pass for a very small device.
        at_least = {
            "memory": (self.memory_bytes, _MIB, "80 GiB"),
            "bandwidth": (self.bandwidth, 1e5, "2 TB/s"),
            "host_bandwidth": (self.host_bandwidth, 1e5, "24 GB/s"),
        } | {f"flops.{dtype}": (rate, 1e6, "60 TFLOP/s") for dtype, rate in self.flop_rates}
        for key, (value, least, example) in at_least.items():
            if not value >= least:
                raise ValueError(f'{key} of {value:g} is too small; give a unit, as in "{example}"')
        for key, seconds in (("launch", self.launch_seconds), ("dispatch", self.dispatch_seconds)):
            if not 0 <= seconds < 0.1:
                raise ValueError(f'{key} of {seconds:g} s is too long; try "4 us"')
        for key in ("host_memory", "context", "communicator"):
            if 0 < (nbytes := getattr(self, f"{key}_bytes")) < _MIB:
                raise ValueError(f'{key} of {nbytes} is too small; give a unit, as in "1 GiB"')
        if "float32" not in dict(self.flop_rates):
            raise ValueError("flops needs a rate for float32")
        for key in ("compute_efficiency", "bandwidth_efficiency", "attention_efficiency"):
            if not getattr(self, key) > 0:
                raise ValueError(f"{key} must be above 0")
        if not 0 <= self.headroom < 1:
            raise ValueError("headroom must be at least 0 and below 1")
        object.__setattr__(self, "flop_rates", tuple(sorted(self.flop_rates)))

    def flop_rate(self, dtype: torch.dtype) -> float:
        """Peak FLOPs a second in `dtype`."""
        rates = dict(self.flop_rates)
        return rates.get(str(dtype).removeprefix("torch."), rates["float32"])

    def seconds(self, flops: float, moved_bytes: float, dtype: torch.dtype) -> float:
        """Time of one kernel: its launch, plus the slower of its arithmetic and its traffic."""
        return self.launch_seconds + max(
            flops / (self.flop_rate(dtype) * self.compute_efficiency),
            moved_bytes / (self.bandwidth * self.bandwidth_efficiency),
        )

    def allocated(self, nbytes: int) -> int:
        """What the allocator takes for a request of `nbytes`.

        CUDA's caching allocator deals in multiples of 512 bytes. From 10 MiB it makes a segment
        of whole 2 MiB pages, and splits off the rest only if that is more than 1 MiB.
        """
        if self.kind == "cpu":
            return nbytes
        block = nbytes + -nbytes % 512
        rest = -block % (2 * _MIB)
        return block + rest if block >= 10 * _MIB and rest <= _MIB else block

    def usable_bytes(self, communicators: int = 0) -> int:
        """The memory that is left for a budget. Small devices keep at least half."""
        outside = self.context_bytes + communicators * self.communicator_bytes
        return max(self.memory_bytes - outside, self.memory_bytes // 2)

    def reserve_bytes(self, budget: int) -> int:
        """The part of `budget` that tensors can't have: library workspaces and headroom."""
        return self.workspace_bytes + math.ceil(self.headroom * budget)

    def peak_within(self, budget: int) -> int:
        """The highest peak, library workspaces included, that `budget` allows."""
        return budget - self.reserve_bytes(budget) + self.workspace_bytes

    def budget_for(self, peak_bytes: int) -> int:
        """The smallest budget that leaves `peak_bytes` for tensors after `reserve_bytes`."""
        budget = max(0, int((peak_bytes + self.workspace_bytes) / (1 - self.headroom)) - 2)
        while budget - self.reserve_bytes(budget) < peak_bytes:
            budget += 1
        return budget

    def to_dict(self) -> dict[str, Any]:
        """Plain data with the keys of a description file."""
        scalars = {key: getattr(self, field) for key, (field, _) in _KEYS.items()}
        return {"name": self.name, "kind": self.kind, **scalars, "flops": dict(self.flop_rates)}

    def to_toml(self) -> str:
        """The text of a description file."""
        return to_toml(self.to_dict())

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], name: str = "") -> Device:
        """Read the keys of a description file; `name` serves if they give none."""
        table = Table(data, ("name", "base", "kind", "flops", *_KEYS))
        if "base" in data:
            base = table.get("base", _built_in)
        else:
            base = _cpu() if table.get("kind", _parse_kind, "cuda") == "cpu" else _ANY_GPU
            base = replace(base, flop_rates=table.get("flops", _parse_rates))
            for key in ("memory", "bandwidth"):
                table.get(key, _KEYS[key][1])
        rates = dict(base.flop_rates) | dict(table.get("flops", _parse_rates, base.flop_rates))
        return replace(
            base,
            name=table.get("name", parse_text, name or (base.name if "base" in data else "device")),
            kind=table.get("kind", _parse_kind, base.kind),
            flop_rates=tuple(rates.items()),
            **{field: table.get(k, parse) for k, (field, parse) in _KEYS.items() if k in data},
        )


_KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "memory": ("memory_bytes", parse_bytes),
    "bandwidth": ("bandwidth", parse_bandwidth),
    "host_bandwidth": ("host_bandwidth", parse_bandwidth),
    "launch": ("launch_seconds", parse_seconds),
    "compute_efficiency": ("compute_efficiency", parse_share),
    "bandwidth_efficiency": ("bandwidth_efficiency", parse_share),
    "workspace": ("workspace_bytes", parse_bytes),
    "headroom": ("headroom", parse_share),
    "attention_efficiency": ("attention_efficiency", parse_share),
    "cudnn_attention": ("cudnn_attention", parse_flag),
    "multiprocessors": ("multiprocessors", parse_count),
    "dispatch": ("dispatch_seconds", parse_seconds),
    "context": ("context_bytes", parse_bytes),
    "communicator": ("communicator_bytes", parse_bytes),
    "host_memory": ("host_memory_bytes", parse_bytes),
}


def _parse_kind(value: object) -> Any:
    kind = parse_text(value).lower()
    if kind not in ("cuda", "cpu"):
        raise ValueError(f"expected 'cuda' or 'cpu', not {value!r}")
    return kind


def _parse_rates(values: Any) -> tuple[tuple[str, float], ...]:
    table = Table(values, _DTYPES)
    return tuple((dtype, table.get(dtype, parse_flop_rate)) for dtype in values)


def _rates(double: float, single: float, half: float) -> tuple[tuple[str, float], ...]:
    return tuple(zip(_DTYPES, (1e12 * x for x in (double, single, half, half)), strict=True))


# What a file without a base starts from. The workspace is cuBLAS's, once for the forward thread
# and once for autograd's.
_ANY_GPU = Device(
    "gpu", "cuda", 79 * _GIB, 3350e9, _rates(67, 67, 989), host_bandwidth=50e9,
    workspace_bytes=66 * _MIB, headroom=0.03, multiprocessors=132, dispatch_seconds=17e-6,
    context_bytes=768 * _MIB, communicator_bytes=1536 * _MIB,
)  # fmt: skip
# Dense rates, of the SXM parts where there are several. float32 is without TF32, which PyTorch's
# matmul leaves off by default. Efficiencies are of sustained work, at the power limit.
_H100 = replace(
    _ANY_GPU, name="h100", launch_seconds=3e-6, compute_efficiency=0.75,
    attention_efficiency=0.62, cudnn_attention=True,
)  # fmt: skip
_A100 = replace(
    _ANY_GPU, name="a100", bandwidth=2039e9, flop_rates=_rates(19.5, 19.5, 312),
    compute_efficiency=0.82, attention_efficiency=0.6, multiprocessors=108, host_bandwidth=24e9,
    workspace_bytes=19 * _MIB, communicator_bytes=_GIB,
)  # fmt: skip
_L40S = replace(
    _A100, name="l40s", memory_bytes=44 * _GIB, bandwidth=864e9, flop_rates=_rates(1.4, 91.6, 362),
    launch_seconds=3e-6, compute_efficiency=0.68, attention_efficiency=0.5, multiprocessors=142,
    communicator_bytes=512 * _MIB, host_memory_bytes=64 * _GIB,
)  # fmt: skip
_GPUS = {
    gpu.name: gpu
    for gpu in (
        _A100,
        replace(
            _A100, name="a100-40gb", memory_bytes=int(39.4 * _GIB), bandwidth=1555e9,
            host_memory_bytes=64 * _GIB,
        ),
        _H100,
        replace(_H100, name="h200", memory_bytes=int(139.5 * _GIB), bandwidth=4800e9),
        replace(
            _H100, name="b200", memory_bytes=178 * _GIB, bandwidth=8000e9,
            flop_rates=_rates(37, 75, 2250), compute_efficiency=0.7, attention_efficiency=0.55,
            multiprocessors=148,
        ),
        _L40S,
        replace(
            _L40S, name="rtx4090", memory_bytes=int(23.5 * _GIB), bandwidth=1008e9,
            flop_rates=_rates(1.29, 82.6, 165), compute_efficiency=0.75, attention_efficiency=0.7,
            multiprocessors=128, host_memory_bytes=32 * _GIB,
        ),
    )
}  # fmt: skip
DEVICE_NAMES = (*_GPUS, "cpu")


def _cpu() -> Device:
    threads = torch.get_num_threads()
    single = 120e9 * threads
    return Device(
        "cpu",
        "cpu",
        host_bytes(),
        bandwidth=min(12e9 * threads, 150e9),
        flop_rates=(("float64", single / 2), ("float32", single)),
        launch_seconds=5e-6,
        compute_efficiency=0.75,
        host_bandwidth=2e9,
    )


def _built_in(name: object) -> Device:
    key = parse_text(name).lower()
    if key not in DEVICE_NAMES:
        raise ValueError(f"no device is named {name!r}; {suggest(key, DEVICE_NAMES)}")
    return _cpu() if key == "cpu" else _GPUS[key]


def describe_device(device: Device | str | os.PathLike[str] | torch.device) -> Device:
    """Find a device's description.

    Args:
        device: A built-in name such as `"h100"` or `"cpu"`, the path of a TOML file, or a device
            of this machine, which gets the closest built-in description with its own name and
            memory.

    Raises:
        ValueError: If the name is unknown or the file is wrong; the message gives the cause.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, str) and device.strip().lower() in DEVICE_NAMES:
        return _built_in(device)
    if isinstance(device, str) and re.fullmatch(r"(cuda|cpu)(:[0-9]{1,2})?", device):
        device = torch.device(device)
    if not isinstance(device, torch.device):
        return read_description(device, "device", DEVICE_NAMES, Device.from_dict)
    if device.type == "cpu":
        return _cpu()
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"{device} is not a CPU or a CUDA device of this machine; "
            f"name a description instead: {', '.join(DEVICE_NAMES)}"
        )
    card = torch.cuda.get_device_properties(device)
    if card.major in (9, 10):
        family = ["h100", "h200"] if card.major == 9 else ["b200"]
    else:
        family = (
            ["a100", "a100-40gb"] if (card.major, card.minor) <= (8, 0) else ["l40s", "rtx4090"]
        )
    closest = min(family, key=lambda name: abs(_GPUS[name].memory_bytes - card.total_memory))
    return replace(
        _GPUS[closest],
        name=card.name,
        memory_bytes=card.total_memory,
        multiprocessors=card.multi_processor_count,
        workspace_bytes=2 * _cublas_bytes(card.major),
    )


def _cublas_bytes(major: int) -> int:
    """What cuBLAS and cuBLASLt keep for one thread. Torch 2.11 can't be asked."""
    cuda = torch.backends.cuda
    if hasattr(cuda, "cublas_workspace_size"):
        return cuda.cublas_workspace_size() + cuda.cublaslt_workspace_size()
    is_large = major >= 9 or "CUBLAS_WORKSPACE_CONFIG" in os.environ
    return _GPUS["h100" if is_large else "a100"].workspace_bytes // 2
