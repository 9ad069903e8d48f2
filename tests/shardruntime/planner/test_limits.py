"""Plans keep to what a job's devices and hosts have: memory, links and time to launch."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardruntime
from ckptsolve.offloading import open_link
from ckptsolve.offloading.link import OffloadLink
from fxmeta import describe_device
from shardruntime.planner import limits
from shardruntime.running import Peers, open_mesh
from shardsolve import describe_cluster
from support.models import on_meta, only_loss
from support.parity import assert_same_step, pair
from support.ranks import on_ranks

GIB = 2**30


def cluster_with(name, **changes):
    cluster = describe_cluster(name)
    return replace(cluster, device=replace(cluster.device, **changes))


def test_the_default_budget_leaves_room_for_the_context_and_each_communicator():
    plan = partial(shardruntime.plan, *on_meta("mlp", layers=1), cluster="h100", strategy="data")
    assert [plan(mesh=mesh).budget / GIB for mesh in (1, 4, (2, 2))] == [78.25, 76.75, 73.75]


@on_ranks(2)
def test_free_memory_is_read_once_the_communicators_have_theirs():
    peers, free = Peers(open_mesh("cpu")), [40 * GIB]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "release_cached", lambda _: free.append(free[-1] + 8 * GIB))
        patch.setattr(peers, "open_communicators", lambda: free.append(free[-1] - 2 * GIB))
        patch.setattr(limits, "available_bytes", lambda *_: 2 * (free[-1] - dist.get_rank() * GIB))
        assert limits.device_budget(peers, None, describe_device("h100"), None, 2) == 42 * GIB


@on_ranks(2)
def test_ranks_measure_their_links_at_once_even_if_one_has_none(tmp_path):
    peers, trips, send = Peers(open_mesh("cpu")), [], OffloadLink.send
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OffloadLink, "send", lambda *a: trips.append("send") or send(*a))
        meet = peers.gather_numbers
        patch.setattr(peers, "gather_numbers", lambda x: trips.append("meet") or meet(x))
        rate = limits.shared_host_bandwidth(peers, tmp_path)
    assert trips == ["meet", "send"] * 4 and peers.gather(rate) == [rate] * 2 and rate > 0
    assert limits.shared_host_bandwidth(peers, tmp_path / ("absent" * dist.get_rank())) is None


def test_nothing_is_recomputed_where_the_link_hides_every_copy():
    cluster = cluster_with("cpu", host_bandwidth=1e13, flop_rates=(("float32", 1e9),))
    example = on_meta("llama", layers=3, width=64, rows=4, length=256, padded=False)
    options = dict(mesh=2, cluster=cluster, strategy="fsdp", micro_batches=1, output=only_loss)
    plan = partial(shardruntime.plan, *example, **options)
    whole = plan()
    tight = plan(budget=int(0.6 * whole.peak_bytes))
    assert tight.explanation["recomputed_share"] == 0 < tight.explanation["offloaded_bytes"]
    assert tight.seconds < 1.01 * whole.seconds


@on_ranks(2)
def test_a_plan_offloads_no_more_than_the_host_has_room_for(tmp_path):
    example, plain = pair("mlp", layers=12, rows=1024)
    plan = partial(shardruntime.plan, *example, mesh=2, strategy="fsdp", solver="pofo")
    quick = partial(cluster_with, "cpu", host_bandwidth=1e13)
    budget = int(0.4 * plan(cluster=quick()).peak_bytes)
    free = plan(cluster=quick(), budget=budget)
    limit = 2**20
    assert free.explanation["offloaded_bytes"] > limit
    for made in (
        plan(cluster=quick(host_memory_bytes=limit), budget=budget),
        plan(cluster=quick(), budget=budget, host_budget=limit),
    ):
        assert made.explanation["offloaded_bytes"] <= limit
    with warnings.catch_warnings(record=True, action="always") as seen:
        module = shardruntime.parallelize(
            *example, plan=free, host_budget=limit, measure=False, scratch_dir=tmp_path
        )
    assert dist.get_rank() or "over the host_budget" in str(seen[0].message)
    assert_same_step(module, plain, example)
    assert open_link("cpu", tmp_path).reserved_bytes <= limit


def test_tensor_parallelism_on_a_small_batch_waits_for_the_host():
    def seconds(rows, strategy, **changes):
        sizes = dict(layers=2, width=1024, heads=8, kv_heads=8, length=1024, padded=False)
        return shardruntime.plan(
            *on_meta("llama", rows=rows, **sizes), mesh=4, cluster=cluster_with("h100", **changes),
            strategy=strategy, output=only_loss,
        ).seconds  # fmt: skip

    assert seconds(4, "tensor") > 2 * seconds(4, "tensor", dispatch_seconds=0.0)
    assert seconds(4, "tensor") > seconds(4, "data")
    assert seconds(256, "tensor") == pytest.approx(seconds(256, "tensor", dispatch_seconds=0.0))


@on_ranks(2)
def test_a_plan_can_be_made_for_compiled_stages():
    example, plain = pair("llama", layers=1, rows=8, length=64, padded=False)
    plan = partial(shardruntime.plan, *example, mesh=2, cluster="cpu", output=only_loss)
    eager, made = plan(strategy="data"), plan(strategy="data", compile=True)
    assert made.compile and made.seconds < eager.seconds and made.peak_bytes < eager.peak_bytes
    with pytest.raises(ValueError, match="needs measure=True"):
        shardruntime.parallelize(*example, plan=made, output=only_loss, measure=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        module = shardruntime.parallelize(*example, plan=made, output=only_loss)
    assert module.plan == made and "rms_norm" not in str(
        module._dispatcher.variants[0].runner.graph
    )
    assert_same_step(module, plain, example)
