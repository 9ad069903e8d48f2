"""`no_sync()` saves reductions where there is room, and never changes a gradient's value."""

from contextlib import nullcontext

import pytest
import torch

import fxmeta
from shardruntime.running.deferring import CAN_WAIT
from support.models import BUILDERS
from support.parity import assert_close, assert_same_gradients, assert_same_state, pair, sliced
from support.ranks import bytes_sent, on_ranks, parallel


def accumulate(module, example, batches=3, syncs_last=True):
    for index in range(batches):
        is_quiet = hasattr(module, "no_sync") and not (syncs_last and index == batches - 1)
        with module.no_sync() if is_quiet else nullcontext():
            example.loss(module).backward()


@pytest.mark.skipif(not CAN_WAIT, reason="this torch reduces every time")
@pytest.mark.parametrize(("strategy", "micro_batches"), [("data", 1), ("fsdp", 1), ("fsdp", 2)])
@on_ranks(2)
def test_three_batches_are_reduced_once(strategy, micro_batches):
    example, plain = pair("gpt2")
    options = {"accumulate": True, "output": lambda out: out.loss, "micro_batches": micro_batches}
    module = parallel(example, strategy=strategy, **options)
    sent = []
    for batches in (1, 3):
        module.zero_grad()
        with bytes_sent(module) as counts:
            accumulate(module, example, batches)
        sent.append(counts["all_reduce"] + counts["reduce_scatter"])
    assert sent[1] <= 1.01 * sent[0]
    accumulate(plain, example)
    assert_same_gradients(module, plain)
    assert all(p.grad.placements == p.placements for p in module.parameters())


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
@on_ranks(2)
def test_gradients_that_wait_have_their_value(strategy):
    example, plain = pair("mlp")
    module = parallel(example, strategy=strategy, accumulate=True)
    found = []
    for side in (module, plain):
        optimizer = torch.optim.AdamW(side.parameters())
        accumulate(side, example, 1, syncs_last=False)
        optimizer.zero_grad()
        accumulate(side, example, 2, syncs_last=False)
        found.append(torch.nn.utils.clip_grad_norm_(side.parameters(), 0.01))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        accumulate(side, example, 2)
        optimizer.zero_grad()
        accumulate(side, example, 1, syncs_last=False)
        found.append(torch.autograd.grad(example.loss(side), side.blocks[0][0].weight)[0])
        side.blocks[1][0].weight.register_hook(lambda gradient: 2 * gradient)
        accumulate(side, sliced(example, slice(3)), 2)
    assert_close(found[0], found[2])
    assert_close(found[1], found[3])
    assert_same_gradients(module, plain)
    assert_same_state(module, plain)


@on_ranks(2)
def test_without_room_shards_are_reduced_at_once():
    with pytest.raises(fxmeta.BudgetError) as refusal:
        parallel(BUILDERS["mlp"](width=256), accumulate=True, budget=1)
    example = BUILDERS["mlp"](width=256)
    module = parallel(example, accumulate=True, budget=refusal.value.minimum_bytes)
    accumulate(module, example, 1, syncs_last=False)
    assert all(p.grad.placements == p.placements for p in module.parameters())


@pytest.mark.parametrize(("strategy", "micro_batches"), [("data", 2), ("fsdp", 1)])
@on_ranks(2)
def test_gradients_that_wait_take_any_change(strategy, micro_batches):
    def penalize(side):
        penalty = side.blocks[0][0].weight.square().sum()
        getattr(penalty, "full_tensor", penalty.clone)().backward()

    changes = (
        penalize,
        lambda side: torch.nn.utils.clip_grad_value_(side.parameters(), 0.001),
        lambda side: torch._foreach_add_([p.grad for p in side.parameters()], 0.1),
        lambda side: [p.grad.data.add_(p.data, alpha=0.1) for p in side.parameters()],
    )
    example, plain = pair("mlp")
    module = parallel(example, strategy=strategy, accumulate=True, micro_batches=micro_batches)
    for change in changes:
        for side in (module, plain):
            side.zero_grad()
            accumulate(side, example, 2, syncs_last=False)
            change(side)
            accumulate(side, example, 2)
        assert_same_gradients(module, plain)
