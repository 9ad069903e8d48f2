"""Attention as a sum over tiles, in forward and in backward.

Two results for the same queries merge into one by their log-sum-exps, in float32. Backward needs
only the merged result and its log-sum-exp, so no more is kept than a fused kernel keeps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.attention.checking import check_kernels
from fxmeta.attention.formulas import as_rows
from fxmeta.attention.kernels import BIAS_ALIGNMENT, Kernel, TileInputs, choose_kernels
from fxmeta.attention.tiles import Mask, Tile, TileKind, Tiler
from fxmeta.graph import assumed_case, repeated

# From this step on, as much is on its way as ever will be.
STEADY_STEP = 3


class Keys:
    """How the queries meet the keys. The first step has a rank's own, and here that is all.

    Attributes:
        queries: The positions of the queries, once they are arranged.
    """

    def __init__(self, queries: range, keys: range) -> None:
        self.queries, self._keys = [queries], keys

    def steps(self, tiler: Tiler) -> list[tuple[Any, Sequence[range]]]:
        """For each step, what the other methods get, and the positions of its keys."""
        return [(None, [self._keys])]

    def arranged(self, x: Tensor) -> Tensor:
        """A tensor by positions, as the steps take it."""
        return x

    def restored(self, x: Tensor) -> Tensor:
        """The other way."""
        return x

    def fetch(self, step: Any, own: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Send for the keys and values of a later step. The result waits for them."""
        raise NotImplementedError

    def give_back(
        self, step: Any, gradients: list[Tensor], totals: list[Tensor]
    ) -> Callable[[], object]:
        """Send their gradients to their owner. The result waits, and adds those that come here."""
        raise NotImplementedError


@dataclass(frozen=True)
class MaskedAttention:
    """The op for attention under a formula, which takes the formula's vectors after the values."""

    mask: Mask
    scale: float | None
    __name__ = "masked_attention"
    has_cases = True

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *vectors: Tensor) -> Tensor:
        keys = Keys(range(query.shape[2]), range(key.shape[2]))
        return attend(query, key, value, vectors, self.mask, keys, self.scale)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    vectors: Sequence[Tensor],
    mask: Mask,
    keys: Keys,
    scale: float | None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention for tensors of four dimensions. A query that sees nothing gets zeros."""
    vectors = [
        x if isinstance(x, Tensor) else query.new_full((), x, dtype=torch.long) for x in vectors
    ]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    kernels, case = choose_kernels(query, value, scale, dropout), assumed_case(query)
    is_square = type(keys) is Keys and keys.queries == [range(key.shape[2])]
    square = key.shape[2] if is_square and TileKind.DOCUMENTS in kernels else None
    tiler = Tiler(mask, vectors, case, square)
    steps = [
        _KeyStep(step, _placed(tiler, keys.queries, spans) if len(query) else [])
        for step, spans in keys.steps(tiler)
    ]
    if _torch.is_plain_fake(query) and not dropout:
        steps = _condensed(steps)
    elif query.is_cuda and not case:
        types = frozenset((kind, type(kernel)) for kind, kernel in kernels.items())
        check_kernels(types, query.device, query.dtype, query.shape[-1], value.shape[-1])
    tensors = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return _Tiled.apply(_Call(mask, keys, kernels, steps), *tensors, *vectors)  # type: ignore[no-any-return]


class _PlacedTile(NamedTuple):
    """A tile, where its queries and keys are in a step's tensors, and how many it stands for."""

    tile: Tile
    queries: slice
    keys: slice
    times: float = 1


class _KeyStep(NamedTuple):
    step: Any
    tiles: list[_PlacedTile]
    times: float = 1


def _placed(tiler: Tiler, queries: Sequence[range], keys: Sequence[range]) -> list[_PlacedTile]:
    def place(spans: Sequence[range], index: int, part: range) -> slice:
        start = sum(map(len, spans[:index])) + part.start - spans[index].start
        return slice(start, start + len(part))

    return [
        _PlacedTile(tile, place(queries, i, tile.queries), place(keys, j, tile.keys))
        for i, ours in enumerate(queries)
        for j, theirs in enumerate(keys)
        for tile in tiler(ours, theirs)
    ]


