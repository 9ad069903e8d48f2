"""Optimizers on sharded weights, against the same on plain ones, and against real allocations."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fxmeta
from shardruntime.running import Peers, check_optimizer, repair_dtensors
from support.models import Example
from support.optimizers import Noisy, Rowwise, adafactor_of_transformers, muon_and_adamw, steps_of
from support.parity import assert_close, assert_same_state, train
from support.ranks import on_ranks, parallel


class Layers(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def layers(a=5, b=7, dtype=torch.float64):
    model = Layers(nn.Linear(a, b), nn.Tanh(), nn.Linear(b, a), nn.Linear(a, a)).to(dtype)
    return Example(model, (torch.randn(4, a, dtype=dtype),))


def all_optimizers():
    special = (optim.Optimizer, optim.LBFGS, optim.SparseAdam, optim.Muon)
    for cls in vars(optim).values():
        if isinstance(cls, type) and cls not in special:
            yield from (partial(cls, lr=0.01, foreach=foreach) for foreach in (False, True))
    yield partial(adafactor_of_transformers, beta1=0.9, weight_decay=0.1)
    yield partial(adafactor_of_transformers, lr=0.01, scale_parameter=False, relative_step=False)
    yield from (muon_and_adamw, Noisy, Rowwise)


@on_ranks(4)
def test_every_optimizer_steps_shards_as_it_steps_whole_tensors():
    """No split is even, and some ranks have nothing of the last two weights."""
    repair_dtensors()
    mesh = init_device_mesh("cpu", (2, 2))
    layouts = [
        ((7, 5), [Shard(0), Shard(1)]),
        ((7, 5), [Shard(1), Replicate()]),
        ((5, 7), [Replicate(), Replicate()]),
        ((3, 5, 3), [Shard(0), Shard(2)]),
        ((), [Replicate(), Replicate()]),
        ((5, 1), [Shard(0), Shard(1)]),
        ((3,), [Shard(0), Shard(0)]),
    ]
    values = [torch.randn(3, *shape, dtype=torch.float64) for shape, _ in layouts]
    cut = [partial(distribute_tensor, device_mesh=mesh, placements=p) for _, p in layouts]

    def trained(build, stores, seed):
        weights = [nn.Parameter(s(v[0].clone())) for s, v in zip(stores, values, strict=True)]
        step = steps_of(build(weights))
        torch.manual_seed(seed)
        for n in (1, 2):
            for weight, store, value in zip(weights, stores, values, strict=True):
                weight.grad = store(value[n].clone())
            step()
        return weights

    for build in all_optimizers():
        with warnings.catch_warnings(action="error", category=UserWarning):
            got = trained(build, [partial(c, src_data_rank=None) for c in cut], dist.get_rank())
        for a, b in zip(got, trained(build, [torch.clone] * len(cut), 0), strict=True):
            assert_close(a, b, f"{build} at {list(b.shape)}")


@pytest.mark.parametrize("build", [optim.Adafactor, adafactor_of_transformers])
@on_ranks(2)
def test_factored_state_resumes_under_other_layouts(build, tmp_path):
    example = layers()
    plain, fresh = copy.deepcopy(example.model), layers()
    train(plain, example, build(plain.parameters()), 4)
    module = parallel(example, optimizer=build)
    train(module, example, optimizer := build(module.parameters()), 2)
    dcp.save({"state": list(get_state_dict(module, optimizer))}, checkpoint_id=tmp_path)
    module = parallel(fresh, optimizer=build, strategy="auto", pins={"*.weight": "S1"})
    state = list(get_state_dict(module, optimizer := build(module.parameters())))
    dcp.load({"state": state}, checkpoint_id=tmp_path)
    set_state_dict(module, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    train(module, example, optimizer, 2)
    assert_same_state(module, plain)


@on_ranks(2)
def test_closures_and_hooks_may_log_on_one_rank_and_errors_leave_nothing_behind():
    example = layers()
    plain, module = copy.deepcopy(example.model), parallel(example, optimizer=None)

    def log(side):
        if dist.get_rank() == 0:
            with warnings.catch_warnings(action="ignore"):
                next(side.parameters()).detach().sum().item()

    def closure(side):
        side.zero_grad()
        loss = example.loss(side)
        loss.backward()
        log(side)
        return loss

    for side in (module, plain):
        for optimizer in (
            optim.Adafactor(side.parameters()),
            optim.LBFGS(side.parameters(), 0.1, 3),
        ):
            optim.lr_scheduler.StepLR(optimizer, 1)
            optimizer.register_step_pre_hook(lambda *_, side=side: log(side))
            optimizer.register_step_post_hook(lambda *_, side=side: log(side))
            optimizer.step(partial(closure, side))
            with pytest.raises(ZeroDivisionError):
                optimizer.step(closure=lambda: 1 / 0)
            log(side)
    assert_same_state(module, plain)


class OnLocalParts(optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            weight, gradient = (x.to_local() if isinstance(x, DTensor) else x for x in (p, p.grad))
            weight.detach().sub_(gradient / gradient.norm(), alpha=0.01)


class InNumpy(optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.detach().numpy()[...] -= p.grad.numpy()


class FailingOnOneRank(optim.SGD):
    def step(self):
        if isinstance(self.param_groups[0]["params"][0], DTensor) and dist.get_rank() == 1:
            raise RuntimeError("this shard is too small")
        super().step()


class Unseeded(optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] = np.random.default_rng().uniform(0.01, 0.1) * random.random()
        super().step()


@on_ranks(2)
def test_an_optimizer_that_fails_on_shards_is_named_and_nothing_changes():
    example = layers()
    before = list(example.model.parameters()), torch.get_rng_state(), random.getstate()

    def for_large_weights(weights):
        large = [p for p in weights if p.numel() > 30 and p.shape[0] == 5]
        return [optim.AdamW([p for p in weights if p.ndim == 1]), OnLocalParts(large)]

    for build in (optim.LBFGS, optim.SparseAdam, OnLocalParts, InNumpy, FailingOnOneRank):
        with pytest.raises(ValueError, match=f"optimizer={build.__name__} can't"):
            parallel(example, optimizer=build)
    with pytest.raises(ValueError, match="optimizer=OnLocalParts can't"):
        parallel(example, optimizer=for_large_weights)
    for build in (Noisy, Unseeded, Rowwise, muon_and_adamw):
        check_optimizer(build, example.model, Peers(init_device_mesh("cpu", (2,))))
    assert all(p is q for p, q in zip(before[0], example.model.parameters(), strict=True))
    assert torch.equal(before[1], torch.get_rng_state()) and before[2] == random.getstate()


@pytest.mark.parametrize(
    ("build", "strategy"),
    [
        (muon_and_adamw, "fsdp"),
        (partial(optim.Adafactor, foreach=True), "fsdp"),
        (adafactor_of_transformers, "tensor"),
    ],
)
@on_ranks(2)
def test_the_step_on_shards_takes_what_the_plan_says(build, strategy):
    example = layers(255, 769, torch.float32)
    module = parallel(example, optimizer=build, strategy=strategy)
    step = steps_of(build(list(module.parameters())))

    def iteration():
        example.loss(module).backward()
        step()
        module.zero_grad()

    others = fxmeta.measure_peak(lambda: None) - sum(
        p.to_local().nbytes for p in module.parameters()
    )
    peak = fxmeta.measure_peak(iteration) - others
    # Not every CPU takes workspace for Muon's products in half precision.
    assert 0.85 * module.plan.peak_bytes <= peak <= module.plan.peak_bytes


@on_ranks(2)
def test_elementwise_optimizers_run_no_op_on_dtensors_and_keep_their_state_as_those():
    example = layers()
    module, seen = parallel(example), set()

    class Looking(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.update(types)
            return op(*args, **(kwargs or {}))

    for build in (partial(optim.AdamW, fused=True), partial(optim.SGD, momentum=0.9), optim.NAdam):
        optimizer = build(weights := list(module.parameters()))
        for _ in range(2):
            example.loss(module).backward()
            stale = weights[0].square().sum()
            with Looking():
                optimizer.step()
        assert DTensor not in seen and list(optimizer.state) == weights
        for weight, state in optimizer.state.items():
            pieces = [x for x in state.values() if x.ndim]
            assert pieces and all(
                (x.placements, x.shape) == (weight.placements, weight.shape) for x in pieces
            )
        with pytest.raises(RuntimeError, match="inplace operation"):
            stale.backward()


@on_ranks(2)
def test_state_that_is_loaded_whole_or_laid_out_otherwise_is_split_as_its_weight():
    example = layers()
    sides = copy.deepcopy(example.model), parallel(example)
    theirs, ours = (optim.AdamW(side.parameters(), 0.01, fused=True) for side in sides)
    for edit in (
        lambda: ours.load_state_dict(copy.deepcopy(theirs.state_dict())),
        lambda: [
            s.update(exp_avg=s["exp_avg"].redistribute(placements=[Replicate()]))
            for s in ours.state.values()
        ],
        lambda: None,
    ):
        for side, optimizer in zip(sides, (theirs, ours), strict=True):
            train(side, example, optimizer, 2)
        edit()
    assert_same_state(*sides)
