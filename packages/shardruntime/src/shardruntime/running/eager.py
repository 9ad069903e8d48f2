"""Runs a sharded model's own code: `generate`, other methods and submodules.

While a module is called, reading a weight gathers it, and that copy goes when the call returns.
A method isn't given copies, as it may freeze, tie or change the weights themselves. There an op
gathers its sharded arguments only if it also has plain ones.

Ranks may need different weights, or finish sooner, as when they generate from different prompts.
So in each round every rank names the weight that it wants, and all help to gather all of those.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from fxmeta.calls import OutsideUses
from fxmeta.graph import flatten, unflatten
from fxmeta.state import running_watch
from shardruntime import _torch
from shardruntime.running.gathering import (
    Errand,
    OutOfStep,
    announce,
    disagreement,
    is_split,
    meet,
    own_part,
    paused_for_plans,
    replicated_like,
    whole_value,
    with_gradient,
)
from shardruntime.running.methods import WrappedMethod, wrap_method
from shardruntime.running.peers import Peers, number_for

# For one module's call: each weight that it has read, and its whole copy.
Copies = dict[int, tuple[DTensor, Tensor]]
_AUGMENTED = {f"__i{op}__" for op in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}
_uses: weakref.WeakKeyDictionary[nn.Module, EagerUse] = weakref.WeakKeyDictionary()


def allow_eager_use(model: nn.Module, peers: Peers) -> None:
    """Make the modules and methods of a model that has just been sharded gather its weights."""
    use = _uses[model] = EagerUse(model, peers)
    for module in model.modules():
        names = {name.rpartition(".")[2] for name, _ in module.named_parameters()}
        if names:
            call = WrappedMethod(use.call_module, module, _torch.call_of(module))
            _torch.route_calls(module, call)
        kind: Any = type(module)
        for name, mentioned in _own_methods(kind).items() if names else ():
            if name == "generate" or not names.isdisjoint(mentioned):
                wrap_method(module, name, use.call_method)


def eager_use(model: nn.Module) -> EagerUse | None:
    """That of a model, if it is sharded."""
    return _uses.get(model)


@cache
def _own_methods(kind: Any) -> dict[str, tuple[str, ...]]:
    """The public methods that a class adds to torch's, with the attributes that each names."""
    found = {}
    for base in reversed(kind.__mro__):
        for name, member in vars(base).items() if not base.__module__.startswith("torch.") else ():
            is_added = not name.startswith("_") and not hasattr(nn.Module, name)
            if is_added and inspect.isfunction(member):
                code = getattr(inspect.unwrap(member), "__code__", member.__code__)
                found[name] = code.co_names
    return {n: x for n, x in found.items() if inspect.isfunction(inspect.getattr_static(kind, n))}


