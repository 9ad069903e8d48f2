"""Gives attention back the kernel that eager execution would use.

Models look at their masks to choose a kernel, and under a tracer fall back to a dense mask and
repeated keys. A mask that depends on sizes alone can be computed here instead. So can one that
depends on inputs which are all ones, if a read makes sure of that in each call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxmeta.attention import MaskFormula, as_rows, documents_in, formula_of
from fxmeta.graph import (
    ScheduledNumber,
    Size,
    Sizes,
    ancestors,
    arguments,
    copy_graph,
    evaluate,
    is_read_size,
    node_meta,
    remove_dead_nodes,
    spec_of,
    symbols_in,
    tensor_specs,
)
from fxmeta.tracing.hints import current_hints

aten = torch.ops.aten
ATTENTION = aten.scaled_dot_product_attention.default
# A larger mask is judged by its formula, if it has one.
MAX_MASK_ELEMENTS = 2**31
# A mask is looked at in blocks of rows: whole, it can take more memory than the step without it.
BLOCK_ELEMENTS = 2**18
ELEMENTWISE = {aten.__and__, aten.__or__, aten.where, aten.to, aten.masked_fill}


def restore_attention_kernels(
    graph: fx.Graph,
    constants: Mapping[str, Tensor],
    sizes: Sizes,
    are_ones: Callable[[list[fx.Node]], bool],
) -> list[sympy.Basic]:
    """Replace masks that are always causal, or hide nothing, by attention's own flags.

    Args:
        graph: A graph, which is changed in place.
        constants: Those of its tensors that can never change.
        sizes: The example's.
        are_ones: Whether the graph may rely on these inputs to be all ones.

    Returns:
        Guards against longer inputs, where a mask may have a window that the example didn't reach.
    """
    kinds: dict[fx.Node, str | None] = {}
    replaced: dict[fx.Node, None] = {}
    for node in graph.find_nodes(op="call_function", target=ATTENTION):
        call = arguments(node)
        mask = call["attn_mask"]
        if mask is None or call["is_causal"]:
            continue
        if mask not in kinds:
            kinds[mask] = _mask_kind(mask, constants, sizes)
        causal = kinds[mask] == "causal"
        square = (spec_of(call["query"]).sizes[-2], spec_of(call["key"]).sizes[-2])
        if kinds[mask] is None or (causal and spec_of(mask).sizes[-2:] != square):
            continue
        if not are_ones(_inputs(ancestors(mask))):
            continue
        _set_arguments(node, call | {"attn_mask": None, "is_causal": causal})
        replaced[mask] = None
    guards = [guard for mask in replaced for guard in _guards(mask, constants, sizes)]
    remove_dead_nodes(graph)
    return guards


def group_keys(graph: fx.GraphModule) -> fx.GraphModule:
    """Give attention its keys and values before their heads are repeated, in a copy if any are."""
    calls = graph.graph.find_nodes(op="call_function", target=ATTENTION)
    if not any(grouped(arguments(node)) for node in calls):
        return graph
    result = copy_graph(graph)
    for node in result.graph.find_nodes(op="call_function", target=ATTENTION):
        _set_arguments(node, arguments(node))
    remove_dead_nodes(result.graph)
    result.recompile()
    return result


def _set_arguments(node: fx.Node, call: dict[str, Any]) -> None:
    call = call | grouped(call)
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
    node.args = tuple(call[name] for name in names)
    node.kwargs = {"scale": call["scale"], "enable_gqa": call["enable_gqa"]}


def grouped(call: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that leave the repeating of heads to attention; none if nothing is repeated."""
    key, value = _before_repeat(call["key"]), _before_repeat(call["value"])
    if not key or not value or spec_of(key).sizes[:2] != spec_of(value).sizes[:2]:
        return {}
    is_broadcast = spec_of(call["query"]).sizes[:-2] != spec_of(call["key"]).sizes[:-2]
    return {} if is_broadcast else {"key": key, "value": value, "enable_gqa": True}


def _guards(mask: fx.Node, constants: Mapping[str, Tensor], example: Sizes) -> list[sympy.Basic]:
    """A window's width shows among the numbers that the mask is made from."""
    numbers: list[Any] = []
    for node in ancestors(mask):
        fx.node.map_aggregate((node.args, node.kwargs), numbers.append)
        if isinstance(node.target, Size):
            numbers += map(float, node.target.expr.atoms(sympy.Number))
        elif node.op == "get_attr":
            table = constants[str(node.target)]
            numbers.append(table.item() if table.numel() == 1 else table.numel())
    spec = spec_of(mask)
    # Smaller numbers are dimensions and steps; larger ones stand for "the end" and "hidden".
    least = min(max(spec.shape[-2:]) - 1, 8)
    if not any(isinstance(n, int | float) and least <= abs(n) < 2**31 for n in numbers):
        return []
    lengths = sympy.Tuple(*spec.sizes[-2:]).free_symbols
    return [length <= example[str(length)] for length in sorted(lengths, key=str)]


