"""Spells out the ops whose results' sizes depend on values: count first, and then compute.

The count is a read with a bound, and the rest has ordinary symbolic sizes. Each function here runs
under the tracer, and gives `NotImplemented` for a call that it has nothing to do with.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph import (
    arguments,
    bind_arguments,
    ctc_rows,
    place_rows,
    places_of,
    select_rows,
)
from fxmeta.tracing.reading import Reader

aten = torch.ops.aten
MASKS = (torch.bool, torch.uint8)
MEAN, SUM = 1, 2
Rewrite = Callable[..., Any]
_rewrites: dict[Any, Rewrite] = {}


def rewritten(reader: Reader, op: Any, args: Any, kwargs: Any) -> Any:
    """The result of an op that looks at values, or `NotImplemented` for any other."""
    if (rewrite := _rewrites.get(op)) is None:
        return NotImplemented
    with reader.tracer.recording():
        return rewrite(reader, *bind_arguments(op, args, kwargs).values())


def _rewrite(*ops: Any) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        _rewrites.update(dict.fromkeys(ops, function))
        return function

    return register


@_rewrite(aten.item.default, _torch.LOCAL_SCALAR)
def _item(reader: Reader, x: Tensor) -> Any:
    return reader.item(x)


@_rewrite(aten.is_nonzero.default)
def _is_nonzero(reader: Reader, x: Tensor) -> Any:
    if x.numel() != 1:
        amount = "more than one value" if x.numel() else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")
    return reader.flag(x.reshape(()).bool())


@_rewrite(aten.equal.default)
def _equal(reader: Reader, x: Tensor, y: Tensor) -> Any:
    return x.shape == y.shape and reader.flag((x == y).all())


@_rewrite(aten.allclose.default)
def _allclose(reader: Reader, x: Tensor, y: Tensor, *tolerances: Any) -> Any:
    return reader.flag(torch.isclose(x, y, *tolerances).all())


@_rewrite(_torch.IS_ALL_TRUE)
def _is_all_true(reader: Reader, x: Tensor) -> Any:
    return x.all()


@_rewrite(aten.nonzero.default, aten.argwhere.default)
def _nonzero(reader: Reader, x: Tensor) -> Any:
    if not x.ndim:
        return NotImplemented
    mask = x if x.dtype is torch.bool else x != 0
    return reader.tracer.call(places_of, mask, reader.count(mask))


@_rewrite(aten.nonzero_numpy.default, aten.where.default)
def _nonzero_by_dimension(reader: Reader, x: Tensor) -> Any:
    return list(_nonzero(reader, torch.atleast_1d(x)).unbind(1))


@_rewrite(aten.masked_select.default)
def _masked_select(reader: Reader, x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    if x.shape != mask.shape:
        x, mask = torch.broadcast_tensors(x, mask)
    return _select(reader, x, mask) if x.ndim else _select(reader, x[None], mask[None])


@_rewrite(aten.index.Tensor)
def _index(reader: Reader, x: Tensor, indices: list[Any]) -> Any:
    if not _has_masks(x, indices):
        return NotImplemented
    if len(indices) == 1:
        return _select(reader, x, indices[0].bool())
    return aten.index.Tensor(x, _as_numbers(reader, indices))


@_rewrite(aten.index_put_.default)
def _index_put_in_place(reader: Reader, x: Tensor, *rest: Any) -> Any:
    result = _index_put(reader, x, *rest)
    return result if result is NotImplemented else x.copy_(result)


@_rewrite(aten.index_put.default)
def _index_put(reader: Reader, x: Tensor, indices: list[Any], values: Tensor, adds: bool) -> Any:
    if not _has_masks(x, indices):
        return NotImplemented
    if len(indices) > 1:
        if not values.ndim and sum(index is not None for index in indices) == 1:
            return NotImplemented
        return aten.index_put.default(x, _as_numbers(reader, indices), values, adds)
    mask, rest = indices[0].bool(), x.shape[indices[0].ndim :]
    if values.ndim <= len(rest):
        return NotImplemented  # Every element gets the same, so no size depends on the mask.
    values = values.expand(reader.count(mask), *rest)
    rows, mask = reader.by_batch(x), reader.by_batch(mask)
    return reader.tracer.call(place_rows, rows, mask, values, adds).reshape(x.shape)


def _has_masks(x: Tensor, indices: list[Any]) -> bool:
    """Whether any index is a mask. One of the wrong shape raises as it does in PyTorch."""
    dim, found = 0, False
    for index in indices:
        is_mask = index is not None and index.dtype in MASKS
        if is_mask and index.shape != x.shape[dim : dim + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the "
                f"indexed tensor {list(x.shape)} at index {dim}"
            )
        dim, found = dim + (index.ndim if is_mask else 1), found or (is_mask and index.ndim > 0)
    return found


def _as_numbers(reader: Reader, indices: list[Any]) -> list[Any]:
    return [
        part
        for index in indices
        for part in (
            _nonzero(reader, index).unbind(1)
            if index is not None and index.dtype in MASKS
            else [index]
        )
    ]


def _select(reader: Reader, x: Tensor, mask: Tensor) -> Any:
    count = reader.count(mask)
    return reader.tracer.call(select_rows, reader.by_batch(x), reader.by_batch(mask), count)


@_rewrite(aten.repeat_interleave.Tensor)
def _repeated_places(reader: Reader, repeats: Tensor, size: Any) -> Any:
    if size is not None or repeats.ndim != 1:
        return NotImplemented
    if not reader.flag((repeats >= 0).all()):
        raise RuntimeError("repeats can not be negative")
    ends = repeats.cumsum(0)
    places = torch.arange(reader.number(repeats.sum()), device=repeats.device)
    return torch.searchsorted(ends, places, right=True).to(repeats.dtype)


@_rewrite(aten.repeat_interleave.self_Tensor)
def _repeat_interleave(reader: Reader, x: Tensor, repeats: Tensor, dim: Any, size: Any) -> Any:
    if dim is None:
        x, dim = x.flatten(), 0
    if size is not None or repeats.ndim > 1:
        return NotImplemented
    places = _repeated_places(reader, repeats.reshape(-1).expand(x.shape[dim]), None)
    return x.index_select(dim, places)


@_rewrite(aten.unique_consecutive.default)
def _unique_consecutive(reader: Reader, x: Tensor, inverse: bool, counts: bool, dim: Any) -> Any:
    if dim is not None and x.ndim != 1:
        return NotImplemented
    values, groups, sizes = _runs(reader, x.detach().flatten())
    return values, groups.reshape(x.shape), sizes


@_rewrite(_torch.UNIQUE)
def _unique(reader: Reader, x: Tensor, *_: bool) -> Any:
    ordered, order = x.detach().flatten().sort()
    values, groups, sizes = _runs(reader, ordered)
    return values, torch.zeros_like(groups).scatter(0, order, groups).reshape(x.shape), sizes


def _runs(reader: Reader, flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements, each element's run, and the runs' lengths."""
    is_first = torch.arange(flat.shape[0], device=flat.device) == 0
    starts = is_first | (flat != flat.roll(1))
    count = reader.number(starts.sum(), flat.shape[0])
    places, groups = reader.tracer.call(places_of, starts, count)[:, 0], starts.cumsum(0) - 1
    lengths = groups.new_zeros((count,)).index_add(0, groups, torch.ones_like(groups))
    return flat[places], groups, lengths


