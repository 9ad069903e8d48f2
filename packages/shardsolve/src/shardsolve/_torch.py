"""Every private name of torch that this package uses."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fxmeta.graph import FakeTensorMode

TO_COPY = torch.ops.aten._to_copy


@contextmanager
def fake_tensors() -> Iterator[None]:
    with _disable_current_modes(), FakeTensorMode(allow_non_fake_inputs=True):  # type: ignore[no-untyped-call]
        yield


def overload_of(op: Any) -> Any:
    """An op from `torch.library.custom_op` stands for its overload."""
    return getattr(op, "_opoverload", op)
