"""Micro-batches and pipelines on real ranks, against one process on the whole batch."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fxmeta
import shardruntime
import shardsolve
from fxmeta.calls import plan_again
from shardsolve.spmd import registry
from support.models import BUILDERS, Example, only_loss
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    count_plans,
    pair,
    sliced,
    train,
)
from support.ranks import bytes_sent, on_ranks, parallel
from support.row_models import ONE_NUMBER, ROWS_MEET, entropy, row_example

ENDINGS = ONE_NUMBER | ROWS_MEET
ON_RANKS = (
    "two terms", "own labels", "weight decay", "time first", "others' labels", "a buffer", "checks",
    "contrastive", "balancing", "picked",
)  # fmt: skip


def own_rows(example, counts):
    start = sum(counts[: dist.get_rank()])
    return sliced(example, slice(start, start + counts[dist.get_rank()]))


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("gpt2", "fsdp"), ("llama", "tensor"), ("vit", "data"),
        ("llama", "pipeline"), ("unet", "pipeline"),
    ],
)  # fmt: skip
@on_ranks(2)
def test_stock_models(name, strategy):
    example, plain = pair(name, rows=7)
    module = parallel(example, strategy=strategy, micro_batches=3)
    assert module.plan.micro_batches == 3
    assert module.plan.pipeline_stages == (2 if strategy == "pipeline" else 1)
    for batch in (example, sliced(example, slice(4), 9), sliced(example, slice(1))):
        assert_same_step(module, plain, batch)
    assert count_plans(module) == 1
    with torch.no_grad():
        assert_close(example.loss(module.eval()), example.loss(plain.eval()))


@pytest.mark.parametrize(("strategy", "batch"), [("fsdp", "global"), ("pipeline", "local")])
@on_ranks(2)
def test_losses_of_every_kind(strategy, batch):
    for name in ON_RANKS:
        example, plain = row_example(ENDINGS[name])
        own = own_rows(example, [5, 5]) if batch == "local" else example
        module = parallel(own, strategy=strategy, batch=batch, micro_batches=4)
        assert_same_step(module, plain, example, own)
        smaller = sliced(example, slice(5))
        assert_same_step(
            module, plain, smaller, own_rows(smaller, [4, 1]) if batch == "local" else None
        )


@pytest.mark.parametrize("batch", ["global", "local"])
@pytest.mark.parametrize("strategy", ["data", "pipeline"])
@on_ranks(2)
def test_a_loss_outside_with_inputs_that_need_gradients(strategy, batch):
    example, plain = row_example(lambda m, h, y: h)
    x, labels = example.args
    rows = slice(5 * dist.get_rank(), 5 * dist.get_rank() + 5) if batch == "local" else slice(None)
    args = x[rows].clone().requires_grad_(), labels[rows]
    module = parallel(Example(example.model, args), strategy=strategy, batch=batch, micro_batches=2)
    output, expected = module(*args), plain(x.requires_grad_(), labels)
    assert_close(output, expected[rows])
    for found in (output, expected):
        (3 * found.square().mean()).backward()
    assert_close(args[0].grad, x.grad[rows])
    assert_same_gradients(module, plain)


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
@on_ranks(2)
def test_local_batches_of_unequal_lengths(strategy):
    example, plain = pair("llama", rows=8)
    module = parallel(own_rows(example, [4, 4]), strategy=strategy, batch="local", micro_batches=4)
    example.kwargs["labels"][4:, 11:] = -100
    example.kwargs["attention_mask"][4:, 11:] = 0
    own = sliced(own_rows(example, [4, 4]), length=11 if dist.get_rank() else None)
    assert_same_step(module, plain, example, own)


@pytest.mark.parametrize(("mesh", "batch"), [((4,), "global"), ((2, 2), "local")])
@on_ranks(4)
def test_more_stages_and_sharded_stages(mesh, batch):
    """The embedding is tied, and the encoder's output passes through stages."""
    example, plain = pair("t5", rows=8, layers=1)
    own = own_rows(example, [2] * 4) if batch == "local" else example
    module = parallel(own, mesh=mesh, strategy="pipeline", batch=batch, micro_batches=4)
    assert module.plan.pipeline_stages == mesh[0]
    assert_same_step(module, plain, example, own)
    smaller = sliced(example, slice(5), 9)
    assert_same_step(
        module, plain, smaller, own_rows(smaller, [2, 1, 1, 1]) if batch == "local" else None
    )


