"""Records the high-level ops that a model runs on fake tensors.

The model runs with autograd's dispatch keys off, so that this mode sees `linear` and
`scaled_dot_product_attention` whole, after autocast has cast their inputs. Each op is then run with
autograd back on, which keeps `requires_grad` what the model's code expects.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, fx
from torch.nn import Parameter

from fxmeta import _torch
from fxmeta._torch import OpOverload, pytree
from fxmeta.errors import CaptureError
from fxmeta.graph import (
    CONSTANT,
    NodeMeta,
    OutOfPlace,
    is_constant,
    is_random,
    layers,
    node_meta,
    op_name,
    tensor_arguments,
)
from fxmeta.state import Holder, Watch, is_library
from fxmeta.tracing.attention import ATTENTION
from fxmeta.tracing.casts import with_autocast
from fxmeta.tracing.effects import draws, pure_variant, written_arguments
from fxmeta.tracing.hints import Lessons, Retrace, Scope
from fxmeta.tracing.recorder import SCATTERS, Recorder, TracedValue
from fxmeta.tracing.recurrent import all_steps, first_step
from fxmeta.tracing.repeats import RepeatingMode, Repeats
from fxmeta.tracing.seeds import SeedWatch
from fxmeta.tracing.size_guards import size_guards

aten = torch.ops.aten

# A `view` fails on strides that a later pass may change; `reshape` is a view where it can be.
STRIDE_FREE = {
    aten.view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
    _torch.UNSAFE_VIEW: aten.reshape.default,
}
COMPARISONS = {*_torch.SCALAR_READS, aten.equal.default, aten.allclose.default}


class Tracer(_torch.TorchDispatchMode):
    """The dispatch mode that records."""

    # Set once the parts that build on the tracer are there.
    rewrite: Callable[[Any, Any, Any], Any]
    as_leaf: Callable[[Any, Any, Any], Any]
    scopes: Callable[[], list[Scope]]

    def __init__(self, device: torch.device, lessons: Lessons) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.env, self.device, self.lessons = _torch.shape_environment(), device, lessons
        self.fake_mode = RepeatingMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.recorder = Recorder(self.locate, self.refuse)
        self.repeats = Repeats()
        self.modules: list[tuple[str, str]] = []
        self.calls = [object()]  # Tells each call of a running module from its others.
        self.attributes: dict[str, Tensor] = {}
        self.stand_ins: dict[int, Tensor] = {}
        self.roots: dict[fx.Node, TracedValue] = {}
        # The dtype to trace a real tensor in, by its id; and the real dtypes of those so traced.
        self.dtypes: dict[int, torch.dtype] = {}
        self.stored_dtypes: dict[fx.Node, torch.dtype] = {}
        self.example_sizes: dict[Any, int] = {}
        self.branches: set[sympy.Basic] = set()
        self.read_symbols: set[sympy.Basic] = set()
        # For each source of random numbers in Python, the code that first used it.
        self.draws: dict[Holder, tuple[list[Scope], str]] = {}
        self.inside_op = False
        self.autocast: torch.dtype | None = None
        self.spy: Callable[..., Any] | None = None
        self.watch = Watch(self.place, self._on_stream, self._on_random)
        self.seeds = SeedWatch(device)
        # The first refusal, which stands even if the model catches it.
        self.refusal: str | None = None
        self.problem = ""  # The latest one's cause.
        self.in_hook_trial = False
        self.kernels: dict[fx.Node, tuple[str, ...]] = {}
        self._outer_kernels = _torch.attention_backends()

    def place(self) -> tuple[str, str]:
        """The path and class of the module that is running."""
        return self.modules[-1] if self.modules else ("", "")

    def frame(self) -> FrameType | None:
        """That of the user's code which is running."""
        frame = inspect.currentframe()
        while frame and is_library(frame.f_code.co_filename):
            frame = frame.f_back
        return frame

    def locate(self) -> NodeMeta:
        """The module and the line of the user's code that is running."""
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}" if (frame := self.frame()) else ""
        return {"module": self.modules[-1][0] if self.modules else "", "source": source}

    def refuse(self, problem: str, remedy: str = "", at: Any = None, leaf: bool = True) -> NoReturn:
        """Raise `CaptureError` for the running code, or `at` a place and line.

        `leaf` is whether making the module a leaf would help.
        """
        (path, kind), line = at or (self.place(), self.locate()["source"])
        who = f"{path} ({kind})" if path else f"The model{f' ({kind})' if kind else ''}"
        way = f"pass leaves=[{path!r}]"
        if not path:
            way = "compute that part (a loss, say) outside the model, or in one of leaves=[...]"
        ways = ", or ".join(filter(None, [remedy, f"{way}, which then runs as it is" * leaf]))
        message = f"{who} {problem}, which a graph can't reproduce.\n  at {line}\nTo go on, {ways}."
        self.refusal, self.problem = self.refusal or message, problem
        raise CaptureError(message) from None

    def make_leaf(
        self, problem: str, scopes: list[Scope] | None = None, line: str = ""
    ) -> NoReturn:
        """Trace again with the smallest code around this that works as a leaf, or refuse."""
        lessons, line = self.lessons, line or self.locate()["source"]
        for scope in () if self.in_hook_trial else self.scopes() if scopes is None else scopes:
            if scope in lessons.leaves:  # It is called in a way that can't be intercepted.
                lessons.reject(scope, "")
            if scope not in lessons.unfit:
                lessons.leaves[scope] = f"{problem} at {line}"
                raise Retrace
        if lessons.failure and not self.in_hook_trial:
            self.refusal = f"The model {problem}, so a part must run as it is.\n  at {line}\n"
            self.refusal += lessons.failure
            raise CaptureError(self.refusal) from None
        self.refuse(problem, "do that outside the model", (self.place(), line), leaf=False)

    def check_draws(self) -> None:
        """A graph can't draw from Python's or NumPy's generators, so that needs a leaf."""
        for source, where in self.draws.items():
            if source.changes():
                self.make_leaf(f"draws random numbers from {source.name}", *where)

    def _on_random(self, source: Holder) -> None:
        if self.watch.actor is self.watch.forward and source not in self.draws:
            self.draws[source] = self.scopes(), source.touched["cell_contents"][1]

    def _on_stream(self, name: str, stream: Any) -> None:
        """Nothing can put back what is taken from an iterator, or written to a file."""
        is_console = name == "print" or any(stream is s for s in (sys.stdout, sys.stderr))
        if self.in_hook_trial or not is_console:
            what = f"uses the file or iterator {name}" if stream is not None else "opens a file"
            self.refuse(what, "do that outside the model, or in a hook that only looks", leaf=False)
        self.warn_of_output("prints", self.locate()["source"])

    def warn_of_output(self, action: str, line: str) -> None:
        """Say that later calls won't print or log as forward just did."""
        if self.watch.actor.is_traced:
            warnings.warn(
                f"The model {action} in forward, which only happens while it is captured.\n  at "
                f"{line}\nTo see real values, do that in a forward hook.",
                stacklevel=1,
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For capture's own work in the middle of forward: neither watched nor recorded."""
        spy, self.spy = self.spy, lambda op, args, kwargs: op(*args, **kwargs)
        try:
            with self.watch.events.listening(False):
                yield
        finally:
            self.spy = spy

    @contextmanager
    def recording(self) -> Iterator[None]:
        """From inside an op: record the ops of the block in its place."""
        with _torch.autograd_dispatch(False), self:
            yield

    def call(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Record one of this package's ops as one node."""
        with self.paused(), _torch.autograd_dispatch(True):
            self.inside_op = True
            result = function(*args)
            self.inside_op = False
            self.record_call(function, args, {}, result, False)
        return result

    def tensor_of(self, node: Any) -> Tensor | None:
        """A traced tensor that still has a node's value."""
        values = self.recorder.values.values()
        return next(
            (x.example for x in values if x.node is node and x.writes == x.root.writes), None
        )

    def release(self) -> None:
        """Let go of every fake tensor."""
        for node in self.recorder.graph.nodes:
            node_meta(node).pop("example", None)
        for table in (self.recorder.values, self.stand_ins, self.roots, vars(self.repeats)):
            table.clear()

    def is_weight(self, node: fx.Node) -> bool:
        """Whether a node reads a parameter."""
        return node.op == "get_attr" and isinstance(self.attributes[str(node.target)], Parameter)

    def note_branch(self, condition: sympy.Basic, taken: bool) -> None:
        """Torch takes sizes to be at least 2 without a guard, so keep the model's own tests."""
        if not self.inside_op and not self.spy:
            self.branches.add(condition if taken else sympy.Not(condition))

    def attribute(self, name: str, real: Tensor) -> Tensor:
        """The fake tensor that stands for a parameter, buffer or constant."""
        if id(real) not in self.stand_ins:
            # Tensors that the model keeps on the CPU on purpose stay there.
            device = real.device if is_constant(name) and not real.is_meta else self.device
            with self.fake_mode:
                dtype = self.dtypes.get(id(real), real.dtype)
                fake = torch.empty_strided(real.shape, real.stride(), dtype=dtype, device=device)
                if isinstance(real, torch.nn.Parameter):
                    fake = torch.nn.Parameter(fake, real.requires_grad)
            self.attributes[name], self.stand_ins[id(real)] = real, fake
            self.add_root(fake, self.recorder.graph.create_node("get_attr", name), real.dtype)
        return self.stand_ins[id(real)]

    def named_fakes(self) -> list[tuple[str, Tensor]]:
        return [(name, self.stand_ins[id(real)]) for name, real in self.attributes.items()]

    def add_root(self, fake: Tensor, node: fx.Node, stored: torch.dtype) -> None:
        node_meta(node)["example"] = fake
        if stored != fake.dtype:
            self.stored_dtypes[node] = stored
        self.roots[node] = self.recorder.bind(fake, node)

    def adopt(self, tensor: Tensor) -> Tensor:
        """The traced tensor for one that the model's code uses."""
        if id(tensor) in self.recorder.values:
            return tensor
        if isinstance(tensor, _torch.FakeTensor):
            self.refuse("uses a tensor that was made outside of PyTorch's ops")
        if tensor.requires_grad and id(tensor) not in self.stand_ins:
            self.refuse(
                "uses a tensor that needs a gradient and is neither an input nor a parameter",
                "register it as a parameter",
            )
        return self.attribute(f"{CONSTANT}{len(self.attributes)}", tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.watch.events.listening(False):
            return (self.spy or self._dispatch)(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.namespace in ("prim", "profiler") or op.__name__.startswith(("sym_", "is_contig")):
            return op(*args, **kwargs)
        if _torch.inside_custom_function():
            self.refuse("calls a custom function by an alias of its apply", "call Function.apply")
        if "c10d" in op.namespace:
            remedy = "remove it: the graph of parallelize is one process's on the whole batch"
            self.refuse(f"calls the collective {op_name(op)}", remedy, leaf=False)
        if is_random(op):
            if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
                self.make_leaf("draws random numbers from a generator of its own")
            self.check_seeds()
        with _torch.no_function_modes(), _torch.autograd_dispatch(True):
            if op is aten.lift_fresh.default:
                return self._literal(args[0])
            if any(id(x) not in self.recorder.values for x in tensor_arguments(args, kwargs)):
                args, kwargs = pytree.tree_map_only(Tensor, self.adopt, (args, kwargs))
            if op in COMPARISONS and (known := self._known_value(op, args, kwargs)) is not None:
                return known
            if (result := self.rewrite(op, args, kwargs)) is not NotImplemented:
                return result
            self.inside_op = True
            try:
                return self._record(STRIDE_FREE.get(op, op), args, kwargs)
            except _torch.NEEDS_VALUES:
                pass
            finally:
                self.inside_op = False
            return self.as_leaf(op, args, kwargs)

    def check_seeds(self) -> None:
        """Refuse a forward that has set the state of torch's generator since the last draw."""
        if not self.seeds.advance():
            self.refuse(
                "seeds torch's random numbers in forward, or puts their state back",
                "do that outside the model",
                leaf=False,
            )

    def _literal(self, real: Tensor) -> Tensor:
        """A `torch.tensor(...)` in forward."""
        if isinstance(real, _torch.FakeTensor):
            return real
        source, fake = self.adopt(real), aten.lift_fresh.default(real)
        self.recorder.bind(fake, self.recorder.emit(aten.clone.default, (source,), {}, fake))
        return fake  # type: ignore[no-any-return]

    def _known_value(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """What a read gives in every call, if that is certain."""
        if all(getattr(t, "constant", None) is not None for t in args if isinstance(t, Tensor)):
            return op(*args, **kwargs)
        node = self.recorder.argument(args[0])
        if node.target is aten.lt.Scalar and node.args[0].target is aten.rand.default:
            limit = node.args[1]
            if isinstance(limit, int | float) and limit <= 0:  # A random skip that is turned off.
                return False
        return None

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        self.branches |= size_guards(op, args, kwargs, self.read_symbols)
        written = written_arguments(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args, kwargs)
        if not written:
            trial = first_step(op, args)
            target = with_autocast(op, trial, kwargs, self.device.type, self.autocast)
            result = all_steps(op, args, self.repeats.run(target, trial, kwargs))
            if op is aten.contiguous.default and result is args[0]:
                return self._already_contiguous(result, kwargs)
            if not (args and result is args[0]):
                node = self.record_call(target, args, kwargs, result, draws(op, args, kwargs))
                if op.overloadpacket is _torch.ASSERT_ASYNC:
                    node_meta(node)["once"] = True
            return result
        if written == (0,) and (pure := pure_variant(op)):
            # A write to part of a tensor keeps the history of the rest, and so all of it.
            loses_history = args[0].requires_grad and not self._is_part(args[0])
            result = op(*args, **kwargs)
            self.recorder.write(args[0], self._pure_value(pure, args, kwargs, loses_history))
            return result
        result = op(*args, **kwargs)
        self.record_call(op, args, kwargs, result, draws(op, args, kwargs), written)
        return result

    def _already_contiguous(self, tensor: Tensor, kwargs: Any) -> Tensor:
        """Keep the call: with another input, device or sharding it may have work to do."""
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        with torch.enable_grad():  # Eager gives the tensor itself, with its history.
            alias: Tensor = aten.alias.default(tensor)
            self.record_call(aten.contiguous.default, (tensor,), kwargs, alias, False)
        return alias

    def inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Arguments as nodes, detached where the model has turned gradients off."""

        def node(tensor: Any) -> Any:
            if not isinstance(tensor, Tensor):
                return tensor
            if tensor.requires_grad and not torch.is_grad_enabled():
                return self.recorder.emit(aten.detach.default, (tensor,), {}, tensor.detach())
            return self.recorder.argument(tensor)

        return fx.node.map_aggregate((args, kwargs), node)

    def record_call(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        result: Any,
        random: bool,
        written: tuple[int | str, ...] = (),
    ) -> fx.Node:
        """Add the node for a call that has run, and make its results stand for that node."""
        recorder = self.recorder
        given = tensor_arguments(args, kwargs)
        changed = [args[key] if isinstance(key, int) else kwargs[key] for key in written]
        several = bool(written) or isinstance(result, tuple | list)
        results = tuple(result) if isinstance(result, tuple | list) else (result,)
        target = OutOfPlace(op, written) if written else op
        example = (*results, *changed) if several else result
        call = recorder.emit(target, *self.inputs(args, kwargs), example)
        node_meta(call)["random"] = random
        if layers(op)[-1] is ATTENTION or not isinstance(layers(op)[-1], OpOverload):
            # Recomputation runs outside even an `sdpa_kernel` that is around the whole call.
            backends = _torch.attention_backends()
            if backends != self._outer_kernels or not _torch.allows_all_attention(backends):
                self.kernels[call] = backends
        for index, tensor in enumerate(results):
            if not isinstance(tensor, Tensor) or any(tensor is t for t in changed):
                continue
            node = recorder.pick(call, index, tensor) if several else call
            storage = _torch.storage_id(tensor)
            base = next((t for t in given if _torch.storage_id(t) == storage), None)
            if base is None:
                recorder.bind(tensor, node)
                continue
            parent = recorder.values[id(base)]
            if base.requires_grad and not torch.is_grad_enabled() and base is args[0]:
                detach: Any = call.args[0]
                detached = base.detach()
                recorder.bind_view(detached, detach, parent, detach, None)
                parent = recorder.values[id(detached)]
            derivable = isinstance(target, OpOverload) and base is args[0]
            recorder.bind_view(
                tensor, node, parent, call if derivable else None, index if several else None
            )
        for index, tensor in enumerate(changed, len(results)):
            recorder.write(tensor, recorder.pick(call, index, tensor))
        return call

    def _is_part(self, tensor: Tensor) -> bool:
        op = self.recorder.values[id(tensor)].op
        return getattr(op, "overloadpacket", None) in SCATTERS

    def _pure_value(self, pure: OpOverload, args: Any, kwargs: Any, loses_history: bool) -> fx.Node:
        """The node for what an in-place op leaves in its first argument."""
        emit, target = self.recorder.emit, args[0]
        if pure is aten.copy.default:
            (source,), _ = self.inputs((args[1],), {})
            value = args[1]
            if (value.dtype, value.device) != (target.dtype, target.device):
                value = value.to(target.device, target.dtype)
                source = emit(aten.to.device, (source, target.device, target.dtype), {}, value)
            value = value.expand(target.shape)
            source = emit(aten.expand.default, (source, list(target.shape)), {}, value)
            if not (loses_history and torch.is_grad_enabled()):
                return emit(aten.clone.default, (source,), {}, target)
            # What the old values came from gets a gradient of zeros, and so weight decay.
            always = target.new_ones((), dtype=torch.bool)
            flag = emit(aten.new_ones.default, (source, []), {"dtype": torch.bool}, always)
            return emit(aten.where.self, (flag, source, target), {}, target)
        value = pure(*args, **kwargs)
        node = emit(pure, *self.inputs(args, kwargs), value)
        node_meta(node)["random"] = draws(pure, args, kwargs)
        if value.dtype != target.dtype:
            node = emit(aten.to.dtype, (node, target.dtype), {}, target)
        return node

    def _reshape_in_place(self, op: OpOverload, args: Any, kwargs: Any) -> Tensor:
        pure, tensor = pure_variant(op), args[0]
        if pure is None or not pure.is_view:
            self.refuse(f"calls {op_name(op)}", "make a new tensor instead")
        old = self.recorder.values[id(tensor)]
        old.example = tensor.view_as(tensor)
        node = self.recorder.emit(pure, args, kwargs, pure(*args, **kwargs))
        op(*args, **kwargs)
        self.recorder.bind_view(tensor, node, old, node, None)
        return tensor  # type: ignore[no-any-return]