def _condensed(steps: list[_KeyStep]) -> list[_KeyStep]:
    """For fake tensors, which are slow: one step and tile of each kind, counted for all."""
    kinds: dict[Any, list[_KeyStep]] = {}
    for index, step in enumerate(steps):
        kinds.setdefault((min(index, STEADY_STEP), bool(step.tiles)), []).append(step)
    found = []
    for alike in kinds.values():
        tiles: dict[TileKind, list[_PlacedTile]] = {}
        for placed in (placed for step in alike for placed in step.tiles):
            tiles.setdefault(placed.tile.kind, []).append(placed)
        # The largest one has the memory right, and counts by area.
        largest = [(max(each, key=_area), sum(map(_area, each))) for each in tiles.values()]
        weighed = [one._replace(times=area / _area(one) / len(alike)) for one, area in largest]
        step = next((x for x in alike if all(one in x.tiles for one, _ in largest)), alike[0])
        found.append(_KeyStep(step.step, weighed, len(alike)))
    return found


def _area(placed: _PlacedTile) -> int:
    return len(placed.tile.queries) * len(placed.tile.keys)


class _Call(NamedTuple):
    mask: Mask
    keys: Keys
    kernels: dict[TileKind, Kernel]
    steps: list[_KeyStep]

    def blocks(self, own: list[Tensor]) -> Iterator[tuple[_KeyStep, list[Tensor]]]:
        """Each step with its keys and values. The next one's travel meanwhile."""
        arrived: Callable[[], list[Tensor]] = lambda: own
        for step, following in itertools.zip_longest(self.steps, self.steps[1:]):
            block = [arrived()]
            if following:
                with repeated(following.times):
                    arrived = self.keys.fetch(following.step, own)
            yield step, block.pop()

    def state_key(self, placed: _PlacedTile) -> object:
        """Without dropout, one tile's random state serves all that have its kernel."""
        kernel = self.kernels[placed.tile.kind]
        return id(placed) if kernel.dropout else type(kernel)

    def inputs(
        self, placed: _PlacedTile, query: Tensor, block: list[Tensor], vectors: Sequence[Tensor]
    ) -> tuple[TileInputs, Tensor | None]:
        """A tile's operands; and if it is dense, which of its queries see nothing in it."""
        tile, bias, is_blind = placed.tile, None, None
        if tile.kind is TileKind.DENSE:
            seen = dense_tile(self.mask, vectors, tile, query.device)
            width = len(tile.keys) + -len(tile.keys) % BIAS_ALIGNMENT
            bias = query.new_full((*seen.shape[:3], width), -torch.inf)[..., : len(tile.keys)]
            bias, is_blind = bias.masked_fill_(seen, 0), ~seen.any(-1)
        key, value = (x[tile.rows, :, placed.keys] for x in block)
        return TileInputs(tile, query[tile.rows, :, placed.queries], key, value, bias), is_blind


def dense_tile(mask: Mask, vectors: Sequence[Tensor], tile: Tile, device: torch.device) -> Tensor:
    """One tile of a formula, as `[rows or 1, 1, queries, keys]`."""
    assert mask.formula
    spans = [slice(span.start, span.stop) for span in (tile.queries, tile.keys)]

    def cut(x: Tensor) -> Tensor:
        wanted = zip((tile.rows, slice(None), *spans), x.shape, strict=True)
        return x[tuple(part if size > 1 else slice(None) for part, size in wanted)]

    queries, keys = (torch.arange(span.start, span.stop, device=device) for span in spans)
    seen = mask.formula.at(
        [cut(as_rows(x)) for x in vectors], queries.view(1, 1, -1, 1), keys.view(1, 1, 1, -1)
    )
    return seen.expand(-1, 1, len(queries), len(keys))


