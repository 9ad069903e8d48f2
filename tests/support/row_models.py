"""Small models that do many things with their batch's rows, in float64.

Each case is a function of the model and of `h`, the `[rows, 6, 8]` result of its layers.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from support.models import Example

ROWS, LENGTH, WIDTH = 10, 6, 8


class Rows(nn.Module):
    def __init__(self, ending, middle=None):
        super().__init__()
        self.ending, self.middle = ending, middle
        self.first = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, WIDTH))
        self.second = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.table = nn.Parameter(torch.randn(32, WIDTH))
        self.register_buffer("classes", torch.rand(WIDTH) + 0.5)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, labels):
        h = self.first(x)
        if self.middle:
            h = self.middle(self, h, labels)
        return self.ending(self, self.second(h), labels)


def entropy(h, labels, **options):
    return F.cross_entropy(h.flatten(0, 1), labels.flatten(), **options)


def contrastive(m, h, labels):
    one, two = F.normalize(h[:, 0], dim=-1), F.normalize(h[:, 1], dim=-1)
    return F.cross_entropy(m.scale * one @ two.T, torch.arange(h.shape[0]))


def balancing(m, h, labels):
    shares = h.softmax(-1).flatten(0, 1)
    chosen = F.one_hot(shares.argmax(-1), WIDTH).double()
    return entropy(h, labels) + (shares.mean(0) * chosen.mean(0)).sum()


def with_a_buffer(m, h, labels):
    loss = entropy(h, labels) * (1 + m.seen)
    m.seen.add_(h.detach().mean())
    return loss


def checked(m, h, labels):
    assert labels.max() < WIDTH
    if h.isnan().any():
        raise ValueError("NaN")
    return entropy(h, labels)


def in_pairs(m, h, labels):
    both = m.second(torch.cat([h, -h]))
    chosen, rejected = both.chunk(2)
    return -F.logsigmoid((chosen - rejected).sum((1, 2))).mean()


def masked_mean(m, h, labels):
    mask = labels >= 0
    return (h.square().sum(-1) * mask).sum() / mask.sum()


def own_rows(m, h, labels):
    return h[torch.arange(h.shape[0]), labels[:, 0].abs() % LENGTH].square().mean()


def write_by_row(m, h, labels):
    h = h.clone()
    h[:, torch.tensor([2])] = m.table[:ROWS, None]
    return h


def write_across_rows(m, h, labels):
    h = F.pad(h, (0, 0, 0, ROWS - LENGTH))
    h[:, torch.arange(ROWS), 0] = h[:, 0, 1].clone()
    return h[:, :LENGTH]


def write_own_rows(m, h, labels):
    at, out = torch.tensor([1, 3]), h.clone()
    out[:, at] = h[:, :2].tanh()
    out[:, at, at] = m.table[0, :2]
    out = out.select_scatter(h[:, 2].sin(), 1, 0).index_add(1, at, h[:, 4:])
    around = out.transpose(0, 1).clone()
    around[at, :, at] = h[:, 0, :2].T
    around[at + 1] = h[:, 5]
    return entropy(around.select_scatter(h[:, 1], 0, 5).transpose(0, 1), labels)


def add_across_rows(m, h, labels):
    square = h[:, :1, :1] + m.table[:ROWS]
    source = square[:, :, 0].T[..., None]
    return h + square.index_add(2, torch.tensor([1]), source)[:, :1]


# Those in which each micro-batch's backward can follow its forward at once.
ONE_NUMBER = {
    "ignored labels": lambda m, h, y: entropy(h, y),
    "weighted classes": lambda m, h, y: entropy(h, y, weight=m.classes, label_smoothing=0.1),
    "a sum": lambda m, h, y: entropy(h, y, reduction="sum"),
    "soft labels": lambda m, h, y: F.cross_entropy(h.mT, h.detach().flip(1).softmax(-1).mT),
    "own labels": lambda m, h, y: entropy(h, h.argmax(-1)),
    "two terms": lambda m, h, y: entropy(h, y) + 0.1 * m.scale * h.square().mean(),
    "stacked terms": lambda m, h, y: torch.stack([entropy(h, y), h.abs().mean()]).mean(),
    "weight decay": lambda m, h, y: entropy(h, y) + m.table.square().sum(),
    "a root": lambda m, h, y: F.mse_loss(h, torch.ones_like(h)).sqrt(),
    "batchmean": lambda m, h, y: F.kl_div(h.log_softmax(-1), h * 0 + 0.125, reduction="batchmean"),
    "over the rows": lambda m, h, y: h.square().sum() / h.shape[0],
    "time first": lambda m, h, y: entropy(h.transpose(0, 1), y.T),
    "squeezed": lambda m, h, y: (h[:, :1, 0].squeeze() * h[:, 1, 1]).mean(),
    "by position": lambda m, h, y: (h[:, 0] * m.table[: h.shape[0]]).mean(),
    "by row number": lambda m, h, y: (h[:, 0, 0] * torch.arange(h.shape[0])).mean(),
    "others' labels": lambda m, h, y: entropy(h, y.flip(0)),
    "noise": lambda m, h, y: F.mse_loss(h, torch.randn(h.shape, dtype=h.dtype)),
    "a masked mean": masked_mean,
    "own rows": own_rows,
    "written to own rows": write_own_rows,
    "in pairs": in_pairs,
    "a buffer": with_a_buffer,
    "checks": checked,
}
ROWS_MEET = {
    "contrastive": contrastive,
    "balancing": balancing,
    "picked": lambda m, h, y: F.cross_entropy(h[y >= 0], y[y >= 0]),
    "a variance": lambda m, h, y: h.var(0).sum(),
    "the worst": lambda m, h, y: h.square().sum((1, 2)).topk(3).values.sum(),
    "time first, flat": lambda m, h, y: h.transpose(0, 1).flatten(0, 1).cumsum(0).square().mean(),
    "times the rows": lambda m, h, y: (h * h.shape[0]).tanh().mean(),
    "the first row": lambda m, h, y: (h - h[0]).square().mean(),
    "a covariance": lambda m, h, y: (h[:, 0].T @ h[:, 0]).square().sum(),
}
# Each keeps the shape of `h`, and mixes its rows.
MIXERS = {
    "softmax": lambda m, h, y: h.softmax(0),
    "cumsum": lambda m, h, y: h.cumsum(0),
    "flip": lambda m, h, y: h + h.flip(0),
    "roll": lambda m, h, y: h + h.roll(1),
    "sort": lambda m, h, y: h.sort(0).values,
    "centred": lambda m, h, y: h - h.mean(0),
    "reinterpreted": lambda m, h, y: h + h.transpose(0, 1).reshape(h.shape),
    "attention": lambda m, h, y: F.scaled_dot_product_attention(*[h.transpose(0, 1)] * 3).transpose(
        0, 1
    ),
    "pooling": lambda m, h, y: F.avg_pool1d(h.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1),
    "shifted": lambda m, h, y: F.pad(h, (0, 0, 0, 0, 1, -1)),
    "by index": lambda m, h, y: h[y[:, 0].abs() % 2],
    "index_select": lambda m, h, y: h.index_select(0, y[:, 0].abs() % 2),
    "gather": lambda m, h, y: h.gather(0, (y.abs() % 2)[..., None].expand_as(h)),
    "einsum": lambda m, h, y: torch.einsum("ald,bl->bld", h, h[..., 0]),
    "triangle": lambda m, h, y: h.transpose(0, 1).tril().transpose(0, 1),
    "layer norm": lambda m, h, y: F.layer_norm(h, h.shape),
    "written to one row": lambda m, h, y: h.slice_scatter(m.table[None, :LENGTH], 0, 0, 1),
    "an index for all rows": lambda m, h, y: h.index_fill(1, y[:, 0].abs() % 5, 0.5),
}
# Each has the example's number of rows in it: in a size, or in the shape of a weight.
FIXED_ROWS = {
    "index_add": lambda m, h, y: h.index_add(1, torch.tensor([2]), m.table[:ROWS, None]),
    "slice_scatter": lambda m, h, y: h.slice_scatter(m.table[:ROWS, None], 1, 2, 3),
    "index_put": write_by_row,
    "index_put across": write_across_rows,
    "index_add across": add_across_rows,
    "reshape": lambda m, h, y: h.reshape(ROWS * LENGTH, WIDTH).view_as(h),
    "unflatten": lambda m, h, y: h.flatten(0, 1).unflatten(0, (ROWS * LENGTH, 1)).view_as(h),
    "expand": lambda m, h, y: h.flatten(0, 1)[:, :1].expand(ROWS * LENGTH, WIDTH).reshape_as(h),
}


def row_example(ending, middle=None, rows=ROWS, length=LENGTH, seed=0):
    """An example whose rows have unequal numbers of labels, and a copy of its model."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Rows(ending, middle).double()
        torch.manual_seed(seed)
        x, labels = torch.randn(rows, length, WIDTH).double(), torch.randint(WIDTH, (rows, length))
    labels[torch.arange(length) > torch.arange(rows)[:, None] % length] = -100
    return Example(model, (x, labels)), copy.deepcopy(model)
