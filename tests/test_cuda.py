"""Parity, budget and offloading on real GPUs: `hatch run cuda`."""

import contextlib
import copy
import math
import random
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptsolve
import fxmeta
import shardruntime
from ckptsolve.offloading import open_link
from fxmeta.hardware import Stopwatch
from shardruntime.running import Peers, open_mesh
from shardruntime.running.side_group import side_group
from support import offloading
from support.allocator import CachingAllocator
from support.experts import stock_experts
from support.forcing import forced
from support.looking import BOUNDED, Tagger, assert_same_steps, tagged, twins
from support.models import BUILDERS, Example, long_rows, only_loss
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    in_float64,
    sliced,
    train,
)
from support.ranks import COLLECTIVE_TIMEOUT, Pool, on_ranks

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


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
@on_ranks(2, "cuda")
def test_micro_batches_on_two_gpus(strategy):
    example = on_gpu(BUILDERS["gpt2"](**LARGE))
    plain = copy.deepcopy(example.model).cpu()
    module = shardruntime.parallelize(
        *example, strategy=strategy, micro_batches=4, output=only_loss
    )
    assert peak_of(module, example) <= 1.01 * module.plan.peak_bytes
    plain.cuda().load_state_dict({name: t.full_tensor() for name, t in module.state_dict().items()})
    assert_same_step(module, plain, example)


def test_micro_batches_on_one_gpu():
    example = on_gpu(BUILDERS["gpt2"](**LARGE))
    budget = int(0.2 * fxmeta.profile(*example).peak_bytes)
    module = ckptsolve.fit(*example, budget=budget, micro_batches=8, output=only_loss)
    assert peak_of(module, example) <= budget
    assert_same_step(module, copy.deepcopy(example.model), example)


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


def fill_a_small_gpu():
    """The allocator is held to 3 GiB, and told that nothing more is free."""
    sizes = dict(layers=8, width=1024, heads=16, vocab=16384, rows=16, length=2048, padded=False)
    example = BUILDERS["llama"](**sizes)
    example.model.bfloat16()
    example, room, total = on_gpu(example), 3 * 2**30, torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(room / total)
    torch.cuda.mem_get_info = lambda device=None: (room - torch.cuda.memory_reserved(), total)
    module = ckptsolve.fit(*example, budget=None, solver="rotor", output=only_loss)
    assert module.plan.recomputed_seconds > 0 and module.plan.peak_bytes > 0.85 * room
    assert torch.cuda.memory_reserved() < torch.cuda.memory_allocated() + 2**28
    train(module, example, torch.optim.AdamW(module.parameters()), 4)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_the_default_budget_fills_a_gpu_without_running_out():
    with contextlib.closing(Pool(1, "cuda")) as fresh:
        fresh.run(fill_a_small_gpu, {})


def test_a_budget_above_what_is_free_is_lowered():
    example = on_gpu(BUILDERS["mlp"]())
    with pytest.warns(UserWarning, match="has room for now"):
        module = ckptsolve.fit(*example, budget="1TiB")
    assert module.plan.budget < torch.cuda.mem_get_info()[1]


def test_offloading_keeps_the_host_budget_and_pins_while_planning():
    example = on_gpu(BUILDERS["gpt2"](**LARGE))
    budget = int(0.3 * fxmeta.profile(*example).peak_bytes)
    fit = partial(ckptsolve.fit, *example, budget=budget, solver="pofo", output=only_loss)
    limit = fit().plan.offloaded_bytes // 2
    module = fit(host_budget=limit)
    assert limit > 0 and module.plan.offloaded_bytes <= limit
    slabs = list(open_link("cuda")._slabs)
    assert peak_of(module, example) <= budget and open_link("cuda")._slabs == slabs


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_offloaded_weights_keep_the_numbers_and_the_budget(micro_batches):
    example, plain = offloading.wide(width=2048, hidden=4096)
    example, options = on_gpu(example), {"accumulate": True, "measure": True}
    module = offloading.tightest(
        offloading.fit, example, 1.5, micro_batches=micro_batches, **options
    )
    offloading.assert_all_kinds_are_offloaded(module)
    assert peak_of(module, example) <= module.plan.budget
    plain.cuda().load_state_dict(module.state_dict())
    offloading.assert_runs_the_usual_script(module, plain, example)


