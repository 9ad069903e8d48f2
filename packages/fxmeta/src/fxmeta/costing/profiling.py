"""One call from a model to where its bytes and time go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxmeta.costing.annotating import annotate
from fxmeta.costing.memory import Memory, differentiated
from fxmeta.costing.optimizer_building import OptimizerFactory
from fxmeta.costing.simulation import (
    RestingMemory,
    Timeline,
    output_nodes,
    resting_memory,
    timeline,
)
from fxmeta.costing.text import printable, text_table
from fxmeta.costing.values import value_facts, value_lines, warn_of_leaves
from fxmeta.costing.workload import Workload
from fxmeta.graph import attributes_of, cost_of, graph_meta, node_meta
from fxmeta.hardware import Device, describe_device, format_bytes, format_flops, format_seconds
from fxmeta.tracing import Leaves, Precision, capture, hinting

MAX_TABLE_ROWS = 40


@dataclass
class ModuleProfile:
    """One module's share of a step, its submodules included.

    Attributes:
        flops: Floating-point operations, forward and backward.
        seconds: Time, forward and backward.
        weight_bytes: Parameters and buffers.
        activation_bytes: What it makes that is kept for backward.
        bytes_at_peak: Its weights, activations, gradients and scratch at the step's peak.
    """

    flops: int = 0
    seconds: float = 0.0
    weight_bytes: int = 0
    activation_bytes: int = 0
    bytes_at_peak: int = 0


@dataclass(frozen=True)
class Profile:
    """Predictions for one training step. Print it for a table by module.

    Attributes:
        flops: Matrix, convolution and attention FLOPs, forward and backward.
        forward_flops: Those of forward alone.
        seconds: The step's time, with the optimizer's.
        peak_bytes: The most memory that is allocated at once.
        modules: The figures by module path; `""` is the whole model.
        timeline: Memory over time, and what is alive at the peak.
        device: The device that the figures are for.
        graph: The annotated graph.
        resting: The memory that doesn't depend on what is kept for backward.
        accumulate: Whether gradients from an earlier batch are there during the step.
    """

    flops: int
    forward_flops: int
    seconds: float
    peak_bytes: int
    modules: dict[str, ModuleProfile] = field(repr=False)
    timeline: Timeline = field(repr=False)
    device: Device = field(repr=False)
    graph: fx.GraphModule = field(repr=False)
    resting: RestingMemory = field(repr=False)
    accumulate: bool = field(default=False, repr=False)

    @property
    def fits(self) -> bool:
        """Whether the peak is within the device's memory, less the context and the headroom."""
        return self.peak_bytes <= self.device.peak_within(self.device.usable_bytes())

    def _workload(self) -> Workload:
        return Workload.of(self.graph, self.resting.optimizer, self.device)

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain data."""
        workload = self._workload()
        return {
            "device": self.device.name,
            "flops": self.flops,
            "forward_flops": self.forward_flops,
            "seconds": self.seconds,
            "peak_bytes": self.peak_bytes,
            "memory_bytes": self.device.memory_bytes,
            "fits": self.fits,
            "unit": workload.unit,
            "per_second": workload.per_second(self.seconds),
            "mfu": workload.mfu(self.seconds, self.device),
            "workload": asdict(workload),
            "peak_phase": self.timeline.peak_phase,
            "at_peak": self._by_kind(),
            "modules": {path: asdict(module) for path, module in self.modules.items()},
            "values": value_facts(self.graph, self.device),
        }

    def _by_kind(self) -> dict[str, int]:
        kinds: Counter[str] = Counter()
        for lifetime in self.timeline.at_peak:
            kinds[lifetime.kind] += lifetime.nbytes
        return dict(kinds.most_common())

    def __str__(self) -> str:
        rows = [("module", "FLOPs", "time", "weights", "activations", "at peak")]
        for label, module in _table_rows(self.modules):
            sizes = (module.weight_bytes, module.activation_bytes, module.bytes_at_peak)
            work = (format_flops(module.flops), format_seconds(module.seconds))
            rows.append((printable(label), *work, *map(format_bytes, sizes)))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        device, workload = self.device, self._workload()
        fits = f"fits its {format_bytes(device.memory_bytes)}"
        if not self.fits:
            usable = format_bytes(device.peak_within(device.usable_bytes()))
            fits = f"exceeds the usable {usable} of its {format_bytes(device.memory_bytes)}"
        parts = ", ".join(f"{kind} {format_bytes(n)}" for kind, n in self._by_kind().items())
        return "\n".join([
            *lines,
            "",
            text_table(workload.labelled(self.accumulate).items()),
            "",
            f"Predicted for {printable(device.name)}: {workload.speed_text(self.seconds, device)}.",
            f"The peak is {format_bytes(self.peak_bytes)} in {self.timeline.peak_phase}, "
            f"which {fits}.",
            f"At the peak: {parts}.",
            *map(printable, value_lines(value_facts(self.graph, device))),
        ])  # fmt: skip


def profile(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    measure: bool = False,
    device: Device | str | torch.device | None = None,
    optimizer: OptimizerFactory = torch.optim.AdamW,
    accumulate: bool = False,
    leaves: Leaves = (),
    output: Callable[[Any], Any] | None = None,
    precision: Precision = None,
) -> Profile:
    """Predict the work, time and peak memory of a training step, without running the model.

    Example:
        ```python
        with torch.device("meta"):
            model, x = torch.nn.Linear(8192, 8192), torch.empty(4096, 8192)
        print(fxmeta.profile(model, (x,), device="h100"))
        ```

    Args:
        model: The model, which may be on `meta`.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        measure: Run each distinct op once on the real device for its time and workspace.
        device: A description, a built-in one's name or a TOML file; by default the model's device.
        optimizer: Builds the optimizer from parameters; `None` for none.
        accumulate: Whether gradients from an earlier batch are there during the step.
        leaves: Submodules that run as they are: paths, patterns or classes.
        output: Picks the part of the model's result to keep.
        precision: A dtype, such as `"bf16"`, to compute in while the weights stay as they are.
    """
    described = None if device is None else describe_device(device)
    on = described.kind if measure and described else None
    if on == "cuda" and not torch.cuda.is_available():
        raise ValueError("measure=True needs the real device, and this machine has no CUDA GPU")
    with hinting(switches_masks=True):
        graph = capture(
            model, args, kwargs, leaves=leaves, output=output, device=on, precision=precision
        )
    annotate(graph, described, measure=measure)
    warn_of_leaves(value_facts(graph, graph_meta(graph)["device"]))
    step = timeline(graph, optimizer=optimizer, accumulate=accumulate, measure=measure)
    costs = [cost_of(node) for node in graph.graph.nodes]
    return Profile(
        sum(cost.flops for cost in costs),
        sum(cost.forward_flops for cost in costs),
        step.seconds,
        step.peak_bytes,
        _by_module(model, graph, step),
        step,
        graph_meta(graph)["device"],
        graph,
        resting_memory(graph, optimizer, measure),
        accumulate,
    )


def _by_module(model: nn.Module, graph: fx.GraphModule, step: Timeline) -> dict[str, ModuleProfile]:
    modules = {path: ModuleProfile() for path, _ in model.named_modules()}

    def add(owner: fx.Node | str | None, name: str, amount: float) -> None:
        if isinstance(owner, fx.Node):
            owner = (
                str(owner.target) if owner.op == "get_attr" else node_meta(owner).get("module", "")
            )
        parts = (owner or "").split(".")
        for path in {".".join(parts[:depth]) for depth in range(len(parts) + 1)} & modules.keys():
            setattr(modules[path], name, getattr(modules[path], name) + amount)

    memory, recorded = Memory(graph_meta(graph)["device"]), differentiated(output_nodes(graph))
    for node in graph.graph.nodes:
        add(node, "flops", cost_of(node).flops)
        add(node, "seconds", cost_of(node).seconds)
        if node.op == "call_function":
            memory.forward(node, node in recorded)
        else:
            memory.values[node] = [memory.allocate(0, "given")]
    for block in set(memory.retained).union(*memory.saved.values()):
        add(block.lifetime.owner, "activation_bytes", block.lifetime.nbytes)
    for name, tensor in attributes_of(graph).items():
        add(name, "weight_bytes", tensor.nbytes)
    for lifetime in step.at_peak:
        add(lifetime.owner, "bytes_at_peak", lifetime.nbytes)
    return modules


def _table_rows(modules: dict[str, ModuleProfile]) -> list[tuple[str, ModuleProfile]]:
    """As many levels as fit a screen, with the middle of a long run of layers left out."""
    rows: list[tuple[int, str, ModuleProfile]] = []
    skipped: tuple[str, ...] = ()
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if f"{path}.".startswith(skipped) or module == ModuleProfile():
            continue
        depth = path.count(".") + 1 if path else 0
        if name.isdigit() and int(name):
            before = modules.get(f"{parent}.{int(name) - 1}".lstrip("."))
            if before and (before.flops, before.weight_bytes) == (
                module.flops,
                module.weight_bytes,
            ):
                skipped += (f"{path}.",)
                index = max(i for i, row in enumerate(rows) if row[0] == depth)
                first = rows[index][1].split("-")[0]
                rows[index] = (depth, f"{first}-{name}, each", rows[index][2])
                continue
        rows.append((depth, name or "(model)", module))
    deepest = max((depth for depth, _, _ in rows), default=0)
    while deepest > 1 and len([row for row in rows if row[0] <= deepest]) > MAX_TABLE_ROWS:
        deepest -= 1
    return [("  " * depth + label, module) for depth, label, module in rows if depth <= deepest]
