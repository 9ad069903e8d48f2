"""From an unchanged model to a graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    CallArguments,
    check_model,
    flatten,
    normalize_call,
    rare_full_collections,
    signature_of,
)
from fxmeta.state import visiting
from fxmeta.tracing.digests import example_digest
from fxmeta.tracing.precision import Precision, parse_precision
from fxmeta.tracing.sandbox import Leaves
from fxmeta.tracing.trace import Traced, TraceOptions, trace

_scheduled: ContextVar[frozenset[str]] = ContextVar("scheduled", default=frozenset())


def capture(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    leaves: Leaves = (),
    output: Callable[[Any], Any] | None = None,
    device: torch.device | str | None = None,
    precision: Precision = None,
) -> fx.GraphModule:
    """Capture a model's forward as a graph of high-level ATen ops.

    The graph shares the model's parameters and buffers, is called like the model, and gives the
    same results, gradients and buffer updates. Batch and length stay symbolic. Nothing is computed
    or allocated, so the model and the example may be on `meta`.

    Example:
        ```python
        model = torch.nn.Linear(4, 2)
        graph = fxmeta.capture(model, (torch.randn(8, 4),))
        graph(torch.randn(5, 4)).sum().backward()
        ```

    Args:
        model: The model, in the mode and under the autocast that the graph is to have.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        leaves: Submodules that stay one node and run as they are: paths, patterns or classes.
        output: Picks the part of the model's result to keep, such as `lambda out: out.loss`.
        device: Where the graph will run, if not where the model is.
        precision: A dtype, such as `"bf16"`, to cast parameters and floating inputs to. Gradients
            come back in the parameters' own dtype.

    Raises:
        CaptureError: If the model does something that a graph can't reproduce.
    """
    check_model(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise CaptureError("The model has lazy parameters. Run it once to give them their shapes.")
    call = normalize_call(args, kwargs)
    on = _trace_device(model, flatten(call)[0]) if device is None else torch.device(device)
    if on.type == "cuda" and on.index is None:
        on = torch.device("cuda", torch.cuda.current_device())
    options = TraceOptions(leaves, output, on, parse_precision(precision))
    return _capture(model, call, options)


def _capture(model: nn.Module, call: CallArguments, options: TraceOptions) -> fx.GraphModule:
    with _torch.no_dispatch_modes(), rare_full_collections(), visiting(None):
        try:
            graph = _settled(partial(trace, model, call, options))
        except TypeError as error:
            if _torch.UNHASHABLE_SIZE not in str(error):
                raise
            # A size is a key, as of a cache of masks, and only a plain number can be.
            graph = _settled(partial(trace, model, call, replace(options, has_fixed_sizes=True)))
    signature, grad = signature_of(graph), torch.is_grad_enabled()
    example, modes = signature.covering(*call), {each: each.training for each in model.modules()}

    def again() -> fx.GraphModule:
        now, cast = {each: each.training for each in modes}, signature.autocast
        try:
            _set_modes(modes)
            with (
                torch.set_grad_enabled(grad),
                torch.autocast(options.device.type, cast, bool(cast)),
            ):
                return _capture(model, example, options)
        finally:
            _set_modes(now)

    signature.surroundings.again = again
    signature.surroundings.recapture = lambda other, *call: _capture(
        other, normalize_call(*call), options
    )
    return graph


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, is_training in modes.items():
        vars(module)["training"] = is_training


@contextmanager
def numbers_as_inputs(names: Collection[str]) -> Iterator[None]:
    """Inside the block, capture makes the numbers with these names inputs of the graph."""
    token = _scheduled.set(frozenset(names))
    try:
        yield
    finally:
        _scheduled.reset(token)


def _settled(run: Callable[..., Traced]) -> fx.GraphModule:
    """Trace until it is known which hooks only look, and which numbers change."""
    run = partial(run, changing=_scheduled.get())
    first = run(deferred=None)
    run = partial(run, deferred=first.deferred)
    plain = run() if first.deferred else first
    if plain.doubts and not _are_alike(plain, run()):
        raise CaptureError(
            f"Two captures of the model in a row differ. It uses {', '.join(plain.doubts):.200}, "
            "whose state can't be followed.\nTo go on, read that outside the model and pass it "
            "in, or name the submodule in leaves=[...]."
        )
    if plain.numbers:
        # A stand-in for a number can't deceive all code. If it shows, the number stays a constant.
        with suppress(Exception):
            scheduled = run(scheduled=plain.numbers)
            if _at_the_example(scheduled) == _at_the_example(plain):
                return scheduled.graph
    return plain.graph


def _at_the_example(traced: Traced) -> Any:
    python = signature_of(traced.graph).surroundings
    return example_digest(traced.graph), python.own, [call.hook for call in python.hooks]


def _are_alike(one: Traced, two: Traced) -> bool:
    first, second = (signature_of(each.graph).surroundings for each in (one, two))
    return (first.digest, first.effects()) == (second.digest, second.effects())


def _trace_device(model: nn.Module, inputs: list[Any]) -> torch.device:
    devices = {p.device for p in model.parameters() if not p.is_meta}
    if len(devices) > 1:
        raise ValueError(f"The model's weights are on several devices: {sorted(map(str, devices))}")
    given = (t.device for t in inputs if isinstance(t, Tensor) and not t.is_meta)
    return devices.pop() if devices else next(given, torch.device("cpu"))
