"""Streams an optimizer's step through the device, a part at a time.

The optimizer's own `step` runs for each part, so the arithmetic is its own. While one part is
stepped, the next is fetched and the last is written back. For an elementwise optimizer a part is
some ranges of elements, shown to it as plain tensors. For any other it is one weight.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ckptsolve import _torch
from ckptsolve.offloading.homes import Home, home_of, settle_state
from ckptsolve.offloading.tensors import (
    Loan,
    OffloadedTensor,
    blank_like,
    is_dense,
    start_writing,
)
from ckptsolve.placing import ELEMENTWISE_OPTIMIZERS, WEIGHTWISE_OPTIMIZERS, unsteppable

# Ranges start at multiples of this, so that kernels treat an element as they do in the whole.
ALIGNMENT = 64


def in_parts(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an optimizer class's `step`. It changes nothing for weights that have no `Home`."""

    @functools.wraps(step)
    def streamed(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if (home := stepping_home(optimizer)) is None:
            return step(optimizer, *args, **kwargs)
        return torch.compiler.disable(_step)(step, optimizer, home, *args, **kwargs)

    return streamed


def stepping_home(optimizer: Optimizer) -> Home | None:
    """The `Home` of any of an optimizer's weights."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return next(filter(None, map(home_of, weights)), None)


def check_steppable(optimizer: Optimizer) -> None:
    """Refuse an optimizer that might compute something else in parts."""
    kind, groups = type(optimizer), optimizer.param_groups
    if kind not in (*ELEMENTWISE_OPTIMIZERS, *WEIGHTWISE_OPTIMIZERS):
        raise ValueError(f"{unsteppable(kind.__name__)} Nothing was updated.")
    if any(group.get("differentiable") for group in groups):
        raise ValueError(f"{kind.__name__} can't step offloaded tensors with differentiable=True.")
    if any(len(set(group["params"])) < len(group["params"]) for group in groups):
        raise ValueError(f"{kind.__name__} can't step offloaded weights that it lists twice.")


def _step(step: Any, optimizer: Optimizer, home: Home, closure: Any = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    groups = enumerate(optimizer.param_groups)
    weights = [(i, w) for i, group in groups for w in group["params"] if w.grad is not None]
    settle_state(optimizer)
    is_local = all(_torch.local_tensor(weight) is weight for _, weight in weights)
    parts: Iterator[_Part]
    if type(optimizer) in ELEMENTWISE_OPTIMIZERS and is_local:
        ranges = _ranges(optimizer, weights, home.stepping.part_bytes)
        parts = (_RangesPart(optimizer, some) for some in ranges)
        overlaps = True
    else:
        parts = (_WeightPart(optimizer, *each) for each in weights)
        overlaps = home.stepping.overlaps
    try:
        with torch.no_grad():
            _stream(parts, functools.partial(step, optimizer), overlaps)
    except BaseException as error:
        text = (
            f"{type(optimizer).__name__}'s update was partial: it stopped midway, so only some "
            "weights and their state have changed. Load a checkpoint before you go on."
        )
        if isinstance(error, Exception):
            raise RuntimeError(f"{text} The cause was {error!r}") from error
        error.add_note(text)
        raise
    finally:
        # A graph that still needs the old values must notice.
        torch.autograd.graph.increment_version([weight for _, weight in weights])
    return loss


class _Part(Protocol):
    """Making one starts its fetches."""

    loans: list[Loan]

    def run(self, step: Callable[[], object]) -> None:
        """Step it, and start its write-backs."""


def _stream(parts: Iterator[_Part], step: Callable[[], object], overlaps: bool) -> None:
    leaving: list[Loan] = []

    def finish() -> None:
        while leaving:
            leaving.pop().finish()

    part = next(parts, None)
    while part is not None:
        coming = next(parts, None) if overlaps else None
        part.run(step)
        finish()
        leaving += part.loans
        part = coming
        if not overlaps:
            finish()
            part = next(parts, None)
    finish()


@contextmanager
def showing(
    optimizer: Optimizer, weights: Sequence[tuple[int, Tensor]], state: Any = None
) -> Iterator[None]:
    """Have an optimizer hold only these weights, each in the group of its number."""
    groups, before = optimizer.param_groups, optimizer.state
    lists = [group["params"] for group in groups]
    try:
        optimizer.state = before if state is None else state
        for number, group in enumerate(groups):
            group["params"] = [weight for index, weight in weights if index == number]
        yield
    finally:
        optimizer.state = before
        for group, listed in zip(groups, lists, strict=True):
            group["params"] = listed


class _WeightPart:
    """While its loans are held, ops on the offloaded tensors use them, and write them back."""

    def __init__(self, optimizer: Optimizer, group: int, weight: Tensor) -> None:
        self.optimizer, self.group, self.weight = optimizer, group, weight
        tensors = (weight, weight.grad, *optimizer.state.get(weight, {}).values())
        self.loans = [Loan(_torch.local_tensor(x)) for x in tensors if isinstance(x, Tensor)]

    def run(self, step: Callable[[], object]) -> None:
        with showing(self.optimizer, [(self.group, self.weight)]):
            step()
        settle_state(self.optimizer, [self.weight])


@dataclass(eq=False)
class _Stepped:
    """A weight, with the state that it had before the step and the state that is new."""

    group: int
    weight: Tensor
    state: Mapping[str, Any]
    made: dict[str, Tensor] = field(default_factory=dict)

    def is_spread(self, value: Any) -> bool:
        """Whether a value has an element for each of the weight's."""
        return isinstance(value, Tensor) and value.ndim > 0

    @property
    def can_split(self) -> bool:
        """Whether a range of memory holds the same elements in all its tensors."""
        others = (self.weight.grad, *filter(self.is_spread, self.state.values()))
        layouts = {
            x.layout is torch.strided and (x.shape, x.is_contiguous() or x.stride())
            for x in (self.weight, *others)
            if x is not None
        }
        return len(layouts) == 1 and self.weight.ndim > 0 and is_dense(self.weight)


class _Range(NamedTuple):
    """Some of a weight's elements, in their order in memory; with no `stop`, all as they are."""

    stepped: _Stepped
    start: int = 0
    stop: int | None = None

    def of(self, tensor: Tensor) -> Tensor:
        if self.stop is None:
            return tensor.detach()
        offset = tensor.storage_offset() + self.start
        return tensor.detach().as_strided((self.stop - self.start,), (1,), offset)

    @property
    def is_last(self) -> bool:
        return self.stop in (None, self.stepped.weight.numel())


def _ranges(
    optimizer: Optimizer, weights: Iterable[tuple[int, Tensor]], most_bytes: int
) -> Iterator[list[_Range]]:
    part: list[_Range] = []
    filled = 0
    for group, weight in weights:
        stepped = _Stepped(group, weight, dict(optimizer.state.get(weight, {})))
        count, each = weight.numel(), most_bytes // weight.itemsize
        each = max(ALIGNMENT, each - each % ALIGNMENT)
        ranges = [_Range(stepped)]
        if count > each and stepped.can_split:
            ranges = [_Range(stepped, i, min(count, i + each)) for i in range(0, count, each)]
        for some in ranges:
            nbytes = ((some.stop or count) - some.start) * weight.itemsize
            if part and filled + nbytes > most_bytes:
                yield part
                part, filled = [], 0
            part.append(some)
            filled += nbytes
    if part:
        yield part


class _RangesPart:
    def __init__(self, optimizer: Optimizer, ranges: list[_Range]) -> None:
        self.optimizer, self.ranges = optimizer, ranges
        self.weights = [Loan(x.of(x.stepped.weight)) for x in ranges]
        self.gradients = [Loan(x.of(x.stepped.weight.grad)) for x in ranges]  # type: ignore[arg-type]
        self.states = [
            {k: Loan(x.of(v)) for k, v in x.stepped.state.items() if x.stepped.is_spread(v)}
            for x in ranges
        ]
        self.loans = [*self.weights, *self.gradients]
        self.loans += [loan for state in self.states for loan in state.values()]

    def run(self, step: Callable[[], object]) -> None:
        weights = [loan.tensor(to_write=True) for loan in self.weights]
        gradients = [loan.tensor(to_write=True) for loan in self.gradients]
        versions = list(map(_torch.version, gradients))
        given = [self._state(*pair) for pair in zip(self.ranges, self.states, strict=True)]
        state: dict[Tensor, Any] = defaultdict(dict)
        for weight, gradient, own in zip(weights, gradients, given, strict=True):
            weight.grad, state[weight] = gradient, dict(own)
        shown = [(x.stepped.group, weight) for x, weight in zip(self.ranges, weights, strict=True)]
        with showing(self.optimizer, shown, state):
            step()
        # A fused kernel unscales the gradients in place, and doesn't count that as a change.
        unscales = getattr(self.optimizer, "grad_scale", None) is not None
        for i, some in enumerate(self.ranges):
            self.weights[i].write_back()
            if unscales or _torch.version(gradients[i]) != versions[i]:
                self.gradients[i].write_back()
            self._keep(some, state[weights[i]], given[i], self.states[i])

    def _state(self, some: _Range, loans: Mapping[str, Loan]) -> dict[str, Any]:
        """A counter is stepped once for each range, so only the last gets the real one."""
        state = dict(some.stepped.state)
        if not some.is_last:
            state |= {
                k: v.clone() for k, v in state.items() if k not in loans and torch.is_tensor(v)
            }
        return state | {key: loan.tensor(to_write=True) for key, loan in loans.items()}

    def _keep(
        self, some: _Range, now: dict[str, Any], given: dict[str, Any], loans: Mapping[str, Loan]
    ) -> None:
        stepped = some.stepped
        for key, value in now.items():
            if key in loans:
                if value is not given[key]:
                    given[key].copy_(value)
                loans[key].write_back()
                now[key] = stepped.state[key]
            elif stepped.is_spread(value) and value.layout is torch.strided:
                now[key] = self._add_state(some, key, value)
        if some.is_last and now:
            self.optimizer.state[stepped.weight].update(now)

    def _add_state(self, some: _Range, key: str, value: Tensor) -> Tensor:
        """The first step makes the state, a range at a time."""
        weight, made = some.stepped.weight, some.stepped.made
        home = home_of(weight)
        is_away = home is not None and home.state and value.numel() > 0 and is_dense(value)
        if some.stop is None and not is_away:
            return value
        if key not in made:
            shape, stride = (x := value if some.stop is None else weight).shape, x.stride()
            on = "meta" if is_away else value.device
            blank = torch.empty_strided(shape, stride, dtype=value.dtype, device=on)
            made[key] = blank_like(home.link, blank) if home and is_away else blank
        if isinstance(target := some.of(made[key]), OffloadedTensor):
            self.loans.append(start_writing(target, value))
        else:
            target.copy_(value)
        return made[key]
