"""A checksum changes with the values, and only with them."""

import pytest
import torch

from fxmeta.graph import checksums

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.t(),
    "with gaps": lambda x: x[:, 1:-1:2],
    "small": lambda x: x[:4, :6],
}
CHANGES = {
    "the last element": lambda x: x[-1, -1].add_(1),
    "signs": lambda x: x.neg_(),
    "exponents": lambda x: x.mul_(2),
    "swapped rows": lambda x: x[:2].copy_(x[[1, 0]]),
    "swapped columns": lambda x: x[:, :2].copy_(x[:, [1, 0]]),
}


def checksum(tensor):
    return checksums({"x": tensor})["x"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.complex128])
@pytest.mark.parametrize("view", VIEWS)
def test_changes_show(view, dtype):
    torch.manual_seed(0)
    start = (torch.randn(257 * 2, 1024) * 20).to(dtype)
    for name, change in CHANGES.items():
        x = VIEWS[view](start.clone())
        assert checksum(x) == checksum(VIEWS[view](start))
        change(x)
        assert checksum(x) != checksum(VIEWS[view](start)), name


def test_unusual_tensors():
    def build(value):
        x = torch.full((3, 3), value)
        return {
            "number": x[0, 0],
            "one of a column": x[:1, 0],
            "expanded": x[0].expand(5, 3),
            "mask": x > 1,
            "conjugate": (x * 1j).conj(),
            "sparse": x.to_sparse(),
            "nan": x.index_fill(0, torch.tensor(0), torch.nan),
            "empty": x[:0],
            "meta": x.to("meta"),
        }

    one, two = checksums(build(1.0)), checksums(build(2.0))
    assert one == checksums(build(1.0))
    assert [name for name in one if one[name] == two[name]] == ["empty", "meta"]
