"""Which dimension of each input holds the batch's rows.

`batch_dims` is matched against a call as `vmap` matches `in_dims`: an entry covers every tensor
nested below it. An input that no entry covers is guessed to have rows on dimension 0 if it is as
long as the batch, which is the most common first size. The answer is noted on a graph's inputs,
where all passes find it.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from torch import Tensor, fx, nn

from fxmeta.graph.meta import node_meta, signature_of, spec_of
from fxmeta.graph.nodes import tensor_specs
from fxmeta.graph.signature import CallArguments, leaf_names, normalize_call
from fxmeta.graph.sizes import Dim
from fxmeta.graph.specs import TensorSpec
from fxmeta.graph.trees import flatten

BatchDims: TypeAlias = int | Sequence[Any] | Mapping[Any, Any] | None
"""The batch dimension of each input: one number, a tuple for `args`, or a dict by keyword."""

UNSAID = object()
MAX_NESTING = 32


class BatchFinder:
    """Finds the batch dimension of each tensor in a model's calls, and remembers its guesses.

    Args:
        batch_dims: What the user gave.
        model: Its `forward` tells which keyword a position stands for.

    Attributes:
        dims: For the last call, each tensor's batch dimension by its name; `None` if it has none.
        guessed: The names among those that `batch_dims` doesn't cover.
    """

    def __init__(self, batch_dims: BatchDims = None, model: nn.Module | None = None) -> None:
        _check_entries(batch_dims)
        self.batch_dims = batch_dims
        self.positions, self.keywords = _parameters(model)
        self.dims: dict[str, int | None] = {}
        self.guessed: frozenset[str] = frozenset()
        self._has_rows: dict[str, bool] = {}
        self._fixed: dict[str, int | None] = {}

    def check(self, call: CallArguments) -> None:
        """Refuse a `batch_dims` that doesn't suit the example. Later calls may leave inputs out."""
        if self.batch_dims is not None:
            self.check_flat(*flatten(normalize_call(*call)))

    def check_flat(self, leaves: Sequence[Any], structure: Any) -> None:
        """The same for a flat call."""
        given, (positional, keywords) = self.batch_dims, structure.children()
        count = positional.num_children
        if isinstance(given, Mapping):
            known = [*range(count), *keywords.context, *self.keywords]
            if odd := [key for key in given if key not in known]:
                raise ValueError(
                    f"batch_dims names {odd[0]!r}, which is no argument of the model. It takes "
                    f"{', '.join(map(repr, dict.fromkeys(known)))}."
                )
        elif isinstance(given, Sequence) and len(given) != count:
            raise ValueError(
                f"batch_dims has {len(given)} entries for {count} positional argument(s). For "
                "keyword arguments, give a dict."
            )
        self.find(leaves, structure)

    def stated(self, leaves: Sequence[Any], structure: Any) -> dict[str, int | None]:
        """The dimensions that `batch_dims` gives for a flat call, of tensors or of their specs."""
        positional, keywords = structure.children()
        keys = [*range(positional.num_children), *keywords.context]
        entries = [
            entry
            for key, child in zip(keys, [*positional.children(), *keywords.children()], strict=True)
            for entry in _spread(self._entry(key), child, f"batch_dims[{key!r}]")
        ]
        found: dict[str, int | None] = {}
        for name, leaf, entry in zip(leaf_names(structure), leaves, entries, strict=True):
            dim = self._fixed.get(name, entry)
            if dim is UNSAID or not isinstance(leaf, Tensor | TensorSpec):
                continue
            ndim = len(leaf.shape)
            if dim is not None and ndim and not -ndim <= dim < ndim:
                raise ValueError(
                    f"batch_dims gives the dimension {dim} for {name}, whose shape is "
                    f"{list(leaf.shape)}. Give each input its own, or None if it has no rows."
                )
            found[name] = None if dim is None or not ndim else dim % ndim
        return found

    def find(self, leaves: Sequence[Any], structure: Any) -> int:
        """Set `dims` and `guessed` for a flat call, and give its number of rows.

        Raises:
            ValueError: If no input has rows, or two differ in how many.
        """
        named = zip(leaf_names(structure), leaves, strict=True)
        shapes = {name: t.shape for name, t in named if isinstance(t, Tensor | TensorSpec)}
        stated = self.stated(leaves, structure)
        firsts = {name: shape[0] for name, shape in shapes.items() if shape and name not in stated}
        sizes = [shapes[name][dim] for name, dim in stated.items() if dim is not None]
        sizes = sizes or [size for name, size in firsts.items() if self._has_rows.get(name)]
        if not sizes and not firsts:
            raise ValueError("No input has rows. batch_dims says on which dimension they are.")
        rows = _most_common(sizes or list(firsts.values()))
        has_rows = {name: size == rows for name, size in firsts.items()} | self._has_rows
        dims = {name: 0 if has_rows[name] else None for name in firsts} | stated
        for name, dim in dims.items():
            if dim is not None and shapes[name][dim] != rows:
                raise ValueError(
                    f"{name} has {shapes[name][dim]} rows on dimension {dim}, and the rest of the "
                    f"batch has {rows}. Give its dimension in batch_dims, or None if it has none."
                )
        self.dims = {name: dims.get(name) for name in shapes}
        self.guessed, self._has_rows = frozenset(firsts), has_rows
        return int(rows)

    def mark(self, graph: fx.GraphModule) -> fx.GraphModule:
        """Note the last call's dimensions on a graph for the same arguments, of any size."""
        for node, name in input_names(graph).items():
            node_meta(node)["batch_dim"] = self.dims.get(name)
        return graph

    def follow(self, graph: fx.GraphModule) -> None:
        """Take a graph's dimensions for all later calls."""
        dims = batch_inputs(graph)
        self._fixed = {name: dims.get(node) for node, name in input_names(graph).items()}

    def _entry(self, key: int | str) -> Any:
        given = self.batch_dims
        if given is None or isinstance(given, int):
            return UNSAID if given is None else given
        table = given if isinstance(given, Mapping) else dict(enumerate(given))
        aliases = next((pair for pair in enumerate(self.positions) if key in pair), ())
        return next((table[name] for name in (key, *aliases) if name in table), UNSAID)