@on_ranks(4)
def test_stages_that_split_their_weights_too():
    example, plain = pair("llama", rows=4)
    pins = {"*.mlp.up_proj": "S1,S0", "*.mlp.down_proj": "S0,S1", "*.o_proj": "R,S1"}
    module = parallel(example, mesh=(2, 2), strategy="pipeline", micro_batches=4, pins=pins)
    assert module.plan.layouts["model.layers.1.mlp.up_proj.weight"] == "S1,S0"
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_a_pipelines_backward_from_other_outputs():
    example, plain = pair("gpt2", output_hidden_states=True)
    module = parallel(example, strategy="pipeline", micro_batches=2)
    for pick in (
        lambda x: x.loss + x.logits.mean(),
        lambda x: x.hidden_states[1].square().sum(),
        only_loss,
    ):
        for side in (module, plain):
            side.zero_grad()
            pick(side(**example.kwargs)).backward()
        assert_same_gradients(module, plain)


@on_ranks(2)
def test_the_first_graph_is_planned_again_as_it_was():
    example, plain = pair("gpt2")
    module = parallel(example, strategy="pipeline", micro_batches=2)
    peak = module.plan.peak_bytes
    plan_again(module, training=True)
    assert_same_step(module, plain, example)
    assert module.plan.peak_bytes == peak


@on_ranks(2)
def test_frozen_stages_and_lower_precision():
    example = BUILDERS["llama"](layers=4)
    for frozen in (example.model.model.embed_tokens, example.model.model.layers[:3]):
        frozen.requires_grad_(False)
    plain = copy.deepcopy(example.model)
    module = parallel(example, strategy="pipeline", precision="bf16", micro_batches=2)
    for side in (module, plain):
        example.loss(side).backward()
    assert_same_gradients(module, plain, 5e-2)


@on_ranks(2)
def test_each_stage_and_micro_batch_draws_its_own_masks():
    class Masks(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(2))

        def forward(self, x):
            first = nn.functional.dropout(self.layers[0](x))
            return first, nn.functional.dropout(self.layers[1](first))

    x = torch.randn(4, 256).double()
    module = parallel(Example(Masks().double(), (x,)), strategy="pipeline", micro_batches=4)
    first, second = module(x)
    second.sum().backward()
    assert_close(module.layers[1].bias.grad, 2.0 * (second != 0).sum(0).double())
    masks = torch.cat([first, second, *module(x)]) != 0
    assert len(masks.unique(dim=0)) == 16


