"""Parity, budget and offloading on real GPUs: `hatch run cuda`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptsolve
import fxmeta
import shardruntime
from support.looking import BOUNDED, Tagger, assert_same_steps, tagged, twins
from support.models import BUILDERS, Example, only_loss
from support.parity import assert_same_gradients, assert_same_step, in_float64, sliced, train
from support.ranks import on_ranks

pytestmark = pytest.mark.cuda
LARGE = dict(layers=8, width=512, heads=8, rows=32, length=512, vocab=8192)


def on_gpu(example):
    kwargs = {name: value.cuda() for name, value in example.kwargs.items()}
    return Example(example.model.cuda(), tuple(x.cuda() for x in example.args), kwargs)


def peak_of(module, example):
    optimizer = torch.optim.AdamW(module.parameters())
    return fxmeta.measure_peak(lambda: train(module, example, optimizer), "cuda")


def test_the_profile_is_the_real_peak():
    example = on_gpu(BUILDERS["gpt2"](**LARGE, use_cache=False))
    predicted = fxmeta.profile(*example, measure=True, output=lambda out: out.loss).peak_bytes
    assert predicted == pytest.approx(peak_of(example.model, example), rel=0.03)


@pytest.mark.parametrize("solver", ["rotor", "pofo"])
def test_one_gpu_keeps_the_budget_and_dropouts_masks(solver):
    example = on_gpu(BUILDERS["gpt2"](**LARGE, dropout=0.1))
    budget = int(0.3 * fxmeta.profile(*example).peak_bytes)
    module = ckptsolve.fit(*example, budget=budget, solver=solver, output=lambda out: out.loss)
    assert (module.plan.offloaded_bytes > 0) == (solver == "pofo")
    assert peak_of(module, example) <= budget
    plain = copy.deepcopy(example.model)
    for side in (module, plain):
        torch.manual_seed(1)
        example.loss(side).backward()
    assert_same_gradients(module, plain)


@pytest.mark.parametrize("name", ["labelled_tokens", "by_activation", "unique", "ctc"])
def test_sizes_that_depend_on_values(name):
    def batch():
        return tuple(x.cuda() for x in tagged())

    model, plain = twins(Tagger(BOUNDED[name]).cuda())
    assert_same_steps(ckptsolve.fit(model, batch(), budget="1GiB"), plain, [batch(), batch()])


def test_a_mask_of_ones_costs_no_more_than_none():
    example = on_gpu(BUILDERS["llama"](layers=2, width=512, heads=8, rows=2, length=2048))
    example.kwargs["attention_mask"].fill_(1)
    bare = {name: x for name, x in example.kwargs.items() if name != "attention_mask"}
    peaks = [
        fxmeta.profile(example.model, (), batch, precision="bf16", measure=True).peak_bytes
        for batch in (example.kwargs, bare)
    ]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.01)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.GRU(256, 256, 2, dropout=0.3) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return x.square().mean()


def test_recomputing_a_recurrent_layer_repeats_its_dropout():
    model, args = Recurrent().cuda(), (torch.randn(256, 256, 256, device="cuda"),)
    keeping = ckptsolve.fit(Recurrent().cuda(), args, budget=None)
    keeping.load_state_dict(model.state_dict())
    tight = ckptsolve.fit(model, args, budget=int(0.7 * keeping.plan.peak_bytes), solver="rotor")
    assert tight.plan.recomputed_seconds > 0
    for side in (tight, keeping):
        torch.manual_seed(1)
        side(*args).backward()
    assert_same_gradients(tight, keeping)


def test_autocast_on_one_gpu():
    example = on_gpu(BUILDERS["llama"]())
    plain = copy.deepcopy(example.model)
    with torch.autocast("cuda", torch.bfloat16):
        module = ckptsolve.fit(*example, budget=None)
        losses = [example.loss(side) for side in (module, plain)]
    torch.autograd.backward(losses)
    assert_same_gradients(module, plain, tolerance=0.03)


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@on_ranks(4, "cuda")
def test_parity_on_two_axes(strategy):
    example = on_gpu(in_float64(BUILDERS["gpt2"]()))
    plain = copy.deepcopy(example.model)
    module = shardruntime.parallelize(*example, mesh=(2, 2), strategy=strategy)
    assert_same_step(module, plain, example)


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
@pytest.mark.parametrize("name", ["llama", "resnet"])
@on_ranks(2, "cuda")
def test_parity_on_two_gpus(name, strategy):
    example = on_gpu(in_float64(BUILDERS[name](rows=6)))
    plain, first = copy.deepcopy(example.model), 3 * dist.get_rank()
    own = sliced(example, slice(first, first + 3))
    module = shardruntime.parallelize(*own, batch="local", strategy=strategy)
    assert_same_step(module, plain, example, own)


@pytest.mark.parametrize("solver", ["rotor", "pofo"])
@on_ranks(2, "cuda")
def test_the_budget_on_two_gpus(solver):
    example = BUILDERS["gpt2"](**LARGE)
    plain, example = copy.deepcopy(example.model), on_gpu(example)
    budget = int(0.15 * fxmeta.profile(*example, device="h100").peak_bytes)
    module = shardruntime.parallelize(
        *example, budget=budget, solver=solver, output=lambda out: out.loss
    )
    assert peak_of(module, example) <= budget
    plain.cuda().load_state_dict({name: t.full_tensor() for name, t in module.state_dict().items()})
    assert_same_step(module, plain, on_gpu(Example(plain, (), example.kwargs)))


MEDIUM = {
    "gpt2": dict(layers=4, width=256, vocab=4096, rows=16, length=256, dropout=0.1),
    "llama": dict(layers=4, width=256, vocab=4096, rows=16, length=256, padded=False),
    "mixtral": dict(layers=4, width=256, vocab=4096, rows=16, length=256),
    "bert": dict(layers=4, width=256, vocab=4096, rows=16, length=256, dropout=0.1),
    "t5": dict(layers=2, width=256, vocab=4096, rows=16, length=256),
    "vit": dict(layers=4, width=256, rows=32, side=128),
    "resnet": dict(depths=(2, 2), width=128, rows=32, side=128),
    "unet": dict(width=32, depth=3, rows=16, side=128),
}


def least_budget(plan, example, **options):
    with pytest.raises(fxmeta.BudgetError) as refusal:
        plan(*example, budget=1, output=only_loss, **options)
    return refusal.value.minimum_bytes


@pytest.mark.parametrize("casting", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", MEDIUM)
def test_the_least_budget_holds_with_the_same_numbers(name, casting):
    example = on_gpu(BUILDERS[name](**MEDIUM[name]))
    with torch.autocast("cuda", torch.bfloat16, enabled=casting, cache_enabled=False):
        budget = least_budget(ckptsolve.fit, example)
        module = ckptsolve.fit(*example, budget=budget, output=only_loss)

    def backward(side):
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.bfloat16, enabled=casting):
            loss = example.loss(side)
        loss.backward()

    optimizer = torch.optim.AdamW(module.parameters())
    peak = fxmeta.measure_peak(lambda: (backward(module), optimizer.step(), optimizer.zero_grad()))
    plain = copy.deepcopy(example.model)
    backward(module)
    backward(plain)
    assert_same_gradients(module, plain, tolerance=0.03 if casting else None)
    assert peak <= budget


def test_compiled_stages_keep_the_budget():
    example = on_gpu(BUILDERS["llama"](**MEDIUM["llama"]))
    budget = int(0.6 * fxmeta.profile(*example).peak_bytes)
    module = ckptsolve.fit(*example, budget=budget, compile=True, output=only_loss)
    assert peak_of(module, example) <= budget
    assert_same_step(module, copy.deepcopy(example.model), example)


@pytest.mark.parametrize("batch", ["global", "local"])
@on_ranks(1, "cuda")
def test_one_nccl_rank(batch):
    example = BUILDERS["llama"](**MEDIUM["llama"])
    plain = copy.deepcopy(example.model)
    budget = int(0.5 * fxmeta.profile(*example, device="h100").peak_bytes)
    module = shardruntime.parallelize(*example, budget=budget, batch=batch, output=only_loss)
    assert peak_of(module, example) <= budget
    plain.cuda().load_state_dict({name: t.full_tensor() for name, t in module.state_dict().items()})
    assert_same_step(module, plain, on_gpu(Example(plain, (), example.kwargs)))
