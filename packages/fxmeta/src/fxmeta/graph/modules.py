"""Making and copying graph modules that are called like the model they came from."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxmeta.errors import CaptureError
from fxmeta.graph.meta import GraphMeta, graph_meta, node_meta, signature_of, spec_of
from fxmeta.graph.nodes import arguments, fetch
from fxmeta.graph.ops import expect_shape, op_name
from fxmeta.graph.reads import Diverged, LeafShape, real_call
from fxmeta.graph.signature import SignatureError, normalize_call
from fxmeta.graph.sizes import Sizes
from fxmeta.graph.specs import TensorSpec
from fxmeta.state import Surroundings

aten = torch.ops.aten
CONSTANT = "_fxmeta_constant_"
IDENTITIES = {
    aten.slice.Tensor, aten.reshape.default, aten.expand.default, aten.alias.default,
    aten.detach.default, aten.dropout.default, aten.to.dtype, aten.to.dtype_layout, aten.to.device,
}  # fmt: skip


class CapturedModule(fx.GraphModule):
    """A graph whose `forward` takes flat inputs, and whose call takes the model's arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._called(super().__call__, args, kwargs)

    def _called(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        signature = signature_of(self)
        sizes, tensors = signature.bind(args, kwargs)
        python, call = self._surroundings(), (args, kwargs)
        if (reading := python.read(sizes, call)) is None:
            raise SignatureError("A number now leads forward another way. Capture the model again.")
        for name in python.carried:
            setattr(self, name, reading.tensors[name])
        finish = python.begin(reading, call)
        numbers = Sizes(sizes | reading.numbers)
        numbers.is_limited = False
        try:
            # The casts are nodes.
            with torch.autocast(signature.device.type, enabled=False), real_call():
                outputs = run(numbers, *tensors)
        except Diverged as other:
            text, answers = str(other), other.answers
        else:
            finish(outputs)
            return signature.restore(outputs)
        if python.again:
            python.again(normalize_call(*call), answers)  # If it was a check, this raises.
        raise SignatureError(f"Values lead forward another way: {text}. Use fit or parallelize.")

    def _surroundings(self) -> Surroundings:
        """A graph keeps the settings that it was captured with, but follows its own writes."""
        signature = signature_of(self)
        python = signature.surroundings
        changes = python.changes() if python.own and python.again else []
        if change := next((each for each in changes if each.name in python.own), None):
            now = signature_of(python.again()).surroundings  # type: ignore[misc]
            if now.digest != python.digest:
                raise SignatureError(
                    f"Forward carries state that one graph can't follow: {change}. Use fit or "
                    "parallelize, or keep it in a buffer."
                )
            graph_meta(self)["signature"] = replace(signature, surroundings=now)
        return signature_of(self).surroundings

    def __str__(self) -> str:
        return "\n".join(map(_line, self.graph.nodes))


class Listing(CapturedModule):
    """A graph with no generated code, which is interpreted if it is ever called."""

    def recompile(self) -> Any:
        """There is no code to bring up to date."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._called(fx.Interpreter(self).run, args, kwargs)


def _line(node: fx.Node) -> str:
    """A node, with what passes have noted on it in `meta["notes"]`."""
    if node.op == "output":
        return f"return {node.args[0]}"
    spec = node_meta(node).get("spec")
    kind = f": {spec}" if isinstance(spec, TensorSpec) else ""
    if node.op == "call_function":
        given = [*map(str, node.args), *(f"{name}={value}" for name, value in node.kwargs.items())]
        source = f"{getattr(node.target, 'label', op_name(node.target))}({', '.join(given)})"
    else:
        source = "input" if node.op == "placeholder" else f"self.{node.target}"
    notes = "; ".join(node_meta(node).get("notes", {}).values())
    return f"{node.name}{kind} = {source}{notes and '  # '}{notes}"


def add_note(node: fx.Node, topic: str, text: str) -> None:
    """Show `text` beside the node on the printed graph."""
    node_meta(node)["notes"] = {**node_meta(node).get("notes", {}), topic: text}


def graph_module(
    graph: fx.Graph, attributes: Mapping[str, Tensor], meta: GraphMeta, runs: bool = True
) -> fx.GraphModule:
    """A module for `graph` that shares these parameters, buffers and constants.

    Generating code is much of a pass's time, so it is left out unless the graph `runs` by itself.
    """
    # fx would paste a name with quotes into that code as it is.
    is_plain = all(re.fullmatch(r"[\w.-]+", path) for path in attributes)
    module = (CapturedModule if runs and is_plain else Listing)(nn.Module(), fx.Graph())
    if taken := [
        name for name in {path.split(".")[0] for path in attributes} if hasattr(module, name)
    ]:
        raise CaptureError(
            f"The model has a part named {taken[0]!r}, which torch.fx reserves. To go on, rename "
            "it, or wrap the model in a module of your own."
        )
    owners: dict[tuple[str, ...], nn.Module] = {}
    for path, tensor in attributes.items():
        *parents, name = path.split(".")
        owner: nn.Module = module
        for depth, parent in enumerate(parents, 1):
            if (key := tuple(parents[:depth])) not in owners:
                owner.add_module(parent, owners.setdefault(key, nn.Module()))
            owner = owners[key]
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(name, tensor)
        else:
            owner.register_buffer(name, tensor, persistent=not is_constant(path))
    graph_meta(module).update(meta)
    module.graph = graph
    return module


def is_constant(name: str) -> bool:
    """Whether an attribute is a tensor that the model uses and hasn't registered."""
    return name.startswith(CONSTANT)


def attributes_of(module: fx.GraphModule) -> dict[str, Tensor]:
    """The parameters, buffers and constants of a graph module, used or not."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def copy_graph(module: fx.GraphModule, runs: bool = True) -> fx.GraphModule:
    """A copy for a pass to change, sharing the weights. `runs` is as for `graph_module`."""
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    runs = runs and not isinstance(module, Listing)
    return graph_module(graph, attributes_of(module), graph_meta(module), runs)


def remove_dead_nodes(graph: fx.Graph) -> None:
    """Drop nodes whose results go unused. Those that draw stay, or later draws would differ."""
    for node in reversed(graph.nodes):
        needed = node.users or node_meta(node).get("once") or node_meta(node).get("random")
        if not needed and node.op in ("call_function", "get_attr"):
            graph.erase_node(node)


def remove_identities(graph: fx.Graph) -> None:
    """Drop ops that change nothing, such as `x[:, :]` or a dropout that is off."""
    for node in list(graph.nodes):
        is_check = node.target is expect_shape or isinstance(node.target, LeafShape)
        is_unread = is_check and all(n.op == "output" for n in node.users)
        if is_unread or (node.target in IDENTITIES and _changes_nothing(node)):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _changes_nothing(node: fx.Node) -> bool:
    before, after = spec_of(node.all_input_nodes[0]), spec_of(node)
    given = arguments(node)
    if node.target is aten.dropout.default:
        return given["p"] == 0 or not given["train"]
    if given.get("copy") or given.get("memory_format") is not None:
        return False
    kinds = [(s.sizes, s.dtype, s.device, s.requires_grad) for s in (before, after)]
    return kinds[0] == kinds[1]


def is_parameter(module: fx.GraphModule, node: fx.Node) -> bool:
    """Whether a node reads a parameter."""
    return node.op == "get_attr" and isinstance(fetch(module, str(node.target)), nn.Parameter)