class EagerUse:
    """What the wrapped calls and methods of one model share."""

    def __init__(self, model: nn.Module, peers: Peers) -> None:
        self._model, self._peers = weakref.ref(model), peers
        self._running: _EagerCall | None = None
        self._uses = OutsideUses()

    def call_module(self, module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call one of the model's modules."""
        if not self._needs_gathering(module):
            return call(*args, **kwargs)
        with self.running("Calling a module directly", module, reads_gather=True):
            return call(*args, **kwargs)

    def call_method(self, module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of one of them."""
        if not self._needs_gathering(module):
            return method(*args, **kwargs)
        with self.running(f"{getattr(method, '__name__', 'A method')}()", module):
            return method(*args, **kwargs)

    def _needs_gathering(self, module: nn.Module) -> bool:
        """Not in a capture, nor in a leaf of the plan, nor inside `gathered`."""
        if self._running is not None:
            return True
        return not running_watch() and any(isinstance(p, DTensor) for p in module.parameters())

    @contextmanager
    def running(self, what: str, module: nn.Module, reads_gather: bool = False) -> Iterator[None]:
        """Run code that may use the weights. `what` is its name in the warning."""
        with ExitStack() as stack:
            if self._running is None:
                model = self._model()
                model = module if model is None else model
                call = _EagerCall(model, self._peers, lambda: self._uses.tell(what))
                stack.enter_context(call.open())
                stack.enter_context(paused_for_plans(self._paused))
                stack.callback(setattr, self, "_running", None)
                self._running = call
            if reads_gather:
                stack.enter_context(self._running.gathering_reads())
            yield

    @contextmanager
    def _paused(self) -> Iterator[None]:
        call, self._running = self._running, None
        assert call is not None
        try:
            with call.paused():
                yield
        finally:
            self._running = call


class _EagerCall:
    """An outermost call of a method or a module, with all that it calls."""

    def __init__(self, model: nn.Module, peers: Peers, tell: Callable[[], None]) -> None:
        self.model, self.peers, self.tell = model, peers, tell
        self.frames: list[Copies] = []
        self.has_gathered = False

    @cached_property
    def weights(self) -> list[Any]:
        return list(self.model.parameters())

    @cached_property
    def indices(self) -> dict[int, int]:
        return {id(weight): index for index, weight in enumerate(self.weights)}

    @cached_property
    def subject(self) -> int:
        return number_for((type(self.model).__name__, [w.shape for w in self.weights]))

    @contextmanager
    def open(self) -> Iterator[None]:
        try:
            with _Unmixing(self):
                yield
        except OutOfStep:
            raise
        except Exception:
            self._help_the_others()
            raise
        self._help_the_others()

    def _help_the_others(self) -> None:
        while self.has_gathered and self._round(None):
            pass

    def _round(self, wanted: int | None) -> dict[int, Tensor | None]:
        """Gather the weights that any rank wants, and keep the one that this rank does."""
        errand = Errand.END_ITS_CALL if wanted is None else Errand.GATHER_A_WEIGHT
        rows = announce(self.peers, errand, self.subject, wanted or 0)
        usual = Errand.END_ITS_CALL, Errand.GATHER_A_WEIGHT
        if any(errand not in usual or subject != self.subject for errand, subject, _ in rows):
            raise disagreement(rows)
        self.has_gathered, found = True, {}
        for index in sorted({i for errand, _, i in rows if errand == Errand.GATHER_A_WEIGHT}):
            value = whole_value(self.weights[index])
            found[index] = value if index == wanted else None
        return found

    def whole(self, tensor: DTensor) -> Tensor:
        """A weight, or a tensor that was made from weights, as a plain one."""
        self.tell()
        index = self.indices.get(id(tensor))
        if index is None:
            mesh = tensor.device_mesh
            if is_split(tensor):
                meet(self.peers, Errand.GATHER_A_TENSOR_MADE_FROM_WEIGHTS, tensor.numel())
                self.has_gathered = True
            tensor = tensor.redistribute(mesh, [Replicate()] * mesh.ndim)
            return with_gradient(tensor, whole_value(tensor), tensor.shape)
        value = self._round(index)[index] if is_split(tensor) else whole_value(tensor)
        assert value is not None
        return with_gradient(tensor, value, (self.subject, index))

    def read(self, weight: DTensor) -> Tensor:
        """A weight's copy for the module that is running."""
        for copies in self.frames:
            if id(weight) in copies:
                return copies[id(weight)][1]
        with torch.enable_grad():  # A later read may need the history.
            whole = self.whole(weight)
        vars(whole).update((key, value) for key, value in vars(weight).items() if key[0] != "_")
        self.frames[-1][id(weight)] = weight, whole
        return whole

    def stored(self, tensor: Any) -> Any:
        """The weight that a tensor is the copy of, or else the tensor."""
        pairs = (pair for copies in self.frames for pair in copies.values())
        return next((weight for weight, whole in pairs if whole is tensor), tensor)

    @contextmanager
    def gathering_reads(self) -> Iterator[None]:
        """Inside, reading a weight gathers it. Writes to that copy are kept."""
        if not self.frames:
            self._lend_tables()
        self.frames.append({})
        try:
            yield
        finally:
            for weight, whole in self.frames.pop().values():
                if is_split(weight) and id(weight) in self.indices:
                    _torch.local_tensor(weight).data.copy_(own_part(whole.detach(), weight))
            if not self.frames:
                self._return_tables()

    def _lend_tables(self) -> None:
        for module in self.model.modules():
            if table := _torch.tensor_tables(module)[0]:
                _torch.set_parameter_table(module, _GatheringTable(table, self))

    def _return_tables(self) -> None:
        for module in self.model.modules():
            if isinstance(table := _torch.tensor_tables(module)[0], _GatheringTable):
                _torch.set_parameter_table(module, table.original)
                _torch.refresh_flat_weights(module)

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self.frames:
            self._return_tables()
        try:
            with _torch.without_function_mode(_Unmixing):
                yield
        finally:
            if self.frames:
                self._lend_tables()


class _GatheringTable(dict[str, Any]):
    """A module's parameters. Looking one up gathers it, and listing them doesn't."""

    def __init__(self, original: dict[str, Any], call: _EagerCall) -> None:
        super().__init__(original)
        self.original, self.call = original, call

    def __getitem__(self, name: str) -> Any:
        found = super().__getitem__(name)
        return self.call.read(found) if isinstance(found, DTensor) else found

    def __setitem__(self, name: str, value: Any) -> None:
        self.original[name] = value = self.call.stored(value)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        del self.original[name]
        super().__delitem__(name)


class _Unmixing(TorchFunctionMode):
    """Runs the ops that torch refuses for having both sharded and plain tensors."""

    def __init__(self, call: _EagerCall) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [
            item
            for value in (*args, *kwargs.values())
            for item in (value if isinstance(value, list | tuple) else (value,))
        ]
        if any(isinstance(x, DTensor) for x in given) and any(map(_is_plain, given)):
            name = getattr(func, "__name__", "")
            is_in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
            is_write = is_in_place or name in ("__set__", "__setitem__")
            target = kwargs.get("out", given[0] if is_write else None)
            leaves, structure = flatten((args, kwargs))
            if not isinstance(target, DTensor) and name not in ("grad", "backward"):
                leaves = [self.call.whole(x) if isinstance(x, DTensor) else x for x in leaves]
            elif is_in_place and isinstance(target, DTensor) and target.grad_fn is None:
                leaves = [self._from_leader(x, target) if _is_plain(x) else x for x in leaves]
            args, kwargs = unflatten(leaves, structure)
        return func(*args, **kwargs)

    def _from_leader(self, value: Tensor, target: DTensor) -> DTensor:
        """What is written to a weight is rank 0's, or replicas would drift apart."""
        peers = self.call.peers
        meet(peers, Errand.KEEP_CHANGED_WEIGHTS, value.numel())
        copy = value.detach().to(peers.device, copy=True, memory_format=torch.contiguous_format)
        return replicated_like(peers.overwrite(copy), target)


def _is_plain(value: Any) -> bool:
    """`DTensor` takes a single number for a constant."""
    is_tensor = isinstance(value, Tensor) and not isinstance(value, DTensor)
    return is_tensor and (value.ndim > 0 or value.requires_grad)
