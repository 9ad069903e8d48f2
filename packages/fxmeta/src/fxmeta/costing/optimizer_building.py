"""Calls an `optimizer=` function, so that a few stand-ins can be stepped in place of a model.

The function may pick among the parameters by shape or by position, so it is always given all of
them, whole and without data. The weights that aren't wanted are then taken out of its groups.
"""

from __future__ import annotations

import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.graph import preserved_random_state

OptimizerFactory = (
    Callable[[list[Any]], Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]] | None
)
Weight = tuple[tuple[int, ...], torch.dtype]
SMALL_SIZE = 64


class OptimizerGroup(NamedTuple):
    """One of the groups of one of the optimizers that a function returns."""

    optimizer: int
    group: int
    name: str


@lru_cache(maxsize=64)
def groups_of(factory: Any, weights: tuple[Weight, ...]) -> tuple[tuple[OptimizerGroup, ...], ...]:
    """The groups that step each weight: one, or none if the function leaves it out."""
    with _torch.no_dispatch_modes(), unchanged_random_state(torch.device("cpu")):
        optimizers, parameters = _build(factory, weights, {})
    return _groups(optimizers, parameters)


def optimizers_for(
    factory: Any, weights: tuple[Weight, ...], stand_ins: Mapping[int, nn.Parameter]
) -> list[Any]:
    """Optimizers that step only the stand-ins, each as the weight at its index would be."""
    wanted, swapped = groups_of(factory, weights), {}
    try:
        optimizers, parameters = _build(factory, weights, stand_ins)
        is_alike = _groups(optimizers, parameters) == wanted
    except (ValueError, LookupError):
        is_alike = False
    if not is_alike:  # It picks by size, which a small stand-in doesn't have.
        optimizers, parameters = _build(factory, weights, {})
    for index, stand_in in stand_ins.items():
        swapped[id(parameters[index])] = stand_in
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"] = [swapped[id(p)] for p in group["params"] if id(p) in swapped]
            group.pop("param_names", None)
    return [o for o in optimizers if any(group["params"] for group in o.param_groups)]


@contextmanager
def unchanged_random_state(device: torch.device) -> Iterator[None]:
    """An optimizer may draw from the generators of Python and NumPy, beside torch's."""
    numpy = sys.modules.get("numpy")
    of_python, of_numpy = random.getstate(), numpy and numpy.random.get_state()
    try:
        with preserved_random_state(device):
            yield
    finally:
        random.setstate(of_python)
        if numpy:
            numpy.random.set_state(of_numpy)


def _build(
    factory: Any, weights: tuple[Weight, ...], stand_ins: Mapping[int, nn.Parameter]
) -> tuple[list[Any], list[Tensor]]:
    def call(on: str) -> tuple[Any, list[Tensor]]:
        parameters = [stand_ins.get(i, p) for i, p in enumerate(_bystanders(weights, on))]
        with warnings.catch_warnings(), _empty_lists_allowed():
            warnings.simplefilter("ignore")
            return factory(list(parameters)), parameters

    try:
        made, parameters = call("meta")
    except RuntimeError:  # It reads their values.
        made, parameters = call("cpu")
    optimizers = [x for x in pytree.tree_leaves(made) if hasattr(x, "param_groups")]
    if not optimizers:
        raise TypeError(
            "optimizer= must return an optimizer, or a list of them, and it returned a "
            f"{type(made).__name__}. Pass groups of parameters on to the optimizer's class."
        )
    stepped = {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}
    if not stepped <= set(map(id, parameters)):
        raise ValueError("optimizer= must build its optimizer from the parameters that it is given")
    return optimizers, parameters


@lru_cache(maxsize=8)
def _without_data(weights: tuple[Weight, ...]) -> list[Tensor]:
    with _torch.no_dispatch_modes(), torch.inference_mode(False):
        return [nn.Parameter(torch.empty(s, dtype=dtype, device="meta")) for s, dtype in weights]


def _bystanders(weights: tuple[Weight, ...], on: str) -> list[Tensor]:
    if on == "meta":
        return _without_data(weights)
    return [nn.Parameter(torch.ones(shrunk(s), dtype=dtype, device=on)) for s, dtype in weights]


def shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape that is small enough to fill with real values."""
    return tuple(min(n, SMALL_SIZE) for n in shape)


def _groups(
    optimizers: list[Any], parameters: list[Tensor]
) -> tuple[tuple[OptimizerGroup, ...], ...]:
    found: dict[int, list[OptimizerGroup]] = {id(p): [] for p in parameters}
    for i, optimizer in enumerate(optimizers):
        for j, group in enumerate(optimizer.param_groups):
            for p in group["params"]:
                found[id(p)].append(OptimizerGroup(i, j, type(optimizer).__name__))
    return tuple(tuple(found[id(p)]) for p in parameters)


@contextmanager
def _empty_lists_allowed() -> Iterator[None]:
    """A call may train only some of a model's weights, and the function pick none of those."""
    original = Optimizer.__init__

    def init(self: Optimizer, params: Any, defaults: dict[str, Any]) -> None:
        listed = params if isinstance(params, Tensor) else list(params) or [{"params": []}]
        original(self, listed, defaults)

    Optimizer.__init__ = init  # type: ignore[method-assign]
    try:
        yield
    finally:
        Optimizer.__init__ = original  # type: ignore[method-assign]
