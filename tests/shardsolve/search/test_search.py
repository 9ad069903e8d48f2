import itertools
import math
import random

import highspy
import pytest
import torch
import torch.distributed.tensor
from torch import nn

import fxmeta
import shardsolve
from shardsolve import Split
from shardsolve.search.goals import Goal
from shardsolve.search.search import ShardingSearch
from shardsolve.spmd.frames import Frame
from shardsolve.spmd.layouts import P, R, format_layout
from shardsolve.spmd.routes import find_redistribution
from support.models import llama_3, on_meta, only_loss

H100 = shardsolve.describe_cluster("h100")


def meta_graph(name, **sizes):
    return fxmeta.capture(*on_meta(name, **sizes), output=only_loss)


class Fork(nn.Module):
    """One value with two readers, which may share a conversion."""

    def __init__(self, width, hidden):
        super().__init__()
        self.left, self.right = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)

    def forward(self, x):
        return (self.left(x) * self.right(x)).sum()


@pytest.mark.parametrize("seed", range(8))
def test_the_ilp_equals_exhaustive_search(seed):
    draw = random.Random(seed)
    rows, width, hidden = (draw.choice([6, 1000, 8192]) for _ in range(3))
    with torch.device("meta"):
        model, mesh = (
            (Fork(width, hidden), (4,)) if seed % 2 else (nn.Linear(width, hidden, False), (2, 8))
        )
        graph = fxmeta.capture(model, (torch.empty(rows, width, requires_grad=True),))
    search = ShardingSearch(graph, mesh, H100)
    decisions = list(search.problem.options)
    plans = itertools.product(*(range(decision.size) for decision in decisions))
    totals = [search.problem.total(dict(zip(decisions, picks, strict=True))) for picks in plans]
    peaks = sorted(map(Goal().peak, totals))
    for goal in (
        Goal(),
        Goal(limit=peaks[len(peaks) // 10]),
        Goal(price=1e-11, recompute=0.9, accumulate=True),
    ):
        found = search.solve(goal, gap=0)
        assert goal.score(found.costs) == pytest.approx(min(map(goal.score, totals)), rel=1e-6)


def heavy_choices(sharding):
    """What each matrix product does on each axis, in order."""
    products = (
        s for name, s in sharding.strategies.items() if name.startswith(("linear", "addmm"))
    )
    return [[getattr(choice, "factor", str(choice)) for choice in s.choices] for s in products]


def test_a_small_model_with_a_large_batch_splits_the_batch():
    sharding = shardsolve.solve(meta_graph("mlp", width=256, rows=2**20), mesh=8, cluster=H100)
    assert heavy_choices(sharding) == [["d0"]] * 6


def test_wide_layers_with_a_small_batch_go_by_columns_then_rows():
    graph = fxmeta.capture(
        *llama_3("70B", layers=4, vocab=96, rows=2, length=128), output=only_loss
    )
    sharding = shardsolve.solve(graph, mesh=8, cluster=H100)
    assert heavy_choices(sharding)[7:14] == [["n"], ["n"], ["n"], ["k"], ["n"], ["n"], ["k"]]
    in_layer = (
        n for n in graph.graph.nodes if n.meta.get("module", "").startswith("model.layers.1.")
    )
    assert (
        sum(
            P in sharding.strategies[n.name].outputs[0]
            for n in in_layer
            if n.name.startswith("linear")
        )
        == 2
    )


def test_tensor_parallelism_goes_on_the_axis_inside_a_node():
    graph = meta_graph("mlp", layers=4, width=8192, hidden=32768, rows=32768)
    choices = heavy_choices(shardsolve.solve(graph, mesh=(4, 8), cluster=H100))
    assert choices[2:6] == [["d0", "n"], ["d0", "k"]] * 2


def test_a_fused_qkv_is_split_by_heads_and_no_activation_is_gathered():
    graph = meta_graph("gpt2", width=4096, heads=32, vocab=50257, rows=7, length=256)
    sharding = shardsolve.solve(graph, mesh=4, cluster=H100, strategy="tensor")
    attention = [
        n
        for n in graph.graph.nodes
        if ".1.attn" in n.meta.get("module", "") and n.name in sharding.strategies
    ]
    start = next(i for i, node in enumerate(attention) if node.name.startswith("addmm"))
    stop = next(i for i, node in enumerate(attention) if "c_proj" in node.meta["module"])
    assert all(
        isinstance(sharding.strategies[n.name].outputs[0][0], Split) for n in attention[start:stop]
    )
    assert isinstance(sharding.stored["transformer.wte.weight"][0], Split)


@pytest.fixture(scope="module")
def llama():
    return meta_graph(
        "llama", layers=4, width=2048, heads=16, kv_heads=8, vocab=32000, rows=16, length=1024
    )


def test_it_is_repeatable_and_never_slower_than_a_preset(llama):
    found = shardsolve.solve(llama, mesh=8, cluster=H100)
    assert (
        found.gap < 0.01
        and found.to_dict() == shardsolve.solve(llama, mesh=8, cluster=H100).to_dict()
    )
    hurried = shardsolve.solve(llama, mesh=8, cluster=H100, time_limit=1e-9)
    assert hurried.gap >= found.gap
    for preset in ("data", "fsdp", "tensor"):
        rival = shardsolve.solve(llama, mesh=8, cluster=H100, strategy=preset)
        assert found.seconds <= hurried.seconds <= rival.seconds * (1 + 2e-3)


def test_less_memory_turns_zero_2_into_zero_3(llama):
    options = dict(mesh=8, cluster=H100, strategy="fsdp")
    with pytest.raises(fxmeta.BudgetError) as refusal:
        shardsolve.solve(llama, **options, budget="1MiB")
    least = shardsolve.solve(llama, **options, budget=refusal.value.minimum_bytes)
    most = shardsolve.solve(llama, **options)
    assert len(least.regathered) > len(most.regathered) and least.peak_bytes < most.peak_bytes


def test_pins(llama):
    pins = {"*.mlp": "S1", "lm_head.weight": [torch.distributed.tensor.Replicate()]}
    stored = shardsolve.solve(llama, mesh=8, cluster=H100, pins=pins).stored
    assert format_layout(stored["model.layers.2.mlp.up_proj.weight"]) == "S1"
    assert stored["lm_head.weight"] == (R,)
    with pytest.raises(ValueError, match=r"'\*\.ffn' matches no"):
        shardsolve.solve(llama, mesh=8, cluster=H100, pins={"*.ffn": "R"})
    with pytest.raises(fxmeta.BudgetError, match=r"pins \['\*'\]"):
        shardsolve.solve(llama, mesh=8, cluster=H100, pins={"*": "R"}, budget="2GiB")


def test_the_meshs_shape_is_searched_too():
    graph = meta_graph("mlp", width=8192, rows=4096)
    found = shardsolve.solve(graph, mesh=None, devices=16, cluster=H100)
    assert math.prod(found.mesh) == 16
    for shape in ((16,), (2, 8)):
        assert found.seconds <= shardsolve.solve(graph, mesh=shape, cluster=H100).seconds


def test_three_axes():
    graph = meta_graph("mlp", width=8192, rows=4096)
    found = shardsolve.solve(graph, mesh=(2, 2, 4), cluster=H100)
    assert found.seconds < 0.5 * shardsolve.solve(graph, mesh=1, cluster=H100).seconds
    assert "S" in str(found)
    assert shardsolve.Sharding.from_dict(graph, found.to_dict()).to_dict() == found.to_dict()


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ((Split(0), R), (Split(1), R), ["all_to_all"]),
        ((P, R), (Split(0), R), ["reduce_scatter"]),
        ((R, P), (Split(0), R), ["slice", "all_reduce"]),
        ((R, R), (Split(1), Split(1)), ["slice", "slice"]),
    ],
)
def test_routes_are_the_cheapest(source, target, kinds):
    found = find_redistribution(source, target, (4096, 4096), 4, Frame({}, (2, 2)), H100)
    assert [transform.kind for transform in found.transforms] == kinds


