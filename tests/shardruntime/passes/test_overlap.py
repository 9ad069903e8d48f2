"""Buckets, and what the step takes with them."""

from dataclasses import replace

import pytest

import ckptsolve
import fxmeta
import shardruntime
import shardsolve
from shardruntime.passes.comm_metainfo import charged_seconds
from shardruntime.passes.overlap import restore_overlap
from shardruntime.running.rank_graph import cluster_of, example_frame
from shardsolve.search.costs import link_seconds
from support.models import BUILDERS, llama_3, only_loss


@pytest.fixture(scope="module")
def local():
    graph = fxmeta.capture(*llama_3("8B", layers=4, vocab=8192, rows=16), output=only_loss)
    sharding = shardsolve.solve(graph, mesh=8, cluster="h100", strategy="fsdp")
    return shardruntime.annotate_communication(
        shardruntime.apply_sharding(graph, sharding, "h100"), "h100"
    )


def test_collectives_are_merged_and_hidden_within_the_budget(local):
    schedule = ckptsolve.solve(ckptsolve.linearize(local), budget=2**36)
    roomy, cramped = (shardruntime.plan_overlap(schedule, budget=budget) for budget in (2**36, 0))
    assert not cramped.buckets and cramped.peak_bytes == schedule.peak_bytes
    assert roomy.seconds < cramped.seconds
    for backward in (False, True):
        buckets = [bucket for bucket in roomy.buckets if bucket.backward == backward]
        assert any(len(bucket.nodes) > 1 for bucket in buckets)
        assert sum(bucket.start < bucket.finish for bucket in buckets) > 0.8 * len(buckets)


def test_a_gather_in_backward_blocks_even_if_its_weights_reduction_is_in_a_bucket(local):
    stages = ckptsolve.linearize(local)
    with pytest.raises(fxmeta.BudgetError) as refusal:
        ckptsolve.solve(stages, budget=0)
    schedule = ckptsolve.solve(stages, budget=int(1.3 * refusal.value.minimum_bytes))
    position, node = next(
        (position, node)
        for position, step in enumerate(schedule.steps)
        for node in step.ran
        if "weight" in node.meta and node in step.differentiated
    )
    bucket = shardruntime.Bucket(True, position, position + 1, (node.name,))
    without, with_bucket = (restore_overlap(schedule, given) for given in ([], [bucket]))

    def step_seconds(overlap):
        return overlap.starts[position + 1] - overlap.starts[position]

    # The step is shorter by what its reduction blocked for, and by nothing for its gather.
    frame, cluster, reduction = example_frame(local), cluster_of(local), node.meta["messages"][1]
    hidden = link_seconds(reduction, frame, cluster) - charged_seconds(
        reduction, True, frame, cluster
    )
    assert step_seconds(without) - step_seconds(with_bucket) == pytest.approx(hidden)


def test_a_blocking_collective_queues_behind_a_bucket_in_flight():
    graph = fxmeta.capture(*llama_3("8B", layers=2, vocab=8192, rows=16), output=only_loss)
    slow = replace(shardsolve.describe_cluster("h100"), between=shardsolve.Link(1e-5, 1e8))
    sharding = shardsolve.solve(graph, mesh=(2, 8), cluster=slow, strategy="data")
    local = shardruntime.apply_sharding(graph, sharding, slow)
    stages = ckptsolve.linearize(shardruntime.annotate_communication(local, slow))
    schedule = ckptsolve.solve(stages, budget=2**38)
    first = schedule.turn
    head = next(node for node in schedule.steps[first].differentiated if "weight" in node.meta)
    bucket = shardruntime.Bucket(True, first, len(schedule.steps) - 1, (head.name,))
    without, with_bucket = (restore_overlap(schedule, given) for given in ([], [bucket]))
    # The next step's own reductions start almost at once, so next to nothing of the bucket hides.
    assert with_bucket.seconds == pytest.approx(without.seconds, abs=0.01)
    assert with_bucket.flights[0][1] - with_bucket.flights[0][0] > 0.05


def test_where_nothing_hides_each_bucket_costs_its_latency_and_there_are_few():
    graph = fxmeta.capture(*BUILDERS["mlp"](layers=8, width=256))
    sharding = shardsolve.solve(graph, mesh=2, cluster="cpu", strategy="data")
    local = shardruntime.apply_sharding(graph, sharding, "cpu")
    stages = ckptsolve.linearize(shardruntime.annotate_communication(local, "cpu"))
    schedule = ckptsolve.solve(stages, budget=2**34)
    (whole,) = shardruntime.plan_overlap(schedule, budget=2**34).buckets
    halves = [whole._replace(nodes=whole.nodes[i::2]) for i in (0, 1)]
    one, two = (restore_overlap(schedule, given).seconds for given in ([whole], halves))
    latency = cluster_of(local).seconds("all_reduce", 0, (2,), 0)
    assert two - one == pytest.approx(latency, rel=0.5)


def test_weights_that_share_a_bucket_pay_for_the_copy():
    model, *example = BUILDERS["mlp"](layers=8, width=256)
    graph = fxmeta.capture(model, *example)
    # Without latency, merging saves nothing.
    cluster = replace(shardsolve.describe_cluster("cpu"), inside=shardsolve.Link(0.0, 1e9))
    sharding = shardsolve.solve(graph, mesh=2, cluster=cluster, strategy="fsdp")
    local = shardruntime.apply_sharding(graph, sharding, cluster)
    stages = ckptsolve.linearize(shardruntime.annotate_communication(local, cluster))
    schedule = ckptsolve.solve(stages, budget=2**34)
    gathers = [
        node
        for step in schedule.steps[: schedule.turn]
        for node in step.ran
        if "weight" in node.meta and node.meta["messages"][0]
    ]
    bucket = shardruntime.Bucket(False, 0, 0, tuple(node.name for node in gathers))
    apart, merged = (restore_overlap(schedule, given).seconds for given in ([], [bucket]))
    copied = sum(model.get_parameter(node.meta["weight"]).nbytes for node in gathers)
    assert len(gathers) > 1
    assert merged - apart == pytest.approx(2 * copied / cluster.device.bandwidth)
