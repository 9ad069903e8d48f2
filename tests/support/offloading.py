"""Training scripts for models that offload their weights, on one device or on ranks."""

import copy
import functools
import re

import pytest
import torch
from torch import optim

import ckptsolve
import fxmeta
import shardruntime
from support.parity import assert_close, assert_same_state, pair

KINDS = ("weights", "gradients", "optimizer state")
fit = functools.partial(ckptsolve.fit, measure=False, offload="all")
parallelize = functools.partial(
    shardruntime.parallelize, mesh=2, strategy="fsdp", measure=False, offload="all"
)


def wide(**sizes):
    """A model of 3 MiB with next to no activations, and its copy."""
    return pair("mlp", **dict(layers=4, width=128, hidden=384, rows=8) | sizes)


def refusal(wrap, example, **options):
    with pytest.raises(fxmeta.BudgetError) as caught:
        wrap(*example, **{"budget": 1} | options)
    return caught.value


def advised_bytes(error):
    return int(re.search(r"\((\d+) bytes\) would do", str(error))[1])


def tightest(wrap, example, share=1.0, **options):
    """The module at this multiple of the least budget."""
    options = {"micro_batches": 1, "solver": "rotor"} | options
    budget = int(share * refusal(wrap, example, **options).minimum_bytes)
    return wrap(*example, budget=budget, **options)


def assert_all_kinds_are_offloaded(module):
    assert all(module.plan.offloaded[kind] for kind in KINDS), module.plan.offloaded


def usual_script(module, example, steps=3):
    """Groups, a scheduler, accumulation, a scaler that skips a step, and clipping."""
    weights = [p for p in module.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in weights if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in weights if p.ndim < 2], "weight_decay": 0.0, "lr": 3e-3},
    ]
    optimizer = optim.AdamW(groups, lr=1e-2, eps=1e-4)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=8)
    scaler, seen = torch.amp.GradScaler(weights[0].device.type, init_scale=64.0), []
    for step in range(steps):
        for part in (1.0, float("inf") if step == 1 else 0.5):
            scaler.scale(part * (loss := example.loss(module))).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.01)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad(set_to_none=step != 0)
        seen += [loss.detach(), torch.tensor(scaler.get_scale()), *([norm] if step != 1 else [])]
    return optimizer, seen


def assert_same_optimizer_state(got, want):
    got, want = got.state_dict()["state"], want.state_dict()["state"]
    assert got.keys() == want.keys()
    for index, state in want.items():
        assert got[index].keys() == state.keys()
        for key, value in state.items():
            assert_close(torch.as_tensor(got[index][key]), torch.as_tensor(value), key)


def assert_runs_the_usual_script(module, plain, example):
    (ours, got), (theirs, want) = (usual_script(side, example) for side in (module, plain))
    for values in zip(got, want, strict=True):
        assert_close(*values)
    assert_same_state(module, plain)
    assert_same_optimizer_state(ours, theirs)


def with_model_copy(example):
    return type(example)(copy.deepcopy(example.model), example.args, example.kwargs)
