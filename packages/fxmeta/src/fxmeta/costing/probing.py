"""Finds one op's cost by running it, forward and backward, and watching its storages."""

from __future__ import annotations

import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fxmeta import _torch
from fxmeta._torch import storage_id
from fxmeta.costing.indices import spread_indices
from fxmeta.costing.kernels import CudaKernels
from fxmeta.costing.leaves import Scenario, opaque_in, scenarios
from fxmeta.costing.op_calls import OpCall, real_arguments
from fxmeta.costing.watching import Watcher
from fxmeta.graph import (
    Allocation,
    Autocast,
    Cost,
    TensorSpec,
    layers,
    op_name,
    preserved_random_state,
    sample,
    tensors_in,
)
from fxmeta.hardware import Device, Rise, Stopwatch
from fxmeta.state import Rehearsal
from fxmeta.tracing import Opaque, RepeatingMode

MIN_TIMED_SECONDS = 0.004
MIN_RUNS, MAX_RUNS = 2, 20
# The host's time to get to a node in either pass, over that to launch a kernel.
NODE_SHARE = 0.25


def estimate_cost(call: OpCall, device: Device) -> tuple[Cost, Any]:
    """The cost on a described device, and the result's spec, from a run on fake tensors."""
    # Autograd aborts on fake CUDA tensors where there is no CUDA, so ops stand on the CPU. Not so
    # users' code and autocast, which look at the device, and were captured on a real one.
    minds_device = any(isinstance(op, Autocast | Opaque) for op in layers(call.op))
    kernels = CudaKernels(device) if device.kind == "cuda" else nullcontext()

    def standing_on(on: torch.device) -> tuple[Cost, Any]:
        fake = partial(sample, device=on, fill=False)
        with _undone(call), _fake_mode(threading.get_ident()), kernels:
            return _probe(call, fake, on, lambda: Watcher(device), device)

    if minds_device or call.device.type == "cpu":
        return standing_on(call.device)
    if not torch.cuda.is_available() and any(spec.requires_grad for spec in call.inputs):
        return standing_on(torch.device("cpu"))
    with suppress(RuntimeError), unlogged():
        return standing_on(torch.device("cpu"))
    return standing_on(call.device)  # Some calls only CUDA takes, such as `histc` of integers.


@lru_cache(maxsize=1)
def _fake_mode(thread: int) -> _torch.FakeTensorMode:
    """Making one takes as long as a small op's probe."""
    return RepeatingMode(allow_non_fake_inputs=True)


@contextmanager
def _undone(call: OpCall, first: Callable[[], Any] | None = None) -> Iterator[None]:
    """Put back the Python objects that the user's code changes inside the block.

    Watching it is slow, so a block that is timed gives a `first` run to watch instead.
    """
    if (op := opaque_in(call.op)) is None:
        yield
        return
    rehearsal = Rehearsal(op.wrapped, op.kept)
    try:
        if first:
            with rehearsal.watching():
                first()
        with nullcontext() if first else rehearsal.watching():
            yield
    finally:
        rehearsal.undo()


@contextmanager
def unlogged() -> Iterator[None]:
    """Fake tensors log each call that they refuse, with its traceback."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)


def observe_cost(call: OpCall, device: Device, on: torch.device) -> tuple[Cost, Any]:
    """As `estimate_cost`, on made-up values, for code that fake tensors can't run."""

    def observed(call: OpCall) -> tuple[Cost, Any]:
        with _undone(call), preserved_random_state(on):
            return _probe(call, lambda spec: sample(spec, on), on, lambda: Watcher(device), device)

    return _heaviest(call, observed)


def measure_cost(call: OpCall, device: Device, on: torch.device, reuse: bool = True) -> Cost:
    """The time and memory of the real kernels. FLOPs are left at zero.

    To `reuse` tensors between the timed runs is quicker, but takes more than `probing_bytes`.
    """
    make = partial(sample, device=on)

    def measured(call: OpCall) -> tuple[Cost, Any]:
        with preserved_random_state(on), _undone(call, lambda: _time(call, make, on, runs=1)):
            forward, backward = _time(call, cache(make) if reuse else make, on)
            cost, spec = _probe(call, make, on, lambda: Rise(on), device)
        return replace(cost, forward_seconds=forward, backward_seconds=backward), spec

    return _heaviest(call, measured)[0]


def _heaviest(call: OpCall, find: Callable[[OpCall], tuple[Cost, Any]]) -> tuple[Cost, Any]:
    """What `find` gives in the scenario that takes the most memory, of those that the op takes."""
    first, *others = scenarios(call.op)
    if not others:
        return find(call)
    found, errors = [], []
    for scenario in (first, *others):
        try:
            found.append(find(replace(call, op=_InScenario(call.op, scenario))))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            errors.append(error)
    if not found:
        raise errors[-1]
    # The graph goes on with the shapes for made-up reals and the example's integers.
    spec = found[-1 if others[-1].examples else 0][1]
    return max((cost for cost, _ in found), key=lambda x: (x.saved_bytes, x.forward_peak)), spec


