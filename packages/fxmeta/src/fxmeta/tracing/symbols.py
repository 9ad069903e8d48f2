"""The symbolic sizes of one trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxmeta import _torch
from fxmeta.graph import (
    SYMBOLIC,
    Dim,
    Size,
    Sizes,
    TensorSpec,
    evaluate,
    example_of,
    node_meta,
    size_symbol,
)
from fxmeta.tracing.recorder import TensorMetadata
from fxmeta.tracing.tracer import Tracer


class Symbols:
    """Makes the inputs' sizes symbolic, and at the end names the symbols that remain.

    Attributes:
        planned: The values to plan for, of the symbols that come from reads.
    """

    def __init__(self, tracer: Tracer, are_fixed: bool, has_fixed_sides: bool) -> None:
        self.env, self.tracer, self.are_fixed = tracer.env, tracer, are_fixed
        self.has_fixed_sides = has_fixed_sides
        self.planned: dict[sympy.Symbol, int] = {}
        self._sides: list[tuple[int, ...]] = []
        self.made: dict[Any, torch.SymInt] = {}
        self.renamed: dict[sympy.Symbol, sympy.Symbol] = {}
        self._settled = cache(self._settle)

    def _size(self, key: Any, example: int) -> Any:
        if example < 2 or self.are_fixed:
            return example
        if (key, example) not in self.made:
            size = _torch.new_size(self.env, f"n{len(self.made)}", example)
            self.made[key, example] = size
            self.tracer.example_sizes[_torch.expression(size)] = example
        return self.made[key, example]

    def find_images(self, leaves: Sequence[Any]) -> None:
        """Note the sides of a call's images, which its masks and labels may share."""
        images = (x for x in leaves if isinstance(x, Tensor) and _is_image(x))
        self._sides = [] if self.has_fixed_sides else [tuple(x.shape[2:]) for x in images]
        self.tracer.lessons.has_sides |= bool(self._sides)

    def _dimension(self, leaf: Tensor, dim: int) -> Any:
        size, from_end = leaf.shape[dim], leaf.ndim - dim
        if any(
            dim and from_end <= len(s) < leaf.ndim and leaf.shape[-len(s) :] == s
            for s in self._sides
        ):
            return self._size(("side", from_end), size)  # Equal sides needn't stay equal.
        # Features and channels are fixed by the weights.
        is_fixed = dim and (_is_image(leaf) or leaf.ndim == 3 == dim + 1)
        return size if is_fixed else self._size(dim > 0, size)

    def stand_in(self, name: str, leaf: Any) -> Any:
        if type(leaf) is int:
            return self._size(name, leaf)
        if not isinstance(leaf, Tensor):
            return leaf
        shape = [self._dimension(leaf, d) for d in range(leaf.ndim)]
        dense = TensorSpec.of(leaf).resized(tuple(leaf.shape)).stride
        order = sorted(range(leaf.ndim), key=lambda d: (-dense[d], d))
        with self.tracer.fake_mode:
            dtype = self.tracer.dtypes.get(id(leaf), leaf.dtype)
            fake = torch.empty_permuted(shape, order, dtype=dtype, device=self.tracer.device)
        fake.requires_grad_(leaf.requires_grad)
        identifier = "".join(c if c.isalnum() else "_" for c in name).strip("_")
        node = self.tracer.recorder.graph.create_node("placeholder", "input", name=identifier)
        node.target = node.name
        self.tracer.add_root(fake, node, leaf.dtype)
        return fake

    def name_inputs(self) -> None:
        """Name the symbols that the inputs' sizes have come to."""
        for size in self.made.values():
            symbol = _torch.expression(size)
            if isinstance(symbol, sympy.Symbol) and symbol not in self.renamed:
                self.renamed[symbol] = size_symbol(f"n{len(self.renamed)}")

    def finish(self, graph: fx.Graph) -> None:
        """Turn every node's example into its spec."""
        for node in list(graph.nodes):
            example = node_meta(node).pop("example", None)
            node_meta(node)["spec"] = self._spec(example)
            if type(node.target) is Size:
                expr = self._settled(node.target.expr)
                if getattr(expr, "free_symbols", None):
                    node.target = Size(expr)
                    continue
                for user in list(node.users):
                    user.args, user.kwargs = fx.node.map_arg(
                        (user.args, user.kwargs),
                        lambda n: example_of(n) if n is node else n,  # noqa: B023
                    )

    def _spec(self, example: Any) -> Any:
        if isinstance(example, tuple):
            return tuple(map(self._spec, example))
        if isinstance(example, Tensor):
            example = TensorMetadata.of(example)
        if not isinstance(example, TensorMetadata):
            return self._concrete(example)
        return TensorSpec(
            tuple(map(self._concrete, example.shape)),
            tuple(map(self._concrete, example.stride)),
            example.dtype,
            example.requires_grad,
            example.device,
            tuple(map(self.dim, example.shape)),
        )

    def number(self, expr: Any) -> Size:
        """What works out a symbolic number of the trace for a call."""
        return Size(sympy.sympify(self._settled(expr)))

    def dim(self, size: Any) -> Dim:
        return self._settled(_torch.expression(size)) if isinstance(size, torch.SymInt) else size

    def _settle(self, expr: Any) -> Any:
        expr = self.env.replace(expr).xreplace(self.renamed)
        return int(expr) if expr.is_Integer else expr

    def example(self) -> Sizes:
        sizes = self.tracer.example_sizes | self.planned
        return Sizes({str(new): sizes[old] for old, new in self.renamed.items()})

    def relied_on(self) -> list[sympy.Basic]:
        """The conditions that the trace has taken to hold, in its own symbols."""
        found = [*(guard.expr for guard in self.env.guards), *self.tracer.branches]
        return [self.env.replace(sympy.sympify(expr)) for expr in found]

    def guards(self) -> tuple[sympy.Basic, ...]:
        guards = map(self._settled, self.relied_on())
        return tuple(dict.fromkeys(guard for guard in guards if guard.free_symbols))

    def _concrete(self, value: Any) -> Any:
        if not isinstance(value, SYMBOLIC):
            return value
        example = _torch.example_value(value)
        if self.planned and (expr := _torch.expression(value)).free_symbols & self.planned.keys():
            return type(example)(evaluate(self._settled(expr), self.example()))
        return example


