"""Works out the real value of a traced tensor, by running the nodes that lead to it.

Only those nodes run, without gradients. The latest results are kept, so that a read in every layer
costs one forward pass in all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from fxmeta import _torch
from fxmeta.graph import (
    ScheduledNumber,
    Size,
    TensorSpec,
    ancestors,
    cycled,
    node_meta,
    preserved_random_state,
    sample,
    tensors_in,
)
from fxmeta.hardware import free_bytes
from fxmeta.tracing.hints import Hints
from fxmeta.tracing.recorder import TensorMetadata, example_shape
from fxmeta.tracing.tracer import Tracer

KEPT_RESULTS = 64


class _Unknown(Exception):
    pass


class Evaluator:
    """The real values of one trace.

    Attributes:
        inputs: The name and the real tensor of each input.
        numbers: The real value of each symbol, where that may not be the trace's.
    """

    def __init__(self, tracer: Tracer, hints: Hints) -> None:
        self.tracer, self.hints = tracer, hints
        self.inputs: dict[fx.Node, tuple[str, Tensor]] = {}
        self.numbers: dict[sympy.Basic, int] = {}
        self._kept: dict[fx.Node, Any] = {}

    def know(self, node: fx.Node, name: str, given: Tensor) -> None:
        """Note an input, which may be a stand-in for one of other sizes."""
        real, dim = self.hints.tensors.get(name, given), self.hints.repeated.get(name)
        self.inputs[node] = name, real
        for d, size in enumerate(node_meta(node)["example"].shape):
            if isinstance(size, torch.SymInt) and d != dim and real.ndim == given.ndim:
                self.numbers.setdefault(_torch.expression(size), real.shape[d])

    def is_partial(self, node: fx.Node) -> bool:
        """Whether a value comes from inputs in which some rows stand for the others."""
        if all(dim is None for dim in self.hints.repeated.values()):
            return False
        names = (self.inputs[n][0] for n in ancestors(node) if n in self.inputs)
        return any(self.hints.repeated.get(name) is not None for name in names)

    def value(self, node: fx.Node, is_made_up: bool = False) -> Tensor | None:
        """A node's value at the trace's shape, or `None` if it can't be had within the room.

        With `is_made_up`, tensors that have no values are taken to be ones.
        """
        try:
            with self._really():
                found = self._run(node, {} if is_made_up else self._kept, is_made_up)
                return cycled(found, example_shape(node_meta(node)["example"]))
        except Exception:  # The step itself will show a fault that isn't one of these values'.
            return None

    @contextmanager
    def _really(self) -> Iterator[None]:
        tracer = self.tracer
        with (
            tracer.paused(),
            _torch.no_dispatch_modes(),
            _torch.no_function_modes(),
            _torch.autograd_dispatch(True),
            preserved_random_state(tracer.device),
            torch.autocast(tracer.device.type, enabled=False),
            torch.no_grad(),
        ):
            yield

    def _run(self, last: fx.Node, kept: dict[fx.Node, Any], is_made_up: bool) -> Any:
        needed, pending = set(), [last]
        while pending:
            if (node := pending.pop()) not in needed and node not in kept:
                needed.add(node)
                pending += node.all_input_nodes
        order = sorted(needed)
        if not is_made_up and not all(map(self._has_values, order)):
            raise _Unknown
        readers = Counter(source for node in order for source in node.all_input_nodes)
        room = min(self.hints.room(), free_bytes(self.tracer.device) // 2)
        for node in order:
            # Twice, for the op's temporaries.
            coming = 2 * _nbytes(node_meta(node).get("example")) * (node.op == "call_function")
            spare = [n for n in kept if not readers[n]]
            while spare and (len(spare) > KEPT_RESULTS or _held(kept) + coming > room):
                del kept[spare.pop(0)]
            if _held(kept) + coming > room:
                raise _Unknown
            kept[node] = self._compute(node, kept)
            readers.subtract(node.all_input_nodes)
        return kept[last]

    def _source(self, node: fx.Node) -> Tensor | None:
        if node.op == "get_attr":
            return self.tracer.attributes[str(node.target)]
        return self.inputs[node][1] if node in self.inputs else None

    def _has_values(self, node: fx.Node) -> bool:
        if (real := self._source(node)) is None:
            return True
        if isinstance(real, nn.Parameter) and real.device != self.tracer.device:
            return False  # Moving each weight to its device would take as long as planning.
        return not real.is_meta and not hasattr(real, "to_local")

    def _compute(self, node: Any, values: Mapping[fx.Node, Any]) -> Any:
        if (real := self._source(node)) is not None:
            like = node_meta(node)["example"]
            if not self._has_values(node):
                spec = TensorSpec.of(real.detach()).resized(tuple(real.shape))
                real = sample(spec, like.device, fill=False).fill_(1)
            if (dim := self.hints.repeated.get(self.inputs.get(node, ("",))[0])) is not None:
                real = cycled(real, (*real.shape[:dim], example_shape(like)[dim]))
            return real.to(like.device, like.dtype)
        if node.op == "placeholder":
            return None
        if isinstance(node.target, ScheduledNumber):
            return node.target.example
        if isinstance(node.target, Size):
            sizes = {**self.tracer.example_sizes, **self.numbers}
            return type(_torch.example_value(node_meta(node)["example"]))(
                node.target.expr.subs(sizes)
            )
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        return node.target(*args, **kwargs)


def _nbytes(example: Any) -> int:
    if isinstance(example, tuple):
        return sum(map(_nbytes, example))
    if not isinstance(example, TensorMetadata):
        return 0
    return math.prod(example_shape(example)) * example.dtype.itemsize


def _held(values: Mapping[fx.Node, Any]) -> int:
    made = (t for n, value in values.items() if n.op == "call_function" for t in tensors_in(value))
    return sum({_torch.storage_id(t): t.untyped_storage().nbytes() for t in made}.values())
