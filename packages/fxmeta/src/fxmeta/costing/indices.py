"""Made-up indices for the ops whose work depends on them.

Zeros are valid for any op. But a grouped product whose groups all end at row 0 does nothing, and a
lookup that always finds row 0 never leaves the cache.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxmeta import _torch
from fxmeta.graph import bind_arguments, layers

aten = torch.ops.aten
# Grouped kernels want each group to start at a multiple of this many elements.
ALIGNMENT = 16


def spread_indices(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Overwrite a call's made-up indices with ones that cover their range evenly."""
    op = next((each for each in layers(op) if isinstance(each, _torch.OpOverload)), None)
    if op is _torch.GROUPED_MM.default:
        call = bind_arguments(op, args, kwargs)
        left, right, ends = call["self"], call["mat2"], call["offs"]
        if ends is not None and len(ends):
            rows = left.shape[right.ndim == 2] if left.ndim == 2 else right.shape[-1]
            torch.arange(1, len(ends) + 1, out=ends).mul_(
                rows // len(ends) // ALIGNMENT * ALIGNMENT
            )
            ends[-1] = rows
    elif op is aten.embedding.default:
        _cover(args[1], len(args[0]))
    elif op is aten.index_select.default and args[0].ndim:
        _cover(args[2], args[0].shape[args[1]])
    elif op is aten.index.Tensor and len(args[1]) == 1:
        _cover(args[1][0], len(args[0]))


def _cover(indices: Tensor | None, size: int) -> None:
    if indices is not None and indices.dtype in (torch.int32, torch.int64) and size:
        count = indices.untyped_storage().nbytes() // indices.element_size()
        torch.arange(count, out=indices.as_strided([count], [1])).remainder_(size)
