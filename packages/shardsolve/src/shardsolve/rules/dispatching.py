"""Runs experts that are placed on ranks: dispatch their rows, run them, and combine the results.

The first round is recorded by autograd. Routing that overflows it takes further rounds, which keep
nothing and are run again in backward, an expert at a time. So the memory has a bound that doesn't
grow with the number of ranks, and no token is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxmeta.graph import (
    NO_SUCH_EXPERT,
    Experts,
    Groups,
    assumed_case,
    default_generators,
    preserved_random_state,
    sort_slots,
)
from shardsolve.rules.rounds import Counts, Round, assumed_rounds, plan_rounds
from shardsolve.spmd import Frame, LocalContext


@dataclass(frozen=True)
class PlacedExperts:
    """`Experts` on a rank that has only some of them. Rows for any that it can't reach count 0."""

    whole: Experts
    __name__ = "placed_experts"
    has_cases = True

    def __call__(
        self, context: LocalContext, tokens: Tensor, chosen: Tensor, gates: Tensor, *weights: Tensor
    ) -> Any:
        order, starts = sort_slots(chosen, context.size("e"))
        routing = _Routing.of(context, starts, chosen, self.whole.run)
        first = routing.rounds[0]
        rows, *passed = _Dispatch.apply(routing, order, tokens, *weights)
        # With no rows, a made-up one gives the weights their gradients of zeros.
        sizes = first.received.sum(0).tolist()
        sizes[0] += not any(sizes)
        results = self.whole.run(rows, Groups.of(sizes, rows.device), *passed)
        del rows
        results = _Combine.apply(routing, order, results)
        with torch.no_grad():
            routing.run_overflow(order, tokens, weights, results)
        return self.whole.combined(results, gates)


