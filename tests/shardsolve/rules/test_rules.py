import time
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmeta
import shardsolve
from fxmeta.attention import MaskedAttention
from fxmeta.graph import Experts, share_of
from shardsolve.checking import _Calling
from shardsolve.search.sites import find_sites
from shardsolve.spmd import registry
from shardsolve.spmd.registry import find_rule, registered
from support.models import BUILDERS

aten = torch.ops.aten


def real(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def share(*shape):
    return torch.rand(shape, dtype=torch.float64) * 0.8 + 0.1


def ids(limit, *shape):
    return torch.randint(limit, shape)


def labels(limit, *shape):
    return ids(limit, *shape).index_fill(0, torch.tensor([1]), -100)


def attention(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


def rows_by_arange(x, index):
    return x[torch.arange(x.shape[0])[:, None], index]


class Finite(torch.autograd.Function):
    """It reads values, so capture follows it with a check of its result's shape."""

    @staticmethod
    def forward(ctx, x):
        assert x.isfinite().all()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


shardsolve.register_rule(Finite)(lambda op: op.factors("... -> ..."))
torch.manual_seed(0)
CASES = {
    "linear": (F.linear, real(4, 5, 6), real(7, 6), real(7)),
    "matmul": (torch.matmul, real(3, 1, 4, 6), real(2, 6, 5)),
    "matrix by vector": (torch.matmul, real(4, 6), real(6)),
    "addmm": (lambda b, x, w: torch.addmm(b, x, w, beta=0.5), real(5), real(4, 6), real(6, 5)),
    "baddbmm": (torch.baddbmm, real(3, 1, 5), real(3, 4, 6), real(3, 6, 5)),
    "outer": (torch.outer, real(4), real(5)),
    "einsum": (lambda a, b: torch.einsum("bij,kj->bik", a, b), real(3, 4, 6), real(5, 6)),
    "einsum, implicit": (lambda a, b: torch.einsum("...j,jk", a, b), real(3, 4, 6), real(6, 5)),
    "conv2d": (F.conv2d, real(3, 4, 6, 6), real(5, 4, 3, 3), real(5)),
    "conv1d, grouped": (lambda *t: F.conv1d(*t, groups=4), real(3, 8, 6), real(12, 2, 3), real(12)),
    "depthwise": (lambda *t: F.conv2d(*t, padding=1, groups=5), real(2, 5, 4, 4), real(5, 1, 3, 3)),
    "transposed": (
        lambda *t: F.conv_transpose2d(*t, 2), real(3, 4, 3, 3), real(4, 5, 2, 2), real(5),
    ),
    "transposed, grouped": (
        lambda *t: F.conv_transpose1d(*t, groups=2), real(3, 4, 5), real(4, 3, 2), real(6),
    ),
    "conv3d": (F.conv3d, real(2, 3, 3, 3, 3), real(4, 3, 2, 2, 2)),
    "max pool": (lambda x: F.max_pool2d(x, 2, return_indices=True), real(3, 5, 4, 4)),
    "average pool": (lambda x: F.avg_pool1d(x, 2), real(3, 5, 4)),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, 2), real(3, 5, 5, 5)),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2.0), real(3, 5, 2, 2)),
    "bilinear": (lambda x: F.interpolate(x, (5, 5), mode="bilinear"), real(3, 5, 2, 2)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (6,), w, b), real(3, 5, 6), real(6), real(6)),
    "rms norm": (lambda x, w: F.rms_norm(x, (6,), w), real(3, 5, 6), real(6)),
    "group norm": (lambda x, w, b: F.group_norm(x, 3, w, b), real(3, 6, 2, 2), real(6), real(6)),
    "instance norm": (
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True).double(), real(3, 4, 5),
    ),
    "batch norm": (nn.BatchNorm2d(5).double(), real(3, 5, 4, 2)),
    "batch norm, bare": (nn.BatchNorm1d(5, affine=False, track_running_stats=False), real(6, 5)),
    "batch norm, eval": (nn.BatchNorm1d(5).double().eval(), real(3, 5, 4)),
    "attention": (attention(is_causal=True), *(real(3, 4, 5, 8) for _ in "qkv")),
    "attention, masked": (
        attention(), real(3, 4, 5, 8), real(3, 4, 6, 8), real(3, 4, 6, 8), share(3, 1, 5, 6) > 0.15,
    ),
    "attention, biased": (attention(), *(real(3, 4, 5, 8) for _ in "qkv"), real(1, 4, 5, 5)),
    "attention, grouped": (
        attention(enable_gqa=True, is_causal=True), real(3, 8, 5, 4), real(3, 2, 5, 4),
        real(3, 2, 5, 4),
    ),
    "embedding": (lambda i, w: F.embedding(i, w, padding_idx=5), ids(7, 3, 9), real(7, 4)),
    "embedding, by frequency": (
        lambda i, w: F.embedding(i, w, scale_grad_by_freq=True), ids(3, 3, 5), real(7, 4),
    ),
    "softmax": (lambda x: x.softmax(1), real(3, 7, 4)),
    "log softmax": (lambda x: x.log_softmax(-1), real(3, 7)),
    "cross entropy": (F.cross_entropy, real(5, 7), labels(7, 5)),
    "cross entropy, all options": (
        lambda x, y, w: F.cross_entropy(x, y, w, label_smoothing=0.1), real(5, 7, 3),
        labels(7, 5, 3), share(7),
    ),
    "cross entropy, by row": (
        lambda x, y: F.cross_entropy(x, y, reduction="none", label_smoothing=0.2), real(5, 7),
        labels(7, 5),
    ),
    "cross entropy, summed": (
        lambda x, y: F.cross_entropy(x, y, reduction="sum", ignore_index=2), real(5, 7), ids(3, 5),
    ),
    "cross entropy, soft": (F.cross_entropy, real(5, 7), share(5, 7)),
    "nll": (F.nll_loss, real(5, 7), labels(7, 5), share(7)),
    "mse": (F.mse_loss, real(5, 3), real(5, 3)),
    "huber": (lambda x, y: F.huber_loss(x, y, reduction="sum"), real(5, 3), share(5, 3)),
    "l1": (F.l1_loss, real(5, 3), share(5, 3)),
    "kl": (lambda x, y: F.kl_div(x, y, reduction="batchmean"), real(5, 3), share(5, 3)),
    "bce": (
        lambda x, y, w: F.binary_cross_entropy_with_logits(x, y, pos_weight=w), real(5, 3),
        share(5, 3), share(3),
    ),
    "sum": (lambda x: (x.sum(1), x.sum((0, 2), keepdim=True), x.sum()), real(3, 5, 4)),
    "mean": (lambda x: (x.mean(1), x.mean(-1, keepdim=True), x.mean()), real(3, 5, 4)),
    "reductions": (
        lambda x: (x.amax(1), *x.max(0), x.var(2), x.logsumexp(1), x.norm(dim=1), x.argmin(2)),
        real(3, 5, 4),
    ),
    "scans": (lambda x: (x.cumsum(1), *x.topk(2), *x.sort(0), F.glu(x), x.diff()), real(3, 5, 4)),
    "pointwise": (
        lambda a, b: (a * b, a - b, a + 1, 2 * a, a / 3, F.gelu(a), -a), real(3, 1, 4), real(5, 4),
    ),
    "sum of two": (torch.add, real(3, 4), real(3, 4)),
    "sum, broadcast": (torch.add, real(3, 4), real(4)),
    "where": (
        lambda m, a: (torch.where(m, a, 0.0), a.masked_fill(m, -1.0)), share(3, 1) > 0.5,
        real(3, 4),
    ),
    "prelu": (F.prelu, real(3, 4, 5), real(4)),
    "casts": (
        lambda a, b: (a.to(torch.complex128).real, b.type_as(a), a.clone()), real(3, 4), ids(3, 2),
    ),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x) * 2j), real(3, 4, 2)),
    "dropout": (lambda x: (F.dropout(x, 0.5), F.dropout2d(x, 0.5)), real(3, 4, 2, 2)),
    "broadcast": (torch.broadcast_tensors, real(3, 1), real(4)),
    "factories": (
        lambda x: (x.new_ones(len(x), 4), torch.full((5, 3), 2.0), torch.arange(4)), real(3, 2),
    ),
    "reshape": (
        lambda x: (x.view(-1, 12), x.view(3, 5, 4, 3), x.flatten(1), x[:, None]), real(3, 5, 12),
    ),
    "shaped like another": (
        lambda x: (x[:, :1].expand_as(x), x.flatten().view_as(x), F.normalize(x)), real(3, 4),
    ),
    "cosine": (F.cosine_similarity, real(3, 5, 4), real(5, 4)),
    "lstm": (nn.LSTM(3, 4, bidirectional=True, batch_first=True).double(), real(3, 2, 3)),
    "gru": (nn.GRU(3, 4).double(), real(2, 3, 3)),
    "squeeze": (lambda x: x.squeeze(), real(2, 1, 4, 3)),
    "permute": (
        lambda x: (x.permute(2, 0, 1), x.transpose(0, -1), x.mT, x.movedim(0, 2)), real(3, 5, 4),
    ),
    "expand": (lambda x: (x.expand(2, -1, 5, -1), x.repeat(2, 1, 3, 2)), real(3, 1, 4)),
    "repeat interleave flat": (lambda x: x.repeat_interleave(3), real(5)),
    "mean of merged": (lambda x: x.flatten(0, 1).mean(0), real(3, 5, 4)),
    "repeat interleave": (lambda x: x.repeat_interleave(3, 1), real(3, 5, 4)),
    "slices": (
        lambda x: (x[:, 1:4], x[..., ::2], x[1], x.narrow(2, 1, 2), *x.unbind(2)), real(3, 5, 4),
    ),
    "writes": (
        lambda x, y: (x.slice_scatter(y, 1, 1, 3), x.select_scatter(y[:, 0], 1, 0)), real(3, 5, 4),
        real(3, 2, 4),
    ),
    "split": (lambda x: (*x.split(4, -1), *x.split([5, 7], 2), *x.chunk(2, 2)), real(3, 5, 12)),
    "cat": (
        lambda a, b: (torch.cat([a, a * 2], -1), torch.cat([a, b], 2), torch.stack([a, a], 1)),
        real(3, 5, 4), real(3, 5, 2),
    ),
    "pad": (lambda x: (F.pad(x, (1, 2), value=3.0), F.pad(x, (1, 1), "reflect")), real(3, 5, 4)),
    "flip": (lambda x: (x.flip(1), x.roll((1, 2), (0, 2)), x.roll(3), x.tril()), real(3, 5, 4)),
    "unfold": (lambda x: (x.unfold(2, 2, 1), F.unfold(x, 2)), real(3, 5, 4, 4)),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), real(3, 4, 2, 2)),
    "index select": (lambda x, i: x.index_select(1, i), real(3, 5, 4), ids(5, 6)),
    "index add": (lambda x, i, y: x.index_add(0, i, y), real(5, 4), ids(5, 6), real(6, 4)),
    "gather": (lambda x, i: x.gather(1, i), real(3, 5, 4), ids(5, 3, 6, 4)),
    "gather, fewer rows": (lambda x, i: x.gather(1, i), real(3, 5, 4), ids(5, 2, 6, 4)),
    "scatter": (lambda x, i, y: x.scatter_add(1, i, y), real(3, 5), ids(5, 3, 2), real(3, 2)),
    "one hot": (lambda i: F.one_hot(i, 5), ids(5, 3, 4)),
    "index": (lambda x, i: (x[i], x[:, i], x[i, :, i]), real(3, 5, 4), ids(3, 4, 2)),
    "index by row": (rows_by_arange, real(4, 5, 3), ids(5, 4, 2)),
    "extremes": (lambda i: (i.max(), i.min(), (i > 3).any(), (i > 0).all()), ids(5, 3, 4)),
    "picked rows": (lambda x, i: x[i > 1].sin(), real(3, 5, 4), ids(5, 3, 5)),
    "nonzero": (lambda i: (i > 1).nonzero(), ids(5, 3, 5)),
    "placed rows": (
        lambda x, i: x.index_put((keep := i > 1,), x[keep].sin()), real(3, 5, 4), ids(5, 3, 5),
    ),
    "ctc": (
        lambda x, i: F.ctc_loss(x.log_softmax(-1), i + 1, i[:, 0] + 5, i[:, 1]), real(9, 3, 5),
        ids(4, 3, 4),
    ),
    "checked shape": (lambda x: Finite.apply(x).sin(), real(3, 5)),
}  # fmt: skip
ON_TWO_AXES = (
    "linear", "conv1d, grouped", "batch norm", "attention, grouped", "embedding", "softmax",
    "cross entropy, all options", "mean", "reshape", "split", "group norm", "index by row",
)  # fmt: skip


