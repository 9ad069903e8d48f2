"""Sends a trainer's calls of its model to the plan.

The trainer keeps the model itself, as it tests its class, patches its forward and saves it. Only
while it computes a loss or a prediction does calling the model run the plan. A loss that calls the
backbone and not the model has the backbone planned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from fxmeta import PlannedModule
from fxmeta.calls import Reserve, reserving
from fxmeta.state import running_watch
from shardruntime import _torch
from shardruntime.running import assigned, eager_use

COUNT = "num_items_in_batch"


class EntryCall(NamedTuple):
    """A call of the model, or of a submodule that has most of its weights."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    only_loss: bool


class Reached(BaseException):
    """Has an `EntryCall`. Not an `Exception`, so that the loss's own `try` lets it through."""


def first_call(model: nn.Module, compute_loss: Callable[[], Any], output: KeptOutput) -> EntryCall:
    """Run a loss up to where it calls the model for training."""

    def stop(module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            raise Reached(EntryCall(module, args, kwargs, output.only_loss))
        return call(*args, **kwargs)

    half = _weights(model) / 2
    try:
        with ExitStack() as stack:
            for module in model.modules():
                if _weights(module) > half:
                    stack.enter_context(
                        _routed(module, partial(stop, module, _torch.call_of(module)))
                    )
            compute_loss()
    except Reached as reached:
        return reached.args[0]  # type: ignore[no-any-return]
    raise ValueError(
        "compute_loss calls neither the model nor a submodule that has most of its weights, so "
        "there is nothing to plan. Write model(...) in place of model.forward(...)."
    )


def _weights(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


@contextmanager
def _routed(module: nn.Module, call: Callable[..., Any] | None) -> Iterator[None]:
    before = _torch.route_of(module)
    _torch.route_calls(module, call)
    try:
        yield
    finally:
        _torch.route_calls(module, before)


class KeptOutput:
    """An `output=` that keeps only the loss when asked, so that logits are never held."""

    def __init__(self) -> None:
        self.only_loss = False

    def __call__(self, output: Any) -> Any:
        if watch := running_watch():  # Capture doesn't see what the library's own code reads.
            with watch.events.listening(False):
                watch.use(vars(self), "output")
        if self.only_loss and isinstance(output, Mapping) and "loss" in output:
            return {"loss": output["loss"]}
        return output[:1] if self.only_loss and isinstance(output, tuple) else output


class PlannedEntry:
    """A model with the plan for one `EntryCall`.

    Args:
        model: The model.
        entry: The module that the loss calls.
        plan: Gives the planned module for the model.
        reserve: Gives the bytes that the trainer holds beside a graph's plan.
        count_factor: Multiplies `num_items_in_batch` on its way into the model.
    """

    def __init__(
        self,
        model: nn.Module,
        entry: nn.Module,
        plan: Callable[[], PlannedModule[Any]],
        reserve: Reserve,
        count_factor: int = 1,
    ) -> None:
        self.model, self.entry, self._count_factor = model, entry, count_factor
        # The plan owns all weights, also those outside the entry that are tied to its own.
        with assigned(model, **({} if entry is model else {"forward": partial(_call, entry)})):
            with reserving(reserve):
                self.planned = plan()
            self._run = self.planned if entry is model else self.planned.forward
        self._plain_route, self._reserve = _torch.route_of(entry), reserve

    @contextmanager
    def on_the_plan(self, gathers: bool) -> Iterator[None]:
        """Inside, calling the entry runs the plan. With `gathers`, weights work in other code."""
        with ExitStack() as stack:
            stack.enter_context(_routed(self.entry, self._call))
            if hasattr(self.model, "generate"):
                generate = partial(self._off_the_plan, self.model.generate)
                stack.enter_context(assigned(self.model, generate=generate))
            if gathers and (use := eager_use(self.model)):
                what, has_head = "A weight's use in compute_loss", self.entry is not self.model
                stack.enter_context(use.running(what, self.model, reads_gather=has_head))
            yield

    def stopping(self, output: KeptOutput) -> AbstractContextManager[None]:
        """Inside, a call that would run the plan raises `Reached` instead."""

        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise Reached(EntryCall(self.entry, args, kwargs, output.only_loss))

        return assigned(self, _call=stop)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        with reserving(self._reserve):
            return self._off_the_plan(self._run, *args, **scaled_count(kwargs, self._count_factor))

    def _off_the_plan(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _routed(self.entry, self._plain_route):
            return function(*args, **kwargs)


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def scaled_count(kwargs: dict[str, Any], factor: int) -> dict[str, Any]:
    """Keyword arguments with a multiple of their `num_items_in_batch`."""
    is_scaled = factor != 1 and kwargs.get(COUNT) is not None
    return kwargs | {COUNT: kwargs[COUNT] * factor} if is_scaled else kwargs
