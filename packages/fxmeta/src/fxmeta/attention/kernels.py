"""Attention's kernels for one tile. Forward also gives each query's log-sum-exp of its scores.

Backward takes the result and the log-sum-exp over *all* keys, and gives this tile's part of the
gradients. Tensors are `[rows, heads, positions, features]`, and keys may have fewer heads.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxmeta import _torch
from fxmeta.attention.tiles import Tile, TileKind

MAX_FLASH_HEAD = 256
# The memory-efficient kernel pads its log-sum-exps, and wants the rows of a bias aligned.
SUM_ALIGNMENT, BIAS_ALIGNMENT = 32, 16


class TileInputs(NamedTuple):
    """A tile's operands. `bias` is a dense tile's mask, as zeros and minus infinity."""

    tile: Tile
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None

    @property
    def is_causal(self) -> bool:
        return self.tile.kind in (TileKind.CAUSAL, TileKind.DOCUMENTS)


@dataclass(frozen=True)
class Kernel:
    """Plain arithmetic, for what PyTorch itself has no fused kernel for."""

    scale: float
    dropout: float

    def forward(self, x: TileInputs) -> list[Tensor]:
        """The result, the log-sum-exp, and whatever else backward needs."""
        scores = self._scores(x)
        sums = scores.logsumexp(-1)
        weights = scores.sub_(sums.clamp(min=torch.finfo(sums.dtype).min)[..., None]).exp_()
        kept = [torch.rand_like(weights) >= self.dropout] if self.dropout else []
        return [self._dropped(weights, kept) @ _repeated(x.value, x.query, sums.dtype), sums, *kept]

    def backward(
        self, x: TileInputs, gradient: Tensor, result: Tensor, sums: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """The gradients of the queries, the keys and the values."""
        weights, gradient = self._scores(x).sub_(sums[..., None]).exp_(), gradient.to(sums.dtype)
        key, value = (_repeated(each, x.query, sums.dtype) for each in (x.key, x.value))
        to_value = self._dropped(weights, state).mT @ gradient
        to_scores = self._dropped(gradient @ value.mT, state)
        to_scores.sub_((gradient * result).sum(-1, keepdim=True)).mul_(weights).mul_(self.scale)
        to_key = to_scores.mT @ x.query.to(sums.dtype)
        return to_scores @ key, _summed(to_key, x.key), _summed(to_value, x.value)

    def _scores(self, x: TileInputs) -> Tensor:
        dtype = torch.promote_types(x.query.dtype, torch.float32)
        scores = (x.query.to(dtype) @ _repeated(x.key, x.query, dtype).mT).mul_(self.scale)
        if x.is_causal:
            return scores.add_(scores.new_full(scores.shape[-2:], -torch.inf).triu_(1))
        return scores if x.bias is None else scores.add_(x.bias)

    def _dropped(self, x: Tensor, kept: list[Tensor]) -> Tensor:
        return (x * kept[0]).div_(1 - self.dropout or 1) if kept else x


def _repeated(x: Tensor, query: Tensor, dtype: torch.dtype) -> Tensor:
    group = query.shape[1] // x.shape[1]
    return (x if group == 1 else x.repeat_interleave(group, 1)).to(dtype)


def _summed(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient if gradient.shape == x.shape else gradient.unflatten(1, (x.shape[1], -1)).sum(2)


class _CpuFlash(Kernel):
    def forward(self, x: TileInputs) -> list[Tensor]:
        return [
            *_torch.CPU_ATTENTION(*x[1:4], 0.0, x.is_causal, attn_mask=x.bias, scale=self.scale)
        ]

    def backward(self, x: TileInputs, gradient: Tensor, *found: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return _torch.CPU_ATTENTION_BACKWARD(  # type: ignore[no-any-return]
            gradient, *x[1:4], *found[:2], 0.0, x.is_causal, attn_mask=x.bias, scale=self.scale
        )


class _Flash(Kernel):
    def forward(self, x: TileInputs) -> list[Tensor]:
        result, sums, _, _, _, _, *state, _ = _torch.FLASH_ATTENTION(
            *x[1:4], self.dropout, x.is_causal, scale=self.scale
        )
        return [result, sums, *state]

    def backward(
        self, x: TileInputs, gradient: Tensor, result: Tensor, sums: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, ...]:
        lengths = x.query.shape[2], x.key.shape[2]
        return _torch.FLASH_ATTENTION_BACKWARD(  # type: ignore[no-any-return]
            gradient, *x[1:4], result, sums.contiguous(), None, None, *lengths, self.dropout,
            x.is_causal, *state, scale=self.scale,
        )  # fmt: skip


class _Documents(Kernel):
    """Flash attention on rows that are laid end to end."""

    def forward(self, x: TileInputs) -> list[Tensor]:
        rows, heads, length, _ = x.query.shape
        tensors, (args, options) = map(_end_to_end, x[1:4]), self._arguments(x)
        result, sums, *state, _ = _torch.VARLEN_ATTENTION(*tensors, *args, False, **options)
        sums = sums.reshape(heads, rows, length).transpose(0, 1)
        return [result.unflatten(0, (rows, length)).transpose(1, 2), sums, *state]

    def backward(
        self, x: TileInputs, gradient: Tensor, result: Tensor, sums: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, ...]:
        tensors, (args, options) = map(_end_to_end, (gradient, *x[1:4], result)), self._arguments(x)
        sums = sums.transpose(0, 1).flatten(1).contiguous()
        found = _torch.VARLEN_ATTENTION_BACKWARD(*tensors, sums, *args, *state, **options)
        return tuple(each.unflatten(0, (len(result), -1)).transpose(1, 2) for each in found)

    def _arguments(self, x: TileInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        edges, window = x.tile.edges, x.tile.window
        longest = max(stop - start for start, stop in itertools.pairwise(edges))
        ends = [row * edges[-1] + edge for row in range(len(x.query)) for edge in edges[1:]]
        joined = torch.tensor([0, *ends], dtype=torch.int32, device=x.query.device)
        sizes = {"window_size_left": -1 if window is None else window, "window_size_right": 0}
        return (joined, joined, longest, longest, 0.0, True), {"scale": self.scale, **sizes}


def _end_to_end(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


class _Efficient(Kernel):
    def forward(self, x: TileInputs) -> list[Tensor]:
        result, sums, *state = _torch.EFFICIENT_ATTENTION(
            *self._operands(x), True, self.dropout, x.is_causal, scale=self.scale
        )
        return [result, sums[..., : x.query.shape[2]], *state]

    def backward(
        self, x: TileInputs, gradient: Tensor, result: Tensor, sums: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, ...]:
        # It takes the result to lie in memory as its forward leaves it.
        gradient, result = (
            t.transpose(1, 2).contiguous().transpose(1, 2) for t in (gradient, result)
        )
        sums = F.pad(sums, (0, -sums.shape[2] % SUM_ALIGNMENT), value=torch.inf).contiguous()
        to_query, to_key, to_value, _ = _torch.EFFICIENT_ATTENTION_BACKWARD(
            gradient, *self._operands(x), result, sums, *state, self.dropout,
            [True, True, True, False], x.is_causal, scale=self.scale,
        )  # fmt: skip
        return to_query, _summed(to_key, x.key), _summed(to_value, x.value)

    def _operands(self, x: TileInputs) -> tuple[Any, ...]:
        key, value = (_repeated(each, x.query, each.dtype) for each in (x.key, x.value))
        bias = None if x.bias is None else x.bias.expand(*x.query.shape[:3], -1)
        return x.query, key, value, bias


def device_kind(x: Tensor) -> str:
    """Costing answers for the described device, whatever its fake tensors stand on."""
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(device_kind, (x,), x)  # type: ignore[no-any-return]
    return x.device.type


def choose_kernels(
    query: Tensor, value: Tensor, scale: float, dropout: float
) -> dict[TileKind, Kernel]:
    """The fastest kernel for each kind of tile that has one."""
    allowed, kind = _torch.attention_backends(), device_kind(query)
    width, is_half = query.shape[-1], query.itemsize == 2
    flash = "FLASH_ATTENTION" in allowed and width == value.shape[-1]
    general: type[Kernel] = _CpuFlash if kind == "cpu" and flash and not dropout else Kernel
    is_fused = kind == "cuda" and query.itemsize <= 4
    is_fused &= all(x.shape[-1] * x.itemsize % 16 == 0 for x in (query, value))
    if is_fused and "EFFICIENT_ATTENTION" in allowed:
        general = _Efficient
    chosen = dict.fromkeys((TileKind.OPEN, TileKind.CAUSAL, TileKind.DENSE), general)
    if is_fused and flash and is_half and width <= MAX_FLASH_HEAD and _has_flash(query):
        chosen |= {TileKind.OPEN: _Flash, TileKind.CAUSAL: _Flash, TileKind.DOCUMENTS: _Documents}
    return {tile: kernel(scale, dropout) for tile, kernel in chosen.items()}


def _has_flash(x: Tensor) -> bool:
    return not x.is_cuda or torch.cuda.get_device_capability(x.device) >= (8, 0)
