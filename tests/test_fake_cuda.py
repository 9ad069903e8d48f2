"""Capture and planning for a GPU, on fake tensors. That takes a CUDA build of torch, and no GPU."""

import contextlib
import logging

import pytest
import torch
from torch import nn

import fxmeta
import shardruntime
import shardsolve
from fxmeta.graph import cost_of
from shardruntime.planner.restoring import restore_plan
from shardruntime.plans.decisions import write_decisions
from shardruntime.plans.fingerprints import fingerprint, graph_digest
from shardruntime.running.rank_graph import sharding_of
from support.experts import windowed_experts
from support.models import BUILDERS

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")


@pytest.fixture(autouse=True)
def no_generator(monkeypatch):
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: contextlib.nullcontext())


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet"])
def test_a_plan_from_a_laptop_suits_the_gpus_graph(name, precision):
    example = BUILDERS[name]()
    made = shardruntime.plan(*example, mesh=2, cluster="h100", strategy="fsdp", precision=precision)
    graph = fxmeta.capture(*example, precision=precision, device="cuda:0")
    graph = fxmeta.fuse_activations(graph, norms=True, slices=True)
    assert fingerprint(example.model, graph) == {**made.model, "device": "cuda"}
    _, schedule, buckets = restore_plan(graph, made, made.cluster.device, torch.optim.AdamW)
    again = write_decisions(graph, sharding_of(schedule.stages.graph), schedule, buckets)
    assert again["schedule"] == made.decisions["schedule"]


def test_experts_and_long_masks_become_the_same_ops_on_a_gpu():
    example = windowed_experts()
    graphs = (fxmeta.capture(*example, device=device) for device in ("cpu", "cuda:0"))
    fused = [fxmeta.fuse_activations(graph, experts=True, masks_from=16) for graph in graphs]
    ops = [[n.target for n in g.graph.nodes if hasattr(n.target, "has_cases")] for g in fused]
    assert len(ops[0]) == 2 and ops[0] == ops[1]
    assert fingerprint(example.model, fused[0])["graph"] == graph_digest(fused[1])


class MadeOnTheCpu(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.ones(len(x), 4).cumsum(1).to(x.device)


def test_tensors_on_the_cpu_stay_whole():
    graph = fxmeta.capture(MadeOnTheCpu(4, 4), (torch.randn(8, 4),), device="cuda:0")
    strategies = shardsolve.solve(graph, mesh=2, cluster="h100", strategy="data").strategies
    assert [name for name, s in strategies.items() if str(s) == "R"] == ["ones", "cumsum"]


class Counting(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y * torch.histc(y.argmax(1).int(), bins=4, min=0, max=3)


def test_an_op_that_only_cuda_takes_is_costed_without_a_word(caplog):
    graph = fxmeta.capture(Counting(4, 4), (torch.randn(8, 4),), device="cuda:0")
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.histc.default)
    fxmeta.annotate(graph, device="h100")
    assert cost_of(node).output_bytes == 512
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
