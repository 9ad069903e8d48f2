"""Runs an optimizer's ops on shards, so that each gives what it gives on whole tensors.

- An elementwise op, an outer product and a view that leaves the split dimensions alone stay local.
- A sum, mean or norm is completed across ranks at once, so no value is ever partial.
- A random op draws its whole result, and all ranks take rank 0's.
- Any other op gets its operands whole, and writes back what it changes.

A plain tensor counts as whole and equal on all ranks. The same rules run on real ranks and on
tensors without data, so the memory that is predicted is the memory that is taken.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta._torch import pytree
from fxmeta.graph import TensorSpec, bind_arguments

aten = torch.ops.aten

# For each dimension of a tensor, the mesh axes that split it, the outermost first.
SplitAxes = tuple[tuple[int, ...], ...]

# Elementwise, but not tagged so in every version of torch.
_ELEMENTWISE = {
    "clone", "copy_", "empty_like", "fill_", "full_like", "masked_fill", "masked_fill_",
    "ones_like", "zero_", "zeros_like", _torch.TO_COPY.overloadpacket.__name__,
}  # fmt: skip
_NEW = {aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros}
_REDUCTIONS = {aten.sum, aten.mean, aten.linalg_vector_norm}
_RESHAPES = {aten.view, aten.squeeze, _torch.UNSAFE_VIEW.overloadpacket}
_COMPLEX_VIEWS = {aten.view_as_real, aten.view_as_complex}
_VIEWS = {
    aten.alias, aten.detach, aten.expand, aten.permute, aten.select, aten.slice, aten.t,
    aten.transpose, aten.unsqueeze, *_RESHAPES, *_COMPLEX_VIEWS,
}  # fmt: skip


class LocalPart(NamedTuple):
    """What one rank has of a tensor, with the whole tensor's shape and strides."""

    local: Tensor
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    axes: SplitAxes

    @classmethod
    def whole(cls, tensor: Tensor) -> LocalPart:
        """A plain tensor."""
        stride = tensor.stride() if tensor.layout is torch.strided else ()
        return cls(tensor, tuple(tensor.shape), stride, ((),) * tensor.ndim)


@dataclass
class _Gathered:
    """A whole copy that stands in for a shard, because a view of it was asked for."""

    source: LocalPart
    is_stale: bool = False


@cache
def is_elementwise(op: Any) -> bool:
    """Whether each element of an op's results depends only on that element of its operands."""
    name = op.overloadpacket.__name__
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if name.startswith(_torch.FOREACH):
        single = getattr(aten, name.removeprefix(_torch.FOREACH), None)
        forms = [getattr(single, form) for form in single.overloads()] if single else []
        return op.overloadpacket is not _torch.FOREACH_MAX and any(map(is_elementwise, forms))
    return torch.Tag.pointwise in op.tags or name in _ELEMENTWISE or name in _torch.FUSED_OPTIMIZERS