@pytest.mark.parametrize("mesh", [(2,), (4,)], ids=["2", "4"])
@pytest.mark.parametrize("name", CASES)
def test_every_strategy_equals_the_unsharded_op(name, mesh):
    """On four ranks, some pieces of the batch are empty."""
    assert shardsolve.check_rule(*CASES[name], mesh=mesh) > 0 or mesh == (4,)


@pytest.mark.parametrize("name", ON_TWO_AXES)
def test_strategies_mix_over_two_axes(name):
    assert shardsolve.check_rule(*CASES[name], mesh=(2, 2)) > 3


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="this torch refuses the two together")
def test_a_mask_counts_beside_is_causal():
    tensors, mask = [real(3, 4, 5, 8) for _ in "qkv"], share(3, 1, 1, 5) > 0.3
    assert shardsolve.check_rule(attention(is_causal=True), *tensors, mask) == 3


def test_the_cases_reach_every_built_in_rule():
    reached = set()
    for function, *args in CASES.values():
        model = function if isinstance(function, nn.Module) else _Calling(function)
        sites = find_sites(fxmeta.capture(model, args)).values()
        reached |= {find_rule(site.operation.op) for site in sites}
    # Only micro-batches make this op, and their tests on ranks check its rule.
    reached.add(find_rule(share_of))
    # Passes make these, and `test_experts.py` and `test_tiles.py` check theirs.
    reached |= {find_rule(Experts), find_rule(MaskedAttention)}
    built_in = {r for r in registered().values() if r.__module__.startswith("shardsolve.")}
    assert built_in <= reached


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "resnet", "unet"])
def test_stock_models_have_a_rule_for_every_op(name):
    graph = fxmeta.capture(*BUILDERS[name]())
    assert shardsolve.solve(graph, mesh=2, cluster="h100", strategy="data").unruled == []