def by_positions(like: Tensor, length: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor that lies in memory as the fused kernels' results do."""
    rows, heads, _, width = like.shape
    return like.new_empty((rows, length, heads, width), dtype=dtype).transpose(1, 2)


def _zeros(like: Tensor) -> Tensor:
    return by_positions(like, like.shape[2], torch.promote_types(like.dtype, torch.float32)).zero_()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Tensor:
        (query, *own), vectors = map(call.keys.arranged, inputs[:3]), inputs[3:]
        total = _zeros(query[..., :1].expand(-1, -1, -1, own[1].shape[-1]))
        sums, states = total.new_full(total.shape[:3], -torch.inf), {}
        for step, block in call.blocks(own):
            for placed in step.tiles:
                with repeated(step.times * placed.times):
                    state = _add_tile(call, placed, query, block, vectors, total, sums)
                states[call.state_key(placed)] = state
            del block
        del query, own
        result = call.keys.restored(total.to(inputs[0].dtype))
        ctx.call, ctx.counts = call, {key: len(state) for key, state in states.items()}
        # With any finite sum, a query that sees nothing has weights of zero.
        sums.masked_fill_(sums.isneginf(), 0)
        ctx.save_for_backward(result, sums, *itertools.chain(*states.values()), *inputs)
        return result  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, (result, sums, *inputs) = ctx.call, ctx.saved_tensors
        states = {key: [inputs.pop(0) for _ in range(n)] for key, n in ctx.counts.items()}
        gradient = gradient if gradient.stride(-1) == 1 else gradient.contiguous()
        gradient, result, query, *own = map(call.keys.arranged, (gradient, result, *inputs[:3]))
        totals, returned = [_zeros(x) for x in (query, *own)], list[Callable[[], object]]()
        for step, block in call.blocks(own):
            with repeated(step.times):
                parts = [totals[0], *(totals[1:] if block is own else map(_zeros, block))]
                for placed in step.tiles:
                    with repeated(placed.times):
                        x, _ = call.inputs(placed, query, block, inputs[3:])
                        known = gradient, result, sums
                        _add_gradients(
                            call, placed, x, known, states[call.state_key(placed)], parts
                        )
                        del x, known
                if returned:
                    returned.pop()()
                if block is not own:
                    parts = [x.to(query.dtype) for x in parts[1:]]
                    returned.append(call.keys.give_back(step.step, parts, totals[1:]))
                del block, parts
        if returned:
            returned.pop()()
        del gradient, result, query, own
        found = [call.keys.restored(totals.pop(0).to(x.dtype)) for x in inputs[:3]]
        return None, *found, *[None] * len(inputs[3:])


def _add_gradients(
    call: _Call,
    placed: _PlacedTile,
    x: TileInputs,
    known: Sequence[Tensor],
    state: list[Tensor],
    totals: list[Tensor],
) -> None:
    gradient, result, sums = (t[x.tile.rows, :, placed.queries] for t in known)
    found = call.kernels[x.tile.kind].backward(x, gradient, result, sums, state)
    for total, new, at in zip(
        totals, found, (placed.queries, placed.keys, placed.keys), strict=True
    ):
        total[x.tile.rows, :, at].add_(new)


def _add_tile(
    call: _Call,
    placed: _PlacedTile,
    query: Tensor,
    block: list[Tensor],
    vectors: Sequence[Tensor],
    total: Tensor,
    sums: Tensor,
) -> list[Tensor]:
    x, is_blind = call.inputs(placed, query, block, vectors)
    result, new, *state = call.kernels[x.tile.kind].forward(x)
    if is_blind is not None:  # Kernels differ in what they give for those.
        result.masked_fill_(is_blind[..., None], 0)
        new = new.masked_fill(is_blind, -torch.inf)
    old = sums[x.tile.rows, :, placed.queries]
    merged = torch.logaddexp(old, new)
    share = (new - merged.clamp(min=torch.finfo(merged.dtype).min)).exp_()
    total[x.tile.rows, :, placed.queries].lerp_(result.to(total.dtype), share[..., None])
    old.copy_(merged)
    return state
