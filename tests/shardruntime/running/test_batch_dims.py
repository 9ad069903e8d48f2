"""Local batches whose rows aren't on dimension 0, or whose lengths differ."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import ckptsolve
import fxmeta
import shardruntime
import shardsolve
from fxmeta.graph import mark_batch_dims
from support.models import Example
from support.parity import assert_close, assert_same_gradients, assert_same_step
from support.ranks import on_ranks, parallel


class Tagger(nn.Module):
    """Time-major, with a label for each row."""

    def __init__(self):
        super().__init__()
        self.step, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.double()

    def forward(self, x, labels=None, table=None):
        steps = self.step(x).cumsum(0).tanh()
        last = steps[-1:]
        if table is not None:
            steps = (steps @ table.T).softmax(-1) @ table
        loss = steps.square().mean()
        if labels is not None:
            loss = loss + F.cross_entropy(self.head(last[0]), labels)
        return loss, steps, last


def own(counts):
    start = sum(counts[: dist.get_rank()])
    return slice(start, start + counts[dist.get_rank()])


def assert_same_outputs(module, plain, x, labels, counts, **others):
    x, labels, rows = x[:, : sum(counts)], labels[: sum(counts)], own(counts)
    got, want = module(x[:, rows], labels[rows], **others), plain(x, labels, **others)
    for side in (got, want):
        side[0].backward()
    for ours, theirs in zip(got, (want[0], want[1][:, rows], want[2][:, rows]), strict=True):
        assert_close(ours, theirs)
    assert_same_gradients(module, plain)
    module.zero_grad()
    plain.zero_grad()


@pytest.mark.parametrize("length", [5, 6])
@on_ranks(2)
def test_time_major_rows_of_any_number(length):
    """With 6 steps, the length and the whole batch are equal."""
    model, x, labels = Tagger(), torch.randn(length, 6, 4).double(), torch.randint(3, (6,))
    plain, rows = copy.deepcopy(model), own((3, 3))
    with warnings.catch_warnings(action="error"):
        example = Example(model, (x[:, rows], labels[rows]))
        module = parallel(example, batch="local", batch_dims=(-2, 0))
        for counts in ((3, 3), (2, 2), (1, 3), (2, 0)):
            assert_same_outputs(module, plain, x, labels, counts)
        assert_close(module(x=x[:, rows])[1], plain(x)[1][:, rows])


@on_ranks(2)
def test_a_table_as_long_as_a_ranks_batch_or_the_whole_one():
    x, labels, rows = torch.randn(5, 6, 4).double(), torch.randint(3, (6,)), own((3, 3))
    for entries in (3, 6):
        model, table = Tagger(), torch.randn(entries, 4).double()
        plain = copy.deepcopy(model)
        example = Example(model, (x[:, rows], labels[rows]), {"table": table})
        module = parallel(example, batch="local", batch_dims={"x": 1, "table": None})
        for counts in ((3, 3), (3, 1)):
            assert_same_outputs(module, plain, x, labels, counts, table=table)
    with pytest.raises(ValueError, match=r"disagree on table.*batch_dims"):
        module(*example.args, table=table + dist.get_rank())


@on_ranks(2)
def test_every_rank_hears_of_a_doubtful_guess_and_of_a_bad_value():
    x, labels = torch.randn(5, 3, 4).double(), torch.zeros(3, dtype=torch.long)
    with pytest.warns(
        UserWarning, match=r"cumsum in the model \(.*test_batch_dims.py:\d+\).*batch_dims"
    ):
        parallel(Example(Tagger(), (x,)), batch="local")
    for scale, message in ((3, "dimension 3"), (1, "disagree")):
        with pytest.raises(ValueError, match=message):
            parallel(Example(Tagger(), (x,)), batch="local", batch_dims=scale * dist.get_rank())
    module = parallel(Example(Tagger(), (x, labels)), batch="local", batch_dims=(1, 0))
    with pytest.raises(ValueError, match=r"args\[1\] has 2 rows"):
        module(x, labels[: 3 - dist.get_rank()])
    assert module(x, labels)[0].isfinite()


class Weighted(nn.Linear):
    def forward(self, x, weights):
        return (super().forward(x) * weights).sum()


def test_a_guess_that_breaks_the_model_is_named():
    example = Example(Weighted(4, 3), (torch.randn(3, 4), torch.randn(3)))
    with pytest.raises((ValueError, fxmeta.CaptureError), match="pass batch_dims"):
        shardruntime.plan(*example, mesh=2, cluster="cpu", batch="local")


class Contrastive(nn.Linear):
    def forward(self, x, y):
        logits = super().forward(x) @ super().forward(y).T
        return F.cross_entropy(logits, torch.arange(len(x)))


@on_ranks(2)
def test_a_contrastive_loss_is_that_of_the_whole_batch():
    whole = Example(Contrastive(4, 4), tuple(torch.randn(2, 6, 4)))
    mine = Example(whole.model, tuple(t[own((3, 3))] for t in whole.args))
    plain = copy.deepcopy(whole.model)
    with warnings.catch_warnings(action="error"):
        module = parallel(mine, batch="local", batch_dims=0)
    assert_same_step(module, plain, whole, mine)


@on_ranks(2)
def test_a_plan_is_for_its_batch_dims():
    model, x, labels = Tagger(), torch.randn(5, 6, 4).double(), torch.randint(3, (6,))
    plain, options = copy.deepcopy(model), dict(mesh=2, cluster="cpu", strategy="data")
    guessed, given = (shardruntime.plan(model, x, batch_dims=d, **options) for d in (None, 1))
    ways = [made.decisions["sharding"]["strategies"][":mean:1"] for made in (guessed, given)]
    assert ways[0] != ways[1] == ["/d1"] and "batch dimension 1" in str(given)
    for made, batch_dims in ((guessed, 1), (given, None)):
        with pytest.raises(ValueError, match="other batch_dims"):
            shardruntime.parallelize(model, x, plan=made, batch_dims=batch_dims, measure=False)
    args, local = (x[:, :3], labels[:3]), dict(batch="local", batch_dims=(1, 0))
    made = shardruntime.plan(model, args, **local, **options)
    module = shardruntime.parallelize(model, args, plan=made, measure=False, **local)
    assert module.plan == made
    assert_same_outputs(module, plain, x, labels, (3, 3))


@on_ranks(2)
def test_passes_composed_by_hand_follow_the_marks():
    model, x, labels = Tagger(), torch.randn(5, 6, 4).double(), torch.randint(3, (6,))
    plain, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    graph = mark_batch_dims(fxmeta.capture(model, (x, labels)), (1, 0))
    sharding = shardsolve.solve(graph, mesh=2, cluster="cpu", strategy="data", batch="local")
    local = shardruntime.apply_sharding(graph, sharding, "cpu")
    stages = ckptsolve.linearize(shardruntime.annotate_communication(local, "cpu"))
    shardruntime.prepare(model, sharding, mesh)
    module = shardruntime.assemble(model, mesh, ckptsolve.solve(stages, budget=2**30))
    assert_same_outputs(module, plain, x, labels, (3, 2))


class Reduced(nn.Linear):
    def __init__(self, reduce):
        super().__init__(4, 4, dtype=torch.float64)
        self.reduce = reduce

    def forward(self, x):
        return self.reduce(super().forward(x))


def normalized(h):
    return F.batch_norm(h.flatten(0, -2), None, None, training=True).exp().mean()


# Each is the same for rows of any lengths as for one row of all their steps.
OF_ALL_STEPS = {
    "mean": lambda h: h.square().mean(),
    "mean of features": lambda h: h.mean((0, 1)).square().sum(),
    "flat mean": lambda h: h.reshape(-1, 4).exp().mean(0).sum(),
    "centred": lambda h: (h - h.mean()).square().mean(),
    "numel": lambda h: h.square().sum() / h.numel(),
    "numel first": lambda h: (h.square() / h.numel()).sum(),
    "batchmean": lambda h: F.kl_div(*[h.view(-1, 4).exp()] * 2, reduction="batchmean"),
    "mse": lambda h: F.mse_loss(h, torch.ones_like(h)),
    "batch norm": normalized,
}
NOT_OF_ALL_STEPS = {
    "div": lambda h: h.square().sum() / h.shape[0] / h.shape[1],
    "mul": lambda h: h.square().sum() * torch.ones(h.shape[1]).sum(),
    "flip": lambda h: h.flip(0).mean(),
    "var": lambda h: h.var(),
    "softmax": lambda h: (h.softmax(0) * h).sum(),
}


@pytest.mark.parametrize("batch_dim", [0, 1])
@on_ranks(2)
def test_a_mean_over_unequal_lengths_counts_every_element_once(batch_dim):
    parts = [torch.randn(shape).double() for shape in ((3, 2, 4), (2, 7, 4))]
    steps = torch.cat([part.view(1, -1, 4) for part in parts], 1)
    mine = parts[dist.get_rank()].movedim(0, batch_dim).contiguous()
    for reduce in OF_ALL_STEPS.values():
        model = Reduced(reduce)
        plain, example = copy.deepcopy(model), Example(model, (mine,))
        module = parallel(example, batch="local", batch_dims=batch_dim, strategy="data")
        assert_same_step(module, plain, Example(plain, (steps,)), example)


@on_ranks(2)
def test_what_has_no_meaning_for_unequal_lengths_is_refused_by_name():
    x = torch.randn(2, 5, 4).double()
    for op, reduce in NOT_OF_ALL_STEPS.items():
        module = parallel(Example(Reduced(reduce), (x,)), batch="local", batch_dims=0)
        with pytest.raises(ValueError, match=rf"{op} in .*test_batch_dims.py:\d+.*Pad"):
            module(x[:, : 3 + dist.get_rank()])