@on_ranks(2)
def test_a_checkpoint_goes_from_a_pipeline_to_a_plan_without_stages(tmp_path):
    folder = [tmp_path]
    dist.broadcast_object_list(folder)
    example, plain = pair("gpt2")
    modules = [
        parallel(example, strategy="pipeline"),
        parallel(pair("gpt2", seed=1)[0], strategy="tensor"),
    ]
    first, second, expected = (torch.optim.AdamW(m.parameters()) for m in (*modules, plain))
    train(modules[0], example, first, 2)
    dcp.save(dict(enumerate_state(modules[0], first)), checkpoint_id=folder[0])
    state = dict(enumerate_state(modules[1], second))
    dcp.load(state, checkpoint_id=folder[0])
    set_state_dict(
        modules[1], second, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_close(train(modules[1], example, second, 2), train(plain, example, expected, 4)[2:])
    assert_same_state(modules[1], plain, 1e-4)


def enumerate_state(module, optimizer):
    return zip(("model", "optimizer"), get_state_dict(module, optimizer), strict=True)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
@on_ranks(2)
def test_weights_travel_once_a_step_where_there_is_room(strategy):
    sent = []
    for count in (1, 4):
        example = BUILDERS["llama"](rows=8, width=128)
        module = parallel(example, strategy=strategy, micro_batches=count, output=only_loss)
        with bytes_sent(module) as counts:
            example.loss(module).backward()
        sent.append(counts.total())
    assert sent[1] <= 1.01 * sent[0]


@pytest.mark.parametrize(
    ("strategy", "share", "options"),
    [
        ("fsdp", 1.0, {"precision": "bf16"}), ("fsdp", 0.0, {}),
        ("pipeline", 1.0, {}), ("pipeline", 0.2, {"accumulate": True}),
    ],
)  # fmt: skip
@on_ranks(2)
def test_the_budget_is_each_ranks_real_peak(strategy, share, options):
    """`share` is of the way from the least budget to the ideal plan's peak."""

    def planned(budget):
        example = BUILDERS["gpt2"](rows=8, length=128, width=128, layers=2, vocab=512)
        settings = dict(strategy=strategy, micro_batches=4, output=only_loss, measure=True)
        return example, parallel(example, budget=budget, solver="rotor", **settings, **options)

    with pytest.raises(fxmeta.BudgetError) as refusal:
        planned(1)
    least = refusal.value.minimum_bytes
    del refusal  # It holds a whole model.
    budget = int(least + share * (planned("1GiB")[1].plan.peak_bytes - least)) if share else least
    example, module = planned(budget)
    optimizer = torch.optim.AdamW(module.parameters())

    def step():
        for _ in range(1 + module.plan.accumulate):
            example.loss(module).backward()
        optimizer.step()
        optimizer.zero_grad()

    peak = torch.tensor(fxmeta.measure_peak(step))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    assert module.plan.peak_bytes <= budget
    assert peak <= 1.005 * module.plan.peak_bytes <= 1.1 * peak, (peak, module.plan.peak_bytes)


@pytest.mark.parametrize("strategy", ["fsdp", "pipeline"])
@on_ranks(2)
def test_a_plan_from_a_description_runs_with_no_search(strategy):
    example, plain = pair("gpt2")
    made = shardruntime.plan(*example, mesh=2, cluster="a100", strategy=strategy, micro_batches=2)
    saved = shardruntime.Plan.from_dict(made.to_dict())
    with pytest.raises(ValueError, match="made for micro_batches=2"):
        parallel(example, strategy="auto", plan=saved, micro_batches=4)
    with warnings.catch_warnings(action="error"):
        module = parallel(example, strategy="auto", plan=saved)
    assert module.plan == made
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_the_users_code_is_split_if_its_rule_allows():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient.clamp(-0.01, 0.01)

    example, plain = row_example(
        lambda m, h, y: entropy(m.second(h), y), lambda m, h, y: Doubled.apply(h)
    )
    with pytest.raises(ValueError, match=r"Doubled in .* runs as it is"):
        parallel(example, micro_batches=2)
    shardsolve.register_rule(Doubled)(lambda op: op.factors("... -> ..."))
    try:
        module = parallel(example, micro_batches=2)
        for side in (module, plain):
            (100 * example.loss(side)).backward()
        assert_same_gradients(module, plain)
    finally:
        del registry._rules[Doubled]


@on_ranks(2)
def test_what_cant_be_split_is_refused_and_leaves_the_model_whole():
    example = BUILDERS["resnet"]()
    with pytest.raises(ValueError, match=r"strategy='pipeline' can't .*batch_norm in"):
        parallel(example, strategy="pipeline")
    with pytest.raises(ValueError, match=r"micro_batches=2 can't .*batch_norm in"):
        parallel(example, micro_batches=2)
    assert all(type(p) is nn.Parameter for p in example.model.parameters())
    example = BUILDERS["mlp"]()
    with pytest.raises(ValueError, match="first mesh axis, which has one rank"):
        parallel(example, mesh=(1, 2), strategy="pipeline")
    with pytest.raises(ValueError, match="a multiple of the number of stages"):
        parallel(example, strategy="pipeline", batch="local", micro_batches=3)
    with pytest.raises(ValueError, match="each rank's batch has only 8"):
        parallel(example, batch="local", micro_batches=9)


@pytest.mark.parametrize(("strategy", "mesh"), [("fsdp", 4), ("pipeline", (2, 2))])
@on_ranks(4)
def test_a_second_backward_reaches_every_weight(strategy, mesh):
    example, plain = pair("mlp", rows=8)
    module = parallel(example, strategy=strategy, mesh=mesh, micro_batches=2)
    for side in (module, plain):
        loss = example.loss(side)
        torch.autograd.grad(loss, side.blocks[0][0].weight, retain_graph=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A second backward")
            loss.backward(retain_graph=True)
            (3 * loss).backward()
    assert_same_gradients(module, plain)