def shard_bounds(
    size: int, axes: Sequence[int], mesh: Sequence[int], coordinate: Sequence[int]
) -> tuple[int, int]:
    """The start and the length of a rank's part of a dimension, cut as by `torch.chunk`."""
    start = 0
    for axis in axes:
        chunk = -(-size // mesh[axis])
        skipped = min(size, chunk * coordinate[axis])
        start, size = start + skipped, min(chunk, size - skipped)
    return start, size


class ShardwiseOps(_torch.TorchDispatchMode):
    """The rules. A subclass says what a sharded tensor is, and how ranks exchange data."""

    def __init__(self, mesh: Sequence[int], coordinate: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mesh, self.coordinate = mesh, coordinate
        self._copies: weakref.WeakKeyDictionary[torch.UntypedStorage, _Gathered]
        self._copies = weakref.WeakKeyDictionary()
        # The shape and the split of what was last reduced, which an outer product is to match.
        self._reduced: tuple[tuple[int, ...], SplitAxes] | None = None

    def unwrap(self, tensor: Tensor) -> LocalPart | None:
        """This rank's part of a tensor; `None` leaves the op to the tensor's own class."""
        raise NotImplementedError

    def wrap(self, part: LocalPart) -> Tensor:
        """The sharded tensor that has this part."""
        raise NotImplementedError

    def all_gather(self, rows: Tensor, mine: Tensor, axis: int) -> None:
        """Fill `rows` with the flat tensor of each rank along an axis."""
        raise NotImplementedError

    def share(self, drawn: Tensor) -> None:
        """Overwrite contiguous random numbers with rank 0's."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        parts: dict[int, Any] = {id(t): self.unwrap(t) for t in _tensors((*args, *kwargs.values()))}
        if any(part is None for part in parts.values()):
            return op(*args, **kwargs)
        written = [parts[id(t)] for t in _torch.written_tensors(op, args, kwargs)]
        if self._copies:
            self._refresh(parts)
        result = self._run(op, args, kwargs, parts, written)
        if self._copies:
            self._write_through(written)
        return result

    def _run(
        self, op: Any, args: Any, kwargs: Any, parts: dict[int, LocalPart], written: list[LocalPart]
    ) -> Any:
        packet = op.overloadpacket
        if is_elementwise(op) or (packet in (aten.mm, aten.bmm) and _is_outer_product(*args[:2])):
            result = self._elementwise(op, args, kwargs, parts, written)
        elif packet is _torch.FOREACH_NORM and not written:
            call = bind_arguments(op, args, kwargs)
            norm, options = aten.linalg_vector_norm.default, {"dtype": call["dtype"]}
            result = [self._run(norm, (t, call["ord"]), options, parts, []) for t in args[0]]
        elif written or not args or id(args[0]) not in parts or not any(parts[id(args[0])].axes):
            result = NotImplemented
        elif packet in _REDUCTIONS:
            result = self._reduction(op, parts[id(args[0])], bind_arguments(op, args, kwargs))
        elif packet in _VIEWS:
            result = self._view(op, parts[id(args[0])], args[1:], kwargs)
        elif packet in _NEW:
            result = self._new(op, parts[id(args[0])], args[1], args[2:], kwargs)
        else:
            result = NotImplemented
        if result is NotImplemented:
            return self._on_whole(op, args, kwargs, parts, written)
        return result

    def _elementwise(
        self, op: Any, args: Any, kwargs: Any, parts: dict[int, LocalPart], written: list[LocalPart]
    ) -> Any:
        values = [*args, *kwargs.values()]
        lists = [i for i, value in enumerate(values) if _is_tensor_list(value)]
        singles = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
        changed = {id(part) for part in written}
        local = [list(value) if i in lists else value for i, value in enumerate(values)]
        # A foreach op has one set of operands for each position in its lists.
        sets = list(zip(*(values[i] for i in lists), strict=True))
        sets = sets or [tuple(values[i] for i in singles)]
        operands = [[parts[id(tensor)] for tensor in tensors] for tensors in sets]
        targets = [self._target(each, changed) for each in operands]
        if None in targets:
            return NotImplemented
        for i in singles if lists else ():
            local[i] = self.gathered(parts[id(values[i])])
        for n, (each, target) in enumerate(zip(operands, targets, strict=True)):
            for i, part in zip(lists or singles, each, strict=True):
                holder, place = (local[i], n) if lists else (local, i)
                holder[place] = self._operand(part, *target)  # type: ignore[misc]
        result = op(*local[: len(args)], **dict(zip(kwargs, local[len(args) :], strict=True)))
        if written:
            return None if result is None else kwargs.get("out", args[0])
        results = []
        for made, tensors, target in zip(result if lists else [result], sets, targets, strict=True):
            shape, axes = target  # type: ignore[misc]
            if not any(axes) and all(parts[id(t)].local is t for t in tensors):
                results.append(made)
                continue
            keeps_order = kwargs.get("memory_format") in (None, torch.preserve_format)
            model = next((t for t in tensors if keeps_order and t.shape == shape), None)
            order = _contiguous(shape) if model is None else model.stride()
            results.append(self._wrapped(made, shape, axes, order))
        return results if lists else results[0]

    def _target(
        self, operands: list[LocalPart], changed: set[int]
    ) -> tuple[tuple[int, ...], SplitAxes] | None:
        """The shape of an elementwise result, and its split; `None` if what it writes has two."""
        if written := {(p.shape, p.axes) for p in operands if id(p) in changed and p.shape}:
            return written.pop() if len(written) == 1 else None
        shapes = {part.shape for part in operands if part.shape} or {()}
        shape = tuple(torch.broadcast_shapes(*shapes)) if len(shapes) > 1 else min(shapes)
        is_outer = shape not in shapes and not any(any(part.axes) for part in operands)
        if is_outer and self._reduced and self._reduced[0] == shape:
            return self._reduced
        axes: list[tuple[int, ...]] = [()] * len(shape)
        for part in operands:
            for dim in range(-len(part.shape), 0):
                is_free = not axes[dim] and not any(set(part.axes[dim]) & set(a) for a in axes)
                if is_free and part.shape[dim] == shape[dim]:
                    axes[dim] = part.axes[dim]
        return shape, tuple(axes)

    def _operand(self, part: LocalPart, shape: tuple[int, ...], axes: SplitAxes) -> Tensor:
        """What a rank needs of a tensor for its part of an elementwise result."""
        dims = range(-len(part.shape), 0)
        wanted = tuple(
            axes[d] if d >= -len(shape) and part.shape[d] == shape[d] else () for d in dims
        )
        return self._resplit(part, wanted)

    def _reduction(self, op: Any, part: LocalPart, call: dict[str, Any]) -> Any:
        ndim, order = len(part.shape), call.get("ord", 1)
        dims = sorted(d % ndim for d in call.get("dim") or range(ndim))
        if not (0 < order < math.inf and part.local.is_floating_point()):
            return NotImplemented
        dtype = call.get("dtype") or part.local.dtype
        # Half precision is rounded once, at the end, as it is in one process.
        values = part.local.to(torch.promote_types(dtype, torch.float32))
        is_norm = op.overloadpacket is aten.linalg_vector_norm
        reduce: Any = torch.sum
        if is_norm:
            reduce = lambda x, dim, keepdim: torch.linalg.vector_norm(x, order, dim, keepdim)
        total = reduce(values, dims, call.get("keepdim", False))
        del values
        for axis in (axis for dim in dims for axis in part.axes[dim]):
            total = reduce(self._rows(total, axis), 0, False)
        if op.overloadpacket is aten.mean:
            total = total.div_(math.prod(part.shape[dim] for dim in dims))
        self._reduced = part.shape, part.axes
        kept = [d for d in range(ndim) if call.get("keepdim") or d not in dims]
        shape = tuple(1 if d in dims else part.shape[d] for d in kept)
        axes = tuple(() if d in dims else part.axes[d] for d in kept)
        total = total.to(dtype)
        return self._wrapped(total, shape, axes, _contiguous(shape)) if any(axes) else total

    def _view(self, op: Any, part: LocalPart, args: Any, kwargs: Any) -> Any:
        with _torch.no_dispatch_modes():
            whole = torch.empty_strided(
                part.shape, part.stride, dtype=part.local.dtype, device="meta"
            )
            whole = op(whole, *args, **kwargs)
        # A split dimension that comes through is known by its length and its step in memory.
        steps = [step * whole.itemsize for step in whole.stride()]
        dims = list(zip(whole.shape, steps, strict=True))
        axes: list[tuple[int, ...]] = [()] * whole.ndim
        for size, step, split in zip(part.shape, part.stride, part.axes, strict=True):
            if split:
                if size < 2 or (dim := (size, step * part.local.itemsize)) not in dims:
                    return NotImplemented
                axes[dims.index(dim)] = split
        if op.overloadpacket in _RESHAPES and op is not aten.view.dtype:
            local = part.local.view(self._local_shape(whole.shape, axes))
        elif op.overloadpacket is aten.expand:
            local = part.local.expand(self._local_shape(whole.shape, axes))
        elif op.overloadpacket is aten.slice and whole.shape == part.shape:
            local = aten.alias(part.local)
        else:
            local = op(part.local, *args, **kwargs)
        return self.wrap(LocalPart(local, tuple(whole.shape), whole.stride(), tuple(axes)))

    def _new(self, op: Any, part: LocalPart, size: Any, args: Any, kwargs: Any) -> Tensor:
        """State with one number for each row of a weight is split as the rows are."""
        shape = tuple(size)
        if len(shape) != len(part.shape):
            return op(part.local, shape, *args, **kwargs)  # type: ignore[no-any-return]
        axes = tuple(
            a if n == m else () for a, n, m in zip(part.axes, shape, part.shape, strict=True)
        )
        local = op(part.local, self._local_shape(shape, axes), *args, **kwargs)
        return self.wrap(LocalPart(local, shape, _contiguous(shape), axes))

    def _on_whole(
        self, op: Any, args: Any, kwargs: Any, parts: dict[int, LocalPart], written: list[LocalPart]
    ) -> Any:
        if torch.Tag.inplace_view in op.tags and parts[id(args[0])].local is not args[0]:
            raise NotImplementedError(f"{op} can't change the shape of a sharded tensor in place")
        given = {id(t): t for t in _tensors((*args, *kwargs.values()))}
        whole = {key: self.gathered(parts[key]) for key in given}
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: whole[id(t)], (args, kwargs))
        result = op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            for drawn in _tensors([result]):
                self.share(dense := drawn.contiguous())
                drawn.copy_(dense)
        originals = {}
        for key, tensor in whole.items():
            part = parts[key]
            if any(part is other for other in written):
                originals[id(tensor)] = given[key]
                if any(part.axes):
                    part.local.copy_(self._resplit(LocalPart.whole(tensor), part.axes))
            elif any(part.axes) and op.is_view:
                self._copies[tensor.untyped_storage()] = _Gathered(part)
        return pytree.tree_map_only(Tensor, lambda t: originals.get(id(t), t), result)

    def _refresh(self, parts: dict[int, LocalPart]) -> None:
        """A view must show what has been written to its base since it was taken."""
        for part in parts.values():
            copy = self._copies.get(part.local.untyped_storage()) if _is_dense(part) else None
            if copy is not None and copy.is_stale:
                _base(part.local, copy.source).copy_(self.gathered(copy.source))
                copy.is_stale = False

    def _write_through(self, written: list[LocalPart]) -> None:
        """And what is written to a view must reach its base."""
        for part in filter(_is_dense, written):
            storage = part.local.untyped_storage()
            if (copy := self._copies.get(storage)) is not None:
                whole = LocalPart.whole(_base(part.local, copy.source))
                copy.source.local.copy_(self._resplit(whole, copy.source.axes))
                storage = copy.source.local.untyped_storage()
            for other in self._copies.values():
                if other is not copy and other.source.local.untyped_storage() is storage:
                    other.is_stale = True

    def gathered(self, part: LocalPart) -> Tensor:
        """The whole tensor."""
        if not any(part.axes):
            return part.local
        return _in_order(self._resplit(part, ((),) * len(part.shape)), part.stride)

    def _resplit(self, part: LocalPart, wanted: SplitAxes) -> Tensor:
        """This rank's part under another split. Where that only cuts further, it is a view."""
        local = part.local
        moved = [dim for dim, axes in enumerate(part.axes) if axes != wanted[dim]]
        for dim in moved:
            for level in reversed(range(len(axes := part.axes[dim]))):
                _, size = shard_bounds(part.shape[dim], axes[:level], self.mesh, self.coordinate)
                chunk, mine = -(-size // self.mesh[axes[level]]), local.movedim(dim, 0)
                if len(mine) < chunk:
                    padded = mine.new_empty((chunk, *mine.shape[1:]))
                    padded[: len(mine)] = mine
                    mine = padded
                local = self._rows(mine, axes[level]).flatten(0, 1)[:size].movedim(0, dim)
        for dim in moved:
            bounds = shard_bounds(part.shape[dim], wanted[dim], self.mesh, self.coordinate)
            local = local.narrow(dim, *bounds)
        return local

    def _rows(self, mine: Tensor, axis: int) -> Tensor:
        """The tensors of all ranks along an axis, stacked."""
        if self.mesh[axis] == 1:
            return mine.unsqueeze(0)
        rows = mine.new_empty((self.mesh[axis], *mine.shape))
        if mine.numel():
            self.all_gather(rows.view(len(rows), -1), mine.contiguous().view(-1), axis)
        return rows

    def _local_shape(self, shape: Sequence[int], axes: Sequence[tuple[int, ...]]) -> list[int]:
        pairs = zip(shape, axes, strict=True)
        return [shard_bounds(n, split, self.mesh, self.coordinate)[1] for n, split in pairs]

    def _wrapped(
        self, local: Tensor, shape: tuple[int, ...], axes: SplitAxes, order: tuple[int, ...]
    ) -> Tensor:
        """A new tensor, whose strides are the same on all ranks whatever their parts' shapes."""
        return self.wrap(LocalPart(_in_order(local, order), shape, _dense(shape, order), axes))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [x for x in flat if isinstance(x, Tensor)]


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def _is_outer_product(left: Tensor, right: Tensor) -> bool:
    """Whether a product of matrices is that of a column and a row, broadcast."""
    return left.shape[-1] == 1 and left.shape[-2] > 1 and right.shape[-1] > 1


def _is_dense(part: LocalPart) -> bool:
    return part.local.layout is torch.strided


def _contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(1, n) for n in shape[dim + 1 :]) for dim in range(len(shape)))


@cache
def _dense(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    """Strides with no gaps, which put the dimensions in memory as the strides `order` do."""
    return TensorSpec(shape, order, torch.uint8).resized(shape).stride


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    stride = _dense(tuple(tensor.shape), order)
    steps = zip(tensor.shape, tensor.stride(), stride, strict=True)
    if all(size < 2 or has == wants for size, has, wants in steps):
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def _base(view: Tensor, source: LocalPart) -> Tensor:
    """The whole copy that a view is of."""
    stride = _dense(source.shape, source.stride)
    return source.local.new_empty(0).set_(view.untyped_storage(), 0, source.shape, stride)
