"""Finds the shapes of a leaf's or custom function's results, by running it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    SYMBOLIC,
    TensorSpec,
    cycled,
    is_random,
    op_name,
    preserved_random_state,
    sample,
)
from fxmeta.tracing.opaque_state import StateTrial
from fxmeta.tracing.tracer import Tracer


class OpaqueTrial(_torch.TorchDispatchMode):
    """The runs of one call of opaque code.

    Attributes:
        random: Whether it has drawn random numbers.
        tosses_coins: Whether it has drawn a single one, which may decide how much work it does.
        differentiates: Whether it has run a backward of its own.
        has_varying_shapes: Whether its results' shapes have turned out to depend on values.
        written: The places of the arguments that it has written to.
        real: The example's real arguments, by their places, if it was run on those.
    """

    def __init__(self, tracer: Tracer, state: StateTrial, values: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer, self.state, self.values = tracer, state, values
        self.random = self.tosses_coins = self.differentiates = self.has_varying_shapes = False
        self.written: set[int] = set()
        self._flowing: set[int] = set()
        self.real: dict[int, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.random |= is_random(op)
        self.differentiates |= _torch.is_in_backward()
        for tensor in pytree.tree_leaves((args, kwargs)):
            traced = (
                id(tensor) in self.tracer.recorder.values or id(tensor) in self.tracer.stand_ins
            )
            if traced and not any(tensor is value for value in self.values):
                self.tracer.refuse(
                    "has a custom function or leaf that uses a tensor it isn't given",
                    "pass that tensor as an argument",
                )
        with self.tracer.watch.events.listening(False):
            self.state.before_writing(_torch.written_tensors(op, args, kwargs or {}))
            result = op(*args, **(kwargs or {}))
            self.tosses_coins |= op is torch.ops.aten.rand.default and result.numel() == 1
            return result

    def _run(self, op: Any, values: list[Any]) -> tuple[Any, ...]:
        before = {i: _torch.version(t) for i, t in enumerate(values) if isinstance(t, Tensor)}
        with self:
            results: tuple[Any, ...] = op(*values)
        self.written |= {i for i, seen in before.items() if _torch.version(values[i]) != seen}
        self._flowing |= {i for i, result in enumerate(results) if result.requires_grad}
        return results

    def on_fakes(self, op: Any) -> tuple[Any, ...]:
        return self._run(op, self.values)

    def on_fakes_of_any_size(self, op: Any) -> tuple[Any, ...] | None:
        """The results of code that loops over a size, as over chunks of rows, and needn't fix it.

        It runs anew at each call, so only its results' shapes have to follow the symbols. They
        are tried at smaller sizes. For any other code this is `None`.
        """
        if not any(isinstance(d, torch.SymInt) for d in self._dims()):
            return None
        # Code that needs values fails here, before it has fixed any size.
        with _torch.without_guards(self.tracer.fake_mode) as fixed:
            results = self._run(op, self.values)
        return (
            results if fixed and all(self._follow(op, results, n) for n in (2, math.inf)) else None
        )

    def _follow(self, op: Any, results: tuple[Any, ...], divisor: float) -> bool:
        """Whether the results' symbolic shapes also hold with all sizes divided."""
        sizes = {s: max(2, int(size / divisor)) for s, size in self.tracer.example_sizes.items()}
        with suppress(Exception):
            found = self._run(op, [_fake_at(value, sizes) for value in self.values])
            shapes = [[_at(d, sizes) for d in result.shape] for result in results]
            return shapes == [list(result.shape) for result in found]
        return False

    def _dims(self) -> list[Any]:
        return [d for t in self.values if isinstance(t, Tensor) for d in t.shape]

    def on_values(
        self, op: Any, real_value: Callable[[Tensor], Tensor | None], is_trained: bool
    ) -> tuple[Any, ...]:
        """Run at two sizes, to tell which input size each result size is.

        It gets the example's real values where there are any, and made-up ones for the rest.
        A result has a gradient if it had one in any run, or if the code `is_trained`.
        """
        symbolic = [d for d in [*self._dims(), *self.values] if isinstance(d, torch.SymInt)]
        symbols = sorted({s for d in symbolic for s in _torch.expression(d).free_symbols}, key=str)
        example = {s: self.tracer.example_sizes[s] for s in symbols}
        weights = {id(fake): self.tracer.attributes[n] for n, fake in self.tracer.named_fakes()}
        for index, value in enumerate(self.values):
            if isinstance(value, Tensor):
                real = weights[id(value)] if id(value) in weights else real_value(value)
                self.real |= {} if real is None else {index: real}
        own = {index for index in self.real if id(self.values[index]) in weights}
        first = self._on_made_up(op, example, self._first_run(op, example, own), own)
        second, other = self._second_run(op, example, symbolic) or (first, example)
        for dim in symbolic:
            if _at(dim, other) == _at(dim, example):
                int(dim)  # It only takes the example's size, so the graph does too.
        candidates = symbolic + [a * b for i, a in enumerate(symbolic) for b in symbolic[:i]]

        def size(one: int, two: int) -> Any:
            if one == two:
                return one
            for dim in candidates:
                if (_at(dim, example), _at(dim, other)) == (one, two):
                    return dim
            for dim in symbolic:
                int(dim)
            return one

        fakes = []
        for index, (one, two) in enumerate(zip(first, second, strict=True)):
            shape = [size(a, b) for a, b in zip(one.shape, two.shape, strict=True)]
            fake = torch.empty(shape, dtype=one.dtype, device=one.device)
            is_real = one.is_floating_point() or one.is_complex()
            flows = index in self._flowing or (is_trained and is_real and torch.is_grad_enabled())
            fakes.append(fake.requires_grad_().clone() if flows else fake)
        return tuple(fakes)

    def _on_made_up(self, op: Any, sizes: dict[Any, int], first: Any, weights: set[int]) -> Any:
        """The results on made-up values, which costing uses, if they have other shapes."""
        real = self.real
        whole = {i for i, tensor in real.items() if not tensor.is_floating_point()}
        for places in dict.fromkeys([frozenset(whole & weights), frozenset(whole)]):
            self.real = {index: real[index] for index in places}
            with suppress(Exception):
                found = self._run_at(op, sizes) if len(places) < len(real) else first
                self.has_varying_shapes = [t.shape for t in found] != [t.shape for t in first]
                if self.has_varying_shapes:
                    return found
                break
        self.real = real
        return first

    def _first_run(self, op: Any, sizes: dict[Any, int], weights: set[int]) -> tuple[Any, ...]:
        """The example's values may fail for being cut to size, so made-up ones come next."""
        errors = []
        for places in dict.fromkeys([frozenset(self.real), frozenset(weights)]):
            self.real = {index: self.real[index] for index in places}
            try:
                return self._run_at(op, sizes)
            except CaptureError:
                raise
            except Exception as error:
                errors.append(error)
        if len(errors) > 1:
            raise errors[0]
        raise CaptureError(
            f"{op_name(op)} at {self.tracer.locate()['source']} fails on the made-up values that "
            f"it is planned with (reals from 0 to 1, integers 0, masks true): {errors[0]}\nTo go "
            "on, give the example real values, or make it take these, as with lengths.clamp(min=1)."
        ) from errors[0]

    def _second_run(
        self, op: Any, example: dict[Any, int], dims: list[Any]
    ) -> tuple[Any, dict[Any, int]] | None:
        """The results with as many of the sizes changed as the code takes, and those sizes."""

        def others(symbol: Any) -> list[int]:
            """Values that change all sizes with this symbol, also behind a strided convolution."""
            size, own = example[symbol], [d for d in dims if _torch.expression(d).has(symbol)]
            values = dict.fromkeys((size - 1, size * 3 // 4, size // 2, size + 1, size * 2))
            trials = ({**example, symbol: n} for n in values if n > 1)
            return [x[symbol] for x in trials if all(_at(d, x) != _at(d, example) for d in own)]

        def run(sizes: dict[Any, int]) -> tuple[Any, dict[Any, int]] | None:
            with suppress(Exception):
                return self._run_at(op, sizes), sizes
            return None

        choices = {symbol: found for symbol in example if (found := others(symbol))}
        best = run(example | {s: found[0] for s, found in choices.items()}) if choices else None
        for symbol, values in () if best else choices.items():
            sizes = best[1] if best else example
            best = next(filter(None, (run({**sizes, symbol: n}) for n in values)), best)
        return best

    def _run_at(self, op: Any, sizes: dict[Any, int]) -> tuple[Any, ...]:
        values = []
        with _torch.no_dispatch_modes(), preserved_random_state(self.tracer.device):
            for index, value in enumerate(self.values):
                if not isinstance(value, Tensor):
                    values.append(_at(value, sizes))
                    continue
                shape = tuple(_at(d, sizes) for d in value.shape)
                dense = torch.empty(shape, device="meta").stride()
                spec = TensorSpec(shape, dense, value.dtype, value.requires_grad, value.device)
                like = self.real.get(index)
                values.append(
                    sample(spec, spec.device, None if like is None else cycled(like, shape))
                )
            return self._run(op, values)


def _fake_at(value: Any, sizes: dict[Any, int]) -> Any:
    if not isinstance(value, Tensor):
        return _at(value, sizes)
    fake = torch.empty([_at(d, sizes) for d in value.shape], dtype=value.dtype, device=value.device)
    return fake.requires_grad_(value.requires_grad).clone()


def _at(value: Any, sizes: dict[Any, int]) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    result = _torch.expression(value).subs(sizes)
    return int(result) if isinstance(value, torch.SymInt) else float(result)
