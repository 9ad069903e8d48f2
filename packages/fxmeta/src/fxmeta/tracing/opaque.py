"""Code that stays one node and runs as it is: custom autograd functions, and leaf modules."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    HOLE,
    Autocast,
    Diverged,
    LeafShape,
    Template,
    expect_shape,
    flatten,
    node_meta,
    op_name,
    tensors_in,
)
from fxmeta.state import (
    KeptState,
    are_identical,
    current_visits,
    is_atom,
    is_same,
    is_scheduled,
)
from fxmeta.tracing.evaluation import Evaluator
from fxmeta.tracing.hints import Scope
from fxmeta.tracing.lending import LeafMemory, holding
from fxmeta.tracing.opaque_state import StateTrial
from fxmeta.tracing.opaque_trial import OpaqueTrial
from fxmeta.tracing.scopes import SingleOp
from fxmeta.tracing.tracer import Tracer

# Results of a leaf that are unlikely to depend on values. Each call checks that they don't.
FIXED = (type(None), bool, str, type, torch.dtype, torch.device)
# The most elements of an example that a leaf keeps. A larger tensor is a mask, or weights.
MOST_KEPT = 2**18


@dataclass(eq=False)
class Opaque:
    """Calls `function` with nested arguments, taking and giving flat values.

    Attributes:
        wrapped: The `autograd.Function` class or the module, which rules and costs are keyed by.
        call: The arguments, with holes for the values.
        state: For a module, the names of its parameters and buffers; their values come first.
        kept: The Python state that it reads and writes.
        results: How its results nest, and the tensors that it leaves in that state.
        path: A leaf's path in the model, with the name of its method or op if it is one.
        cause: For a leaf that capture has made by itself, why.
        scope: What such a leaf stands for, if the code around it could take its place.
        examples: For costing it, arrays of the example's integers and masks, by place from the end.
        tosses_coins: It draws single numbers, which may decide how much work it does.
        differentiates: It takes gradients itself, so what it saves must stay where it is.
        flows: For each of a leaf's results, whether it is planned to have a gradient.
        allowed: What its plan lets a leaf take, after its forward and during it.
        has_varying_shapes: Its results' shapes are known to depend on values.
    """

    wrapped: Any
    call: Template
    state: tuple[str, ...] = ()
    kept: KeptState = field(default_factory=KeptState)
    results: list[Template] = field(default_factory=list)
    path: str = ""
    cause: str = ""
    scope: Scope | None = None
    examples: dict[int, Any] = field(default_factory=dict)
    tosses_coins: bool = False
    differentiates: bool = False
    allowed: LeafMemory | None = None
    has_varying_shapes: bool = False
    flows: tuple[bool, ...] = ()

    @property
    def __name__(self) -> str:
        return op_name(self.wrapped)

    def beside_forward(self) -> str:
        """What a leaf does that other code in the place of its class's `forward` would skip."""
        modules = self.wrapped.modules() if isinstance(self.wrapped, nn.Module) else ()
        for module in modules:
            tables = [vars(module)[name] for name in _torch.HOOK_TABLES]
            if any([*tables, *map(_torch.global_hook_table, _torch.FORWARD_HOOK_TABLES)]):
                return "has a hook"
            if "forward" in vars(module):
                return "has been assigned a forward"
        return "writes to Python state" if self.kept.written or self.kept.tensors else ""

    def __deepcopy__(self, memo: Any) -> Opaque:
        return self

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        try:
            return self._call(values)
        except CaptureError as error:
            if self.scope is None or current_visits() is None:
                raise
            raise Diverged(str(error).partition("\n")[0], {}, leaf=self.scope) from error

    def _call(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        args, kwargs = self.call.fill(values[len(self.state) :])
        given = flatten((args, kwargs))[0]
        saving = saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with self.kept.running() as exported, saving if self.differentiates else nullcontext():
            if isinstance(self.wrapped, nn.Module):
                state = dict(zip(self.state, values, strict=False))
                with holding(self.wrapped, state, self.kept.name) as memory:
                    result = self.wrapped(*args, **kwargs)
                self._check_memory(memory)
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
        return self._with_flows(values, outputs) if self.flows else tuple(outputs)

    def _with_flows(self, values: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        """A leaf may give a constant on some values, as a loss without positive labels does."""
        pairs = list(zip(outputs, self.flows, strict=False))
        if current_visits() is not None:
            if any(result.requires_grad and not flows for result, flows in pairs):
                text = f"{self.kept.name} gave a result with a gradient"
                raise Diverged(text, {}, trained=self.path)
            return tuple(outputs)
        # Costing must find a way back to the inputs wherever a real call may.
        trained = [x for x in tensors_in(values) if x.requires_grad]
        return tuple(
            result + trained[0].flatten()[:1].real.sum().to(result.dtype) * 0
            if flows and trained and not result.requires_grad
            else result.detach()
            if not flows
            else result
            for result, flows in pairs
        )

    def _check_memory(self, memory: LeafMemory) -> None:
        most = self.allowed if current_visits() is not None else None
        if most and (memory.live > most.live or memory.peak > most.peak):
            warnings.warn(
                f"{self.kept.name} takes more memory than on the values that it was planned with, "
                "so this step may exceed its budget. Plan with a smaller budget or a fuller "
                "example, or give its worst case with fxmeta.register_cost.",
                stacklevel=1,
            )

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

    def __init__(self, tracer: Tracer, evaluator: Evaluator) -> None:
        self.tracer, self.evaluator = tracer, evaluator
        self.trials: list[StateTrial] = []

    def function(self, cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.tracer.spy:
            return apply(*args, **kwargs)
        if cls is CheckpointFunction:  # The planner decides what is recomputed.
            return args[0](*args[2:])
        call, values = Template.split((args, kwargs))
        with self.tracer.paused():
            state = StateTrial(self.tracer, cls, op_name(cls), None)
        return self._record(Opaque(cls, call, kept=state), state, values)

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Record an op that can't run without values, as the smallest of leaves."""
        tracer, (path, kind) = self.tracer, self.tracer.place()
        problem = f"calls {op_name(op)} in a way that depends on tensor values"
        scope = Scope.of(path, kind, f"torch.{op_name(op)}")
        varies = torch.Tag.dynamic_output_shape in op.tags or op is _torch.PACK_SEQUENCE
        if varies or scope in tracer.lessons.unfit or tracer.in_hook_trial:
            tracer.make_leaf(problem)
        tracer.lessons.leaves[scope] = f"{problem} at {tracer.locate()['source']}"
        name = f"{op_name(op)} in {path or 'the model'}"
        return self.leaf(SingleOp(op), name, scope, args, kwargs)

    def leaf(
        self, module: nn.Module, name: str, scope: Scope | None, args: Any, kwargs: Any
    ) -> Any:
        """Record a leaf's call. One that capture has made by itself has a `scope`."""
        call, values = Template.split((args, kwargs))
        weights = dict(module.named_parameters(remove_duplicate=False))
        weights |= dict(module.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        with self.tracer.paused():
            state = StateTrial(self.tracer, module, f"The leaf {name}", scope)
        op = Opaque(module, call, tuple(weights), state, path=name)
        if scope:
            op.cause = self.tracer.lessons.leaves[scope]
            op.scope = scope if scope.pattern or scope.method else None
        with state.as_a_leaf():
            return self._record(op, state, [*weights.values(), *values])

    def _record(self, op: Opaque, state: StateTrial, values: list[Any]) -> Any:
        tracer = self.tracer
        target = Autocast(op, tracer.device.type, tracer.autocast) if tracer.autocast else op
        with tracer.paused(), _torch.autograd_dispatch(True):
            values = pytree.tree_map_only(Tensor, tracer.adopt, values)
            trial = OpaqueTrial(tracer, state, [v.value if is_scheduled(v) else v for v in values])
            unguarded = None
            try:
                if state.is_leaf:
                    raise NotImplementedError
                unguarded = trial.on_fakes_of_any_size(target)
                results, guessed = unguarded or trial.on_fakes(target), False
            except CaptureError:
                raise
            except Exception:
                guessed = True
            if guessed:
                results = trial.on_values(
                    target, self._real_value, op.path in tracer.lessons.hints.trained
                )
                self._learn(op, trial)
                op.flows = tuple(result.requires_grad for result in results if state.is_leaf)
                if op.scope and trial.has_varying_shapes:
                    raise CaptureError(f"{state.name} gives shapes that depend on values.")
            # A leaf may update a buffer on some calls only.
            buffers = dict(op.wrapped.named_buffers(remove_duplicate=False)) if op.state else {}
            written = trial.written | {i for i, name in enumerate(op.state) if name in buffers}
            # And it may draw on some calls only.
            random = trial.random or state.is_leaf
            node = tracer.record_call(target, values, {}, results, random, tuple(sorted(written)))
            node_meta(node)["opaque"] = True
            check = LeafShape(op.scope) if op.scope else expect_shape
            for result in results if guessed or unguarded else ():
                value = tracer.recorder.values[id(result)]
                if result.ndim or op.scope:
                    arguments = result, list(result.shape), op_name(op)
                    value.node = tracer.recorder.emit(check, arguments, {}, result)
        result, exported = op.results[0].fill(results)
        op.kept = state.conclude(exported)
        self.trials.append(state)
        return result

    def _real_value(self, tensor: Tensor) -> Tensor | None:
        return self.evaluator.value(self.tracer.recorder.argument(tensor))

    def _learn(self, op: Opaque, trial: OpaqueTrial) -> None:
        op.has_varying_shapes = trial.has_varying_shapes
        op.tosses_coins, op.differentiates = trial.tosses_coins, trial.differentiates
        with _torch.no_dispatch_modes(), _torch.no_function_modes():
            for index, real in trial.real.items():
                is_plain = type(real) is Tensor and not real.is_meta and real.numel() <= MOST_KEPT
                if is_plain and not (real.is_floating_point() or real.is_complex()):
                    op.examples[index - len(trial.values)] = real.cpu().numpy().copy()
        may_vary = (x for x in op.results[0].leaves if x is not HOLE and not isinstance(x, FIXED))
        if op.scope and (found := next(may_vary, None)) is not None:
            raise CaptureError(f"{op.kept.name} gives a {type(found).__name__}, which may vary.")
