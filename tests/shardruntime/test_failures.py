"""What goes wrong on one rank must raise on all, and lose nothing."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxmeta
import shardruntime
from shardruntime.planner import planning
from shardsolve.search import search
from support.parity import assert_same_step, pair
from support.ranks import Pool, on_ranks


@on_ranks(2)
def test_a_budget_error_names_the_least_budget_and_leaves_the_model():
    example, plain = pair("gpt2", layers=1)
    parameters = list(example.model.parameters())

    def within(budget):
        return shardruntime.parallelize(*example, budget=budget, strategy="fsdp")

    with pytest.raises(fxmeta.BudgetError, match="optimizer state") as refusal:
        within("10KiB")
    assert all(a is b for a, b in zip(parameters, example.model.parameters(), strict=True))
    assert_same_step(example.model, plain, example)
    least = refusal.value.minimum_bytes
    with pytest.raises(fxmeta.BudgetError):
        within(least - 1)
    module = within(least)
    assert module.plan.peak_bytes <= least
    assert_same_step(module, plain, example)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if dist.get_rank() == 0 or x.data_ptr() else x


@on_ranks(2)
def test_mistakes_on_one_rank_raise_on_all():
    rank, x = dist.get_rank(), torch.randn(4, 4)
    with pytest.raises(ValueError, match="disagree on the model's weights"):
        shardruntime.parallelize(nn.Linear(4, 4 + rank), (x,))
    with pytest.raises(ValueError, match=r"disagree on 1\.p: it is 0\.1"):
        shardruntime.parallelize(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1 + 0.1 * rank)), (x,))
    with pytest.raises(ValueError, match="disagree on the shapes of the batch"):
        shardruntime.parallelize(nn.Linear(4, 4), (x[rank:],))
    with pytest.raises(fxmeta.CaptureError, match="address"):
        shardruntime.parallelize(Branching(4, 4), (x,))
    with pytest.raises(ValueError, match="38G"):
        shardruntime.parallelize(nn.Linear(4, 4), (x,), budget="38G" if rank else "38GiB")
    with pytest.raises(ValueError, match="matches no parameter"):
        shardruntime.parallelize(nn.Linear(4, 4), (x,), mesh=2, pins={"wieght": "S0"})


@on_ranks(2)
def test_bad_arguments():
    model, args = nn.Linear(4, 4), (torch.randn(4, 4),)
    for options, message in [
        ({"mesh": (2, 2)}, "has 4 devices, and this job has 2"),
        ({"strategy": "zero"}, "strategy must be one of"),
        ({"batch": "mine"}, "batch must be"),
        ({"precision": "int8"}, "precision must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            shardruntime.parallelize(model, args, **options)
    module = shardruntime.parallelize(model, args)
    with pytest.raises(ValueError, match="sharded already"):
        shardruntime.parallelize(module, args)


def die_before_backward():
    example, _ = pair("mlp")
    loss = example.loss(shardruntime.parallelize(*example, strategy="fsdp", measure=False))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(1)
    loss.backward()


def test_a_dead_rank_fails_the_other():
    pool = Pool(2, timeout=timedelta(seconds=30))
    try:
        pool.start(die_before_backward, {})
        assert pool.pipes[0].poll(120)
        assert "loss.backward()" in pool.pipes[0].recv()
    finally:
        pool.close()


SHORT_TIMEOUT = timedelta(seconds=4)


@on_ranks(2)
def test_waiting_ranks_outlast_a_solve_that_is_longer_than_the_groups_timeout():
    solve_ilp = search.solve_ilp

    def slow_at_first(*args):
        search.solve_ilp = solve_ilp
        time.sleep(1.5 * SHORT_TIMEOUT.total_seconds())
        return solve_ilp(*args)

    example, plain = pair("mlp", width=24)
    shardruntime.parallelize(
        *pair("mlp", width=20)[0], measure=False
    )  # Imports, with time to spare.
    group = dist.new_group(timeout=SHORT_TIMEOUT)
    mesh = dist.device_mesh.DeviceMesh.from_group(group, "cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "solve_ilp", slow_at_first)
        patch.setattr(planning, "load_cached", lambda *_: None)
        module = shardruntime.parallelize(*example, mesh=mesh, measure=False)
    assert_same_step(module, plain, example)
