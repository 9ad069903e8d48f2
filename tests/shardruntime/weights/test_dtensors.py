"""What training code does to weights and gradients between steps, against plain PyTorch."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from support.models import Example
from support.parity import assert_close, assert_same_state, assert_same_step, train, whole
from support.ranks import on_ranks, parallel

# The first weight is whole, and no split is even.
PINS = {"0.weight": "R", "0.bias": "S0", "2.weight": "S1", "2.bias": "R"}


class Layers(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def layers(**options):
    model = Layers(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)).double()
    example, plain = Example(model, (torch.randn(4, 5).double(),)), copy.deepcopy(model)
    return parallel(example, **{"strategy": "auto", "pins": PINS} | options), plain, example


@on_ranks(2)
def test_assigning_data_changes_weights_and_gradients():
    module, plain, example = layers()
    layouts = [p.placements for p in module.parameters()]
    for side in (module, plain):
        optimizer = torch.optim.AdamW(side.parameters(), 0.01, foreach=True)
        originals = [p.data for p in side.parameters()]
        for p in side.parameters():
            p.data = p.data.t() / 2  # Another layout and other strides.
        example.loss(side).backward()
        for p in side.parameters():
            p.grad.data = p.grad.data.clamp(min=0)
        optimizer.step()
        optimizer.zero_grad()
        for p, original in zip(side.parameters(), originals, strict=True):
            original += p.data
            p.data = original
            original *= 2  # They share their memory now.
    assert [p.placements for p in module.parameters()] == layouts
    assert all(type(p) is DTensor and isinstance(p, nn.Parameter) for p in module.parameters())
    with warnings.catch_warnings(action="error"):
        assert_same_step(module, plain, example)


@on_ranks(2)
def test_plain_data_comes_from_rank_0_and_is_not_shared():
    module, plain, example = layers()
    vector = torch.randn_like(parameters_to_vector(plain.parameters()))
    vector_to_parameters(vector, plain.parameters())
    vector_to_parameters(held := vector + dist.get_rank(), module.parameters())
    held.zero_()
    with pytest.warns(UserWarning, match=r"\.data"):
        assert_same_step(module, plain, example)
    with pytest.raises(ValueError, match=r"\.data .*\[5, 5\].*\[3, 5\]"):
        module.module[0].weight.data = torch.zeros(3, 5)
    assert_same_state(module, plain)


@pytest.mark.parametrize("by_data", [False, True])
@on_ranks(2)
def test_another_dtype_keeps_gradient_hooks(by_data):
    module, plain, example = layers()
    for side in (module, plain):
        for p in side.parameters():
            p.register_hook(lambda gradient: gradient * 3)
            p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad + 1))
        loss = example.loss(side)
        loss.backward()
        side.zero_grad()
        for p in side.parameters() if by_data else ():
            p.data = p.data.float()
        if not by_data:
            side.float()
    assert_same_step(module, plain, Example(plain, (example.args[0].float(),)))


@on_ranks(2)
def test_a_fused_optimizer_steps_weights_that_became_channels_last():
    model = Layers(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).double()
    example, plain = Example(model, (torch.randn(4, 4, 8, 8).double(),)), copy.deepcopy(model)
    module = parallel(example)
    for side in (module, plain):
        side.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(side.parameters(), fused=True)
        for _ in range(2):
            train(side, example, optimizer)
            for p in side.parameters():
                p.data = p.data / 2
    assert_same_step(module, plain, example)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(4)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(fused):
    pins = {"0": "R,R", "0.bias": "S0,R", "2": "S0,S1"}
    module, plain, example = layers(mesh=(2, 2), pins=pins)
    scales = []
    for side in (module, plain):
        optimizer = torch.optim.AdamW(side.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler("cpu")
        for overflows in (True, False):
            scaler.scale(example.loss(side)).backward()
            gradient = side.get_parameter("2.weight").grad
            if overflows and (side is plain or dist.get_rank() == 3):
                (gradient if side is plain else gradient.to_local())[-1, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [2**15, 2**15]
    assert_same_state(module, plain)


@on_ranks(2)
def test_a_number_that_is_only_this_ranks_part_gives_a_warning():
    module, plain, example = layers()
    for side in (module, plain):
        example.loss(side).backward()
    got, want = (side.get_parameter("2.weight").grad for side in (module, plain))
    for read in (lambda g: g.norm().item(), lambda g: float(g.sum()), lambda g: bool(g.max())):
        with pytest.warns(UserWarning, match=r"this rank's part.*full_tensor"):
            read(got)
    with warnings.catch_warnings(action="error"):
        assert got.norm().full_tensor().item() == pytest.approx(want.norm().item())
        norms = [nn.utils.clip_grad_norm_(side.parameters(), 1).item() for side in (module, plain)]
    assert norms[0] == pytest.approx(norms[1])


class Spectral(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(size, size, dtype=torch.complex128))
        self.gains = nn.Parameter(torch.randn(size, dtype=torch.complex128))

    def forward(self, x):
        spectrum = torch.fft.rfft(x) * self.gains
        return torch.fft.irfft(spectrum @ self.modes).sin().sum()


@on_ranks(2)
def test_complex_weights_train_when_their_last_dimension_is_split():
    example = Example(Spectral(5), (torch.randn(4, 8).double(),))
    plain = copy.deepcopy(example.model)
    module = parallel(example, strategy="auto", pins={"modes": "S1", "gains": "S0"})
    for side in (module, plain):
        for foreach in (False, True):
            for optimizer in (
                torch.optim.AdamW(side.parameters(), 0.01, amsgrad=True, foreach=foreach),
                torch.optim.RMSprop(side.parameters(), momentum=0.5, foreach=foreach),
                torch.optim.Adagrad(side.parameters(), foreach=foreach),
            ):
                train(side, example, optimizer, 2)
    for got, want in zip(module.parameters(), plain.parameters(), strict=True):
        assert_close(torch.view_as_real(whole(got)), torch.view_as_real(want))
