"""Answers a repeated call on symbolic fake tensors without working out its shape again.

Layers repeat their ops, and a composite op such as `linear` or `reshape` takes several times as
long to run on symbolic sizes as the one plain op that gives a result of the same form.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph import SYMBOLIC

aten = torch.ops.aten
SLOW_OPS = {
    aten.linear.default,
    aten.matmul.default,
    aten.addmm.default,
    aten.reshape.default,
    aten.scaled_dot_product_attention.default,
}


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
            if _form(like.stride()) == _form(result.stride()):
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
    return _torch.expression(value) if isinstance(value, SYMBOLIC) else value  # type: ignore[no-any-return]
