"""The joint search, from descriptions."""

import contextlib
import dataclasses
import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import ckptsolve
import fxmeta
import shardruntime
import shardsolve
from ckptsolve.staging.branching import fastest_plan
from fxmeta.costing import resting_memory
from shardruntime.planner import choosing, planning
from shardruntime.planner.request import described_request
from shardruntime.planner.search import plan_tree, shardings_for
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
    plans = [plan(example, int(least * 1.6**i)) for i in (0, 2, 3)]
    assert all(found.peak_bytes <= found.budget for found in plans)
    assert all(a.seconds >= b.seconds for a, b in itertools.pairwise(plans))
    assert plans[0].seconds > 1.1 * plans[-1].seconds
    assert plans[1].seconds <= plan(example, plans[1].budget, strategy="fsdp").seconds


def tree_of(example, mesh, cluster):
    graph = fxmeta.capture(*example, output=only_loss)
    request = described_request(mesh, None, cluster, None, pins=None)
    return plan_tree(graph, request, list(itertools.chain(*shardings_for(graph, request).values())))


def all_leaves(branch):
    return [branch] if branch.plan else [x for child in branch.children for x in all_leaves(child)]


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_no_sharding_is_passed_over_whose_optimizer_step_fits(precision):
    example = BUILDERS["gpt2"](
        layers=1
    )  # It has tied weights, and three ranks split them unevenly.
    example.model.transformer.wpe.requires_grad_(False)
    example.model.unused = torch.nn.Linear(512, 512)
    graph = fxmeta.capture(*example, output=only_loss, precision=precision)
    request = described_request(3, None, "h100", None, pins=None)
    shardings = list(itertools.chain(*shardings_for(graph, request).values()))
    for sharding, branch in zip(
        shardings, plan_tree(graph, request, shardings).children, strict=True
    ):
        local = shardruntime.apply_sharding(graph, sharding, request.cluster)
        resting = resting_memory(shardruntime.annotate_communication(local, request.cluster))
        assert 0.8 * resting.optimizer_peak < branch.children[0].nbytes <= resting.optimizer_peak


@pytest.mark.parametrize("cluster", ["h100", "rtx4090"])
def test_the_bounds_hold_and_the_search_equals_exhaustive_search(cluster):
    root = tree_of(llama_3("8B", layers=1, vocab=8192, rows=8, length=1024), 4, cluster)
    limits = [int(2**30 * 1.2**i) for i in range(12)]
    found = [fastest_plan(root, limit) for limit in limits]
    leaves = all_leaves(root)
    # A leaf inherits the highest bound above it.
    assert all(leaf.seconds == leaf.plan.overlap.seconds for leaf in leaves)
    assert any(leaf.plan.schedule.offloaded_bytes for leaf in leaves)
    for limit, solution in zip(limits, found, strict=True):
        fitting = [leaf.plan.overlap.seconds for leaf in leaves if leaf.nbytes <= limit]
        assert (solution and solution.overlap.seconds) == min(fitting, default=None)
        assert solution is None or solution.overlap.peak_bytes <= limit
    assert len({solution.overlap.seconds for solution in found if solution}) > 2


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

    def then_checkpoint(sharding, budget):
        """Its best time with the same means: chunks, and room left for buckets."""
        local = shardruntime.apply_sharding(graph, sharding, cluster)
        times = []
        for form in (
            local,
            ckptsolve.chunk_loss(shardruntime.annotate_communication(local, cluster)),
        ):
            stages = ckptsolve.linearize(shardruntime.annotate_communication(form, cluster))
            for share in (1, 0.95, 0.9, 0.8):
                with contextlib.suppress(fxmeta.BudgetError):
                    schedule = ckptsolve.solve(stages, budget=int(share * budget), solver="rotor")
                    times.append(shardruntime.plan_overlap(schedule, budget=budget).seconds)
        return times

    # No sharding fits with nothing recomputed, so the rivals are the fastest and the smallest.
    budgets = [int(share * fastest.peak_bytes) for share in (0.58, 0.62)]
    with pytest.raises(fxmeta.BudgetError) as refusal:
        shardsolve.solve(graph, mesh=8, cluster=cluster, budget=max(budgets))
    smallest = shardsolve.solve(graph, mesh=8, cluster=cluster, budget=refusal.value.minimum_bytes)
    ratios = []
    for budget in budgets:
        joint = shardruntime.plan(
            *example, mesh=8, cluster=cluster, budget=budget, output=only_loss, solver="rotor"
        )
        sequential = then_checkpoint(fastest, budget) + then_checkpoint(smallest, budget)
        assert sequential, "sharding first must give a plan to compare with"
        ratios.append(joint.seconds / min(sequential))
    # The gain depends on how well the rivals' schedules happen to fill a budget.
    assert max(ratios) < 1 and min(ratios) < 0.97


def test_a_repeated_run_uses_the_cache(monkeypatch):
    example = BUILDERS["mlp"](width=48)
    monkeypatch.setattr(planning, "registered", dict)
    first = shardruntime.plan(*example, mesh=2, cluster="a100")
    monkeypatch.setattr(choosing, "shardings_for", None)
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
    graph = fxmeta.capture(*example, output=only_loss)
    found = shardruntime.solve(graph, mesh=(8, 8), cluster="h100", budget="70GiB")
    executor = RankExecutor(found.schedule, found.overlap.buckets, found.overlap)
    stored, logs = executor.graph.meta["sharding"].stored, []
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
                executor.run(frame, [tokens, tokens], weights)[0].backward()
            assert all(weights[name].grad.shape == weights[name].shape for name in stored)
            logs.append(frame.transport.log)
        finally:
            torch.distributed.destroy_process_group()
    assert logs[0] == logs[1] and len(logs[0]) > 100


def test_slow_links_get_a_pipeline_whose_early_stages_recompute_more():
    cluster = shardsolve.describe_cluster("rtx4090")
    slow = dataclasses.replace(cluster.between, bandwidth=1.25e9)
    cluster = dataclasses.replace(cluster, devices_per_node=1, between=slow)
    example = llama_3("8B", layers=4, vocab=4096, rows=16, length=2048)
    options = dict(mesh=4, cluster=cluster, output=only_loss, solver="rotor")
    assert shardruntime.plan(*example, budget="4.5GiB", **options).pipeline_stages == 4
    made = shardruntime.plan(*example, budget="4.05GiB", strategy="pipeline", **options)
    stages = made.explanation["pipeline"]["stages"]
    assert made.pipeline_stages == 4 and all(s["peak_bytes"] <= made.budget for s in stages)
    assert stages[0]["recomputed_share"] > stages[-1]["recomputed_share"]
