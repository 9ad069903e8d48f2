"""The joint search, from descriptions."""

import itertools
import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import ckptsolve
import fxmeta
import shardruntime
import shardsolve
from shardruntime.planner import planning
from shardruntime.planner.restoring import restored
from shardruntime.running.executor import RankExecutor
from shardruntime.running.ops import StepFrame
from shardruntime.running.transport import GroupTransport
from support.models import BUILDERS, llama_3, only_loss


@pytest.fixture(scope="module")
def example():
    return llama_3("8B", layers=4, vocab=8192, rows=16)


def plan(example, budget, **options):
    return shardruntime.plan(
        *example, mesh=8, cluster="h100", budget=budget, output=only_loss, **options
    )


def test_more_memory_is_never_slower_and_the_least_budget_succeeds(example):
    with pytest.raises(
        fxmeta.BudgetError, match=r"weights .* optimizer state .* activations"
    ) as refusal:
        plan(example, "1GiB")
    least = refusal.value.minimum_bytes
    plans = [plan(example, int(least * 1.6**i)) for i in range(4)]
    assert all(found.peak_bytes <= found.budget for found in plans)
    assert all(a.seconds >= b.seconds for a, b in itertools.pairwise(plans))
    assert plans[0].seconds > 1.1 * plans[-1].seconds
    assert plans[2].seconds <= plan(example, plans[2].budget, strategy="fsdp").seconds


def test_the_joint_plan_beats_sharding_first_and_checkpointing_afterwards():
    """Short of memory, sharding alone pays in collectives for what recomputing gets cheaply."""
    example = llama_3(
        "8B", layers=4, width=2048, hidden=6144, heads=16, vocab=8192, rows=8, length=2048
    )
    graph, cluster = (
        fxmeta.capture(*example, output=only_loss),
        shardsolve.describe_cluster("rtx4090"),
    )
    fastest = shardsolve.solve(graph, mesh=8, cluster=cluster)
    budget = int(0.62 * fastest.peak_bytes)
    joint = shardruntime.plan(
        *example, mesh=8, cluster=cluster, budget=budget, output=only_loss, solver="rotor"
    )

    def then_checkpoint(sharding):
        local = shardruntime.apply_sharding(graph, sharding, cluster)
        stages = ckptsolve.linearize(shardruntime.annotate_communication(local, cluster))
        try:
            return shardruntime.plan_overlap(
                ckptsolve.solve(stages, budget=budget), budget=budget
            ).seconds
        except fxmeta.BudgetError:
            return math.inf

    try:
        fitted = shardsolve.solve(graph, mesh=8, cluster=cluster, budget=budget)
    except fxmeta.BudgetError as refusal:
        fitted = shardsolve.solve(graph, mesh=8, cluster=cluster, budget=refusal.minimum_bytes)
    assert joint.seconds < 0.97 * min(then_checkpoint(fastest), then_checkpoint(fitted))


def test_collectives_are_merged_and_hidden_within_the_budget(example):
    graph = fxmeta.capture(*example, output=only_loss)
    sharding = shardsolve.solve(graph, mesh=8, cluster="h100", strategy="fsdp")
    local = shardruntime.annotate_communication(
        shardruntime.apply_sharding(graph, sharding, "h100"), "h100"
    )
    schedule = ckptsolve.solve(ckptsolve.linearize(local), budget=2**36)
    roomy, cramped = (shardruntime.plan_overlap(schedule, budget=budget) for budget in (2**36, 0))
    assert not cramped.buckets and cramped.peak_bytes == schedule.peak_bytes
    assert roomy.seconds < cramped.seconds
    for backward in (False, True):
        buckets = [bucket for bucket in roomy.buckets if bucket.backward == backward]
        assert any(len(bucket.nodes) > 1 for bucket in buckets)
        assert sum(bucket.start < bucket.finish for bucket in buckets) > 0.8 * len(buckets)


def test_a_repeated_run_uses_the_cache(monkeypatch):
    example = BUILDERS["mlp"](width=48)
    monkeypatch.setattr(planning, "registered", dict)
    first = shardruntime.plan(*example, mesh=2, cluster="a100")
    monkeypatch.setattr(planning, "search", None)
    assert shardruntime.plan(*example, mesh=2, cluster="a100") == first
    with pytest.raises(TypeError):
        shardruntime.plan(*example, mesh=2, cluster="a100", optimizer=torch.optim.SGD)


class Logging(GroupTransport):
    def __init__(self, mesh):
        super().__init__(mesh)
        self.log = []
        for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all"):
            setattr(self, name, self.logged(name, getattr(self, name)))

    def logged(self, name, start):
        def collective(*args):
            self.log.append(
                (name, *((a.shape, a.dtype) if torch.is_tensor(a) else a for a in args))
            )
            return start(*args)

        return collective


def test_a_64_rank_llama_8b_step_sends_the_same_on_every_rank():
    example = llama_3("8B", rows=64)
    made = shardruntime.plan(
        *example, mesh=(8, 8), cluster="h100", budget="70GiB", output=only_loss
    )
    graph = fxmeta.capture(*example, output=only_loss)
    program = RankExecutor(*restored(graph, made, made.cluster.device, torch.optim.AdamW), made)
    stored, logs = program.graph.meta["sharding"].stored, []
    for rank in (0, 45):
        torch.distributed.init_process_group("fake", rank=rank, world_size=64, store=FakeStore())
        try:
            mesh = torch.distributed.init_device_mesh("cpu", (8, 8))
            frame = StepFrame(
                graph.meta["signature"].example, (8, 8), mesh.get_coordinate(), Logging(mesh)
            )
            with FakeTensorMode(allow_non_fake_inputs=True):
                weights = {
                    name: torch.empty(
                        frame.shape(t.shape, stored.get(name, ())),
                        dtype=t.dtype,
                        requires_grad=t.requires_grad,
                    )
                    for name, t in (*graph.named_parameters(), *graph.named_buffers())
                }
                tokens = torch.empty(64, 4096, dtype=torch.int64)
                program.run(frame, [tokens, tokens], weights)[0].backward()
            assert all(weights[name].grad.shape == weights[name].shape for name in stored)
            logs.append(frame.transport.log)
        finally:
            torch.distributed.destroy_process_group()
    assert logs[0] == logs[1] and len(logs[0]) > 100