def _is_image(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim > 3


def with_symbols(node: fx.Node, spec: Any, example: Sizes) -> Any:
    """The spec of a node that a pass has added, with its shape in terms of the graph's symbols."""
    env = _torch.shape_environment()
    # Torch takes a size of 1, as a micro-batch may have, for a constant.
    sizes: Any = {name: _torch.new_size(env, name, max(size, 2)) for name, size in example.items()}
    symbols = {_torch.expression(size): size_symbol(name) for name, size in sizes.items()}

    def stand_in(source: fx.Node) -> Any:
        given = node_meta(source)["spec"]
        if isinstance(given, TensorSpec):
            return torch.empty([evaluate(n, sizes) for n in given.sizes], dtype=given.dtype)
        return source.target(sizes) if isinstance(source.target, Size) else given

    def dim(size: Any) -> Dim:
        expr = sympy.sympify(_torch.expression(size) if isinstance(size, torch.SymInt) else size)
        return int(expr) if expr.is_Integer else expr.xreplace(symbols)

    def described(old: Any, result: Any) -> Any:
        if isinstance(old, tuple):
            return tuple(map(described, old, result))
        is_tensor = isinstance(old, TensorSpec)
        return replace(old, sizes=tuple(map(dim, result.shape))) if is_tensor else old

    op: Any = node.target
    try:
        with (
            _torch.no_dispatch_modes(),
            _torch.enable_python_dispatcher(),
            _torch.FakeTensorMode(shape_env=env, allow_non_fake_inputs=True),
        ):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), stand_in)
            return described(spec, op(*args, **kwargs))
    except Exception:  # It can't run without data, so its sizes stay the example's.
        return spec
