"""Where weights come from, and how they are saved."""

import copy
import os
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

from fxmeta.hardware.peak import Rise
from support.models import BUILDERS, Example
from support.parity import assert_close, assert_same_state, assert_same_step, pair, train
from support.ranks import on_ranks, parallel


def on_meta(name, **sizes):
    example = BUILDERS[name](**sizes)
    with torch.device("meta"):
        return Example(BUILDERS[name](**sizes).model, example.args, example.kwargs), example.model


@pytest.mark.parametrize("name", ["gpt2", "llama", "resnet"])
@on_ranks(2)
def test_an_init_function_gives_what_it_gives_on_one_process(name):
    """GPT-2 ties its head and initialises a child's weight; Llama has a non-persistent buffer."""
    example, plain = on_meta(name)
    torch.manual_seed(5)
    plain.apply(plain._init_weights)
    torch.manual_seed(5 + dist.get_rank())
    module = parallel(example, init=example.model._init_weights)
    assert_same_step(module, plain, example)


@on_ranks(2)
def test_only_one_layer_is_ever_whole():
    def init(module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()

    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
    example = Example(model, (torch.randn(4, 512),))
    with Rise() as rise:
        parallel(example, init=init)
    assert rise.peak_bytes < 0.7 * 16 * 512 * 512 * 4


@on_ranks(2)
def test_weights_that_nothing_fills_are_refused():
    example, _ = on_meta("mlp")
    with pytest.raises(ValueError, match="Pass init="):
        parallel(example)
    with pytest.raises(ValueError, match=r"blocks\.0\.0\.bias is on the meta device"):
        parallel(example, init=lambda m: isinstance(m, nn.Linear) and nn.init.normal_(m.weight))
    assert all(type(p) is nn.Parameter and p.is_meta for p in example.model.parameters())


@pytest.mark.parametrize(("name", "strategy"), [("gpt2", "tensor"), ("llama", "fsdp")])
@on_ranks(2)
def test_safetensors(name, strategy, tmp_path):
    example, plain = on_meta(name)
    if dist.get_rank() == 0:
        saved = plain.transformer if name == "gpt2" else plain
        copy.deepcopy(saved).save_pretrained(tmp_path, max_shard_size="40KB", is_main_process=True)
    dist.barrier()
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_step(parallel(example, init=tmp_path, strategy=strategy), plain, example)


@on_ranks(2)
def test_wrong_safetensors_are_refused(tmp_path):
    from safetensors.torch import save_file

    example, plain = on_meta("mlp")
    state, path = plain.state_dict(), tmp_path / f"{dist.get_rank()}.safetensors"
    save_file(state | {"blocks.0.0.bias": torch.zeros(3)}, path)
    with pytest.raises(ValueError, match=r"blocks\.0\.0\.bias has the shape \[3\]"):
        parallel(example, init=path)
    save_file(dict(list(state.items())[dist.get_rank() :]), path)
    with pytest.raises(ValueError, match=r"no tensor named 'blocks\.0\.0\.weight'"):
        parallel(example, init=path)
    os.truncate(path, 100)
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        parallel(example, init=path)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.b.weight = self.a.weight
        self.register_buffer("mask", torch.rand(8, 4) > 0.5, persistent=False)

    def forward(self, x):
        return (self.b(self.norm(self.a(x))) * self.mask).square().mean()


def save(state, folder, name="model.safetensors"):
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    save_file({key: value.clone() for key, value in state.items()}, folder / name)
    return folder


@on_ranks(2)
def test_files_fill_a_model_that_is_not_on_meta(tmp_path):
    """The tie is saved once. The unsaved buffer, which is random, is rank 0's."""
    plain, x = Masked().double(), torch.randn(8, 4).double()
    state = {key: value for key, value in plain.state_dict().items() if key != "a.weight"}
    folder = save(state, tmp_path / str(dist.get_rank()))
    save({key: value * 0 for key, value in state.items()}, folder, "model.fp16.safetensors")
    example = Example(Masked().double(), (x,))
    if dist.get_rank() == 0:
        example.model.mask.copy_(plain.mask)
    assert_same_step(parallel(example, init=folder), plain, example)


@on_ranks(2)
def test_files_that_leave_a_weight_in_doubt_are_refused_before_planning(tmp_path):
    example, state = Example(Masked(), (torch.randn(8, 4),)), Masked().state_dict()
    folder, before = tmp_path / str(dist.get_rank()), copy.deepcopy(example.model)

    def refused(message, model=example.model, error=ValueError):
        with pytest.raises(error, match=message):  # Planning would raise a BudgetError.
            parallel(Example(model, example.args), init=folder, budget=1)

    for lost in ("b.bias", "norm.running_var"):
        save({key.replace(lost, f"old.{lost}"): value for key, value in state.items()}, folder)
        refused(f"no tensor named '{lost}'; it has 'old.{lost}'")
    save(state, folder)
    wrapper = nn.Sequential(OrderedDict(body=Masked(), b=nn.Linear(4, 4)))
    refused("no tensor named 'b.weight', and lacks 1 more", wrapper)
    save(state, folder, "stale.safetensors")
    refused("both in .*model.safetensors and in .*stale.safetensors")
    index = folder / "model.safetensors.index.json"
    for text, message in [("[]", "weight_map"), ('{"weight', "cut off"), ("[" * 10**5, "nesting")]:
        index.write_text(text)
        refused(message)
    index.write_text('{"weight_map": {"a.bias": "lost.safetensors"}}')
    refused("lists 'lost.safetensors'", error=FileNotFoundError)
    assert_same_state(example.model, before)


@on_ranks(2)
def test_a_tie_that_the_files_contradict_and_a_mask_that_nothing_fills_are_refused(tmp_path):
    state, x = Masked().state_dict(), torch.randn(8, 4)
    folder = save(state | {"b.weight": torch.zeros(4, 4)}, tmp_path / str(dist.get_rank()))
    with pytest.raises(ValueError, match=r"a\.weight and b\.weight are one tensor"):
        parallel(Example(Masked(), (x,)), init=folder)
    with torch.device("meta"):
        model = Masked()
    with pytest.raises(ValueError, match="mask is on the meta device"):
        parallel(Example(model, (x,)), init=save(state, folder))


@on_ranks(4)
def test_resuming_on_another_mesh_continues_the_loss_curve(tmp_path):
    def start(**options):
        example, plain = pair("mlp", layers=2, width=30)
        module = parallel(example, **options) if options else plain
        return module, example, torch.optim.AdamW(module.parameters(), 0.01, eps=1e-4)

    module, example, optimizer = start(mesh=4)
    before = train(module, example, optimizer, 2)
    dcp.save(
        dict(zip("mo", get_state_dict(module, optimizer), strict=True)), checkpoint_id=tmp_path
    )
    module, example, optimizer = start(mesh=(2, 2), strategy="tensor")
    state = dict(zip("mo", get_state_dict(module, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(module, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_close(
        torch.cat([before, train(module, example, optimizer, 2)]),
        train(*start(), 4),
        tolerance=1e-5,
    )


@on_ranks(2)
def test_a_whole_state_dict_loads_into_the_original():
    example, plain = pair("gpt2", layers=1)
    module = parallel(example)
    train(module, example, torch.optim.SGD(module.parameters(), 0.1))
    plain.load_state_dict(
        get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))
    )
    assert_same_state(module, plain)
    assert_same_step(module, plain, example)
