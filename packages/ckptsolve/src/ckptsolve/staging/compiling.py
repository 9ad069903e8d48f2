"""The pass that hands each stage's runs of light ops to `torch.compile`.

Matrix products, convolutions and attention stay nodes of their own. They gain little from fusion,
and a schedule can then still keep their results and redo only what is cheap. Random ops stay too,
so that masks are eager's. A run goes on past such a node if that doesn't read it, so `silu(gate)`
is fused with the product that follows the second projection.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from ckptsolve import _torch
from ckptsolve.staging.dataflow import Dataflow
from ckptsolve.staging.stages import NODE_FLAGS
from fxmeta import Device
from fxmeta.costing import differentiated
from fxmeta.graph import (
    RmsNorm,
    copy_graph,
    cost_of,
    graph_meta,
    node_meta,
    reset_meta,
    spec_of,
    tensor_inputs,
)

# The host's time for one call of compiled code, in kernel launches.
COMPILED_LAUNCHES = 10


@dataclass(frozen=True)
class Compiled:
    """A run of ops as one node. Runs with the same source share their compiled code."""

    source: str
    eager: fx.GraphModule = field(compare=False, repr=False)
    compiled: Callable[..., Any] = field(compare=False, repr=False)
    __name__ = "compiled"
    has_fixed_shapes = True  # Measuring it on smaller ones would compile it again.

    def __deepcopy__(self, memo: Any) -> Compiled:
        return self

    def __call__(self, *values: Any) -> Any:
        has_data = not any(isinstance(value, _torch.FakeTensor) for value in values)
        return (self.compiled if has_data else self.eager)(*values)


def check_compile(compile: bool, measure: bool) -> None:
    """Refuse to compile what won't be measured."""
    if compile and not measure:
        raise ValueError("compile=True needs measure=True, to find what compiled code keeps")


def compile_stages(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each run of light ops in an annotated graph by one compiled node.

    Returns:
        A copy. Annotate it with `measure=True`: the compiler chooses anew what backward needs, and
        only a real run shows that.
    """
    result = copy_graph(graph)
    known: dict[str, Compiled] = {}
    for run in list(_light_runs(Dataflow(result))):
        if len([node for node in run if cost_of(node).output_bytes]) > 1:
            _replace(run, known)
    result.recompile()
    return result


def estimate_compiled(graph: fx.GraphModule) -> fx.GraphModule:
    """Turn the eager costs of an annotated graph's compiled nodes into those of fused code.

    It is taken to pass over each input and output once, and to keep its inputs where that is less.
    """
    device: Device = graph_meta(graph)["device"]
    for node in graph.graph.nodes:
        if not isinstance(node.target, Compiled):
            continue
        cost, inputs = cost_of(node), [spec_of(n).nbytes for n in tensor_inputs(node)]
        kept = cost.saved_bytes + sum(inputs[i] for i in cost.saved_inputs)
        if cost.saved_bytes and sum(inputs) <= kept:
            cost = replace(cost, saved_inputs=tuple(range(len(inputs))), saved_bytes=0)
        ahead = sum(inputs) + cost.output_bytes + cost.saved_bytes
        back = min(kept, sum(inputs)) + cost.output_bytes + cost.gradient_bytes
        node_meta(node)["cost"] = replace(
            cost,
            forward_seconds=min(cost.forward_seconds, device.seconds(0, ahead, torch.float32)),
            backward_seconds=min(cost.backward_seconds, device.seconds(0, back, torch.float32)),
            forward_peak=cost.output_bytes + cost.saved_bytes,
            no_grad_peak=cost.output_bytes,
            backward_peak=min(cost.backward_peak, cost.gradient_bytes),
        )
    return graph


def charge_compiled_calls(graph: fx.GraphModule) -> fx.GraphModule:
    """The host launches a compiled node in about the same time, however many ops it stands for."""
    seconds = COMPILED_LAUNCHES * graph_meta(graph)["device"].dispatch_seconds
    for node in graph.graph.nodes:
        if isinstance(node.target, Compiled):
            node_meta(node)["cost"] = replace(
                cost_of(node), forward_host_seconds=seconds, backward_host_seconds=seconds
            )
    return graph


def _light_runs(flow: Dataflow) -> Iterator[list[fx.Node]]:
    reached = [differentiated([output]) for output in flow.outputs]
    run: list[fx.Node] = []
    for node in flow.calls:
        is_pick = node.target is operator.getitem and node.args[0] in run
        is_plain = isinstance(op := _op_of(node), _torch.OpOverload) and op.namespace == "aten"
        # On a CPU, a norm's backward has a small product of its own.
        is_heavy = cost_of(node).flops and not isinstance(node.target, RmsNorm)
        is_special = is_heavy or any(node_meta(node).get(flag) for flag in NODE_FLAGS)
        is_ordered = any(node_meta(node).get(flag) for flag in ("once", "opaque"))
        # Gradients in one autograd node all arrive together, so masks and tables stay apart.
        if is_pick or (is_plain and not is_special and node in flow.differentiated):
            # A run gives all its inputs a gradient, which those behind an ignored output mustn't.
            if run and not is_pick and any((node in r) != (run[0] in r) for r in reached):
                yield run
                run = []
            run.append(node)
        elif is_ordered or not set(run).isdisjoint(node.all_input_nodes):
            yield run
            run = []
    yield run


def _op_of(node: fx.Node) -> Any:
    """The compiler makes its own kernels for a norm."""
    return node.target.wrapped if isinstance(node.target, RmsNorm) else node.target


def _replace(run: list[fx.Node], known: dict[str, Compiled]) -> None:
    graph, inner, own = run[0].graph, fx.Graph(), set(run)
    inputs = list(dict.fromkeys(n for node in run for n in node.all_input_nodes if n not in own))
    outputs = [node for node in run if not own.issuperset(node.users)]
    if any(isinstance(node_meta(node)["spec"], tuple) for node in (*inputs, *outputs)):
        return
    copies = {node: inner.placeholder(f"x{i}") for i, node in enumerate(inputs)}
    for node in run:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = inner.create_node(node.op, _op_of(node), args, kwargs, f"v{len(copies)}")
    inner.output(tuple(copies[node] for node in outputs))
    module = fx.GraphModule({}, inner)
    source = module.code + str([node_meta(node)["spec"] for node in inputs])
    op = known.setdefault(source, Compiled(source, module, torch.compile(module.forward)))
    with graph.inserting_before(run[-1].next):
        fused = graph.create_node("call_function", op, tuple(inputs), name="compiled")
        reset_meta(fused, like=run[-1])
        for index, node in enumerate(outputs):
            pick = graph.call_function(operator.getitem, (fused, index))
            reset_meta(pick, like=run[-1])
            node_meta(pick)["spec"] = node_meta(node)["spec"]
            node.replace_all_uses_with(pick, lambda user: user not in own)
    for node in reversed(run):
        graph.erase_node(node)
