"""RMSNorm, slices and repeated keys as models spell them, against the formulas themselves."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxmeta
from fxmeta.graph import RmsNorm, op_name
from support.parity import assert_close


def llama(x, w, eps=1e-6):
    wide = x.to(torch.float32)
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def t5(x, w):
    return w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(w.dtype)


def gemma(x, w):
    wide = x.float()
    normed = wide * torch.pow(wide.pow(2).mean(-1, keepdim=True) + 1e-6, -0.5)
    return (normed * (1 + w.float())).type_as(x)


def shared_scale(x, w):
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    return x * scale * w + scale


NORMS = [
    llama, t5, gemma,
    lambda x, w: x / ((x * x).sum(-1, keepdim=True) / 8 + 0.1).sqrt() * w,
    lambda x, w: x * x.square().mean(2, True).rsqrt() + w,
    lambda x, w: llama(x, w) + x.float().sum().to(x.dtype),
]  # fmt: skip
OTHERS = [
    shared_scale,
    lambda x, w: w * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
    lambda x, w: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-12) * w,
    lambda x, w: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * w,
    lambda x, w: x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() * w,
    lambda x, w: x * (x.detach().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w,
    lambda x, w: x * (x.square().mean(-1, keepdim=True) + w.square()).rsqrt(),
]  # fmt: skip


class Normed(nn.Linear):
    def __init__(self, formula):
        super().__init__(8, 8)
        self.formula, self.scale = formula, nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.formula(super().forward(x), self.scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("formula", NORMS + OTHERS)
def test_a_formula_is_fused_only_if_it_is_rms_norm(formula, dtype):
    model, x = Normed(formula).to(dtype), torch.randn(3, 5, 8, dtype=dtype)
    fused = fxmeta.fuse_activations(fxmeta.capture(model, (x,)), norms=True)
    names = [op_name(node.target) for node in fused.graph.nodes]
    assert ("rms_norm" in names) == (formula in NORMS)
    assert formula not in (llama, t5) or (names[-2] == "rms_norm" and "to" not in names)
    seed, weights = torch.randn_like(x), list(model.parameters())
    got, want = ((y, *torch.autograd.grad(y, weights, seed)) for y in (fused(x), model(x)))
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, tolerance=0.03 if dtype == torch.bfloat16 else 1e-5)


def test_a_float32_norm_in_a_float64_model_keeps_its_rounding():
    graph = fxmeta.capture(Normed(llama).double(), (torch.randn(3, 5, 8).double(),))
    assert fxmeta.fuse_activations(graph, norms=True) is graph


@pytest.mark.parametrize("trains", [(True, True), (True, False), (False, True), (True, None)])
@pytest.mark.parametrize("shape", [(6,), (6, 3, 2)])
def test_the_cpus_kernel_has_both_derivatives(shape, trains):
    x = torch.randn(shape, dtype=torch.float64).transpose(0, -1).requires_grad_(trains[0])
    weight = None if trains[1] is None else torch.randn(6).double().requires_grad_(trains[1])
    inputs = x, [6], weight, 0.01
    torch.testing.assert_close(RmsNorm()(*inputs), torch.rms_norm(*inputs))
    assert torch.autograd.gradcheck(RmsNorm(), inputs)
    assert torch.autograd.gradgradcheck(RmsNorm(), inputs)


@pytest.mark.parametrize(
    ("formula", "is_joined"),
    [
        (lambda x, w: torch.cat([-x[..., 4:], x[..., :4]], -1) * w + x, True),
        (lambda x, w: x[..., :-5].sum() * w + x[..., -5:99].exp().sum(), True),
        (lambda x, w: x[..., :3].sum() * w + x[..., 4:].exp().sum(), False),
        (lambda x, w: x[..., :4].sum() * w + x[..., 4::2].exp().sum(), False),
        (lambda x, w: x[:, :2].sum() * w + x[:, 2:].exp().sum(), False),
    ],
)
def test_slices_that_cut_fixed_features_in_two_become_a_split(formula, is_joined):
    model, x = Normed(formula), torch.randn(3, 5, 8)
    fused = fxmeta.fuse_activations(fxmeta.capture(model, (x,)), slices=True)
    assert ("split_with_sizes" in str(fused)) == is_joined
    got, want = (
        torch.autograd.grad(f(x).square().sum(), list(model.parameters())) for f in (fused, model)
    )
    torch.testing.assert_close(got, want)


def test_a_formula_in_float16_keeps_its_overflow():
    graph = fxmeta.capture(Normed(NORMS[3]).half(), (torch.randn(3, 5, 8).half(),))
    assert fxmeta.fuse_activations(graph, norms=True) is graph


def repeated(x, times, dim=2):
    rows, heads, *rest = x.shape
    shape = [rows, heads, *rest]
    shape.insert(dim, times)
    return x.unsqueeze(dim).expand(shape).reshape(rows, heads * times, *rest)


class Attending(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim, self.scale = dim, nn.Parameter(torch.ones(()))

    def forward(self, query, key, value, mask):
        key, value = (repeated(x, 6 // x.shape[1], self.dim) for x in (key, value))
        return F.scaled_dot_product_attention(query * self.scale, key, value, mask, scale=0.3)


@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize(
    ("heads", "dim", "is_grouped"),
    [((6, 2, 2), 2, True), ((6, 1, 1), 2, True), ((6, 2, 2), 1, False), ((6, 2, 3), 2, False)],
)
def test_attention_under_a_mask_repeats_its_keys_itself(heads, dim, is_grouped, mask_heads):
    inputs = [torch.randn(4, n, 5, 8, requires_grad=True) for n in heads]
    model, mask = Attending(dim), torch.randn(4, mask_heads, 5, 5)
    fused = fxmeta.fuse_activations(fxmeta.capture(model, (*inputs, mask)), keys=True)
    assert ("expand" not in str(fused)) == is_grouped
    outputs, seed = (f(*inputs, mask) for f in (fused, model)), torch.randn(4, 6, 5, 8)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, inputs, seed)) for y in outputs))


def test_one_head_of_queries_is_no_group():
    inputs = *(torch.randn(4, n, 5, 8) for n in (1, 2, 2)), torch.randn(5, 5)
    graph = fxmeta.capture(Attending(2), inputs)
    assert fxmeta.fuse_activations(graph, keys=True) is graph
