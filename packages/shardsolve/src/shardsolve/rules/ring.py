"""Ring attention: queries stay, and each rank's keys and values come by in turn.

At step `s` a rank gets the keys of the rank `s` before it, straight from there, and in backward
returns their gradients. Keys of which it sees none aren't sent, so a window needs only neighbours.
Both travel while another step is computed.

Under a causal mask later queries have more work. So each rank first swaps the second half of its
positions with the rank at its mirror place, and then all have the same work at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from fxmeta.attention import Band, Keys, Tiler, by_positions
from shardsolve.spmd import OVERLAPPED_SEND, SEND, LocalContext


class _RingStep(NamedTuple):
    """Who gets this rank's keys and whose it gets, if anyone; and how many those are."""

    target: int | None
    source: int | None
    length: int


class Ring(Keys):
    """Keys that are split like the queries. Costing takes the last rank's place, as its busiest."""

    def __init__(self, context: LocalContext, band: Band, is_costed: bool) -> None:
        assert context.part.exchange_axis is not None
        self.transport, self.axis = context.frame.transport, context.part.exchange_axis
        self.rank, pieces = context.frame.coordinate[self.axis], [*map(context.ranges, "qk")]
        self.is_costed = is_costed
        if is_costed:
            self.rank, pieces = len(pieces[0]) - 1, [*map(_like_the_first, pieces)]
        is_long = band.behind is None or 2 * band.behind > pieces[0][-1].stop
        self.is_swapped = band.ahead == 0 and is_long and pieces[0] == pieces[1]
        self.mirror, self.own = len(pieces[0]) - 1 - self.rank, pieces[0][self.rank]
        self.all_queries, self.all_keys = map(self._spans, pieces)
        self.queries = self.all_queries[self.rank]

    def _spans(self, pieces: list[range]) -> list[list[range]]:
        if not self.is_swapped:
            return [[piece] for piece in pieces]
        pairs = zip(pieces, reversed(pieces), strict=True)
        return [[own[: len(own) // 2], other[len(other) // 2 :]] for own, other in pairs]

    def steps(self, tiler: Tiler) -> list[tuple[_RingStep | None, Sequence[range]]]:
        def needs(reader: int, owner: int) -> bool:
            return any(tiler(a, b) for a in self.all_queries[reader] for b in self.all_keys[owner])

        rank, count = self.rank, len(self.all_keys)
        found: list[tuple[_RingStep | None, Sequence[range]]] = [(None, self.all_keys[rank])]
        for step in range(1, count):
            target, source = (rank + step) % count, (rank - step) % count
            # Costing shows that the op may send, so that a rank without queries doesn't skip it.
            sends = needs(target, rank)
            gets = needs(rank, source) or (self.is_costed and step == 1)
            spans = self.all_keys[source] if gets else []
            turn = _RingStep(
                target if sends else None, source if gets else None, sum(map(len, spans))
            )
            # Idle steps stay, or two ranks would post their messages in different orders.
            found.append((turn, spans))
        return found

    def arranged(self, x: Tensor) -> Tensor:
        return self._swapped(x, len(self.queries[-1]))

    def restored(self, x: Tensor) -> Tensor:
        return self._swapped(x, len(self.own) - len(self.own) // 2)

    def _swapped(self, x: Tensor, length: int) -> Tensor:
        if not self.is_swapped or self.mirror == self.rank:
            return x
        kept = len(self.own) // 2
        (half,) = self._start([x[:, :, kept:]], _RingStep(self.mirror, self.mirror, length), SEND)()
        result = by_positions(x, kept + length)
        result[:, :, :kept], result[:, :, kept:] = x[:, :, :kept], half
        return result

    def fetch(self, step: _RingStep, own: list[Tensor]) -> Callable[[], list[Tensor]]:
        return self._start(own, step, OVERLAPPED_SEND)

    def give_back(
        self, step: _RingStep, gradients: list[Tensor], totals: list[Tensor]
    ) -> Callable[[], object]:
        length = 0 if step.target is None else totals[0].shape[2]
        arrived = self._start(
            gradients, _RingStep(step.source, step.target, length), OVERLAPPED_SEND
        )
        return lambda: [x.add_(part) for x, part in zip(totals, arrived(), strict=True) if length]

    def _start(
        self, tensors: list[Tensor], turn: _RingStep, kind: str
    ) -> Callable[[], list[Tensor]]:
        inboxes = [by_positions(x, turn.length) for x in tensors]
        posts = [
            [] if peer is None else [(peer, x.transpose(1, 2).contiguous()) for x in each]
            for peer, each in ((turn.target, tensors), (turn.source, inboxes))
        ]
        wait = self.transport.start_sends(posts[0], posts[1], self.axis, kind)

        def arrived() -> list[Tensor]:
            wait()
            posts.clear()
            return [inboxes.pop(0) for _ in range(len(inboxes))]

        return arrived


def _like_the_first(pieces: list[range]) -> list[range]:
    """Pieces that are all as large as the largest."""
    size, last = len(pieces[0]), pieces[-1].stop - len(pieces[0])
    return [range(min(i * size, last), min(i * size, last) + size) for i in range(len(pieces))]
