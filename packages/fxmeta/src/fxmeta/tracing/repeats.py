"""Answers a repeated call on fake tensors without working out its shape again.

Layers repeat their ops, and arithmetic on symbolic sizes is most of a capture's time. So a repeated
block's shapes are worked out once, and only its Python runs again. `RepeatingMode` does that for
plain ops, below autograd. `Repeats` does it for composite ops such as `linear`, which would run
several plain ones.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph import SYMBOLIC, tensor_arguments

aten = torch.ops.aten
SLOW_OPS = {
    aten.linear.default,
    aten.matmul.default,
    aten.addmm.default,
    aten.reshape.default,
    aten.scaled_dot_product_attention.default,
}

BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
CONSTANTS = {
    bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format,
}  # fmt: skip


class RepeatingMode(_torch.FakeTensorMode):
    """Remembers the form of each pure op's result. Torch's own cache makes its sizes anew."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.cache_enabled = False
        self._forms: dict[Hashable, tuple[bool, _torch.FakeForm]] = {}

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = None
        if _is_pure(func):
            with suppress(_Unusual):
                key = func, torch.get_default_dtype(), _exact_form((args, *(kwargs or {}).items()))
        if key is None:
            return super().dispatch(func, types, args, kwargs)
        if known := self._forms.get(key):
            return self.view_of(args[0] if known[0] else None, known[1])
        result = super().dispatch(func, types, args, kwargs)
        given = tensor_arguments(args, kwargs)
        if given and _torch.is_plain_fake(result) and not any(result is x for x in given):
            shared = [x for x in given if _torch.storage_id(x) == _torch.storage_id(result)]
            is_view = bool(shared) and shared[0] is args[0] and result.dtype == args[0].dtype
            if is_view == func.is_view and (is_view or not shared):
                self._forms[key] = is_view, _torch.FakeForm.of(result)
        return result


class _Unusual(Exception):
    """A call whose result may depend on more than its arguments' forms."""


@cache
def _is_pure(op: Any) -> bool:
    is_aten = isinstance(op, _torch.OpOverload) and op.namespace == "aten"
    return is_aten and not _torch.schema(op).is_mutable and BY_VALUE.isdisjoint(op.tags)


def _exact_form(value: Any) -> Any:
    kind = type(value)
    if kind in CONSTANTS:
        return kind, value
    if isinstance(value, list | tuple):
        return tuple(map(_exact_form, value))
    if kind is torch.SymInt:
        return _torch.raw_expression(value)
    if not _torch.is_plain_fake(value):
        raise _Unusual
    sizes = (*value.shape, *value.stride(), value.storage_offset())
    found = (size if type(size) is int else _torch.raw_expression(size) for size in sizes)
    return value.dtype, value.fake_device, *found


class Repeats:
    """The results of one trace's slow calls."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[bool, Tensor]] = {}

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`op(*args, **kwargs)`, or a tensor that can't be told from its result."""
        if op not in SLOW_OPS:
            return op(*args, **kwargs)
        key = op, torch.is_grad_enabled(), _form(args), _form(tuple(kwargs.items()))
        if key in self._known:
            is_view, like = self._known[key]
            return args[0].as_strided(like.shape, like.stride()) if is_view else like.clone()
        result = op(*args, **kwargs)
        if result is not args[0]:
            is_view = _torch.storage_id(result) == _torch.storage_id(args[0])
            # The model may go on to change its own result in place.
            like = result.detach() if is_view else result.clone()
            if _settled(like.stride()) == _settled(result.stride()):
                self._known[key] = is_view, like
        return result


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return (
            _form(value.shape),
            _form(value.stride()),
            value.dtype,
            value.device,
            value.requires_grad,
        )
    if isinstance(value, list | tuple):
        return tuple(map(_form, value))
    return _torch.raw_expression(value) if isinstance(value, SYMBOLIC) else value  # type: ignore[no-any-return]


def _settled(sizes: Any) -> list[Any]:
    return [size if type(size) is int else _torch.expression(size) for size in sizes]