def _mask_kind(mask: fx.Node, constants: Mapping[str, Tensor], example: Sizes) -> str | None:
    """`"causal"`, `"open"` or neither, judged at the example's length and at a short one."""
    sources = ancestors(mask)
    for node in sources:
        stored = node.op == "get_attr" and node.target not in constants
        given = isinstance(node.target, ScheduledNumber)
        given |= is_read_size(node)
        if given or stored or node_meta(node).get("random") or node_meta(node).get("opaque"):
            return None
    spec = spec_of(mask)
    if any(len(x.shape) != 2 or x.requires_grad for x in map(spec_of, _inputs(sources))):
        return None  # Only a mask of padding is usually all ones.
    if len(spec.shape) < 2:
        return None
    is_long = spec.shape[-1] * spec.shape[-2] > MAX_MASK_ELEMENTS
    formula = formula_of(mask) if is_long and current_hints().reads_long_masks else None
    if is_long and not formula:
        return None
    lengths = symbols_in(spec.sizes[-2:])
    trials = (
        Sizes({name: size if name in lengths else 2 for name, size in example.items()}),
        Sizes({name: min(size, 3) for name, size in example.items()}),
    )
    try:
        kinds = {
            _formula_kind(mask, *formula, constants, sizes)
            if formula
            else _kind_of(_blocks(sources, constants, sizes))
            for sizes in trials
        }
    except (RuntimeError, IndexError):  # Those sizes aren't valid for this model.
        return None
    return kinds.pop() if len(kinds) == 1 else None


def _inputs(nodes: list[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node.op == "placeholder" and tensor_specs(node)]


def _values(nodes: list[Any], constants: Mapping[str, Tensor], sizes: Sizes) -> dict[fx.Node, Any]:
    """With ones for the inputs."""
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        if _inputs([node]):
            spec = spec_of(node)
            shape = [evaluate(size, sizes) for size in spec.sizes]
            values[node] = torch.ones(shape, dtype=spec.dtype, device=spec.device)
        elif node.op != "call_function":
            values[node] = sizes if node.op == "placeholder" else constants[node.target]
        else:
            values[node] = _call(node, values)
    return values


def _formula_kind(
    mask: fx.Node,
    formula: MaskFormula,
    nodes: list[fx.Node],
    constants: Mapping[str, Tensor],
    sizes: Sizes,
) -> str | None:
    """In a time that grows with the length, and not with its square."""
    values = _values(ancestors(*nodes), constants, sizes)
    vectors = [as_rows(values[node]).cpu() for node in nodes]
    queries, keys = (evaluate(size, sizes) for size in spec_of(mask).sizes[-2:])
    rows = range(max(map(len, vectors), default=1))
    with torch.device("cpu"):
        each = ([x[row % len(x)] for x in vectors] for row in rows)
        if queries == keys and all(documents_in(formula, x, keys, None) == [0, keys] for x in each):
            return "causal"
    whole = [(x.min(), x.max()) for x in vectors]
    ends = (
        (torch.tensor(0, device="cpu"), torch.tensor(n - 1, device="cpu")) for n in (queries, keys)
    )
    return "open" if formula.bounds(whole, *ends)[0] else None


def _blocks(
    nodes: list[Any], constants: Mapping[str, Tensor], sizes: Sizes
) -> Iterator[tuple[int, Tensor]]:
    """The last node's value in blocks of rows, each with the number of its first row."""
    late = _by_rows(nodes)
    values = _values([node for node in nodes if node not in late], constants, sizes)
    rows, columns = (evaluate(size, sizes) for size in spec_of(nodes[-1]).sizes[-2:])
    step = max(1, BLOCK_ELEMENTS // max(1, columns))
    for start in range(0, rows, step):
        block = {
            node: value[..., start : start + step, :]
            if isinstance(value, Tensor) and value.shape[-2:-1] == (rows,)
            else value
            for node, value in values.items()
        }
        for node in sorted(late):
            if node.target is aten.expand.default:
                source = block[node.all_input_nodes[0]]
                block[node] = source.expand(*source.shape[:-2], min(step, rows - start), columns)
            else:
                block[node] = _call(node, block)
        yield start, block[nodes[-1]]


def _by_rows(nodes: list[Any]) -> set[fx.Node]:
    """The last nodes, which are as large as the mask and work element by element."""
    late: set[fx.Node] = set()
    for node in reversed(nodes):
        is_elementwise = (
            torch.Tag.pointwise in getattr(node.target, "tags", ())
            or getattr(node.target, "overloadpacket", None) in ELEMENTWISE
            or (node.target is aten.expand.default and len(spec_of(node.args[0]).shape) > 1)
        )
        is_last = all(user in late for user in node.users if user in nodes)
        if is_elementwise and is_last and spec_of(node).sizes[-2:] == spec_of(nodes[-1]).sizes[-2:]:
            late.add(node)
    return late


def _call(node: Any, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def _kind_of(blocks: Iterable[tuple[int, Tensor]]) -> str | None:
    is_open = is_causal = True
    for start, mask in blocks:
        visible = mask if mask.dtype == torch.bool else mask == 0
        if mask.is_floating_point() and not (visible | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
        causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_(start)
        is_open = is_open and bool(visible.all())
        is_causal = is_causal and torch.equal(visible, causal.expand_as(visible))
        if not (is_open or is_causal):
            return None
    return "open" if is_open else "causal"


def _before_repeat(node: Any) -> fx.Node | None:
    """The keys or values whose heads `node` repeats, if that is all it does."""
    shape = spec_of(node).sizes
    if node.target is not aten.reshape.default or node.args[0].target is not aten.expand.default:
        return None
    expanded = spec_of(node.args[0]).sizes
    source = node.args[0].args[0]
    if source.target is not aten.unsqueeze.default or source.args[1] != 2 or len(shape) != 4:
        return None
    batch, heads, *rest = spec_of(source.args[0]).sizes
    same = expanded == (batch, heads, expanded[2], *rest)
    return source.args[0] if same and shape == (batch, heads * expanded[2], *rest) else None
