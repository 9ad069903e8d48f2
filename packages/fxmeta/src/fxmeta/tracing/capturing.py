"""From an unchanged model to a graph."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    Number,
    Signature,
    Template,
    autocast_state,
    check_model,
    flatten,
    graph_module,
    leaf_names,
    location_of,
    model_settings,
    node_meta,
    normalize_call,
    preserved_random_state,
    rare_full_collections,
    remove_dead_nodes,
    remove_identities,
    snapshot,
    unflatten,
    write_back,
)
from fxmeta.tracing.attention import restore_attention_kernels
from fxmeta.tracing.opaque import OpaqueRecorder
from fxmeta.tracing.ordering import in_fixed_order
from fxmeta.tracing.precision import Precision, insert_cast, narrowed_parameters, parse_precision
from fxmeta.tracing.python_watch import PythonWatch
from fxmeta.tracing.sandbox import Leaves, lent, python_state
from fxmeta.tracing.symbols import Symbols
from fxmeta.tracing.tracer import Tracer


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
    inputs, structure = flatten(normalize_call(args, kwargs))
    device = _trace_device(model, inputs) if device is None else torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    autocast = autocast_state(device.type)
    with _torch.no_dispatch_modes(), preserved_random_state(device), rare_full_collections():
        env = _torch.shape_environment()
        tracer = Tracer(_torch.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True), device)
        if dtype := parse_precision(precision):
            floating = {
                id(t) for t in inputs if isinstance(t, Tensor) and t.ndim and t.is_floating_point()
            }
            tracer.dtypes = dict.fromkeys(floating | narrowed_parameters(model), dtype)
        names = leaf_names(structure)
        symbols = Symbols(env, tracer)
        fakes = [symbols.stand_in(name, leaf) for name, leaf in zip(names, inputs, strict=True)]
        template = _trace(model, tracer, unflatten(fakes, structure), leaves, output)
        graph = tracer.recorder.graph
        symbols.finish(graph)
        for node, stored in tracer.stored_dtypes.items():
            insert_cast(node, stored)
        placeholders = iter(graph.find_nodes(op="placeholder")[1:])
        described = tuple(
            node_meta(next(placeholders))["spec"]
            if isinstance(fake, Tensor)
            else Number(symbols.dim(fake))
            if isinstance(fake, torch.SymInt)
            else fake
            for fake in fakes
        )
        signature = Signature(
            structure, described, tuple(names), symbols.example(), symbols.guards(), template,
            device, autocast, model_settings(model),
        )  # fmt: skip
        node_meta(tracer.recorder.sizes)["spec"] = signature.example
        remove_identities(graph)
        remove_dead_nodes(graph)
        limits = restore_attention_kernels(graph, tracer.attributes, signature.example)
        signature = replace(signature, guards=(*signature.guards, *limits))
        return graph_module(*in_fixed_order(graph, tracer.attributes), {"signature": signature})


def _trace_device(model: nn.Module, inputs: list[Any]) -> torch.device:
    devices = {p.device for p in model.parameters() if not p.is_meta}
    if len(devices) > 1:
        raise ValueError(f"The model's weights are on several devices: {sorted(map(str, devices))}")
    given = (t.device for t in inputs if isinstance(t, Tensor) and not t.is_meta)
    return devices.pop() if devices else next(given, torch.device("cpu"))


def _trace(
    model: nn.Module, tracer: Tracer, call: Any, leaves: Leaves, output: Callable[[Any], Any] | None
) -> Template:
    opaque, recorder = OpaqueRecorder(tracer), tracer.recorder
    python_random = _python_random_state()
    with lent(model, tracer, opaque, leaves):
        before, buffers = python_state(model, leaves), dict(model.named_buffers())
        try:
            with (
                _torch.intercept_functions(opaque.function),
                _torch.watch_branches(tracer.note_branch),
                _torch.distributions_unchecked(),
                _torch.enable_python_dispatcher(),
                tracer.fake_mode,
                _torch.autograd_dispatch(False),
                tracer,
                PythonWatch(tracer),
            ):
                result = model(*call[0], **call[1])
                result = output(result) if output else result
        finally:
            torch.clear_autocast_cache()
        with tracer.fake_mode:
            template, results = Template.split(result)
            results = [tracer.adopt(r) if isinstance(r, Tensor) else r for r in results]
            outputs = tuple(recorder.argument(value) for value in results)
            _refuse_python_state(model, tracer, before, python_state(model, leaves))
            _write_back(tracer, buffers, dict(model.named_buffers()))
        recorder.graph.output(outputs)
    if _python_random_state() != python_random:
        raise CaptureError(
            "The model draws from Python's or NumPy's random numbers in forward, which a graph "
            "would freeze.\nTo go on, use torch.rand, or name that submodule in leaves=[...]."
        )
    return template


def _python_random_state() -> Any:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and [bytes(str(x), "ascii") for x in numpy.get_state()[2:]]


def _refuse_python_state(
    model: nn.Module, tracer: Tracer, before: dict[Any, Any], after: dict[Any, Any]
) -> None:
    """A counter, or a tensor carried from call to call, would stay at its first value."""
    used = {
        id(tracer.attributes[str(n.target)]) for n in tracer.roots if n.op == "get_attr" and n.users
    }
    for (path, name), old in before.items():
        new = after.get((path, name), old)
        if new is not old and (id(old) in used if isinstance(old, Tensor) else new != old):
            tracer.modules.append((path, type(model.get_submodule(path)).__name__))
            tracer.refuse(f"changes its attribute {name!r} in forward", "keep it in a buffer")


def _write_back(tracer: Tracer, before: dict[str, Tensor], after: dict[str, Tensor]) -> None:
    """Read each updated buffer or input once, and store its last value once."""
    recorder, graph = tracer.recorder, tracer.recorder.graph
    updates = {node: value.node for node, value in tracer.roots.items() if value.writes}
    roots = {id(value.example): node for node, value in tracer.roots.items()}
    for name, old in before.items():
        new = after.get(name, old)
        if new is not old:
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                tracer.modules.append((name.rpartition(".")[0], "module"))
                tracer.refuse(f"changes the shape or dtype of the buffer {name!r}")
            updates[roots[id(old)]] = recorder.argument(tracer.adopt(new))
    for node, last in updates.items():
        example = node_meta(node)["example"]
        is_cast = node in tracer.stored_dtypes
        if isinstance(example, nn.Parameter) or example.requires_grad or is_cast:
            raise CaptureError(
                f"The model writes in place to {node.target}, which a graph can't reproduce, even "
                f"in a leaf.\n  at {node_meta(last).get('source')}\nTo go on, write to a clone of "
                "it, or change it outside forward (for max_norm, after the optimizer's step)."
            )
        write = recorder.emit(write_back, (node, last), {}, None)
        readers = [user for user in node.users if user is not write]
        if readers:
            earlier = recorder.emit(snapshot, (node,), {}, example)
            for reader in readers:
                reader.replace_input_with(node, earlier)
            first = min(readers)
            node_meta(earlier).update(location_of(first) | {"once": True})
            first.prepend(earlier)
        node_meta(write).update({"once": True, "module": node_meta(last).get("module", "")})
    for write in graph.find_nodes(op="call_function", target=write_back):
        # After the last snapshot of any buffer it reads or writes.
        snapshots = [u for n in write.all_input_nodes for u in n.users if u.target is snapshot]
        after_node = max([*write.all_input_nodes, *snapshots])
        if after_node.op == "call_function":
            after_node.append(write)
