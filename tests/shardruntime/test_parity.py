"""Losses, gradients and buffers on real ranks, against one process."""

import copy
import dataclasses
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import ckptsolve
import fxmeta
import shardruntime
import shardsolve
from ckptsolve.offloading.opening import open_link
from shardruntime.running.meshes import open_mesh
from shardruntime.running.transport import GroupTransport
from shardsolve.search.goals import Goal
from shardsolve.search.search import ShardingSearch
from support.models import BUILDERS
from support.parity import assert_same_step, count_plans, pair, sliced
from support.ranks import on_ranks


def held_share(module):
    local = sum(p.to_local().numel() for p in module.parameters())
    return local / sum(p.numel() for p in module.parameters())


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *((name, strategy) for name in ("gpt2", "resnet") for strategy in ("data", "fsdp")),
        *((name, "tensor") for name in ("gpt2", "llama", "resnet")),
    ],
)
@on_ranks(2)
def test_presets(name, strategy):
    example, plain = pair(name, rows=6, **{"depths": (1, 1)} if name == "resnet" else {})
    module = shardruntime.parallelize(*example, mesh=2, strategy=strategy, measure=False)
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, sliced(example, slice(3), 9))
    assert held_share(module) == 1 if strategy == "data" else held_share(module) < 0.6
    assert count_plans(module) == 1


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("bert", "tensor"), ("vit", "tensor"), ("unet", "auto")],
)
@on_ranks(2)
def test_other_architectures(name, strategy):
    example, plain = pair(name)
    module = shardruntime.parallelize(*example, mesh=2, strategy=strategy, measure=False)
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_mixtral_on_its_default_kernel():
    """In float32, as the grouped product takes no float64."""
    example = BUILDERS["mixtral"]()
    plain = copy.deepcopy(example.model)
    module = shardruntime.parallelize(*example, mesh=2, strategy="fsdp", measure=False)
    assert "routed" in module.plan.explanation["ops"]
    assert_same_step(module, plain, example)


def by_hand(example, graph, sharding, mesh, share):
    """The passes after the search, at a share of the way from the least memory to the most."""
    local = shardruntime.apply_sharding(graph, sharding, "cpu")
    stages = ckptsolve.linearize(shardruntime.annotate_communication(local, "cpu"))
    most = ckptsolve.solve(stages, budget=2**40).peak_bytes
    with pytest.raises(fxmeta.BudgetError) as refusal:
        ckptsolve.solve(stages, budget=0)
    least = refusal.value.minimum_bytes
    budget = int(least + share * (most - least))
    schedule = ckptsolve.solve(stages, budget=budget)
    overlap = shardruntime.plan_overlap(schedule, budget=budget)
    assert overlap.peak_bytes <= budget
    shardruntime.prepare(example.model, sharding, mesh)
    return shardruntime.assemble(example.model, mesh, schedule, overlap)


@on_ranks(2)
def test_passes_composed_by_hand():
    example, plain = pair("llama", rows=8, length=32)
    graph = fxmeta.capture(*example)
    sharding = shardsolve.solve(graph, mesh=2, cluster="cpu", strategy="fsdp")
    module = by_hand(example, graph, sharding, open_mesh("cpu"), share=0.3)
    assert_same_step(module, plain, example)
    printed = str(module._dispatcher.variants[0].graph)
    assert "all_gather[0]" in printed and "reduce_scatter" in printed and "runs 2 times" in printed
    with pytest.raises(ValueError, match="assembled from one graph"):
        example.loss(module.eval())


@on_ranks(2)
def test_the_public_passes_give_what_parallelize_does():
    example, plain = pair("gpt2", rows=8, length=32)
    options = dict(mesh=2, cluster="cpu", strategy="fsdp", solver="rotor")
    options["budget"] = int(0.7 * shardruntime.plan(*example, **options).peak_bytes)
    whole = shardruntime.parallelize(
        copy.deepcopy(plain), kwargs=example.kwargs, **options, measure=False
    )

    found = shardruntime.solve(fxmeta.fuse_activations(fxmeta.capture(*example)), **options)
    shardruntime.prepare(example.model, found.sharding, mesh := open_mesh("cpu"))
    with warnings.catch_warnings(action="error"):
        module = shardruntime.assemble(example.model, mesh, found.schedule, found.overlap)
    assert found.schedule.recomputed_seconds > 0
    for name in ("seconds", "peak_bytes", "budget", "accumulate"):
        assert getattr(module.plan, name) == getattr(whole.plan, name)
    assert all(isinstance(p, fxmeta.StepPlan) for p in (whole.plan, module.plan, found.schedule))
    assert_same_step(module, plain, example)
    with pytest.raises(ValueError, match=r"use shardruntime\.assemble"):
        ckptsolve.assemble(plain, found.schedule)
    with pytest.warns(UserWarning, match="training changed from True to False"):
        shardruntime.assemble(example.model.eval(), mesh, found.schedule)


