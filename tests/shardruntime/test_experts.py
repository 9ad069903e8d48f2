"""Mixtures of experts on real ranks."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxmeta
import shardruntime
import shardsolve
from shardsolve.spmd import registry
from support.experts import LoopedExperts, Routed, looped_rule, stock_experts, windowed_experts
from support.forcing import forced, least_budget
from support.models import Example, only_loss
from support.parity import (
    assert_same_step,
    count_plans,
    sliced,
    train,
)
from support.ranks import on_ranks, parallel

WAYS = {"t+e": "sent", "e": "placed", "h": "hidden", "t": "routed", "R": "routed"}


def planned(example, *ways, **options):
    """The module, and a copy of the model to train as it is."""
    plain = copy.deepcopy(example.model)
    with forced(experts=ways):
        module = parallel(example, **{"micro_batches": 1} | options)
    assert set(module.plan.explanation["ops"]) >= {WAYS[way] for way in ways}
    return module, plain


@pytest.mark.parametrize(
    ("name", "way"),
    [("mixtral", "e"), ("qwen3_moe", "t"), ("deepseek_v3", "t+e"), ("gpt_oss", "h")],
)
@on_ranks(2)
def test_stock_models_have_the_numbers_of_one_process(name, way):
    example = stock_experts(name)
    module, plain = planned(example, way)
    assert_same_step(module, plain, example)
    # One rank has no rows, and most experts get no token.
    assert_same_step(module, plain, sliced(example, slice(1), 3))
    assert "predicted for even routing" in str(module.plan)


def test_ways_mix_over_two_axes_and_a_saved_plan_runs():
    options = dict(mesh=(2, 2), cluster="cpu", strategy="fsdp", micro_batches=1)
    with forced(experts=("t+e", "h"), attention=("R", "q+k"), masks_from=16):
        made = shardruntime.plan(*windowed_experts(), **options)
    assert made.explanation["ops"] == ["hidden", "ring", "routed", "sent", "tiled"]
    check_the_saved_plan(data=made.to_dict())


@on_ranks(4)
def check_the_saved_plan(data):
    example = windowed_experts()
    plain, saved = copy.deepcopy(example.model), shardruntime.Plan.from_dict(data)
    module = shardruntime.parallelize(*example, plan=saved, measure=False)
    assert module.plan == saved
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_the_peak_holds_when_every_token_goes_to_one_ranks_experts():
    check_the_worst_routing(2, is_tight=False)


@on_ranks(4)
def test_so_does_the_least_budget_which_recomputes():
    check_the_worst_routing(4, is_tight=True)


def check_the_worst_routing(ranks, is_tight):
    others, x = fxmeta.measure_peak(lambda: None), torch.randn(2048, 64)
    even = torch.arange(2 * len(x)).view(-1, 2) % 8
    example = Example(Routed(layers=3), (x, even))
    options = dict(mesh=ranks, measure=True, solver="rotor", cluster="cpu")
    budget = least_budget(partial(planned, example, "t+e", **options)) if is_tight else None
    module, plain = planned(example, "t+e", budget=budget, **options)
    assert (module.plan.explanation["recomputed_share"] > 0) == is_tight
    routings = [even, even % 2, even % 2 + 6, even * 0]
    for chosen in routings:
        assert_same_step(module, plain, Example(plain, (x, chosen)))
    del plain, chosen
    optimizer, peaks = torch.optim.AdamW(module.parameters()), []
    while routings:
        batch = Example(module, (x, routings.pop()))
        peak = fxmeta.measure_peak(lambda batch=batch: train(module, batch, optimizer))
        peaks.append(peak - others - even.nbytes * len(routings))
    predicted, highest = module.plan.peak_bytes, torch.tensor(max(peaks))
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    assert 0.95 * predicted < highest <= predicted, (peaks, predicted)
    assert module.plan.peak_bytes <= module.plan.budget and count_plans(module) == 1


@on_ranks(2)
def test_local_batches_of_unequal_lengths_send_their_tokens():
    example, rank = stock_experts("mixtral"), dist.get_rank()
    own = sliced(example, slice(2 * rank, 2 * rank + 2), (12, 8)[rank])
    plain = copy.deepcopy(example.model)
    with forced(experts=["t+e"]):
        module = parallel(own, strategy="auto", batch="local", output=only_loss)
    assert "sent" in module.plan.explanation["ops"]
    assert_same_step(module, plain, example, own)


@on_ranks(2)
def test_micro_batches_keep_the_balancing_loss_of_the_whole_batch():
    example = stock_experts("qwen3_moe")
    module, plain = planned(example, "t+e", micro_batches=2, output=only_loss)
    assert module.plan.micro_batches == 2
    assert_same_step(module, plain, example)


@on_ranks(4)
def test_each_stage_of_a_pipeline_sends_tokens_among_its_ranks():
    example = stock_experts("mixtral", layers=2, rows=8)
    options = dict(mesh=(2, 2), strategy="pipeline", micro_batches=2, output=only_loss)
    module, plain = planned(example, "R", "t+e", **options)
    assert module.plan.pipeline_stages == 2
    assert_same_step(module, plain, example)


class OwnBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), LoopedExperts()

    def forward(self, x, shift):
        gates, chosen = (self.router(x) + shift).softmax(-1).topk(2)
        return self.experts(gates, x, chosen).square().mean()


@pytest.mark.parametrize("options", [{}, {"micro_batches": 2}])
@on_ranks(2)
def test_a_users_block_is_placed_by_its_rule(options):
    x, crowded = torch.randn(12, 8), torch.tensor([9.0, 9, 0, 0]).expand(12, 4).clone()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_rules", registry.registered())
        shardsolve.register_rule(LoopedExperts)(looped_rule)
        example = Example(OwnBlock(), (x, crowded * 0))
        module, plain = planned(example, "t+e", leaves=[LoopedExperts], **options)
    for shift in (crowded * 0, crowded):
        assert_same_step(module, plain, Example(plain, (x, shift)))


@pytest.mark.parametrize("change", ["has a hook", "has been assigned a forward"])
@on_ranks(2)
def test_a_users_block_runs_whole_once_it_does_more_than_its_rule(change):
    example = Example(OwnBlock(), (torch.randn(12, 8), torch.zeros(12, 4)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_rules", registry.registered())
        shardsolve.register_rule(LoopedExperts)(looped_rule)
        module, plain = planned(example, "t+e", leaves=[LoopedExperts])
        for block in (example.model.experts, plain.experts):
            if "hook" in change:
                block.register_forward_hook(lambda module, args, result: 2 * result)
            else:
                block.forward = lambda *args, block=block: 2 * LoopedExperts.forward(block, *args)
        with pytest.warns(UserWarning, match=f"experts runs whole on every rank: it {change}"):
            assert_same_step(module, plain, example)