@dataclass(frozen=True)
class _InScenario:
    wrapped: Callable[..., Any]
    scenario: Scenario

    def __call__(self, *args: Any) -> Any:
        with self.scenario.tossing():
            return self.wrapped(*args)


def _inputs(call: OpCall, make: Callable[[TensorSpec], Tensor]) -> list[Tensor]:
    tensors = list(map(make, call.inputs))
    if not any(isinstance(tensor, _torch.FakeTensor) for tensor in tensors):
        with _torch.no_dispatch_modes():
            spread_indices(call.op, *real_arguments(call, tensors, call.device))
    if isinstance(call.op, _InScenario):
        with _torch.no_dispatch_modes():
            call.op.scenario.fill(real_arguments(call, tensors, call.device)[0])
    return tensors


def probing_bytes(call: OpCall, cost: Cost) -> int:
    """The most that measuring an op with this cost holds at once."""
    inputs = [_span(spec) for spec in call.inputs]
    forward = sum(inputs) + max(cost.forward_peak, cost.no_grad_peak)
    if not any(cost.gradients):
        return forward
    outputs = [o.nbytes if o.shares is None else inputs[o.shares] for o in cost.outputs]
    kept = cost.saved_bytes + cost.retained_bytes
    kept += sum(inputs[i] for i in {*cost.saved_inputs, *cost.retained_inputs})
    kept += sum(outputs[i] for i in {*cost.saved_outputs, *cost.retained_outputs})
    return max(forward, kept + sum(outputs) + cost.backward_peak)


def _span(spec: TensorSpec) -> int:
    """The bytes of a storage that holds a tensor with these strides."""
    last = sum((size - 1) * step for size, step in zip(spec.shape, spec.stride, strict=True))
    return (last + 1) * spec.dtype.itemsize if spec.numel else 0


def _spec(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_spec, result))
    return TensorSpec.of(result) if isinstance(result, Tensor) else result


def _gradient_spec(output: Tensor) -> TensorSpec:
    return replace(TensorSpec.of(output).resized(tuple(output.shape)), requires_grad=False)


def _allocations(tensors: list[Any], given: list[Any], device: Device) -> list[Any]:
    """For each tensor, the given one whose storage it shares, or else its new bytes."""
    owners = {storage_id(t): i for i, t in enumerate(given) if t is not None}
    seen: set[int] = set()
    found: list[Allocation | None] = []
    for tensor in tensors:
        if tensor is None:
            found.append(None)
        elif (storage := storage_id(tensor)) in owners:
            found.append(Allocation(0, owners[storage]))
        else:
            nbytes = 0 if storage in seen else device.allocated(tensor.untyped_storage().nbytes())
            found.append(Allocation(nbytes))
            seen.add(storage)
    return found