def gated_product():
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x.square() @ weight.T

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return 2 * x * (gradient @ weight), gradient.T @ x.square()

    return Gated


def test_a_users_rule_takes_one_line():
    op = gated_product()
    with pytest.raises(ValueError, match="Gated has no rule"):
        shardsolve.check_rule(op.apply, real(4, 6), real(5, 6))
    shardsolve.register_rule(op)(lambda call: call.factors("m k, n k -> m n"))
    assert shardsolve.check_rule(op.apply, real(4, 6), real(5, 6)) == 3


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("m k, n k -> n m", {}, "strategy '/m'"),
        ("m k, n k -> m n", {"linear": [0]}, "strategy 'P'"),
    ],
)
def test_the_checker_finds_a_wrong_rule(pattern, options, message):
    op = gated_product()
    shardsolve.register_rule(op)(lambda call: call.factors(pattern, **options))
    with pytest.raises(AssertionError, match=message):
        shardsolve.check_rule(op.apply, real(4, 6)[:, :4], real(4, 4))


def test_the_checker_finds_a_wrong_gradient():
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient - gradient.mean(0)

    shardsolve.register_rule(Centred)(lambda call: call.factors("m n -> m n"))
    with pytest.raises(AssertionError, match="gradient of argument 0"):
        shardsolve.check_rule(Centred.apply, real(4, 6))