class Loop(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.layer, self.steps = nn.Linear(32, 32), steps

    def forward(self, x):
        hidden = x
        for _ in range(self.steps):
            hidden = torch.tanh(self.layer(hidden) + x)
        return hidden.square().mean()


def test_the_program_does_not_grow_with_a_loops_steps():
    graphs = (fxmeta.capture(Loop(steps), (torch.randn(64, 32),)) for steps in (6, 20))
    short, long = (ShardingSearch(graph, (2,), H100).problem for graph in graphs)
    assert (len(short.options), len(short.fanouts)) == (len(long.options), len(long.fanouts))


def test_a_solver_that_fails_is_not_taken_for_a_time_out(monkeypatch):
    graph = meta_graph("mlp")
    monkeypatch.setattr(highspy.Highs, "run", lambda self: highspy.HighsStatus.kError)
    with pytest.raises(RuntimeError, match="HiGHS, the ILP solver, failed"):
        shardsolve.solve(graph, mesh=2, cluster=H100)


def test_one_failed_solve_among_several_gives_a_warning(monkeypatch):
    graph, run, calls = meta_graph("mlp"), highspy.Highs.run, itertools.count()
    monkeypatch.setattr(highspy.Highs, "run", lambda self: next(calls) and run(self))
    with pytest.warns(UserWarning, match="HiGHS, the ILP solver, failed"):
        assert shardsolve.solve(graph, mesh=2, cluster=H100).seconds > 0


def test_the_frontier_has_each_presets_own_shardings(llama):
    groups = shardsolve.frontier(llama, mesh=8, cluster=H100)
    (alone,) = shardsolve.frontier(llama, mesh=8, cluster=H100, strategy="fsdp").values()
    assert list(groups) == ["data", "fsdp", "tensor", "auto"]
    assert [s.to_dict() for s in alone] == [s.to_dict() for s in groups["fsdp"]]
    fastest, *_, smallest = alone
    assert fastest.seconds < smallest.seconds and all(
        a.peak_bytes > b.peak_bytes for a, b in itertools.pairwise(alone)
    )