@dataclass
class _Routing:
    """One call's rounds. It holds no tensor, but for `gradient` in the middle of backward."""

    frame: Frame
    axis: int | None
    rounds: list[Round]
    shape: tuple[int, ...]
    run: Callable[..., Tensor]
    gradient: Tensor | None = None
    autocast: torch.dtype | None = None
    random_states: list[Any] = field(default_factory=list)

    @classmethod
    def of(
        cls, context: LocalContext, starts: Tensor, chosen: Tensor, run: Callable[..., Tensor]
    ) -> _Routing:
        frame, axis, experts = context.frame, context.part.exchange_axis, context.size("e")
        owned = context.ranges("e")
        # The last count is of the slots whose expert doesn't exist.
        counts = torch.cat([starts.diff(), chosen.numel() - (starts[-1:] - starts[:1])])[None]
        if axis is not None:
            counts, own = counts.new_empty(len(owned), experts + 1), counts[0]
            frame.transport.all_gather(counts, own, axis)()
        if case := assumed_case(chosen):
            rounds = assumed_rounds(chosen.numel(), owned, experts, case)
        else:
            table = np.array(counts.tolist(), dtype=np.int64)
            if table[:, -1].any():
                raise IndexError(NO_SUCH_EXPERT)
            rounds = plan_rounds(
                table[:, :-1], owned, 0 if axis is None else frame.coordinate[axis]
            )
        return cls(frame, axis, rounds, tuple(chosen.shape), run)

    def slots(self, order: Tensor, turn: Round) -> Tensor:
        """Those whose rows this rank sends in a round."""
        is_all = len(self.rounds) == 1 and turn.lengths.sum() == len(order)
        return order if is_all else order[_ranges(turn.starts, turn.lengths, order.device)]

    def dispatch(self, source: Tensor, picks: Tensor, turn: Round) -> Tensor:
        """The rows for this rank's experts, by expert, as each rank picks them from its source."""
        rows = source.index_select(0, picks)
        if self.axis is not None:
            rows = self._exchange(rows, turn.sent, turn.received.sum(1).tolist())
            rows = rows.index_select(0, _by_expert(turn.received, rows.device))
        return rows if len(rows) else rows.new_ones(1, *rows.shape[1:])

    def combine(self, rows: Tensor, slots: Tensor, turn: Round, target: Tensor | None) -> Tensor:
        """The way back: put each row in its slot, on the rank that it came from."""
        rows = rows[: int(turn.received.sum())]
        if self.axis is not None:
            places = _by_expert(turn.received, rows.device)
            rows = rows.new_empty(rows.shape).index_copy_(0, places, rows)
            rows = self._exchange(rows, turn.received.sum(1).tolist(), turn.sent)
        if target is None:
            count = self.shape[0] * self.shape[1]
            make = rows.new_empty if len(slots) == count else rows.new_zeros
            target = make((count, *rows.shape[1:]))
        return target.index_copy_(0, slots, rows)

    def run_overflow(
        self, order: Tensor, tokens: Tensor, weights: Sequence[Tensor], results: Tensor
    ) -> None:
        """Fill in the results of all rounds but the first."""
        if len(self.rounds) == 1:
            return
        kind = tokens.device.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        if not assumed_case(tokens):  # Arrays take none of the budget.
            generators = default_generators(tokens.device)
            self.random_states = [each.get_state().numpy().copy() for each in generators]
        for turn in self.rounds[1:]:
            slots = self.slots(order, turn)
            rows = self.dispatch(tokens, slots // self.shape[1], turn)
            made = results.new_empty(len(rows), *results.shape[1:])
            for expert, own, groups in _each_expert(turn, rows.device):
                made[own] = self.run(rows[own], groups, *(w[expert] for w in weights))
            del rows
            self.combine(made, slots, turn, results)
            del made

    def differentiate_overflow(
        self,
        order: Tensor,
        inputs: Sequence[Tensor],
        to_slots: Tensor | None,
        totals: Sequence[Tensor | None],
    ) -> None:
        """Add those rounds' part to the gradients of the slots and of the weights."""
        (tokens, *weights), gradient, self.gradient = inputs, self.gradient, None
        assert gradient is not None
        with self._as_in_forward(tokens.device) as casting:
            for turn in self.rounds[1:]:
                slots = self.slots(order, turn)
                rows = self.dispatch(tokens, slots // self.shape[1], turn)
                seeds = self.dispatch(gradient, slots, turn)
                for expert, own, groups in _each_expert(turn, rows.device):
                    leaves = [rows[own].detach().requires_grad_()]
                    for weight, total in zip(weights, totals, strict=True):
                        leaves.append(weight[expert].detach().requires_grad_(total is not None))
                    with torch.enable_grad(), casting:
                        made = self.run(leaves[0], groups, *leaves[1:])
                    wanted = [leaf for leaf in leaves if leaf.requires_grad]
                    found = list(
                        torch.autograd.grad(made, wanted, seeds[own], materialize_grads=True)
                    )
                    rows[own] = found.pop(0)
                    for total in (x for x in totals if x is not None):
                        total[expert] += found.pop(0)
                    del leaves, wanted, made
                del seeds
                if to_slots is not None:
                    self.combine(rows, slots, turn, to_slots)
                del rows

    @contextmanager
    def _as_in_forward(self, device: torch.device) -> Iterator[Any]:
        casting = torch.autocast(device.type, self.autocast, bool(self.autocast), False)
        if not self.random_states:
            yield casting
            return
        with preserved_random_state(device):
            for each, state in zip(default_generators(device), self.random_states, strict=True):
                each.set_state(torch.from_numpy(state))
            yield casting

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        assert self.axis is not None
        inbox = rows.new_empty(sum(received), *rows.shape[1:])
        self.frame.transport.all_to_all_uneven(inbox, received, rows, sent, self.axis)
        return inbox


def _ranges(starts: Counts, lengths: Counts, device: torch.device) -> Tensor:
    """The numbers of these ranges, one after another."""
    total = int(lengths.sum())
    shifts, repeats = (
        torch.tensor(x.tolist(), device=device)
        for x in (starts - (lengths.cumsum() - lengths), lengths)
    )
    return shifts.repeat_interleave(repeats, output_size=total) + torch.arange(total, device=device)


def _by_expert(received: Counts, device: torch.device) -> Tensor:
    """The places of rows that have come by rank, in the order of their experts."""
    starts = received.cumsum().reshape(received.shape) - received
    return _ranges(starts.T.flatten(), received.T.flatten(), device)


def _each_expert(turn: Round, device: torch.device) -> Iterator[tuple[slice, slice, Groups]]:
    """Of each expert that has rows: its part of the weights, and of the rows."""
    start = 0
    for expert, size in enumerate(turn.received.sum(0).tolist()):
        if size:
            yield slice(expert, expert + 1), slice(start, start + size), Groups.of([size], device)
        start += size


class _Dispatch(torch.autograd.Function):
    """It hands the weights on, so that later rounds can add to the first one's gradients."""

    @staticmethod
    def forward(ctx: Any, routing: _Routing, order: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.routing, first = routing, routing.rounds[0]
        ctx.save_for_backward(order, *inputs)
        rows = routing.dispatch(inputs[0], routing.slots(order, first) // routing.shape[1], first)
        outputs = rows, *(weight.view_as(weight) for weight in inputs[1:])
        pairs = zip(outputs, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(x for x, is_needed in pairs if not is_needed))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, to_rows: Tensor | None, *found: Tensor | None) -> tuple[Any, ...]:
        routing, (order, *inputs) = ctx.routing, ctx.saved_tensors
        first, to_slots = routing.rounds[0], None
        if ctx.needs_input_grad[2]:
            if to_rows is None:
                to_rows = inputs[0].new_zeros(int(first.received.sum()), *inputs[0].shape[1:])
            to_slots = routing.combine(to_rows, routing.slots(order, first), first, None)
        totals = [
            (torch.zeros_like(weight) if total is None else total) if is_needed else None
            for weight, total, is_needed in zip(
                inputs[1:], found, ctx.needs_input_grad[3:], strict=True
            )
        ]
        if len(routing.rounds) > 1:
            totals = _writable(totals)
            routing.differentiate_overflow(order, inputs, to_slots, totals)
        to_tokens = None if to_slots is None else to_slots.unflatten(0, routing.shape).sum(1)
        return None, None, to_tokens, *totals


def _writable(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Autograd may give two weights one gradient, or one that is expanded."""
    seen, result = set(), list(gradients)
    for index, x in enumerate(gradients):
        if x is not None:
            if 0 in x.stride() or x.untyped_storage() in seen:
                result[index] = x.clone(memory_format=torch.contiguous_format)
            seen.add(x.untyped_storage())
    return result


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routing: _Routing, order: Tensor, rows: Tensor) -> Tensor:
        ctx.routing, first = routing, routing.rounds[0]
        ctx.save_for_backward(order)
        return routing.combine(rows, routing.slots(order, first), first, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        routing, first = ctx.routing, ctx.routing.rounds[0]
        routing.gradient = gradient if len(routing.rounds) > 1 else None
        rows = routing.dispatch(gradient, routing.slots(ctx.saved_tensors[0], first), first)
        return None, None, rows if first.received.any() else rows.zero_()
