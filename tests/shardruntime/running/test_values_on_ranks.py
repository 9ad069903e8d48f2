"""Models that look at values, on several ranks, against one process."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxmeta
import shardruntime
from fxmeta.tracing import hinting
from support import models
from support.looking import (
    BOUNDED,
    Experts,
    Tagger,
    assert_same_steps,
    qwen2_vl,
    tagged,
    twins,
    wav2vec2,
)
from support.parity import assert_close, assert_same_gradients, count_plans
from support.ranks import on_ranks, parallel

LOCAL = {"batch": "local", "batch_dims": 0, "strategy": "data"}


def own_rows(batch):
    def cut(x):
        return x.tensor_split(dist.get_world_size())[dist.get_rank()]

    return (
        {n: cut(x) for n, x in batch.items()} if isinstance(batch, dict) else tuple(map(cut, batch))
    )


def uneven_batches():
    counts = ([6] * 4, [3, 2, 0, 0], [0, 0, 0, 1], [1, 0, 4])
    return [tagged(), *(tagged(labelled=each) for each in counts)]


@pytest.mark.parametrize("name", BOUNDED)
@on_ranks(2)
def test_sizes_that_depend_on_values(name):
    for options, own in (({}, tuple), (LOCAL, own_rows)):
        model, plain = twins(Tagger(BOUNDED[name]))
        module = parallel((model, own(tagged(labelled=[2, 1, 3, 1]))), **options)
        assert_same_steps(module, plain, uneven_batches(), own)
        assert count_plans(module) == 1


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@on_ranks(4)
def test_picked_rows_on_two_axes(strategy):
    model, plain = twins(Tagger(BOUNDED["written_back"]))
    module = parallel((model, tagged(5)), mesh=(2, 2), strategy=strategy)
    assert_same_steps(module, plain, [*uneven_batches(), tagged(5), tagged(labelled=[0] * 4)])


@pytest.mark.parametrize("name", ["labelled_tokens", "flattened_first", "by_activation"])
@on_ranks(2)
def test_a_rank_works_on_what_is_picked_from_its_own_rows(name):
    model, plain = twins(Tagger(BOUNDED[name]))
    module, batch = parallel((model, tagged())), tagged(labelled=[6, 6, 1, 0])
    work = []
    for each, given in ((module, batch), (plain, own_rows(batch))):
        with FlopCounterMode(display=False) as counter:
            each(*given)
        work.append(counter.get_total_flops())
    assert work[0] == work[1]


@on_ranks(2)
def test_picked_rows_go_through_a_chunked_loss():
    def loss(net, h, y):
        return F.cross_entropy(net.head(h[y >= 0]), y[y >= 0])

    model, plain = twins(Tagger(loss, head=nn.Linear(8, 4096)))
    module = parallel((model, tagged(length=256)), budget="20MiB")
    assert module.plan.decisions["chunked_loss"]
    counts = ([256] * 4, [0, 1, 0, 0], [100, 3, 0, 7])
    assert_same_steps(module, plain, [tagged(length=256, labelled=each) for each in counts])


@on_ranks(2)
def test_batch_norm_of_nothing_leaves_its_statistics_alone():
    def loss(net, h, y):
        return net.norm(net.b(h[y >= 0])[..., None].expand(-1, -1, 2)).sin().sum() + h.mean()

    model, plain = twins(Tagger(loss, norm=nn.BatchNorm1d(5)))
    batches = [tagged(labelled=counts) for counts in ([0] * 4, [3, 0, 0, 0], [1, 2, 3, 4])]
    assert_same_steps(parallel((model, tagged())), plain, batches)


@on_ranks(2)
def test_plain_numbers_of_local_batches_are_the_whole_batchs():
    def loss(net, h, y):
        pieces = net.b(h[y >= 0]).split((y >= 0).sum(1).tolist())
        return sum(piece.sum().square() for piece in pieces) / int((y >= 0).sum())

    model, plain = twins(Tagger(loss))
    module = parallel((model, own_rows(tagged())), **LOCAL)
    assert_same_steps(module, plain, [tagged(), tagged()], own_rows)


@on_ranks(2)
def test_a_leaf_that_draws_nothing_leaves_the_generator_alone():
    module = parallel((Tagger(lambda net, h, y: net.c(h).sum(), c=Experts()), tagged()))
    batch, before = tagged(), torch.get_rng_state()
    module(*batch).backward()
    assert torch.equal(before, torch.get_rng_state())


@on_ranks(2)
def test_a_mean_of_nothing_is_nan_as_on_one_process():
    module = parallel((Tagger(lambda net, h, y: net.b(h[y >= 0]).mean()), tagged()))
    assert module(*tagged(labelled=[0] * 4)).isnan()


@on_ranks(2)
def test_the_budget_holds_when_one_rank_has_all_that_it_can():
    def loss(net, h, y):
        return net.wide(h[y >= 0]).tanh().square().sum()

    others = fxmeta.measure_peak(lambda: None)
    model = Tagger(loss, wide=nn.Linear(8, 512))
    module = parallel((model, tagged(length=64, labelled=[1, 2, 1])), optimizer=None, measure=True)
    batch = tagged(length=64, labelled=[64, 64, 0])
    peak = fxmeta.measure_peak(lambda: (module(*batch).backward(), module.zero_grad())) - others
    assert peak <= module.plan.peak_bytes


@on_ranks(2)
def test_local_batches_get_back_their_own_picked_rows():
    model, plain = twins(Tagger(lambda net, h, y: net.b(h[y >= 0])))
    module = parallel((model, own_rows(tagged())), **LOCAL)
    for batch in uneven_batches():
        assert_close(module(*own_rows(batch)), plain(*own_rows(batch)))
    for loss in (lambda net, h, y: y.nonzero(), lambda net, h, y: h[y >= 0] / h.max().item()):
        with pytest.raises(ValueError, match=r"picks by value .* batch='global'"):
            parallel((Tagger(loss), own_rows(tagged(labelled=[1, 2, 3, 4]))), **LOCAL)


@pytest.mark.parametrize("is_early", [True, False])
@on_ranks(2)
def test_one_ranks_rows_fail_a_check_and_all_ranks_raise(is_early):
    def loss(net, h, y):
        h = net.norm(h.transpose(1, 2)).transpose(1, 2)
        if y.max() > 4 if is_early else not h.isfinite().all():
            raise FloatingPointError("a bad batch")
        return net.b(h).square().mean()

    model, plain = twins(Tagger(loss, norm=nn.BatchNorm1d(8, affine=False)))
    module = parallel((model, own_rows(tagged())), **LOCAL | {"strategy": "fsdp"})
    x, y = tagged()
    x[-1, 0, 0], y[-1, 0] = torch.nan, 9
    with pytest.raises(FloatingPointError, match="a bad batch"):
        module(*own_rows((x, y)))
    assert_same_steps(module, plain, [tagged()], own_rows)
    assert count_plans(module) == 1


@on_ranks(2)
def test_a_switch_follows_the_whole_batch_and_not_a_ranks_rows():
    def loss(net, h, y):
        h = h.sin() if (y >= 0).sum() > 8 else h.cos()
        return net.b(h * 2 if h[y >= 0].shape[0] > 14 else h).square().mean()

    model, plain = twins(Tagger(loss))
    module = parallel((model, own_rows(tagged(labelled=[6, 6, 0, 1]))), **LOCAL)
    counts = ([6, 6, 0, 1], [3, 0, 2, 2], [3, 3, 3, 3], [6, 0, 6, 6], [0, 0, 4, 4])
    assert_same_steps(module, plain, [tagged(labelled=each) for each in counts], own_rows)


@on_ranks(2)
def test_a_mask_is_all_ones_only_if_every_ranks_is():
    example = models.llama(layers=1)
    full = example.kwargs | {"attention_mask": torch.ones_like(example.kwargs["attention_mask"])}
    last = full | {"attention_mask": full["attention_mask"].clone()}
    last["attention_mask"][-1, :3] = 0
    for first, plans in ((full, 2), (last, 1)):
        model, plain = twins(models.llama(layers=1).model)
        module = parallel((model, (), own_rows(first)), **LOCAL)
        assert_same_steps(module, plain, [full, last, full], own_rows)
        assert count_plans(module) == plans


@on_ranks(2)
def test_checks_and_picks_with_lengths_that_differ_between_ranks():
    def loss(net, h, y):
        assert y.max() < 5
        return F.cross_entropy(net.b(h[y >= 0]), y[y >= 0], reduction="sum")

    model, plain = twins(Tagger(loss))
    module, batches = parallel((model, tagged(2)), **LOCAL), [tagged(2, 6), tagged(2, 3)]
    module(*batches[dist.get_rank()]).backward()
    sum(plain(*batch) for batch in batches).backward()
    assert_same_gradients(module, plain)


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@on_ranks(2)
def test_experts_that_the_example_leaves_out_get_their_gradients(strategy):
    layers = nn.Sequential(Experts(count=6), nn.Linear(8, 64), nn.Linear(64, 8))
    model, plain = twins(Tagger(lambda net, h, y: net.b(net.c(h)).square().mean(), c=layers))
    x, y = tagged()
    module = parallel((model, (x * 0, y)), strategy=strategy)
    assert_same_steps(module, plain, [tagged(), tagged(2, 2)])
    assert "c.* runs as it is" in str(module.plan)


@pytest.mark.parametrize("build", [wav2vec2, qwen2_vl])
@on_ranks(2)
def test_stock_models(build):
    example = build()
    plain = copy.deepcopy(example.model)
    assert_same_steps(parallel(example), plain, [build(seed=1).kwargs])


@on_ranks(2)
def test_images_of_other_sides_run_on_the_same_plan():
    example = models.unet(side=24)
    plain, module = copy.deepcopy(example.model), parallel(example)
    assert_same_steps(module, plain, [tuple(x[..., :16, :20] for x in example.args)])
    assert count_plans(module) == 1


@on_ranks(2)
def test_a_plan_from_meta_runs_as_it_is_on_a_mask_of_ones():
    with torch.device("meta"):
        saved = shardruntime.plan(*models.llama(layers=1), mesh=2, cluster="h100")
    assert "assumes that attention_mask has padding" in str(saved)
    example = models.llama(layers=1)
    example.kwargs["attention_mask"].fill_(1)
    with warnings.catch_warnings(action="error"):
        assert parallel(example, plan=saved, strategy="auto").plan == saved


@pytest.mark.parametrize("build", [models.unet, models.llama])
@on_ranks(2)
def test_a_plan_from_before_sides_and_masks_could_vary_runs_as_it_is(build):
    example = build()
    example.kwargs.get("attention_mask", torch.empty(0)).fill_(1)
    with hinting(is_as_released=True):
        saved = shardruntime.plan(*example, mesh=2, cluster="h100")
    del saved.explanation["values"]
    with warnings.catch_warnings(action="error"):
        assert parallel(example, plan=saved, strategy="auto").plan == saved
    assert "Predicted" in str(saved)


class Windows(nn.Module):
    def forward(self, h):
        return h.as_strided((len(h), 4, 8), (48, 8, 1))


@on_ranks(2)
def test_name_a_module_with_as_strided_as_a_leaf():
    model, plain = twins(Tagger(lambda net, h, y: net.b(net.c(h)).square().mean(), c=Windows()))
    with pytest.raises(ValueError, match=r"Code in c .* leaves="):
        parallel((model, tagged()))
    assert_same_steps(parallel((model, tagged()), leaves=["c"]), plain, [tagged()])
