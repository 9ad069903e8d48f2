"""The default budget on a GPU: what fragmentation takes, and what is done about it."""

from functools import partial

import pytest
import torch

import ckptsolve
import fxmeta
from ckptsolve.running import Executor, executor
from fxmeta import _torch
from fxmeta.costing.kernels import CUDA_KERNELS
from fxmeta.graph import Sizes, attributes_of, signature_of
from fxmeta.hardware import available_bytes, budget_within, largest_budget
from support.allocator import Allocations, CachingAllocator
from support.models import on_meta, only_loss

GIB = 2**30
GPU, FREE = torch.device("cuda"), 23 * GIB
LLAMA_1B = dict(layers=16, width=2048, hidden=8192, heads=32, kv_heads=8, vocab=128256)


@pytest.fixture
def settings(monkeypatch):
    """The allocator's settings, of which the last holds."""
    given = [""]
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(_torch, "allocator_settings", lambda: given[-1])
    monkeypatch.setattr(_torch, "set_allocator_settings", given.append)
    return given


def test_segments_become_expandable_only_where_that_is_needed_and_allowed(settings):
    settings.append("max_split_size_mb:512")
    assert 10 * GIB < largest_budget(GPU, FREE, 10 * GIB) < FREE and len(settings) == 2
    assert largest_budget(GPU, FREE, None) == largest_budget(GPU, FREE, 22 * GIB) == FREE
    assert settings[2:] == ["max_split_size_mb:512,expandable_segments:True"]
    settings.append("expandable_segments: False")
    assert largest_budget(GPU, FREE, None) < FREE and len(settings) == 4


def test_a_gpus_budget_is_held_to_what_is_free():
    assert budget_within(GPU, FREE, None) == FREE and budget_within(GPU, FREE, GIB) == GIB
    with pytest.warns(UserWarning, match="80.0 GiB is more than the 23.0 GiB"):
        assert budget_within(GPU, FREE, 80 * GIB) == FREE


def test_a_given_budget_may_cover_what_the_process_holds_beside_the_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (5 * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 18 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 16 * GIB)
    found = [available_bytes(GPU, torch.nn.Tanh(), is_given) for is_given in (False, True)]
    assert found == [7 * GIB, 23 * GIB]


def allocations(plan, steps=2):
    """Those of the real executor on fake tensors, and of AdamW as it runs on a GPU."""
    graph, log = plan.stages.graph, Allocations()
    nodes = (node for node in graph.graph.nodes if node.target in CUDA_KERNELS)
    swaps = {node: partial(CUDA_KERNELS[node.target], plan.stages.device) for node in nodes}
    sizes = Sizes(signature_of(graph).example)
    with _torch.FakeTensorMode(allow_non_fake_inputs=True), log:
        weights = {
            name: torch.empty(t.shape, dtype=t.dtype, requires_grad=t.requires_grad)
            for name, t in attributes_of(graph).items()
        }
        trained, state = [w for w in weights.values() if w.requires_grad], []
        specs = [node.meta["spec"] for node in graph.graph.find_nodes(op="placeholder")[1:]]
        batch = [torch.empty(spec.shape, dtype=spec.dtype) for spec in specs]
        for _ in range(steps):
            Executor(plan).run(sizes, batch, weights, swaps=swaps)[0].backward()
            state = state or [torch.empty_like(w) for w in trained for _ in "mv"]
            roots = [torch.empty_like(w) for w in trained]
            del roots
            for weight in trained:
                weight.grad = None
        return [(-1, plan.stages.device.workspace_bytes), *log.events]


@pytest.mark.parametrize(("rows", "length"), [(8, 4096), (4, 8192)])
def test_steps_at_the_default_budget_fit_a_model_of_the_allocator(
    rows, length, settings, monkeypatch
):
    monkeypatch.setattr(executor, "watch_values", lambda *_: lambda: None)
    sizes = dict(rows=rows, length=length, padded=False, use_cache=False, tie_word_embeddings=True)
    graph = fxmeta.capture(*on_meta("llama", **LLAMA_1B, **sizes), output=only_loss)
    stages = ckptsolve.linearize(fxmeta.annotate(ckptsolve.chunk_loss(graph), "rtx4090"))
    for expandable in (True, False):
        settings.append(f"expandable_segments:{expandable}")
        plan = ckptsolve.solve(stages, budget=largest_budget(GPU, FREE, None), solver="rotor")
        events = allocations(plan)
        assert plan.peak_bytes > 0.9 * plan.budget
        assert CachingAllocator(FREE, expandable).replay(events)
        # The headroom alone is enough only for expandable segments.
        assert CachingAllocator(plan.budget, expandable).replay(events) == expandable
