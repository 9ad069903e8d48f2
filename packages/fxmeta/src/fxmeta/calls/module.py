"""A module that stands in for a model."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, Self, TypeVar, cast

import torch
from torch import nn

from fxmeta import _torch
from fxmeta.calls.dispatch import Dispatcher
from fxmeta.calls.plans import StepPlan
from fxmeta.state import ATTRIBUTES, running_watch

P = TypeVar("P", bound=StepPlan, covariant=True)


class PlannedModule(nn.Module, Generic[P]):
    """Has the weights, state dict, mode and attributes of a model, and runs a plan in its place.

    `fit`, `parallelize` and both `assemble`s return one. `.module` is the model, as with DDP.
    It adds few names of its own, as each would hide one of the model's. It also passes for an
    instance of the model's class, by which trainers find its labels and choose how to save it.
    """

    _dispatcher: Dispatcher[Any]

    def __init__(self, dispatcher: Dispatcher[Any]) -> None:
        super().__init__()
        own, model = vars(self), dispatcher.model
        own.update({name: vars(model)[name] for name in _torch.SHARED_TABLES})
        own.update({name: getattr(model, name) for name in _torch.DELEGATED_METHODS})
        del own["training"]
        own["_dispatcher"] = dispatcher

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        model = getattr(vars(self).get("_dispatcher"), "model", None)
        # Code treats torch's own classes by their kind, as by indexing a `Sequential`.
        is_users = model is not None and not model.__class__.__module__.startswith("torch.")
        return model.__class__ if is_users else type(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The usual way would ask `__class__`."""
        return object.__new__, (type(self),), self.__getstate__()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return _call_uncompiled(self, args, kwargs)
        return super().__call__(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, as a plan is compiled when it is made: pass `compile=True`."""
        _warn_of_compiling()

    @property
    def plan(self) -> P:
        """The example's plan. A copy of the module has none until its first call."""
        return cast(P, self._dispatcher.plan)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """Runs the plan. It has the model's signature, by which trainers choose what to pass."""
        own = self._dispatcher.model.forward
        return functools.update_wrapper(functools.partial(_forward, self._dispatcher, own), own)

    def train(self, mode: bool = True) -> Self:
        """Set the model's mode."""
        self._dispatcher.model.train(mode)
        return self

    def no_sync(self) -> AbstractContextManager[None]:
        """As with DDP, the gradients of calls in this context are reduced with a later call's.

        That takes `accumulate=True`, and room in the budget for gradients that are stored in
        shards. Otherwise they are reduced at once. Either way `.grad` has the right value.
        """
        return self._dispatcher.no_sync()

    def __getattr__(self, name: str) -> Any:
        if "_dispatcher" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        model = self._dispatcher.model
        if name == "module" and not hasattr(model, name):  # As scripts for DDP expect.
            return model
        self._dispatcher.check_attribute(name)
        found = getattr(model, name)
        if inspect.ismethod(found) and found.__self__ is model and not running_watch():
            call = functools.partial(self._dispatcher.call_method, found)
            return functools.update_wrapper(call, found)
        return found

    def __getitem__(self, key: Any) -> Any:
        return self._dispatcher.model[key]  # type: ignore[index]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_dispatcher" not in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._dispatcher.model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._dispatcher.model, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._dispatcher.model!r})"


def last_plan(module: PlannedModule[Any]) -> StepPlan:
    """The plan that the last call ran."""
    return module._dispatcher.variants[0].runner.plan  # type: ignore[no-any-return]


def plan_again(module: PlannedModule[Any], training: bool) -> None:
    """Have each graph of one mode planned anew when it is next called."""
    for variant in module._dispatcher.variants:
        variant.is_stale |= variant.modes["training mode"] == training


@_torch.uncompiled
def _call_uncompiled(module: nn.Module, args: Any, kwargs: Any) -> Any:
    _warn_of_compiling()
    return nn.Module.__call__(module, *args, **kwargs)


def _warn_of_compiling() -> None:
    warnings.warn(
        "torch.compile leaves a planned module as it is. To compile its stages, pass compile=True "
        "to fit or parallelize.",
        stacklevel=1,
    )


def _forward(
    dispatcher: Dispatcher[Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`own` is the model's forward when this was taken. A later one may wrap this very function."""
    model = dispatcher.model
    if watch := running_watch():
        with watch.events.listening(False):
            watch.use(own, "forward")
            watch.meet(model, type(model).__name__)
        is_inside = id(model) in watch.internals
        return (own if is_inside else model)(*args, **kwargs)
    if own == model.forward:
        return dispatcher.call(*args, **kwargs)
    later = ATTRIBUTES.get(vars(model), "forward")
    vars(model)["forward"] = own
    try:
        return dispatcher.call(*args, **kwargs)
    finally:
        ATTRIBUTES.put(vars(model), "forward", later)
