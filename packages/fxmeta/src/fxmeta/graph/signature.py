"""Which calls a captured graph is valid for, and how they map to its flat inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxmeta.errors import CaptureError
from fxmeta.graph.sizes import Dim, Sizes, compile_expression, evaluate
from fxmeta.graph.specs import TensorSpec
from fxmeta.graph.trees import Template, flatten, unflatten
from fxmeta.state import Form, Surroundings, is_same

SCALARS = (bool, int, float, str, type(None))
CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


class SignatureError(ValueError):
    """A call differs from the captured one in a way that its graph doesn't cover."""


def check_model(model: object) -> None:
    """Refuse what is not a module, or has no weights yet."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise CaptureError("The model has lazy parameters. Run it once to give them their shapes.")


def normalize_call(args: Any, kwargs: Mapping[str, Any] | None) -> CallArguments:
    """Arguments as a tuple, and keywords in a fixed order."""
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple of the model's positional arguments, not {type(args).__name__};"
            " pass keyword arguments as kwargs"
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    return tuple(args), dict(sorted((kwargs or {}).items()))


def autocast_state(device_type: str) -> torch.dtype | None:
    """The dtype that autocast is set to, if it is on."""
    enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


@dataclass(frozen=True)
class Number:
    """An integer argument that may change from call to call."""

    size: Dim


@dataclass(frozen=True, eq=False)
class Signature:
    """The calls that a graph covers. A graph keeps it in `graph.meta["signature"]`.

    The graph's inputs are the call's `Sizes` and then its tensors; its outputs are a flat tuple:
    what the model returns, and then what it leaves in Python objects or shows to hooks.

    Attributes:
        structure: How the `(args, kwargs)` nest.
        inputs: For each leaf of them a `TensorSpec`, a `Number`, the `Form` of a number on a
            schedule, or the constant it must equal.
        names: A name for each leaf.
        example: The symbols' values in the example.
        guards: Conditions on the symbols that the model's code relied on.
        outputs: How the results nest.
        device: The device that the graph computes on.
        autocast: The autocast dtype it was captured under.
        surroundings: What forward read and wrote in Python.
        assumed: What capture took for granted where it had no values. Calls still check it.
    """

    structure: Any
    inputs: tuple[Any, ...]
    names: tuple[str, ...]
    example: Sizes
    guards: tuple[sympy.Basic, ...]
    outputs: Template
    device: torch.device
    autocast: torch.dtype | None
    surroundings: Surroundings
    assumed: tuple[str, ...] = ()

    def __deepcopy__(self, memo: Any) -> Signature:
        return self

    def bind(self, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[Sizes, list[Tensor]]:
        """The graph's inputs for a call.

        Raises:
            SignatureError: If the graph doesn't cover the call.
        """
        leaves = self.leaves(args, kwargs)
        found = self.dimensions(leaves)
        sizes = Sizes({dim.name: size for _, dim, size in found if isinstance(dim, sympy.Symbol)})
        for name, dim, size in found:
            if size < 1 and not isinstance(dim, int):
                raise SignatureError(f"{name} is {size}, and the graph needs at least 1")
            if (expected := evaluate(dim, sizes)) != size:
                raise SignatureError(f"{name} is {size}, and the graph needs {expected}")
        for guard in self.guards:
            if not compile_expression(guard)(sizes):
                raise SignatureError(f"the model's code relied on {guard}, and sizes are {sizes}")
        return sizes, [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def restore(self, outputs: Sequence[Any]) -> Any:
        """The graph's flat outputs, nested as the model returns them."""
        return self.outputs.fill(outputs)

    def leaves(self, args: Any, kwargs: Mapping[str, Any] | None) -> list[Any]:
        """A call's flat arguments, checked in all but their sizes."""
        leaves, structure = flatten(normalize_call(args, kwargs))
        if structure != self.structure:
            raise SignatureError(f"the graph takes the arguments {', '.join(self.names)}")
        for name, expected, leaf in zip(self.names, self.inputs, leaves, strict=True):
            if isinstance(expected, TensorSpec):
                same = isinstance(leaf, Tensor) and (leaf.ndim, leaf.dtype, leaf.requires_grad) == (
                    len(expected.shape),
                    expected.dtype,
                    expected.requires_grad,
                )
            elif isinstance(expected, Number):
                same = type(leaf) is int
            elif isinstance(expected, Form):
                same = Form.of(leaf) == expected
            else:
                same = is_same(expected, leaf) or (isinstance(leaf, SCALARS) and leaf == expected)
            if not same:
                raise SignatureError(f"{name} differs from the example's ({expected})")
        return leaves

    def dimensions(self, leaves: Sequence[Any]) -> list[tuple[str, Dim, int]]:
        """Each size in a call: its name, what the graph takes it for, and its value."""
        found: list[tuple[str, Dim, int]] = []
        for name, expected, leaf in zip(self.names, self.inputs, leaves, strict=True):
            if isinstance(expected, TensorSpec):
                pairs = enumerate(zip(expected.sizes, leaf.shape, strict=True))
                found += [(f"dimension {d} of {name}", dim, size) for d, (dim, size) in pairs]
            elif isinstance(expected, Number):
                found.append((name, expected.size, leaf))
        return found

    @property
    def tensor_names(self) -> list[str]:
        """The names of the input tensors."""
        pairs = zip(self.names, self.inputs, strict=True)
        return [name for name, spec in pairs if isinstance(spec, TensorSpec)]

    @property
    def shape_symbols(self) -> set[str]:
        """The symbols that are sizes of input tensors."""
        specs = (spec for spec in self.inputs if isinstance(spec, TensorSpec))
        return {d.name for spec in specs for d in spec.sizes if isinstance(d, sympy.Symbol)}

    @property
    def input_sizes(self) -> list[int]:
        """The example's values of the symbols that a call gives."""
        return [size for name, size in self.example.items() if name[0] == "n"]

    def covering(self, args: Any, kwargs: Mapping[str, Any] | None) -> CallArguments:
        """A stand-in for a call, on `meta`, with its symbolic sizes raised to the example's.

        A graph captured from it serves this call and those up to the example's size. Sizes that
        were equal in the example and differ in the call differ in the stand-in too.
        """
        leaves, structure = flatten(normalize_call(args, kwargs))
        known = dict(zip(self.names, self.inputs, strict=True))
        dims: dict[int, tuple[Dim, ...]] = {}
        seen: dict[Dim, set[int]] = {}
        for index, (name, leaf) in enumerate(zip(leaf_names(structure), leaves, strict=True)):
            spec = known.get(name)
            if isinstance(leaf, Tensor) and isinstance(spec, TensorSpec):
                dims[index] = spec.sizes if leaf.ndim == len(spec.sizes) else tuple(leaf.shape)
                for dim, size in zip(dims[index], leaf.shape, strict=True):
                    seen.setdefault(dim, set()).add(size)

        def raised(dim: Dim, size: int) -> int:
            if isinstance(dim, int):
                return size
            larger = [other for other in seen[dim] if other > size]
            return max(size, evaluate(dim, self.example) - len(larger))

        for index, sizes in dims.items():
            leaf = leaves[index]
            shape = [raised(dim, size) for dim, size in zip(sizes, leaf.shape, strict=True)]
            spec = TensorSpec.of(leaf).resized(tuple(shape))
            leaves[index] = torch.empty_strided(
                shape,
                spec.stride,
                dtype=leaf.dtype,
                device="meta",
                requires_grad=leaf.requires_grad,
            )
        return unflatten(leaves, structure)  # type: ignore[no-any-return]


def leaf_names(structure: Any) -> list[str]:
    """`args[0]`, `input_ids` and so on, for the leaves of a call."""
    positional, keywords = structure.children()
    labels = [f"args[{i}]" for i in range(positional.num_children)] + list(keywords.context)
    names: list[str] = []
    for label, child in zip(labels, [*positional.children(), *keywords.children()], strict=True):
        names += [label] if child.is_leaf() else [f"{label}[{i}]" for i in range(child.num_leaves)]
    return names
