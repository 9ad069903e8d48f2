"""Has PyTorch's optimizers keep to a placement, in an unchanged script.

An optimizer is built after the model is planned and has no link to it, so these changes hold for
the whole process. They do nothing for weights that have no `Home`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ckptsolve import _torch
from ckptsolve.offloading.homes import home_of, moved_out, settle_state
from ckptsolve.offloading.stepping import check_steppable, in_parts, stepping_home

_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def patch_optimizers() -> None:
    """Put the changes in place."""
    register_optimizer_step_pre_hook(_before_step)
    _torch.wrap_state_loading(_loading)
    _torch.wrap_state_making(functools.partial(_making, "gradient"))
    # The only one that makes its state when it is built.
    torch.optim.Adagrad.__init__ = _making("state", torch.optim.Adagrad.__init__)  # type: ignore[method-assign]


def settle_optimizers() -> None:
    """Offload the state that a new placement has no room for, in optimizers that have stepped."""
    for optimizer in _optimizers:
        settle_state(optimizer)


def wrap_steps(optimizer: Optimizer, *wrappers: Callable[[Any], Any]) -> None:
    """Wrap an optimizer class's step in `in_parts`, and then in these. Each is applied once."""
    for wrap in (in_parts, *wrappers):
        _torch.wrap_steps(type(optimizer), wrap)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_before_step)(optimizer, args, kwargs)
        return
    _optimizers.add(optimizer)
    if stepping_home(optimizer):
        check_steppable(optimizer)
        wrap_steps(optimizer)


def _loading(cast: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Each loaded tensor leaves the device before the next one arrives."""

    def load(weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        value, home = cast(weight, *args, **kwargs), home_of(weight)
        # A whole tensor for a sharded weight is split first, in the next step.
        is_alike = (_torch.local_tensor(value) is value) == (_torch.local_tensor(weight) is weight)
        return moved_out(home.link, value.detach()) if home and home.state and is_alike else value

    return load


def _making(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def make(*args: Any, **kwargs: Any) -> Any:
        with _PlacingBlanks(kind):
            return function(*args, **kwargs)

    return make


class _PlacingBlanks(TorchFunctionMode):
    """Offloads a new gradient, or new state, that is made like a weight that stays."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_blank = func in (torch.zeros_like, torch.full_like) and args[0].requires_grad
        home = home_of(args[0]) if is_blank else None
        return moved_out(home.link, result) if home and getattr(home, self.kind) else result
