"""The tensor that stands for a weight, a gradient or optimizer state that rests off the device.

It has the device, shape and dtype of the tensor that it replaces, and no memory there. Any op works
on it: the operands are fetched, the op runs on the device, and what it has changed is written back.
An op on lists runs for one item at a time. So clipping, unscaling and loading need no code of their
own, and hold one tensor at a time. Views and copies rest off the device too. Other results don't.

The executor and the optimizer's step don't go this way: they fetch ahead, as `Loan`s.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckptsolve import _torch
from ckptsolve.offloading.blocks import DeviceCopy, HostBlock
from ckptsolve.offloading.link import OffloadLink

aten = torch.ops.aten
COPIES = (aten.clone, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like)
_DATA: Any = Tensor.data
# The storages that tensors have left. One that lives on is shared with a tensor that didn't follow.
left_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


@dataclass(eq=False)
class _Backing:
    """A tensor's bytes, and their storage, which must live on as savers tell those apart by id."""

    block: HostBlock
    mapped: torch.UntypedStorage | None = None

    def __deepcopy__(self, memo: Any) -> None:
        """`async_save` gives its plain copy of a tensor that one's attributes."""


class OffloadedTensor(Tensor):
    """A view of a `HostBlock`."""

    backing: _Backing
    is_offloaded = True
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, block: HostBlock, like: Tensor, offset: int = 0) -> OffloadedTensor:
        """`like` gives the dtype, the shape and the strides."""
        tensor: OffloadedTensor = _torch.wrapper_tensor(cls, like, offset, block.link.device)
        tensor.backing = _Backing(block)
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(kind is not cls for kind in types):  # Another subclass unwraps its own first.
            return NotImplemented
        if _torch.is_composite(op):  # Only under inference mode, and they may or may not copy.
            return op.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise RuntimeError(
                f"{op} can't change the shape or the memory of an offloaded tensor in place. Use "
                "the op without the underscore, or assign to .data."
            )
        if op.is_view and (views := _viewed(op, args, kwargs)) is not None:
            return views
        if _torch.works_item_by_item(op):
            return _by_item(op, args, kwargs)
        return _on_device(op, args, kwargs)

    @property
    def block(self) -> HostBlock:
        """Its bytes."""
        return self.backing.block

    def fetched(self) -> Tensor:
        """Its values on the device, with no history. Writes to them may be lost."""
        return Loan(self).tensor()

    def mapped(self) -> Tensor:
        """A CPU tensor that shares the memory in which it rests."""
        return _laid_over(self.block.mapped(), self, self.storage_offset())

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, OffloadedTensor):
            if value.device != self.device or not can_offload(value):
                _torch.become(self, value.detach())
                return
            left_storages.add(value.untyped_storage())
            value = offloaded(self.block.link, value)
        _DATA.__set__(self, value)
        self.backing = _Backing(value.block)

    # Savers find ties, and read the values, through these two.
    def untyped_storage(self) -> torch.UntypedStorage:
        self.backing.mapped = storage = self.block.mapped()
        return storage

    def data_ptr(self) -> int:
        return self.mapped().data_ptr()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """A copy, which is therefore read-only."""
        array = self.fetched().clone().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.fetched().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor({self.fetched().requires_grad_(self.requires_grad)!r})"

    def __format__(self, spec: str) -> str:
        return format(self.fetched(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets a plain tensor, which opens without this library."""
        plain = self.mapped().requires_grad_(self.requires_grad)
        if isinstance(self, nn.Parameter):
            plain = nn.Parameter(plain, self.requires_grad)
        vars(plain).update(self._attributes())
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if (key := (HostBlock, id(self.block))) not in memo:
            memo[key] = HostBlock(self.block.link, self.block.nbytes)
            memo[key].store(self.block.fetch(0, self.block.nbytes).storage(), 0).finish()
        copy: Tensor = OffloadedTensor(memo[key], self, self.storage_offset())
        vars(copy).update(self._attributes())
        is_parameter = isinstance(self, nn.Parameter)
        copy.requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def _attributes(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("backing", _torch.IS_PARAMETER)}


class Loan:
    """A tensor's values on the device, for as long as this is held. Fetching starts at once.

    A tensor that isn't offloaded is lent as it is.
    """

    def __init__(self, owner: Tensor, copy: DeviceCopy | None = None) -> None:
        self.owner, self.copy = owner, copy
        if copy is None and isinstance(owner, OffloadedTensor):
            self.copy = owner.block.fetch(*_span(owner))

    def tensor(self, *, to_write: bool = False) -> Tensor:
        """The values, as a plain tensor."""
        if self.copy is None:
            return self.owner
        offset = self.owner.storage_offset() - self.copy.start // self.owner.itemsize
        return _laid_over(self.copy.storage(to_write=to_write), self.owner, offset)

    def write_back(self) -> None:
        """Start copying them to where they rest."""
        if self.copy is not None:
            self.copy.write_back()

    def finish(self) -> None:
        """Wait for that."""
        if self.copy is not None:
            self.copy.finish()


def can_offload(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, with at least one dimension and no gaps."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return not is_lazy and tensor.ndim > 0 and tensor.numel() > 0 and is_dense(tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a range of memory, each once."""
    if tensor.is_contiguous():
        return True
    return torch.empty_like(_on_meta(tensor, _span(tensor)[1])).stride() == tensor.stride()


def blank_like(link: OffloadLink, like: Tensor) -> OffloadedTensor:
    """An offloaded tensor that is laid out as a dense one, and has no values yet."""
    return OffloadedTensor(HostBlock(link, like.nbytes), like)


def start_writing(target: OffloadedTensor, values: Tensor) -> Loan:
    """Overwrite a dense tensor with one of its strides, which must stay as it is meanwhile."""
    storage, (start, stop) = values.untyped_storage(), _span(values)
    part = storage if stop - start == storage.nbytes() else storage[start:stop]
    return Loan(target, target.block.store(part, _span(target)[0]))


def offloaded(link: OffloadLink, values: Tensor) -> OffloadedTensor:
    """A copy of a dense tensor that rests beyond a link."""
    start_writing(target := blank_like(link, values), values).finish()
    return target


def fetched(tensor: Tensor) -> Tensor:
    """A tensor's values on the device, to be read."""
    return tensor.fetched() if isinstance(tensor, OffloadedTensor) else tensor


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    first = int(tensor.storage_offset())
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    count = reach + 1 if tensor.numel() else 0
    return first * tensor.itemsize, (first + count) * tensor.itemsize


def _laid_over(storage: torch.UntypedStorage, like: Tensor, offset: Any) -> Tensor:
    blank = torch.empty(0, dtype=like.dtype, device=storage.device)
    blank.set_(storage, offset, like.shape, like.stride())  # type: ignore[call-overload]
    return _torch.with_signs_of(like, blank)


def _on_meta(tensor: Tensor, nbytes: int) -> Tensor:
    return _laid_over(torch.UntypedStorage(nbytes, device="meta"), tensor, tensor.storage_offset())


def _viewed(op: Any, args: Any, kwargs: Any) -> Any:
    """The op works out the views on `meta`. `None` if their base isn't offloaded."""
    base, *rest = args
    if not isinstance(base, OffloadedTensor):
        return None
    # Autograd links a view to its base, so both must be inference tensors or neither.
    with torch.inference_mode(base.is_inference()):
        if op is aten.detach.default:
            return OffloadedTensor(base.block, base, base.storage_offset())
        found = op(_on_meta(base, base.block.nbytes), *rest, **kwargs)
        views = [found] if isinstance(found, Tensor) else found
        made = [OffloadedTensor(base.block, view, view.storage_offset()) for view in views]
    return made[0] if isinstance(found, Tensor) else made


def _by_item(op: Any, args: Any, kwargs: Any) -> Any:
    count, results = len(args[0]), list[Any]()

    def item(value: Any, index: int) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) else value

    # Some take their numbers as one tensor with an element for each item.
    if op.overloadpacket in _torch.WITH_PACKED_NUMBERS and isinstance(args[-1], Tensor):
        op, args = op.overloadpacket.ScalarList, (*args[:-1], args[-1].tolist())
    for index in range(count):
        keywords = {name: item(value, index) for name, value in kwargs.items()}
        results += _on_device(op, [item(value, index) for value in args], keywords) or ()
    return results or None


def _on_device(op: Any, args: Any, kwargs: Any) -> Any:
    operands = list(_offloaded_in((*args, *kwargs.values())))
    written = list(_offloaded_in(_torch.written_arguments(op, args, kwargs)))
    # Whoever holds a copy has counted its memory, and waits for its write.
    lent = {x.block for x in operands if x.block.held}
    copies = {block: block.fetch(*span) for block, span in _spans(operands).items()}
    changed = {x.block: copies[x.block] for x in written}
    plain = {id(x): Loan(x, copies[x.block]).tensor(to_write=x.block in changed) for x in operands}

    def swapped(value: Any, table: dict[int, Tensor]) -> Any:
        if isinstance(value, list | tuple):
            return type(value)([swapped(item, table) for item in value])
        return table.get(id(value), value)

    result = op(*swapped(args, plain), **{k: swapped(v, plain) for k, v in kwargs.items()})
    _torch.wait_for_collective(op, result)
    for block, copy in changed.items():
        copy.write_back()
        if block not in lent:
            copy.finish()
    is_copy = op.overloadpacket in COPIES or op is _torch.TO_COPY
    if is_copy and not lent and result.device == args[0].device and can_offload(result):
        return offloaded(args[0].block.link, result)
    return swapped(result, {id(plain[id(x)]): x for x in written})


def _offloaded_in(values: Iterable[Any]) -> Iterator[OffloadedTensor]:
    for value in values:
        if isinstance(value, OffloadedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _offloaded_in(value)


def _spans(operands: Iterable[OffloadedTensor]) -> dict[HostBlock, tuple[int, int]]:
    """Views of one block share a copy, as they would share memory. It suits any of their dtypes."""
    spans: dict[HostBlock, tuple[int, int]] = {}
    for operand in operands:
        start, stop = _span(operand)
        first, last = spans.get(operand.block, (start, stop))
        spans[operand.block] = min(first, start - start % 16), max(last, stop)
    return spans
