"""A planned model's other uses: methods, submodules, whole weights and a second backward."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import ckptsolve
import fxmeta
import shardruntime
from support import models
from support.models import Example
from support.parity import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    assert_same_step,
    pair,
)
from support.ranks import on_ranks, parallel

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the plan")


class Coder(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Dropout(rate)
        )
        self.decoder, self.gain = nn.Linear(7, 5), nn.Parameter(torch.rand(7))

    def encode(self, x):
        return self.encoder(x) * self.gain

    def forward(self, x):
        return self.decoder(self.encode(x)).square().mean()


def coder(rate=0.0):
    example = Example(Coder(rate).double(), (torch.randn(6, 5).double(),))
    return example, copy.deepcopy(example.model)


def planned(example, how):
    if how == "fit":
        return ckptsolve.fit(*example, budget="1GiB", measure=False, accumulate=True)
    return parallel(example, strategy=how, accumulate=True)


@pytest.mark.parametrize("how", ["fit", "fsdp", "tensor"])
@on_ranks(2)
def test_methods_and_submodules_give_gradients_and_say_so_once(how):
    example, plain = coder()
    module, (x,) = planned(example, how), example.args
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for side in (module, plain):
            for _ in range(2):
                (side(x) + side.decoder(side.encode(x)).sin().sum()).backward()
    assert sum(str(each.message).startswith("encode() runs outside") for each in told) == 1
    assert_same_gradients(module, plain)
    assert_same_state(module, plain)


@on_ranks(2)
def test_ranks_generate_for_different_lengths_and_save_one_folder(tmp_path):
    example, plain = pair("llama", layers=1, tie_word_embeddings=True)
    module, rank = parallel(example), dist.get_rank()
    prompt = dict(inputs=example.kwargs["input_ids"][rank : rank + 1, :4], max_new_tokens=2 + rank)
    assert torch.equal(module.generate(**prompt), plain.generate(**prompt))
    assert_same_step(module, plain, example)
    module.save_pretrained(tmp_path / "saved")
    assert sorted(path.name for path in (tmp_path / "saved").iterdir()) == [
        "config.json", "generation_config.json", "model.safetensors",
    ]  # fmt: skip
    assert_same_state(type(plain).from_pretrained(tmp_path / "saved"), plain)
    with pytest.warns(UserWarning, match="only one rank's shards"):
        torch.save(module.state_dict(), tmp_path / f"{rank}.pt")
    with pytest.raises(RuntimeError, match="Rank 0 is about to save"):
        module.generate(**prompt) if rank else module.save_pretrained(tmp_path / "alone")


@on_ranks(2)
def test_saving_never_holds_the_whole_model(tmp_path):
    example = models.llama(layers=4, width=128)
    nbytes = sum(p.nbytes for p in example.model.parameters())
    module = parallel(example)
    with fxmeta.hardware.Rise("cpu") as rise:
        module.save_pretrained(tmp_path)
    assert 0 < rise.peak_bytes < nbytes / 4


@on_ranks(2)
def test_gathered_weights_are_plain_and_their_changes_are_kept():
    example, plain = coder()
    module = parallel(example)
    for side in (module, plain):
        example.loss(side).backward()
        with shardruntime.gathered(side):
            assert not any(isinstance(p, DTensor) for p in side.parameters())
            side.decoder.weight.data[side.decoder.weight < 0] = 0
            side.gain.grad.mul_(2)
            side.encode(*example.args).sum().backward()
    assert_same_gradients(module, plain)
    with pytest.raises(KeyError), shardruntime.gathered(module), torch.no_grad():
        module.gain.zero_()
        raise KeyError
    optimizer = torch.optim.SGD(module.parameters())
    with shardruntime.gathered(module), pytest.raises(RuntimeError, match="Step it outside"):
        optimizer.step()
    assert isinstance(module.gain, DTensor)
    assert_same_step(module, plain, example)


@pytest.mark.parametrize(("how", "rate"), [("fit", 0.5), ("fsdp", 0.0)])
@on_ranks(2)
def test_a_second_backward_and_a_gradient_penalty(how, rate):
    example, plain = coder(rate)
    x = example.args[0].requires_grad_()
    module, found = planned(example, how), []
    for side in (module, plain):
        torch.manual_seed(1)
        loss = side(x)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + gradient.square().sum()).backward(retain_graph=True)
        (3 * loss).backward()
        found.append((x.grad, torch.rand(())))
        x.grad = None
    for got, want in zip(*found, strict=True):
        assert_close(got, want)
    assert_same_gradients(module, plain)
    assert_same_state(module, plain)


@on_ranks(2)
def test_a_gradient_penalty_on_local_batches():
    example, plain = coder()
    (x,) = example.args
    own = x.chunk(2)[dist.get_rank()].clone().requires_grad_()
    module = parallel(Example(example.model, (own,)), batch="local")
    for side, rows in ((module, own), (plain, x.requires_grad_())):
        (gradient,) = torch.autograd.grad(side(rows), rows, create_graph=True)
        gradient.square().sum(1).mean().backward()
    assert_same_gradients(module, plain)


@on_ranks(2)
def test_a_module_that_feeds_another_gets_its_whole_gradient_from_local_batches():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).double()
    x = torch.randn(6, 4).double()
    own = x.chunk(2)[dist.get_rank()]
    chain = nn.Sequential(
        *(parallel(Example(part, (own,)), batch="local") for part in copy.deepcopy(plain))
    )
    assert parallel(Example(copy.deepcopy(plain), (x,)))[1].out_features == 2
    chain(own).square().mean().backward()
    plain(x).square().mean().backward()
    assert_same_gradients(chain, plain)


def test_compiling_a_planned_module_points_to_the_option():
    example, plain = coder()
    module = torch.compile(planned(example, "fit"), backend="eager")
    with pytest.warns(UserWarning, match="compile=True"):
        assert_close(example.loss(module), example.loss(plain))


def test_a_planned_module_passes_for_its_model():
    example, _ = coder()
    module = planned(example, "fit")
    for each in (module, copy.deepcopy(module)):
        assert isinstance(each, Coder) and isinstance(each, fxmeta.PlannedModule)
