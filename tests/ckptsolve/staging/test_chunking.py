"""The chunked loss in 16 bits, against plain PyTorch in float64 and in the same 16 bits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckptsolve
import fxmeta
from ckptsolve.staging import has_chunked_loss
from fxmeta.graph import Autocast

CLASSES = 256


class Head(nn.Linear):
    def __init__(self, widens=True, width=16):
        super().__init__(width, CLASSES)
        self.widens = widens

    def forward(self, x, labels):
        logits = super().forward(x)
        return F.cross_entropy(logits.float() if self.widens else logits, labels)


def chunked(model, *args, measure=False):
    graph = fxmeta.annotate(ckptsolve.chunk_loss(fxmeta.capture(model, args)), measure=measure)
    assert has_chunked_loss(graph)
    return ckptsolve.assemble(
        model, ckptsolve.solve(ckptsolve.linearize(graph), budget=2**30, optimizer=None)
    )


def results(module, x, labels, scale):
    x = x.detach().requires_grad_()
    loss = module(x, labels)
    (loss.float() * scale).backward()
    return [t.detach().double() for t in (loss, x.grad, module.weight.grad, module.bias.grad)]


def errors(model, x, labels, scale, module=None):
    want = results(copy.deepcopy(model).double(), x.double(), labels, scale)
    got = results(module or copy.deepcopy(model), x, labels, scale)
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)])


@pytest.mark.parametrize(
    ("dtype", "size", "confidence", "scale"),
    [
        pytest.param(torch.float16, 40, 0, 1, id="the sum over rows overflows"),
        pytest.param(torch.float16, 1, 18, 2**26, id="the unscaled gradient underflows"),
        pytest.param(torch.bfloat16, 1, 0, 1, id="bfloat16 rounds at every chunk"),
    ],
)
def test_gradients_are_as_exact_as_those_of_the_whole_loss(dtype, size, confidence, scale):
    model, x = Head().to(dtype), (size * (1 + torch.rand(2048, 16))).to(dtype).requires_grad_()
    with torch.no_grad():
        model.weight /= size
        model.bias[0] += confidence
    labels = torch.zeros(2048, dtype=torch.long)
    plain = errors(model, x, labels, scale)
    ours = errors(model, x, labels, scale, chunked(model, x, labels))
    assert plain.isfinite().all() and (ours[1:] <= 1.5 * plain[1:]).all(), (ours, plain)


def test_a_float16_mean_is_finite_when_its_sum_is_not():
    model, x = Head(widens=False).half(), torch.randn(16384, 16).half().requires_grad_()
    labels = torch.randint(CLASSES, (16384,))
    found = errors(model, x, labels, 1024, chunked(model, x, labels))
    assert (found < 4 * torch.finfo(torch.float16).eps).all(), found


def test_too_high_a_scale_overflows_as_it_does_in_the_whole_loss():
    model, x = Head().half(), torch.randn(64, 16).half().requires_grad_()
    labels = torch.randint(CLASSES, (64,))
    for module in (copy.deepcopy(model), chunked(model, x, labels)):
        assert not results(module, x, labels, 2**24)[2].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [100, 190], ids=["one group", "several groups"])
def test_groups_of_chunks_keep_the_numbers_and_the_predicted_peak(dtype, rows):
    others = fxmeta.measure_peak(lambda: None)
    model, x = Head(width=64).to(dtype), torch.randn(rows, 64).to(dtype).requires_grad_()
    labels = torch.randint(CLASSES, (rows,))
    module = chunked(model, x, labels, measure=True)

    def step():
        module(x, labels).backward()
        module.zero_grad()
        x.grad = None

    for count in (5, 70, rows):
        found = errors(model, x[:count], labels[:count], 64, module)
        assert (found < torch.finfo(dtype).eps).all(), found
        module.zero_grad()
    del found
    peak = fxmeta.measure_peak(step) - others
    assert 0.95 * module.plan.peak_bytes <= peak <= module.plan.peak_bytes


def test_a_loss_that_casts_inside_is_chunked_too():
    """So CUDA's autocast has it. A CPU's casts first, and the same wrapper runs that."""
    model, x, labels = (
        Head(widens=False).bfloat16(),
        torch.randn(64, 16).bfloat16(),
        torch.arange(64),
    )
    graph = fxmeta.capture(model, (x.requires_grad_(), labels))
    (loss,) = graph.graph.output_node().all_input_nodes
    loss.target = Autocast(loss.target, "cpu", torch.bfloat16)
    form = fxmeta.annotate(ckptsolve.chunk_loss(fxmeta.annotate(graph)))
    module = ckptsolve.assemble(model, ckptsolve.solve(ckptsolve.linearize(form), budget=2**30))
    want = F.cross_entropy(F.linear(x, model.weight, model.bias).float(), labels)
    assert has_chunked_loss(form)
    torch.testing.assert_close(module(x, labels), want)
    assert errors(model, x, labels, 1.0, module).max() < 0.01