def check_random_plan(name, shape, seed):
    example, plain = pair(name, rows=5, **{} if name in ("resnet", "unet") else {"layers": 1})
    graph, draw = fxmeta.capture(*example), random.Random(seed)
    search = ShardingSearch(graph, shape, shardsolve.describe_cluster("cpu"))
    picks = {decision: draw.randrange(decision.size) for decision in search.problem.options}
    sharding = search.sharding(picks, Goal())
    module = by_hand(example, graph, sharding, open_mesh("cpu", shape), draw.choice([0, 0.5, 2]))
    assert_same_step(module, plain, example)
    assert_same_step(module, plain, sliced(example, slice(2), 7))


@pytest.mark.parametrize(
    ("seed", "name"), [(0, "mlp"), (1, "gpt2"), (3, "llama"), (4, "t5"), (5, "resnet"), (6, "unet")]
)
@on_ranks(2)
def test_random_plans(name, seed):
    check_random_plan(name, (2,), seed)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("gpt2", (2, 2)), ("mlp", (4,)), ("mlp", (2, 1, 2))],
)
@on_ranks(4)
def test_random_plans_on_four_ranks(name, shape):
    check_random_plan(name, shape, 0)


@pytest.mark.parametrize(("devices_per_node", "expected"), [(2, (2, 2)), (4, (4,))])
@on_ranks(4)
def test_the_planner_picks_the_mesh_that_suits_the_links(devices_per_node, expected):
    """Two axes keep most bytes off a slow link between nodes, and elsewhere only add copies."""
    example, plain = pair("mlp", width=128, rows=2048)
    links = dict(inside=shardsolve.Link(0, 1e11), between=shardsolve.Link(0, 1e8))
    cluster = dataclasses.replace(
        shardsolve.describe_cluster("cpu"), devices_per_node=devices_per_node, **links
    )
    options = dict(cluster=cluster, strategy="fsdp")
    seconds = {s: shardruntime.plan(*example, mesh=s, **options).seconds for s in ((4,), (2, 2))}
    assert min(seconds, key=seconds.get) == expected, seconds
    module = shardruntime.parallelize(*example, **options, measure=False)
    assert module.plan.mesh == next(module.parameters()).device_mesh.shape == expected
    assert_same_step(module, plain, example)


@on_ranks(4)
def test_a_mesh_of_three_of_the_ranks():
    mesh = DeviceMesh("cpu", [1, 2, 3])
    if dist.get_rank():
        example, plain = pair("gpt2", rows=7, layers=1)
        module = shardruntime.parallelize(*example, mesh=mesh, strategy="fsdp", measure=False)
        assert_same_step(module, plain, example)
    dist.barrier()


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
@on_ranks(2)
def test_an_axis_of_one(shape):
    example, plain = pair("mlp")
    module = shardruntime.parallelize(*example, mesh=shape, strategy="tensor", measure=False)
    assert_same_step(module, plain, example)


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@on_ranks(4)
def test_the_backends_own_collectives(strategy):
    """What NCCL goes through."""
    example, plain = pair("gpt2", layers=1)
    module = shardruntime.parallelize(*example, mesh=(2, 2), strategy=strategy, measure=False)
    module._dispatcher.peers.transport = GroupTransport(module._dispatcher.peers.mesh)
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_offloading_on_ranks(tmp_path):
    example, plain = pair("mlp", layers=8, rows=512)
    cluster = shardsolve.describe_cluster("cpu")
    device = dataclasses.replace(cluster.device, host_bandwidth=1e13)
    options = dict(mesh=2, cluster=dataclasses.replace(cluster, device=device), strategy="fsdp")
    budget = shardruntime.plan(*example, **options).peak_bytes // 2
    module = shardruntime.parallelize(
        *example, **options, budget=budget, measure=False, scratch_dir=tmp_path
    )
    assert module.plan.explanation["offloaded_bytes"] > 0
    assert_same_step(module, plain, example)
    assert open_link("cpu", tmp_path).reserved_bytes > 0

    # A folder that one rank lacks fails on all, and leaves the model whole.
    folder = tmp_path / "missing" if dist.get_rank() else tmp_path
    with pytest.raises(OSError, match=r"scratch folder .*missing"):
        shardruntime.parallelize(
            plain, example.args, **options, budget=budget, measure=False, scratch_dir=folder
        )
    assert all(type(parameter) is torch.nn.Parameter for parameter in plain.parameters())


@on_ranks(1)
def test_one_rank_draws_the_masks_of_plain_pytorch():
    example, plain = pair("gpt2", dropout=0.2)
    module = shardruntime.parallelize(*example, measure=False)
    losses = []
    for side in (module, plain):
        torch.manual_seed(3)
        losses.append(example.loss(side))
    assert torch.equal(*losses)
