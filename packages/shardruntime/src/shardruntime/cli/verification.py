"""Runs a step on real ranks, and holds it against one process and against its predictions."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fxmeta
from fxmeta.cli import Example
from fxmeta.graph import BatchFinder, CallArguments, flatten, normalize_call, unflatten
from fxmeta.hardware import clock, format_bytes, format_seconds
from shardruntime.parallelizing import parallelize
from shardruntime.running import WholeBatch

TIMED_STEPS = 5
# Relative errors that rounding explains, by the bytes of the dtype that is computed in.
TOLERANCES = {2: 5e-2, 4: 2e-3, 8: 1e-5}


def verify(load: Callable[[], Example], options: dict[str, Any]) -> dict[str, Any]:
    """Call it on every rank. `options` go to `parallelize`; the result is plain data."""
    torch.manual_seed(0)
    model, args, kwargs = load()
    plain = copy.deepcopy(model) if dist.get_rank() == 0 else None
    module: Any = parallelize(model, args, kwargs, **options)
    plan, device = module.plan, next(module.parameters()).device
    # Sharded dropout draws other masks than one process does.
    draws = module._dispatcher.variants[0].runner.draws
    loss = _loss(module.train(not draws)(*args, **kwargs))
    loss.backward()
    losses: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(losses, loss.item())
    errors: dict[str, Any] = {}
    if plain is not None:
        times = len(losses) if plan.batch == "local" else 1
        whole = _repeated((args, kwargs), times, module._dispatcher.finder, device)
        output = plain.to(device).train(not draws)(*whole[0], **whole[1])
        expected = _loss(options["output"](output) if options.get("output") else output)
        expected.backward()
        errors["loss"] = _relative(
            abs(statistics.mean(losses) - expected.item()), abs(expected.item())
        )
        del whole, output, expected
    errors |= _gradient_errors(module, plain)
    del plain, loss
    module.train().zero_grad()
    peak, seconds = _measured(module, args, kwargs, options["optimizer"], device)
    dtype = getattr(torch, plan.precision) if plan.precision else next(module.parameters()).dtype
    tolerance = TOLERANCES.get(dtype.itemsize, TOLERANCES[2])
    agrees = all(errors.get(name, 0) <= tolerance for name in ("loss", "gradients"))
    return {
        "ok": agrees and peak <= plan.budget,
        "mesh": list(plan.mesh),
        "micro_batches": plan.micro_batches,
        "pipeline_stages": plan.pipeline_stages,
        "predicted_bubble": plan.explanation.get("pipeline", {}).get("bubble"),
        "loss_error": errors.get("loss"),
        "gradient_error": errors.get("gradients"),
        "worst_parameter": errors.get("worst"),
        "tolerance": tolerance,
        "compared_in_eval_mode": draws,
        "budget": plan.budget,
        "peak_bytes": peak,
        "predicted_peak_bytes": plan.peak_bytes,
        "seconds": seconds,
        "predicted_seconds": plan.seconds,
    }


def verdict_text(found: dict[str, Any]) -> str:
    """What `verify` found, for people."""
    mode = ", in eval mode because of dropout" if found["compared_in_eval_mode"] else ""
    split = [f"{found['micro_batches']} micro-batches"] if found["micro_batches"] > 1 else []
    if (bubble := found["predicted_bubble"]) is not None:
        split.append(f"{found['pipeline_stages']} stages, with a predicted bubble of {bubble:.0%}")
    return "\n".join([
        *([f"It runs in {' and '.join(split)}."] if split else []),
        f"Against one process{mode}, with a tolerance of {found['tolerance']:g}:",
        f"  loss       off by {found['loss_error']:.1e}",
        f"  gradients  off by {found['gradient_error']:.1e}, most in {found['worst_parameter']!r}",
        f"Peak: {format_bytes(found['peak_bytes'])} measured, "
        f"{format_bytes(found['predicted_peak_bytes'])} predicted, "
        f"{format_bytes(found['budget'])} allowed.",
        f"Step: {format_seconds(found['seconds'])} measured, "
        f"{format_seconds(found['predicted_seconds'])} predicted.",
        "OK" if found["ok"] else "FAILED",
    ])  # fmt: skip


def _loss(output: Any) -> Tensor:
    """The model's loss; if it returns none, something that every output adds to."""
    results = [t for t in flatten(output)[0] if isinstance(t, Tensor) and t.requires_grad]
    if not results:
        raise ValueError("the model returns nothing that has a gradient")
    scalar = next((t for t in results if t.ndim == 0), None)
    return scalar if scalar is not None else torch.stack([t.mean() for t in results]).sum()


def _repeated(
    call: CallArguments, times: int, finder: BatchFinder, device: torch.device
) -> CallArguments:
    leaves, structure = flatten(normalize_call(*call))
    dims = WholeBatch.of_example(call, times, finder).dims if times > 1 else [None] * len(leaves)
    for index, (leaf, dim) in enumerate(zip(leaves, dims, strict=True)):
        if isinstance(leaf, Tensor):
            leaves[index] = (leaf if dim is None else torch.cat([leaf] * times, dim)).to(device)
    return unflatten(leaves, structure)  # type: ignore[no-any-return]


def _relative(error: float, scale: float) -> float:
    return error / scale if scale else error


def _gradient_errors(module: nn.Module, plain: nn.Module | None) -> dict[str, Any]:
    squares, total = {}, 0.0
    for name, parameter in module.named_parameters():
        gradient: Any = parameter.grad
        got = 0 if gradient is None else gradient.full_tensor().double()
        if plain is not None:
            want = plain.get_parameter(name).grad
            want = torch.zeros(()) if want is None else want.double()
            squares[name], total = (
                float((got - want).square().sum()),
                total + float(want.square().sum()),
            )
    error = _relative(sum(squares.values()), total) ** 0.5
    return {"gradients": error, "worst": max(squares, key=squares.__getitem__, default=None)}


def _measured(
    module: Any, args: Any, kwargs: Any, build: Any, device: torch.device
) -> tuple[int, float]:
    """The largest peak and the longest step among the ranks."""
    optimizer = build and build([p for p in module.parameters() if p.requires_grad])

    batches = 2 if module.plan.accumulate else 1

    def step() -> None:
        for _ in range(batches):
            _loss(module(*args, **kwargs)).backward()
        if optimizer:
            optimizer.step()
        module.zero_grad()

    peak, samples = fxmeta.measure_peak(step, device), []
    for _ in range(TIMED_STEPS):
        start = clock(device)
        step()
        samples.append((clock(device) - start) / batches)
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, (peak, statistics.median(samples)))
    return max(peak for peak, _ in found), max(seconds for _, seconds in found)