@on_ranks(2, "cuda")
def test_offloaded_weights_on_two_gpus():
    example, plain = offloading.wide(width=2048, hidden=4096)
    module = offloading.tightest(
        offloading.parallelize, example := on_gpu(example), 1.5, accumulate=True
    )
    offloading.assert_all_kinds_are_offloaded(module)
    offloading.assert_runs_the_usual_script(module, plain.cuda(), example)


def measured_and_real_seconds(op, *tensors):
    """The time that is measured for an op's forward, and its mean in a loop on these tensors."""

    class Op(nn.Module):
        def forward(self, *tensors):
            return op(*tensors)

    graph = fxmeta.annotate(fxmeta.capture(Op(), tensors), measure=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            op(*tensors)
        torch.cuda.synchronize()
    real = sum(event.self_device_time_total for event in profile.key_averages()) / 1e7
    return sum(node.meta["cost"].forward_seconds for node in graph.graph.nodes), real


def test_a_grouped_product_is_measured_with_rows_in_its_groups():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a grouped kernel")
    x, weights = (
        torch.randn(*s, device="cuda").bfloat16() for s in ((2**15, 2048), (8, 2048, 4096))
    )
    ends = torch.arange(1, 9, device="cuda", dtype=torch.int32) * 2**12
    measured, real = measured_and_real_seconds(torch._grouped_mm, x, weights, ends)
    assert measured > real / 4  # Empty groups take a hundredth.


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_lays_its_result_out_as_predicted(dtype, heads_first, masked):
    class Attend(nn.Module):
        def forward(self, x, mask):
            return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    x = torch.randn(2, 128, 4, 64, device="cuda", dtype=dtype).transpose(1, 2)
    x = (x.contiguous() if heads_first else x).requires_grad_()
    args = x, torch.rand(2, 1, 128, 128, device="cuda") < 0.9 if masked else None
    graph = fxmeta.annotate(fxmeta.capture(Attend(), args))
    (result,) = graph.graph.output_node().all_input_nodes
    assert result.meta["spec"].stride == Attend()(*args).stride()


def test_a_loss_of_16_bit_logits_is_chunked_under_autocast():
    model = Classifier().cuda()
    args = torch.randn(4096, 64, device="cuda"), torch.randint(8192, (4096,), device="cuda")
    plain = copy.deepcopy(model)
    with torch.autocast("cuda", torch.bfloat16):
        with pytest.raises(fxmeta.BudgetError) as refusal:
            ckptsolve.fit(model, args, budget=1)
        module = ckptsolve.fit(model, args, budget=refusal.value.minimum_bytes)
        losses = module(*args), plain(*args)
    assert "in chunks" in str(module.plan) and losses[0].dtype == losses[1].dtype
    torch.autograd.backward(losses)
    assert_same_gradients(module, plain, tolerance=0.03)


class Classifier(nn.Linear):
    def __init__(self):
        super().__init__(64, 8192)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


@on_ranks(1, "cuda")
def test_nccl_reduces_complex_gradients():
    rows = torch.randn(1, 5, dtype=torch.complex64, device="cuda")
    mine = torch.empty_like(rows[0])
    Peers(open_mesh("cuda")).transport.reduce_scatter(mine, rows, 0)()
    assert torch.equal(mine, rows[0])


@on_ranks(1, "cuda")
def test_a_side_group_opens_beside_nccl():
    side = side_group(dist.group.WORLD, torch.device("cuda", 0))
    assert side.all_gather_objects("mine") == ["mine"] and side.timeout == COLLECTIVE_TIMEOUT


@on_ranks(2, "cuda")
def test_a_step_on_local_rows_starts_without_waiting_for_the_gpu():
    example = on_gpu(BUILDERS["llama"](padded=False))
    module = shardruntime.parallelize(*example, batch="local", strategy="data", output=only_loss)
    train(module, example, torch.optim.AdamW(module.parameters()), 2)
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    module._dispatcher.plan_for(((), example.kwargs))
    assert not busy.query()


@pytest.mark.parametrize("precision", [None, "bf16"])
@on_ranks(2, "cuda")
def test_fused_norms_keep_the_numbers_and_the_budget(precision):
    example = on_gpu(BUILDERS["llama"](**MEDIUM["llama"]))
    plain = copy.deepcopy(example.model)
    made = shardruntime.plan(
        *example, mesh=2, cluster="h100", strategy="fsdp", precision=precision, output=only_loss
    )
    module = shardruntime.parallelize(*example, plan=made, output=only_loss)
    assert "rms_norm" in str(module._dispatcher.variants[0].graph) and module.plan == made
    for side in (module, plain):
        example.loss(side).backward()
    assert_same_gradients(module, plain, tolerance=0.05 if precision else None)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
@on_ranks(2, "cuda")
def test_adamw_steps_shards_on_gpus(options):
    example = on_gpu(in_float64(BUILDERS["mlp"]()))
    plain = copy.deepcopy(example.model)
    module = shardruntime.parallelize(*example, strategy="fsdp")
    for side in (module, plain):
        train(side, example, torch.optim.AdamW(side.parameters(), **options), 3)
    assert_same_state(module, plain)


def reserve_as_the_model_does():
    rng, model, live = random.Random(0), CachingAllocator(math.inf, expandable=False), {}
    for key in range(300):
        size = int(2 ** rng.uniform(8, 27))
        live[key] = torch.empty(size, dtype=torch.uint8, device="cuda")
        events = [(key, size)] + [(k, 0) for k in live if rng.random() < 0.05]
        model.replay(events)
        for gone, _ in events[1:]:
            del live[gone]
    assert torch.cuda.memory_reserved() == pytest.approx(model.reserved, rel=0.05)


def test_the_model_of_the_allocator_reserves_what_the_real_one_does():
    with contextlib.closing(Pool(1, "cuda")) as fresh:
        fresh.run(reserve_as_the_model_does, {})


def test_a_small_kernel_is_timed_without_its_launch():
    watch, x = Stopwatch(torch.device("cuda")), torch.ones(8, device="cuda")
    for _ in range(20):
        with watch.lap():
            time.sleep(0.0005)
            x.add_(1)
    assert 0 < min(watch.laps) < 0.0005


def assert_close_step(module, plain, example, dtype):
    tolerance = 0.03 if dtype == torch.bfloat16 else 1e-3
    losses = example.loss(module), example.loss(plain)
    for loss in losses:
        loss.backward()
    assert_close(*losses, "the loss", tolerance)
    assert_same_gradients(module, plain, tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["packed window", "padded"])
def test_a_long_mask_runs_in_tiles_or_as_documents(kind, dtype):
    example = on_gpu(long_rows(kind, rows=2, length=8200, width=256))
    plain = copy.deepcopy(example.model.to(dtype))
    module = ckptsolve.fit(*example, budget="20GiB", output=only_loss)
    assert "masked_attention" in str(module.plan.stages.graph.graph)
    assert_close_step(module, plain, example, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["causal", "packed window"])
@on_ranks(2, "cuda")
def test_a_ring_has_the_numbers_of_one_gpu(kind, dtype):
    example = on_gpu(long_rows(kind, length=8200, width=256))
    plain = copy.deepcopy(example.model.to(dtype))
    with forced(attention=["q+k"]):
        module = shardruntime.parallelize(*example, budget="20GiB", output=only_loss)
    assert "ring" in module.plan.explanation["ops"]
    assert_close_step(module, plain, example, dtype)


@pytest.mark.parametrize("way", ["t+e", "e", "h"])
@on_ranks(2, "cuda")
def test_experts_have_the_numbers_of_one_gpu(way):
    example = on_gpu(stock_experts("gpt_oss", width=64, intermediate_size=64, length=64))
    plain = copy.deepcopy(example.model)
    with forced(experts=[way]):
        module = shardruntime.parallelize(*example, budget="4GiB", micro_batches=1)
    assert_close_step(module, plain, example, torch.float32)