def mark_batch_dims(graph: fx.GraphModule, batch_dims: BatchDims) -> fx.GraphModule:
    """Say which dimension of each of a graph's inputs is the batch, and give the graph back.

    Passes that split the batch take it to be dimension 0 otherwise.

    Example:
        ```python
        graph = fxmeta.capture(torch.nn.GRU(8, 8), (torch.randn(20, 4, 8),))
        fxmeta.mark_batch_dims(graph, 1)
        ```

    Args:
        graph: A captured graph.
        batch_dims: As for `shardruntime.parallelize`.
    """
    signature, finder = signature_of(graph), BatchFinder(batch_dims)
    finder.check_flat(signature.inputs, signature.structure)
    return finder.mark(graph)


def mark_rows_if_suited(graph: fx.GraphModule, finder: BatchFinder) -> None:
    """Note on a graph where the user has said that its rows are.

    A whole batch is right however it is split, so a later call that doesn't suit is no fault.
    """
    signature = signature_of(graph)
    if finder.batch_dims is not None:
        with suppress(ValueError):
            finder.find(signature.inputs, signature.structure)
            finder.mark(graph)


def batch_inputs(graph: fx.GraphModule) -> dict[fx.Node, int]:
    """The inputs that have rows, and on which dimension: as marked, or else as guessed."""
    if not is_batch_marked(graph):
        return guessed_batch_inputs(graph)
    dims = {n: node_meta(n).get("batch_dim") for n in graph.graph.find_nodes(op="placeholder")}
    return {node: dim for node, dim in dims.items() if dim is not None}


def batch_sizes(graph: fx.GraphModule) -> frozenset[Dim]:
    """The batch's size: a symbol or a number, or several if the model never equates them."""
    return frozenset(spec_of(node).sizes[dim] for node, dim in batch_inputs(graph).items())


def is_batch_marked(graph: fx.GraphModule) -> bool:
    """Whether a graph's inputs say where their rows are."""
    return any("batch_dim" in node_meta(n) for n in graph.graph.find_nodes(op="placeholder"))


def guessed_batch_inputs(graph: fx.GraphModule) -> dict[fx.Node, int]:
    """The inputs whose first size is the most common one."""
    firsts = {node: spec_of(node).sizes[0] for node in input_names(graph) if spec_of(node).sizes}
    rows = _most_common(list(firsts.values())) if firsts else None
    return {node: 0 for node, size in firsts.items() if size == rows}


def input_names(graph: fx.GraphModule) -> dict[fx.Node, str]:
    """What the call knows each input tensor as, such as `args[0]`."""
    tensors = (node for node in graph.graph.find_nodes(op="placeholder") if tensor_specs(node))
    return dict(zip(tensors, signature_of(graph).tensor_names, strict=False))


def _most_common(sizes: Sequence[Dim]) -> Dim:
    """A size of 1 may only broadcast."""
    return max(sizes, key=lambda size: (size != 1, sizes.count(size)))


def _check_entries(entry: Any, depth: int = 0) -> None:
    if isinstance(entry, Mapping | tuple | list) and depth < MAX_NESTING:
        for inner in entry.values() if isinstance(entry, Mapping) else entry:
            _check_entries(inner, depth + 1)
    elif entry is not None and type(entry) is not int:
        raise TypeError(
            "batch_dims must be a number, a tuple for args or a dict by keyword, with a number or "
            f"None for each input, not {entry!r:.80}"
        )


def _spread(entry: Any, structure: Any, where: str) -> Iterator[Any]:
    """An entry for each leaf of one argument."""
    if not isinstance(entry, Mapping | tuple | list):
        yield from [entry] * structure.num_leaves
        return
    keys = _keys(structure)
    if structure.is_leaf():
        raise ValueError(f"{where} is nested, and that argument is not: give a number or None")
    if not isinstance(entry, Mapping):
        if len(entry) != len(keys):
            raise ValueError(f"{where} has {len(entry)} entries, and that argument {len(keys)}")
        entry = dict(zip(keys, entry, strict=True))
    if entry and keys and entry.keys().isdisjoint(keys):
        raise ValueError(f"{where} names {list(entry)}, and that argument has {keys}")
    for key, child in zip(keys, structure.children(), strict=True):
        yield from _spread(entry.get(key, UNSAID), child, f"{where}[{key!r}]")


def _keys(structure: Any) -> list[Any]:
    """A container's keys, field names or positions."""
    context, count = structure.context, structure.num_children
    # A plain object or a `defaultdict` has its names after its class or factory.
    if isinstance(context, tuple | list) and context and isinstance(context[-1], tuple | list):
        context = context[-1] if len(context[-1]) == count else context
    names = getattr(context, "_fields", context)
    is_named = isinstance(names, tuple | list) and len(names) == count
    return list(names if is_named else range(count))


def _parameters(model: nn.Module | None) -> tuple[list[str], list[str]]:
    """The names of `forward`'s leading parameters, and of all that take a keyword."""
    found: list[inspect.Parameter] = []
    with suppress(TypeError, ValueError):  # A compiled forward may have no signature.
        found = [] if model is None else list(inspect.signature(model.forward).parameters.values())
    positions = [p.name for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return positions, positions + [p.name for p in found if p.kind is p.KEYWORD_ONLY]
