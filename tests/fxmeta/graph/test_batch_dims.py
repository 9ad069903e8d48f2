"""How `batch_dims` is matched against a call."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fxmeta.graph import BatchFinder, flatten, normalize_call

X, Y, TABLE, COUNT = torch.ones(5, 3, 8), torch.ones(3), torch.ones(3, 8), torch.tensor(7)
Pair = namedtuple("Pair", "x y")


class Record:
    def __init__(self, x, y):
        self.x, self.y = x, y


class Model(nn.Module):
    def forward(self, x, y=None, table=None, **others):
        pass


def found(finder, *args, **kwargs):
    finder.find(*flatten(normalize_call(args, kwargs)))
    return list(finder.dims.values())


@pytest.mark.parametrize(
    ("batch_dims", "args", "kwargs", "expected"),
    [
        (None, (Y, TABLE, X), {}, [0, 0, None]),
        (1, (X, 4, COUNT), {"mask": X[..., 0]}, [1, None, 1]),
        ((-2, 0, None), (X, Y, TABLE), {}, [1, 0, None]),
        ({"x": 1, "table": None}, (), {"x": X, "y": Y, "table": TABLE}, [None, 1, 0]),
        ({"x": 1, 2: None}, (X, Y, TABLE), {}, [1, 0, None]),
        ((1,), ([X, {"a": X}],), {}, [1, 1]),
        (([1, {"b": None, "a": 0}],), ([X, {"a": Y, "b": Y}],), {}, [1, 0, None]),
        (({"x": 1}, (1, None)), (Pair(X, Y), Pair(X, Y)), {}, [1, 0, 1, None]),
        (({"x": 1, "y": None},), (Record(X, Y),), {}, [1, None]),
    ],
)
def test_entries_cover_what_is_nested_below_them(batch_dims, args, kwargs, expected):
    finder = BatchFinder(batch_dims, Model())
    finder.check((args, kwargs))
    assert found(finder, *args, **kwargs) == expected


def test_later_calls_may_pass_other_arguments():
    finder = BatchFinder((1, 0), Model())
    assert found(finder, X, Y) == [1, 0] and not finder.guessed
    assert found(finder, x=X) == [1] and not finder.guessed
    assert found(finder, X, Y, weights=Y) == [1, 0, 0] and finder.guessed == {"weights"}


@pytest.mark.parametrize(
    ("batch_dims", "error", "message"),
    [
        ("1", TypeError, "must be a number"),
        (True, TypeError, "must be a number"),
        ((1.0, 0), TypeError, "not 1.0"),
        (SimpleNamespace(), TypeError, "must be a number"),
        (1, ValueError, r"dimension 1 for args\[1\], whose shape is \[3\]"),
        ((-4, 0), ValueError, "dimension -4"),
        ((1,), ValueError, "1 entries for 2"),
        ({"z": 1}, ValueError, "names 'z'"),
        ((0, 0), ValueError, r"args\[1\] has 3 rows .* has 5"),
        ((None, None), ValueError, "No input has rows"),
        (((1, 1), 0), ValueError, "is nested"),
    ],
)
def test_bad_values_are_refused(batch_dims, error, message):
    with pytest.raises(error, match=message) as caught:
        BatchFinder(batch_dims, Model()).check(((X, Y), {}))
    assert "batch_dims" in str(caught.value)
