import numpy as np
import pytest
import torch

import fxmeta
import shardsolve
from fxmeta.graph import Experts
from shardsolve.rules.dispatching import PlacedExperts
from shardsolve.rules.rounds import capacity, plan_rounds
from shardsolve.spmd import Frame, chunks, registry
from shardsolve.spmd.partition import FactorCuts
from support.experts import GroupedExperts, LoopedExperts, looped_rule, stock_experts


def routed(width, experts, tokens=7, dtype=torch.float32):
    """Tokens that choose among the first few experts."""
    x, gates = (torch.randn(tokens, n, dtype=dtype, requires_grad=True) for n in (width, 2))
    return x, torch.randint(experts, (tokens, 2)), gates


@pytest.fixture
def own_rule(monkeypatch):
    monkeypatch.setattr(registry, "_rules", registry.registered())
    shardsolve.register_rule(LoopedExperts)(looped_rule)


@pytest.mark.parametrize(
    ("name", "mesh", "used", "strategies"),
    [("mixtral", (2, 2), 4, 31), ("gpt_oss", (2, 2), 1, 31), ("gpt_oss", (4,), 2, 3)],
)
def test_every_strategy_of_stock_experts_equals_the_block(name, mesh, used, strategies):
    block = stock_experts(name, intermediate_size=16).model.model.layers[0].mlp.experts
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    assert shardsolve.check_rule(block, *routed(32, used), mesh=mesh) >= strategies


@pytest.mark.parametrize("frozen", ["tokens", "gates", "up", "all weights"])
def test_overflowing_rounds_leave_out_what_needs_no_gradient(frozen):
    block, (tokens, chosen, gates) = GroupedExperts(experts=5), routed(8, 1)
    named = {"tokens": tokens, "gates": gates, "up": block.up, "all weights": block}
    named[frozen].requires_grad_(False)
    assert shardsolve.check_rule(block, tokens, chosen, gates, mesh=(3,)) >= 3


@pytest.mark.parametrize(("mesh", "used"), [((2, 2), 4), ((4,), 1)])
def test_a_users_block_gets_the_same_strategies(own_rule, mesh, used):
    tokens, chosen, gates = routed(8, used, 5, torch.float64)
    assert shardsolve.check_rule(LoopedExperts().double(), gates, tokens, chosen, mesh=mesh) >= 3


def test_a_rule_for_experts_that_arent_stacked_names_the_shapes(own_rule):
    block, (tokens, chosen, gates) = LoopedExperts(), routed(8, 2)
    block.bias = torch.nn.Parameter(torch.zeros(5, 8))
    block.forward = lambda gates, tokens, chosen: tokens * gates.sum() + block.bias[0]
    with pytest.raises(ValueError, match=r"stacked by expert.*\[5, 8\]"):
        shardsolve.check_rule(block, gates, tokens, chosen)


@pytest.mark.parametrize(
    "fault",
    ["", "none, but counted", "capacity", "unsorted gates", "detached gates", "gates first"],
)
def test_only_routing_that_the_op_equals_is_fused(fault):
    block, args = GroupedExperts(fault=fault), routed(8, 4)
    graph = fxmeta.fuse_activations(fxmeta.capture(block, args), experts=True)
    is_fused = not any(node.name.startswith("_grouped_mm") for node in graph.graph.nodes)
    assert is_fused == (fault in ("", "none, but counted"))
    torch.testing.assert_close(graph(*args), block(*args))


def test_an_expert_that_doesnt_exist_raises():
    block, (tokens, chosen, gates) = GroupedExperts(), routed(8, 4)
    graph = fxmeta.fuse_activations(fxmeta.capture(block, (tokens, chosen, gates)), experts=True)
    with pytest.raises(RuntimeError, match="expert that doesn't exist"):
        graph(tokens, chosen + 3, gates)


@pytest.mark.parametrize("seed", range(20))
def test_rounds_move_every_row_once_and_keep_their_bound(seed):
    draw = np.random.default_rng(seed)
    ranks, experts = draw.integers(1, 6), draw.integers(5, 12)
    counts = draw.integers(30, size=(ranks, experts)) * (draw.random(experts) < draw.random())
    edges = np.cumsum([0, *chunks(experts, ranks)])
    owned = [range(*edges[rank : rank + 2]) for rank in range(ranks)]
    plans = [plan_rounds(counts, owned, rank) for rank in range(ranks)]
    for rank, rounds in enumerate(plans):
        ranges = (zip(turn.starts, turn.starts + turn.lengths, strict=True) for turn in rounds)
        sent = sorted(row for each in ranges for edges in each for row in range(*edges))
        assert sent == list(range(counts[rank].sum()))
        for turn, *theirs in zip(rounds, *plans, strict=True):
            assert turn.received.sum() <= capacity(counts.sum(1).max(), owned, experts)
            assert turn.received.sum(1).tolist() == [other.sent[rank] for other in theirs]


def test_an_overflowing_round_draws_the_same_numbers_again_in_backward():
    def run(rows, groups, weight):
        return torch.nn.functional.dropout(rows, 0.5) * weight[groups.experts()]

    # One of four ranks that share their tokens, with all of them for its expert: four rounds.
    cut = FactorCuts("e", 4, ((4, (0,)),))
    context = shardsolve.LocalContext(shardsolve.Partition((cut,), ()), Frame({}, (4,)))
    placed, chosen = PlacedExperts(Experts(run, torch.float64)), torch.zeros(6, 2, dtype=torch.long)

    def block(tokens, gates, weight):
        torch.manual_seed(0)
        return placed(context, tokens, chosen, gates, weight)

    shapes = (6, 3), (6, 2), (1, 3)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(block, inputs)