class Scaling(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim
        self.register_buffer("scales", torch.rand(4, dtype=torch.float64))

    def forward(self, x):
        return x.softmax(self.dim) * self.scales


@pytest.mark.parametrize("wrap", [lambda module: module, torch.nn.Sequential])
def test_a_leafs_own_rule_is_what_is_checked(monkeypatch, wrap):
    monkeypatch.setattr(registry, "_rules", registry.registered())
    shardsolve.register_rule(Scaling)(lambda op: op.factors("_, b _ -> b _"))
    x = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    assert shardsolve.check_rule(wrap(Scaling(1)), x) > 0
    with pytest.raises(AssertionError, match="Scaling is wrong with the strategy '/b'"):
        shardsolve.check_rule(wrap(Scaling(0)), x)


class SlowScaling(Scaling):
    def __init__(self, dim):
        super().__init__(dim)
        self.weight = nn.Parameter(share(4))

    def forward(self, x):
        time.sleep(0.001)  # Lets another rank's thread run, if it may.
        return super().forward(x) * self.weight


@pytest.mark.parametrize("is_right", [True, False])
def test_ranks_dont_meet_in_a_leaf_and_leave_it_as_it_was(monkeypatch, is_right):
    monkeypatch.setattr(registry, "_rules", registry.registered())
    shardsolve.register_rule(SlowScaling)(lambda op: op.factors("_, _, b _ -> b _"))
    module = SlowScaling(1 if is_right else 0)
    weight, scales = module.weight, module.scales
    with nullcontext() if is_right else pytest.raises(AssertionError, match="not close"):
        assert shardsolve.check_rule(module, real(6, 4), mesh=(2, 2)) > 0
    assert module.weight is weight
    assert module.scales is scales
    assert weight.grad is None


class Dropping(nn.Module):
    def forward(self, x):
        return F.dropout(x.softmax(0), 0.5, self.training)


def test_a_leaf_that_draws_is_checked_for_shapes_and_says_so(monkeypatch):
    monkeypatch.setattr(registry, "_rules", registry.registered())
    shardsolve.register_rule(Dropping)(lambda op: op.factors("b n -> b n"))
    with pytest.warns(UserWarning, match="Dropping draws random numbers"):
        assert shardsolve.check_rule(Dropping(), real(6, 4)) > 0
    with pytest.raises(AssertionError, match="strategy '/b'"):
        shardsolve.check_rule(Dropping().eval(), real(6, 4))
