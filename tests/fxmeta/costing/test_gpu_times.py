"""How times are found for a GPU: measured on a simulated one, and predicted from a description."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxmeta
from fxmeta import OpCall, TensorSpec, _torch, describe_device
from fxmeta.costing import op_cost, optimizers
from fxmeta.costing.op_calls import Input
from fxmeta.costing.probing import measure_cost
from fxmeta.hardware import Stopwatch, stopwatch
from support.models import on_meta, only_loss

aten = torch.ops.aten
CPU = torch.device("cpu")


class QueuedGpu:
    """Runs what it is given in order, and no sooner than the host launches it."""

    def __init__(self, monkeypatch):
        self.host = self.idle_from = 0.0
        monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: self.host))
        monkeypatch.setattr(stopwatch, "clock", self.synchronize)
        monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(_torch, "keep_gpu_busy", lambda cycles: self.launch(cycles / 2e9))

    def launch(self, seconds, host_seconds=2e-6):
        self.host += host_seconds
        self.idle_from = max(self.idle_from, self.host) + seconds
        return self.idle_from

    def synchronize(self, device):
        self.host = max(self.host, self.idle_from) + 5e-6
        return self.host

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda other: 1000 * (other.at - event.at))
        event.record = lambda: setattr(event, "at", self.launch(0))
        return event


def test_small_kernels_are_timed_without_the_hosts_share(monkeypatch):
    gpu, watch = QueuedGpu(monkeypatch), Stopwatch(torch.device("cuda"))
    for _ in range(2):
        with watch.lap():
            for _ in range(3):
                gpu.launch(2e-6, host_seconds=15e-6)
    assert watch.laps[0] > 45e-6 and watch.laps[1] == pytest.approx(6e-6)


def test_an_optimizers_time_for_an_element_is_not_hidden_by_its_launches(monkeypatch):
    gpu = QueuedGpu(monkeypatch)
    monkeypatch.setattr(optimizers, "Stopwatch", lambda _: Stopwatch(torch.device("cuda")))

    class Launching(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                gpu.launch(1e-10 * weight.numel(), host_seconds=1e-4)

    weights = [TensorSpec.of(torch.empty(2**12, 2**12, device="meta"))] * 8
    cost = optimizers.optimizer_cost(Launching, weights, describe_device("cpu"), CPU)
    assert cost.seconds == pytest.approx(8 * 2**24 * 1e-10, rel=0.01)


def call_of(op, *tensors):
    inputs = tuple(map(TensorSpec.of, tensors))
    return OpCall(op, tuple(map(Input, range(len(inputs)))), (), inputs)


def measured_indices(op, *tensors):
    """The last argument of the op, as measuring makes it up."""
    seen = []

    class Looking(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.extend([args[len(tensors) - 1].tolist()] if func is op else [])
            return func(*args, **(kwargs or {}))

    with Looking():
        measure_cost(call_of(op, *tensors), describe_device("cpu"), CPU)
    return seen[-1]


def test_ops_are_measured_on_indices_that_give_them_their_work():
    x, experts = torch.empty(130, 16).bfloat16(), torch.empty(4, 16, 32).bfloat16()
    ends = torch.empty(4, dtype=torch.int32)
    assert measured_indices(aten._grouped_mm.default, x, experts, ends) == [32, 64, 96, 130]
    tokens = torch.empty(2, 3, dtype=torch.long)
    assert measured_indices(aten.embedding.default, x[:5], tokens) == [[0, 1, 2], [3, 4, 0]]


def test_an_op_that_only_cuda_takes_is_costed():
    spec = replace(TensorSpec.of(torch.empty(64, dtype=torch.int32)), device=torch.device("cuda:0"))
    call = OpCall(aten.histc.default, (Input(0), 4, 0, 3), (), (spec,))
    cost, result = op_cost(call, describe_device("h100"))
    assert (cost.output_bytes, result.shape, result.dtype) == (512, (4,), torch.int32)


class Attend(nn.Module):
    def forward(self, x, mask=None, is_causal=False):
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=is_causal)


def attention(device, *rest):
    x = torch.empty(4, 16, 4096, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    graph = fxmeta.annotate(fxmeta.capture(Attend(), (x, *rest)), device)
    return graph.graph.output_node().all_input_nodes[0].meta


def test_attention_has_the_layout_and_the_speed_of_its_kernel():
    mask = torch.empty(4, 1, 4096, 4096, dtype=torch.bool, device="meta")
    # cuDNN follows the query, and the memory-efficient kernel puts positions before heads.
    assert attention("h100", mask)["spec"].stride[1:] == (4096 * 128, 128, 1)
    assert attention("a100", mask)["spec"].stride[1:] == (128, 16 * 128, 1)
    for gpu in ("a100", "h100"):
        causal, full, masked = (
            attention(gpu, *x)["cost"].seconds for x in ((None, True), (), (mask,))
        )
        assert full / 2 < causal < 0.6 * full and masked > 1.5 * full


def test_a_small_step_takes_as_long_as_launching_it():
    def seconds(rows, **changes):
        example = on_meta("llama", layers=2, width=512, rows=rows, length=512, padded=False)
        device = replace(describe_device("h100"), **changes)
        return fxmeta.profile(*example, device=device, output=only_loss).seconds

    assert seconds(2) == seconds(4) > 2 * seconds(2, dispatch_seconds=0.0)
    assert seconds(512) == seconds(512, dispatch_seconds=0.0)