@contextmanager
def _recording(on: torch.device) -> Iterator[None]:
    """Costs are remembered, so they must not depend on the mode that planning was called in."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(on.type, enabled=False):
        yield


def _probe(
    call: OpCall,
    make: Callable[[TensorSpec], Tensor],
    on: torch.device,
    watch: Callable[[], Any],
    device: Device,
) -> tuple[Cost, Any]:
    with _recording(on):
        inputs = _inputs(call, make)
        with torch.no_grad(), watch() as plain:
            call.run(inputs, on)
        # One watch spans both passes, so that backward is credited for the saved tensors it frees.
        with watch() as whole:
            saved = _SavedTensors()
            with (
                watch() as forward,
                torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack),
            ):
                result = call.run(inputs, on)
            outputs, kept = tensors_in(result), saved.storages()
            own = {storage_id(t) for t in (*inputs, *outputs)}
            cost = Cost(
                forward_flops=getattr(forward, "flops", 0),
                forward_seconds=getattr(forward, "seconds", 0.0),
                forward_host_seconds=_host_seconds(forward, device),
                outputs=tuple(_allocations(outputs, inputs, device)),
                saved_inputs=tuple(i for i, t in enumerate(inputs) if storage_id(t) in kept),
                saved_outputs=tuple(i for i, t in enumerate(outputs) if storage_id(t) in kept),
                saved_bytes=sum(device.allocated(n) for key, n in kept.items() if key not in own),
                gradients=(None,) * len(inputs),
                forward_peak=forward.peak_bytes,
                no_grad_peak=plain.peak_bytes,
            )
            spec, differentiate = _spec(result), _Differentiation.of(inputs, outputs)
            if differentiate is None:
                return cost, spec
            # As in a step, only what backward needs stays. That earns no credit when it is freed.
            held = [t for t in (*inputs, *outputs) if storage_id(t) in kept]
            del result, inputs, outputs
            seeds = differentiate.seeds(make)
            with watch() as backward:
                start, whole.peak_bytes = whole.net_bytes, 0
                gradients = differentiate(seeds)
        cost = replace(
            cost,
            backward_flops=getattr(backward, "flops", 0),
            backward_seconds=getattr(backward, "seconds", 0.0),
            backward_host_seconds=_host_seconds(backward, device),
            gradients=tuple(_allocations(gradients, seeds, device)),
            backward_peak=max(whole.peak_bytes - start, 0),
        )
        del held, seeds, gradients, differentiate
        # A built-in op retains only Python numbers, as tensors, which real allocations show.
        if not call.is_built_in or forward.net_bytes > cost.output_bytes + cost.saved_bytes:
            cost = _with_retained(cost, call, make, on, watch)
        return cost, spec


def _host_seconds(watched: Any, device: Device) -> float:
    return float(getattr(watched, "host_seconds", 0.0)) + NODE_SHARE * device.dispatch_seconds


def _with_retained(
    cost: Cost,
    call: OpCall,
    make: Callable[[TensorSpec], Tensor],
    on: torch.device,
    watch: Callable[[], Any],
) -> Cost:
    """Add what stays allocated when all is let go but autograd's graph, with nothing saved."""
    inputs = _inputs(call, make)
    with watch() as run, torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x):
        outputs = tensors_in(call.run(inputs, on))
        graph = [t.grad_fn for t in outputs]
        given, made = ([weakref.ref(t.untyped_storage()) for t in ts] for ts in (inputs, outputs))
        inputs.clear()
        outputs.clear()
    of_inputs, of_outputs = (
        tuple(i for i, storage in enumerate(storages) if storage() is not None)
        for storages in (given, made)
    )
    nbytes = max(0, run.net_bytes - sum(cost.outputs[i].nbytes for i in of_outputs))
    del graph
    if isinstance(run, Watcher) and run.net_bytes:  # Unlike `Rise`, it goes on counting frees.
        warnings.warn(
            f"{op_name(call.op)} keeps tensors that outlive autograd's graph, so a step may exceed "
            "its predicted peak. If a custom function keeps its own result on ctx, which makes a "
            "reference cycle, use ctx.save_for_backward.",
            stacklevel=1,
        )
    return replace(
        cost, retained_inputs=of_inputs, retained_outputs=of_outputs, retained_bytes=nbytes
    )


@dataclass
class _Differentiation:
    """The backward of one run. It holds autograd's graph, and neither inputs nor outputs."""

    inputs: list[Any]
    outputs: list[Any]
    specs: list[TensorSpec | None]

    @classmethod
    def of(cls, inputs: list[Tensor], outputs: list[Tensor]) -> _Differentiation | None:
        if not (any(t.requires_grad for t in inputs) and any(t.requires_grad for t in outputs)):
            return None
        return cls(
            [get_gradient_edge(t) if t.requires_grad else None for t in inputs],
            [get_gradient_edge(t) for t in outputs if t.requires_grad],
            [_gradient_spec(t) if t.requires_grad else None for t in outputs],
        )

    def seeds(self, make: Callable[[TensorSpec], Tensor]) -> list[Any]:
        return [spec and make(spec) for spec in self.specs]

    def __call__(self, seeds: list[Any]) -> list[Any]:
        wanted = [edge for edge in self.inputs if edge is not None]
        given = [seed for seed in seeds if seed is not None]
        found = iter(torch.autograd.grad(self.outputs, wanted, given, allow_unused=True))
        return [None if edge is None else next(found) for edge in self.inputs]


class _SavedTensors:
    """Notes what autograd saves and still holds, without holding it longer."""

    class Holder:
        def __init__(self, tensor: Tensor) -> None:
            self.tensor = tensor

    def __init__(self) -> None:
        self.holders: weakref.WeakSet[_SavedTensors.Holder] = weakref.WeakSet()

    def pack(self, tensor: Tensor) -> Holder:
        self.holders.add(holder := self.Holder(tensor.detach()))
        return holder

    def unpack(self, holder: Holder) -> Tensor:
        return holder.tensor

    def storages(self) -> dict[int, int]:
        return {storage_id(s.tensor): s.tensor.untyped_storage().nbytes() for s in self.holders}


def _time(
    call: OpCall, make: Callable[[TensorSpec], Tensor], on: torch.device, runs: int = MAX_RUNS
) -> tuple[float, float]:
    """The fastest of a few runs; the first also warms up."""
    forward, backward = Stopwatch(on), Stopwatch(on)
    with _recording(on):
        while len(forward.laps) < min(MIN_RUNS, runs) or (
            len(forward.laps) < runs
            and sum(forward.waits[1:] + backward.waits[1:]) < MIN_TIMED_SECONDS
        ):
            inputs = _inputs(call, make)
            with forward.lap():
                outputs = tensors_in(call.run(inputs, on))
            differentiate = _Differentiation.of(inputs, outputs)
            del inputs, outputs
            if differentiate:
                seeds = differentiate.seeds(make)
                with backward.lap():
                    differentiate(seeds)
                del seeds, differentiate
    return min(forward.laps), min(backward.laps, default=0.0)
