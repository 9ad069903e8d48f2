"""The budget while planning, at the first `eval()`, and after a layer is frozen."""

import contextlib
import functools
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckptsolve
import fxmeta
import shardruntime
from fxmeta.hardware import Rise
from support.models import Example
from support.parity import train
from support.ranks import on_ranks

MIB = 2**20
parallelize = functools.partial(shardruntime.parallelize, mesh=2, strategy="fsdp")


@contextlib.contextmanager
def an_empty_cache():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("FXMETA_CACHE", folder)
        yield


def held_bytes():
    return fxmeta.measure_peak(lambda: None)


class Head(nn.Module):
    """Its logits are far larger than all else."""

    def __init__(self, words):
        super().__init__()
        self.table, self.head = nn.Embedding(words, 8), nn.Linear(8, words)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.table(ids)), ids)


def check_planning(wrap, words):
    others, budget = held_bytes(), 10 * MIB
    example = Example(Head(words), (torch.zeros(4096, dtype=torch.long),))
    start = held_bytes() - others
    with an_empty_cache(), Rise() as rise:
        module = wrap(*example, budget=budget, solver="rotor")
    assert budget / 4 < start + rise.peak_bytes <= budget
    optimizer = torch.optim.AdamW(module.parameters())
    assert fxmeta.measure_peak(lambda: train(module, example, optimizer)) - others <= budget


def test_fit_measures_within_the_budget():
    check_planning(ckptsolve.fit, words=2000)


@on_ranks(2)
def test_parallelize_measures_within_the_budget():
    check_planning(parallelize, words=2008)


class Tower(nn.Module):
    """Weights and activations of about one size."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x.mean()


def check_first_eval(wrap, width):
    others = held_bytes()
    example = Example(Tower(width), (torch.randn(1024, width),))
    with pytest.raises(fxmeta.BudgetError) as refusal:
        wrap(*example, budget=1, solver="rotor")
    budget = refusal.value.minimum_bytes
    del refusal
    module = wrap(*example, budget=budget, solver="rotor")
    optimizer = torch.optim.AdamW(module.parameters())
    train(module, example, optimizer)
    start = held_bytes() - others
    with an_empty_cache(), Rise() as rise, torch.no_grad():
        example.loss(module.eval())
    assert start + rise.peak_bytes <= budget


def test_the_first_eval_of_fit_keeps_the_budget():
    check_first_eval(ckptsolve.fit, width=264)


@on_ranks(2)
def test_the_first_eval_of_parallelize_keeps_the_budget():
    check_first_eval(parallelize, width=272)


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4096, 64)
        self.layers = nn.Sequential(*(m for _ in range(20) for m in (nn.Linear(64, 64), nn.Tanh())))

    def forward(self, ids):
        return self.layers(self.table(ids)).mean()


def check_freezing(wrap, budget):
    others = held_bytes()
    example = Example(WithTable(), (torch.arange(2048),))
    module = wrap(*example, budget=budget, solver="rotor")
    optimizer = torch.optim.AdamW(module.parameters())
    train(module, example, optimizer)
    example.model.table.requires_grad_(False)
    peak = fxmeta.measure_peak(lambda: train(module, example, optimizer)) - others
    assert 0.8 * budget < peak <= budget


def test_fit_counts_the_state_of_a_layer_frozen_after_training():
    check_freezing(ckptsolve.fit, 8 * MIB)


@on_ranks(2)
def test_parallelize_counts_the_state_of_a_layer_frozen_after_training():
    check_freezing(parallelize, int(5.5 * MIB))
