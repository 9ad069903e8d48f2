"""Code that stays one node and runs as it is: custom autograd functions, and leaf modules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    HOLE,
    SYMBOLIC,
    Autocast,
    Template,
    TensorSpec,
    expect_shape,
    flatten,
    is_random,
    node_meta,
    op_name,
    preserved_random_state,
    sample,
)
from fxmeta.state import (
    KeptState,
    are_identical,
    current_visits,
    is_atom,
    is_same,
    is_scheduled,
)
from fxmeta.tracing.lending import holding
from fxmeta.tracing.opaque_state import StateTrial
from fxmeta.tracing.tracer import Tracer


@dataclass(eq=False)
class Opaque:
    """Calls `function` with nested arguments, taking and giving flat values.

    Attributes:
        wrapped: The `autograd.Function` class or the module, which rules and costs are keyed by.
        call: The arguments, with holes for the values.
        state: For a module, the names of its parameters and buffers; their values come first.
        kept: The Python state that it reads and writes.
        results: How its results nest, and the tensors that it leaves in that state.
    """

    wrapped: Any
    call: Template
    state: tuple[str, ...] = ()
    kept: KeptState = field(default_factory=KeptState)
    results: list[Template] = field(default_factory=list)

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def __deepcopy__(self, memo: Any) -> Opaque:
        return self

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        args, kwargs = self.call.fill(values[len(self.state) :])
        given = flatten((args, kwargs))[0]
        with self.kept.running() as exported:
            if isinstance(self.wrapped, nn.Module):
                state = dict(zip(self.state, values, strict=False))
                with holding(self.wrapped, state, self.kept.name):
                    result = self.wrapped(*args, **kwargs)
            else:
                result = self.wrapped.apply(*args, **kwargs)
        if not are_identical(given, flatten((args, kwargs))[0]):
            raise CaptureError(
                f"{self.kept.name} changes a list, dict or other object that it is given, and only "
                "gets a copy.\nTo go on, return what it adds."
            )
        template, outputs = Template.split((result, exported))
        if not self.results:
            self.results.append(template)
        elif current_visits() is not None and not _agree(template, self.results[0]):
            raise CaptureError(
                f"{self.kept.name} gave {template.fill(repeat(HOLE))!r:.200}, and was planned "
                f"with {self.results[0].fill(repeat(HOLE))!r:.200}, as results and tensors left in "
                "attributes. Only tensors may differ between calls.\nTo go on, make them tensors."
            )
        return tuple(outputs)

    def __getstate__(self) -> dict[str, Any]:
        """A copy runs other objects than those that were watched."""
        return vars(self) | {"kept": KeptState(self.kept.name)}


def _agree(one: Template, two: Template) -> bool:
    return len(one.leaves) == len(two.leaves) and all(
        is_same(a, b)
        for a, b in zip(one.leaves, two.leaves, strict=True)
        if a is HOLE or is_atom(a) or b is HOLE
    )


class OpaqueRecorder:
    """Records opaque calls, finding their results' shapes by a trial run."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.trials: list[StateTrial] = []

    def function(self, cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.tracer.spy:
            return apply(*args, **kwargs)
        if cls is CheckpointFunction:  # The planner decides what is recomputed.
            return args[0](*args[2:])
        call, values = Template.split((args, kwargs))
        return self._record(Opaque(cls, call), values, on_fakes=True)

    def leaf(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        call, values = Template.split((args, kwargs))
        state = dict(module.named_parameters(remove_duplicate=False))
        state |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        op = Opaque(module, call, tuple(state))
        return self._record(op, [*state.values(), *values], on_fakes=False)

    def _record(self, op: Opaque, values: list[Any], on_fakes: bool) -> Any:
        tracer = self.tracer
        target = Autocast(op, tracer.device.type, tracer.autocast) if tracer.autocast else op
        with tracer.paused(), _torch.autograd_dispatch(True):
            values = pytree.tree_map_only(Tensor, tracer.adopt, values)
            op.kept = state = StateTrial(tracer, op.wrapped)
            trial = _Trial(tracer, state, [v.value if is_scheduled(v) else v for v in values])
            try:
                if not on_fakes:
                    raise NotImplementedError
                results, guessed = trial.on_fakes(target), False
            except CaptureError:
                raise
            except Exception:
                results, guessed = trial.on_samples(target), True
            # A leaf may update a buffer on some calls only.
            buffers = dict(op.wrapped.named_buffers(remove_duplicate=False)) if op.state else {}
            written = trial.written | {i for i, name in enumerate(op.state) if name in buffers}
            # And it may draw on some calls only.
            random = trial.random or not on_fakes
            node = tracer.record_call(target, values, {}, results, random, tuple(sorted(written)))
            node_meta(node)["opaque"] = True
            for result in results if guessed else ():
                value = tracer.recorder.values[id(result)]
                if result.ndim:
                    arguments = result, list(result.shape), op_name(op)
                    value.node = tracer.recorder.emit(expect_shape, arguments, {}, result)
        result, exported = op.results[0].fill(results)
        op.kept = state.conclude(exported)
        self.trials.append(state)
        return result


class _Trial(_torch.TorchDispatchMode):
    """One run of opaque code, noting whether it draws and which arguments it writes to."""

    def __init__(self, tracer: Tracer, state: StateTrial, values: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer, self.state, self.values = tracer, state, values
        self.random = False
        self.written: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.random |= is_random(op)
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
            return op(*args, **(kwargs or {}))

    def _run(self, op: Any, values: list[Any]) -> tuple[Any, ...]:
        before = {i: _torch.version(t) for i, t in enumerate(values) if isinstance(t, Tensor)}
        with self:
            results: tuple[Any, ...] = op(*values)
        self.written |= {i for i, seen in before.items() if _torch.version(values[i]) != seen}
        return results

    def on_fakes(self, op: Any) -> tuple[Any, ...]:
        return self._run(op, self.values)

    def on_samples(self, op: Any) -> tuple[Any, ...]:
        """Run on made-up values at two sizes, to tell which input size each result size is."""
        dims = [d for t in self.values if isinstance(t, Tensor) for d in t.shape]
        symbolic = [d for d in [*dims, *self.values] if isinstance(d, torch.SymInt)]
        symbols = sorted({s for d in symbolic for s in _torch.expression(d).free_symbols}, key=str)
        example = {s: self.tracer.example_sizes[s] for s in symbols}
        other = {s: size + 1 if size < 4 else size - 1 for s, size in example.items()}
        try:
            first = self._sample_run(op, example)
        except CaptureError:
            raise
        except Exception as error:
            raise CaptureError(
                f"{op_name(op)} at {self.tracer.locate()['source']} fails on the made-up "
                f"values that it is planned with (reals from 0 to 1, integers 0, masks true): "
                f"{error}\nTo go on, make it take them, as with lengths.clamp(min=1)."
            ) from error
        try:
            second = self._sample_run(op, other)
        except CaptureError:
            raise
        except Exception:  # It only takes the example's sizes, so the graph does too.
            for dim in symbolic:
                int(dim)
            second, symbolic = first, []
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
        for one, two in zip(first, second, strict=True):
            shape = [size(a, b) for a, b in zip(one.shape, two.shape, strict=True)]
            fake = torch.empty(shape, dtype=one.dtype, device=one.device)
            fakes.append(fake.requires_grad_().clone() if one.requires_grad else fake)
        return tuple(fakes)

    def _sample_run(self, op: Any, sizes: dict[Any, int]) -> tuple[Any, ...]:
        real = {id(fake): self.tracer.attributes[name] for name, fake in self.tracer.named_fakes()}
        values = []
        with _torch.no_dispatch_modes(), preserved_random_state(self.tracer.device):
            for value in self.values:
                if not isinstance(value, Tensor):
                    values.append(_at(value, sizes))
                    continue
                shape = tuple(_at(d, sizes) for d in value.shape)
                dense = torch.empty(shape, device="meta").stride()
                spec = TensorSpec(shape, dense, value.dtype, value.requires_grad, value.device)
                values.append(sample(spec, spec.device, like=real.get(id(value))))
            return self._run(op, values)


def _at(value: Any, sizes: dict[Any, int]) -> Any:
    if not isinstance(value, SYMBOLIC):
        return value
    result = _torch.expression(value).subs(sizes)
    return int(result) if isinstance(value, torch.SymInt) else float(result)
