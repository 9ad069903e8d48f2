"""What a graph shows of a guessed batch dimension, and of indices of rows."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmeta
import shardsolve
from fxmeta.graph import mark_batch_dims
from shardsolve.search import warn_of_rows
from support.models import BUILDERS, Example

ROWS = 6


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.a, self.b, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle
        self.gru, self.attention = nn.GRU(8, 8), nn.MultiheadAttention(8, 2)
        self.norm, self.positions = nn.BatchNorm1d(8), nn.Embedding(20, 8)
        self.token = nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, x, *rest):
        h = self.middle(self, self.a(x), *rest)
        return self.b(h).square().mean() if h.ndim else h


class Unknown(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.flip(0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(0)


def said(example, guessed=None):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        warn_of_rows(fxmeta.capture(*example), guessed)
    return [str(warning.message) for warning in seen]


def example(middle, *shapes):
    """A number stands for so many indices."""
    inputs = (torch.arange(n) if isinstance(n, int) else torch.randn(n) for n in shapes)
    return Example(Net(middle), tuple(inputs))


def sorted_and_back(net, h):
    order = h.argmax(1).argsort()
    return net.b(h[order])[order.argsort()] + h


def sorted_and_added(net, h):
    order = h.argmax(1).argsort()
    return torch.zeros_like(h).index_add(0, order, net.b(h[order])) + h


FLAT, STEPS = (ROWS, 8), (ROWS, 3, 8)
DOUBTED = {
    "gru": (lambda net, h: net.gru(h)[0], STEPS),
    "scaled_dot|bmm": (lambda net, h: net.attention(h, h, h, need_weights=False)[0], STEPS),
    "bmm": (lambda net, h: net.attention(h, h, h)[0], STEPS),
    "select": (lambda net, h: h[-1], STEPS),
    "cumsum": (lambda net, h: h.cumsum(0), STEPS),
    "softmax": (lambda net, h: h.softmax(0), STEPS),
    "conv1d": (lambda net, h: F.conv1d(h.permute(1, 2, 0), net.b.weight[..., None]).sum(), STEPS),
    "mean .* keeps dimension 1": (lambda net, h: h.mean(0), STEPS),
    "amax .* keeps dimension 1": (lambda net, h: h.amax(0), STEPS),
    "sum .* keeps dimension 1": (lambda net, h: h.sum(0).mean(), STEPS),
    "div .* another size": (lambda net, h: h.sum() / h.shape[1], STEPS),
    "add .* position": (lambda net, h: h + net.positions.weight[: len(h), None], STEPS),
    "mul .* position": (lambda net, h: h * net.positions(torch.arange(len(h)))[:, None], STEPS),
    "matmul": (lambda net, h, table: (h @ table.T).softmax(1) @ table, FLAT, FLAT),
    "sum .* table": (lambda net, h, table: h * table.sum(0), FLAT, FLAT),
    r"args\[1\] could as well": (lambda net, h, y: h.mean() + net.b(y).mean(), FLAT, (5, 8)),
    "add": (lambda net, h: h + h[h.argmax(1).argsort()], FLAT),
    "index_add .* groups": (lambda net, h, at: torch.zeros(9, 8).index_add(0, at, h), FLAT, ROWS),
    "scatter_add .* groups": (
        lambda net, h, at: torch.zeros(9, 8).scatter_add(0, at[:, None].expand_as(h), h),
        FLAT,
        ROWS,
    ),
    "Unknown .* no sharding rule": (lambda net, h: Unknown.apply(h), FLAT),
}
TRUSTED = {
    "batch norm": (lambda net, h: net.norm(h), FLAT),
    "statistics by hand": (lambda net, h: (h - h.mean(0)) / h.std(0), FLAT),
    "a covariance": (lambda net, h: (h.T @ h).square().sum(), FLAT),
    "means in turn": (lambda net, h: h.mean(0).mean(), STEPS),
    "a sum over the sizes": (lambda net, h: h.sum() / h.shape[0] / h.shape[1], STEPS),
    "a masked mean": (lambda net, h, mask: (h / mask.sum() * mask).sum(), FLAT, FLAT),
    "two views": (lambda net, h, y: sum(net.b(torch.cat([h, y])).chunk(2)), FLAT, FLAT),
    "a token": (lambda net, h: torch.cat([net.token.expand(len(h), 1, 8), h], 1), STEPS),
    "noise": (lambda net, h: h + torch.randn(h.shape), STEPS),
    "a step of each row": (lambda net, h, at: h[torch.arange(len(h)), at], STEPS, ROWS),
    "a table": (lambda net, h, table: (h @ table.T).softmax(1) @ table, FLAT, (5, 8)),
    "sorted and back": (sorted_and_back, FLAT),
    "sorted and added": (sorted_and_added, FLAT),
}
INDEXED = {
    "index": lambda net, h, at: h + h[at],
    "index_select": lambda net, h, at: h + h.index_select(0, (at + 1) % 4),
    "gather": lambda net, h, at: h.gather(0, at[:, None].expand(-1, 8)),
    "embedding": lambda net, h, at: F.embedding(at, h),
    "index_add": lambda net, h, at: h.new_zeros(h.shape).index_add(0, at, h),
    "cross_entropy_loss": lambda net, h, at: F.cross_entropy(h @ h.T, at),
    "eq": lambda net, h, at: (h @ h.T * (at[:, None] == torch.arange(len(h)))).sum(),
}
NOT_INDEXED = {
    "own labels": lambda net, h, at: F.cross_entropy(h @ h.T, torch.arange(len(h))) + at.sum(),
    "classes": lambda net, h, at: (h @ h.T * (at[:, None] == at)).sum() + F.cross_entropy(h, at),
    "offsets": lambda net, h, at: h.flatten()[torch.arange(len(h)) * 8 + at].sum(),
    "a sort": lambda net, h, at: h[at.argsort()],
}


@pytest.mark.parametrize("op", DOUBTED)
def test_a_doubtful_guess_names_the_op_and_is_settled_by_batch_dims(op):
    (message,) = said(example(*DOUBTED[op]))
    assert re.search(f"But (dimension 0 of )?({op})", message) and "batch_dims" in message
    assert "could as well" in op or "test_rows.py:" in message
    assert not said(example(*DOUBTED[op]), guessed=())


@pytest.mark.parametrize("name", TRUSTED)
def test_rows_that_stay_apart_raise_no_doubt(name):
    assert not said(example(*TRUSTED[name]))


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "mixtral"])
def test_stock_models_raise_no_doubt(name):
    options = {"output_router_logits": True} if name == "mixtral" else {}
    assert not said(BUILDERS[name](layers=1, **options))


@pytest.mark.parametrize("name", ["resnet", "unet"])
def test_convolutions_raise_no_doubt(name):
    assert not said(BUILDERS[name]())


@pytest.mark.parametrize("op", INDEXED)
def test_row_numbers_from_an_input_are_named_even_with_batch_dims(op):
    (message,) = said(example(INDEXED[op], FLAT, ROWS), guessed=())
    assert re.match(rf"{op} in .*test_rows.py:\d+\) takes the values of args\[1\]", message)


@pytest.mark.parametrize("name", NOT_INDEXED)
def test_row_numbers_of_the_whole_batch_are_not(name):
    assert not said(example(NOT_INDEXED[name], FLAT, ROWS), guessed=())


def test_the_passes_doubt_a_graph_until_it_is_marked():
    graph = fxmeta.capture(*example(*DOUBTED["gru"]))
    options = dict(mesh=2, cluster="cpu", strategy="data", batch="local")
    for search in (shardsolve.solve, shardsolve.frontier):
        with pytest.warns(UserWarning, match="gru"):
            search(graph, **options)
    with warnings.catch_warnings(action="error"):
        found = shardsolve.solve(mark_batch_dims(graph, -2), **options)
    assert list(found.inputs.values()) == [(shardsolve.Split(1),)]
