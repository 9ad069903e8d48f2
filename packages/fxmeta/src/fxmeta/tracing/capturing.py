"""From an unchanged model to a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    Answers,
    CallArguments,
    check_model,
    flatten,
    normalize_call,
    rare_full_collections,
    reads_of,
    signature_of,
)
from fxmeta.state import visiting
from fxmeta.tracing.digests import example_digest
from fxmeta.tracing.foreign_attention import refuse_foreign_attention
from fxmeta.tracing.hints import Lessons, Retrace, current_hints, hinting
from fxmeta.tracing.precision import Precision, parse_precision
from fxmeta.tracing.sandbox import Leaves
from fxmeta.tracing.trace import Traced, TraceOptions, trace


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
    same results, gradients and buffer updates. Batch, length and image sides stay symbolic. Nothing
    is computed but the values that forward looks at, so the model and the example may be on `meta`.
    A call whose values lead forward another way raises: the model's own error if it has one.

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
    call = normalize_call(args, kwargs)
    on = _trace_device(model, flatten(call)[0]) if device is None else torch.device(device)
    if on.type == "cuda" and on.index is None:
        on = torch.device("cuda", torch.cuda.current_device())
    options = TraceOptions(leaves, output, on, parse_precision(precision))
    return _capture(model, call, options)


def _capture(model: nn.Module, call: CallArguments, options: TraceOptions) -> fx.GraphModule:
    with (
        _torch.no_dispatch_modes(),
        _torch.outside_custom_function(),
        rare_full_collections(),
        visiting(None),
    ):
        graph = _most_general(model, call, options)
    signature, grad = signature_of(graph), torch.is_grad_enabled()
    example, modes = signature.covering(*call), {each: each.training for each in model.modules()}
    found = {read.question: read.answer for read in reads_of(graph)}

    def again(call: CallArguments = example, answers: Answers | None = None) -> fx.GraphModule:
        now, cast = {each: each.training for each in modes}, signature.autocast
        try:
            _set_modes(modes)
            with (
                torch.set_grad_enabled(grad),
                torch.autocast(options.device.type, cast, bool(cast)),
                hinting(answers=found if answers is None else answers),
            ):
                return _capture(model, call, options)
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


def _most_general(model: nn.Module, call: CallArguments, options: TraceOptions) -> fx.GraphModule:
    """The graph with as many symbols as the model's code takes."""
    lessons = Lessons(current_hints())
    options = replace(options, has_fixed_sides=lessons.hints.is_as_released)

    def attempt(**fixed: Any) -> fx.GraphModule:
        while True:
            with suppress(Retrace):
                return _settled(partial(trace, model, call, replace(options, **fixed), lessons))
            if lessons.leaves:
                refuse_foreign_attention(model)

    try:
        return attempt()
    except Exception as error:
        refuse_foreign_attention(model, error)
        # A size may be a key, as of a cache of masks, and only a plain number can be.
        if not (lessons.has_read or lessons.has_sides or _torch.UNHASHABLE_SIZE in str(error)):
            raise
    # If the fault is the model's own, it shows here as it does in PyTorch, numbers and all.
    try:
        exact = attempt(has_fixed_sizes=True)
    except Exception as error:
        error.args = tuple(
            x.replace("FakeTensor", "Tensor") if type(x) is str else x for x in error.args
        )
        raise
    for name, has_symbols in (("sides", lessons.has_sides), ("reads", lessons.has_read)):
        with suppress(Exception):
            if has_symbols:
                return attempt(**{f"has_fixed_{name}": True})
    return exact


def _settled(run: Callable[..., Traced]) -> fx.GraphModule:
    """Trace until it is known which hooks only look, and which numbers change."""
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