@_rewrite(aten.bincount.default)
def _bincount(reader: Reader, x: Tensor, weights: Tensor | None, least: Any) -> Any:
    if x.ndim != 1 or x.is_floating_point() or not reader.flag((x >= 0).all()):
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    is_within = (least > 0 or x.shape[0] == 0) and reader.flag((x < least).all())
    size = least if is_within else reader.number(x.max().long() + 1)
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.long)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros((size,)).index_add(0, x.long(), weights.detach())


@_rewrite(aten.one_hot.default)
def _one_hot(reader: Reader, x: Tensor, classes: Any) -> Any:
    if isinstance(classes, torch.SymInt) or classes != -1:
        return NotImplemented
    return aten.one_hot.default(x, reader.number(x.max() + 1))


@_rewrite(aten.ctc_loss.Tensor, aten.ctc_loss.IntList)
def _ctc_loss(
    reader: Reader,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Any:
    is_batched, on = log_probs.ndim == 3, log_probs.device
    if not is_batched:
        log_probs, targets = log_probs.unsqueeze(1), targets.reshape(1, -1)
    if targets.ndim == 1:
        targets = _padded(reader, targets, torch.as_tensor(target_lengths))
    inputs, lengths = (
        torch.as_tensor(x).to(on, torch.long).reshape(-1) for x in (input_lengths, target_lengths)
    )
    paddings = log_probs.shape[0] - inputs, targets.shape[1] - lengths
    losses = reader.tracer.call(
        ctc_rows, log_probs, targets.to(on, torch.long), *paddings, blank, zero_infinity
    )
    if reduction == MEAN:
        return (losses / lengths.clamp(min=1).to(losses.dtype)).mean()
    return losses.sum() if reduction == SUM or not is_batched else losses


def _padded(reader: Reader, targets: Tensor, lengths: Tensor) -> Tensor:
    """Targets that lie one after another, as a row for each."""
    recorder = reader.tracer.recorder
    picked, summed = recorder.argument(targets), recorder.argument(reader.tracer.adopt(lengths))
    if picked.target is select_rows and summed.target is aten.sum.dim_IntList:
        labels, mask = (reader.tracer.tensor_of(node) for node in picked.args[:2])
        is_by_row = summed.args[0] is picked.args[1] and arguments(summed)["dim"] in ([1], [-1])
        if is_by_row and labels is not None and mask is not None and mask.ndim == 2:
            # They were padded before the model joined them, and each row can stay on its rank.
            return labels.gather(1, (~mask).long().argsort(dim=1, stable=True))
    lengths = lengths.to(targets.device).reshape(-1)
    if not reader.flag(lengths.sum() == targets.shape[0]):
        raise RuntimeError("ctc_loss: the targets aren't as many as the sum of their lengths")
    width = reader.number(lengths.max().clamp(min=2))
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(width, device=targets.device)
    return torch.cat([targets, targets.new_zeros((width,))])[places]
