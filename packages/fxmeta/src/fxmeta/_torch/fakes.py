"""Fake tensors, with short ways for the commonest ops."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.attention
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import (
    FakeTensor,
)

aten = torch.ops.aten
# Ops whose results have the same form on every device, each with the op that makes it.
PLAIN_OPS = {aten._unsafe_view.default: aten.view.default} | {
    op: op
    for op in (
        aten.view.default, aten.t.default, aten.transpose.int, aten.detach.default,
        aten.unsqueeze.default, aten.expand.default, aten.permute.default, aten.mm.default,
    )
}  # fmt: skip


class FakeTensorMode(fake_tensor.FakeTensorMode):
    """Torch's, made safe for users' kernels, and with a fix for grouped products."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Or a Triton or C kernel would be launched on null pointers, and end the process.
        self._allow_unsafe_data_ptr_access = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Most calls are of these, and with fixed sizes they need none of torch's checks.
        if func in PLAIN_OPS and self.shape_env is None and _are_plain(args):
            with fake_tensor.in_kernel_invocation_manager(self):
                meta = PLAIN_OPS[func](*args, **kwargs or {})
            return FakeTensor(self, meta, args[0].fake_device)
        if func is not aten._grouped_mm.default:
            return super().dispatch(func, types, args, kwargs or {})
        # Torch's stand-in for a grouped product refuses dtypes that the kernel takes.
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        left, right = args[:2]
        groups = ()
        if left.ndim == right.ndim:
            groups = given["offs"].shape if left.ndim == 2 else left.shape[:1]
        with self:
            return left.new_empty(
                (*groups, left.shape[-2], right.shape[-1]), dtype=given.get("out_dtype")
            )

    def view_of(self, base: Tensor | None, form: FakeForm) -> Tensor:
        """A fake tensor on `base`'s storage, or on a new one. It works out no size."""
        with fake_tensor.in_kernel_invocation_manager(self):
            if base is None:
                base = torch.empty((form.elements,), dtype=form.dtype, device="meta")
            meta = base.as_strided(form.shape, form.stride, form.offset)
        return FakeTensor(self, meta, form.device)


class FakeForm(NamedTuple):
    """All of a plain fake tensor but its storage, of which it has the number of `elements`."""

    shape: Any
    stride: Any
    offset: Any
    elements: Any
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, fake: Any) -> FakeForm:
        elements = fake.untyped_storage().nbytes() // fake.dtype.itemsize
        return cls(
            fake.shape, fake.stride(), fake.storage_offset(), elements, fake.dtype, fake.fake_device
        )


def is_plain_fake(value: Any) -> bool:
    """Whether it is a dense fake tensor with no known value, and no flags."""
    if type(value) is not FakeTensor or value.constant is not None:
        return False
    return value.layout is torch.strided and not (value.is_conj() or value.is_neg())


def _are_plain(args: Any) -> bool:
    tensors: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    return all(is_plain_fake(x) and x.fake_device == args[0].fake_device for x in tensors)
