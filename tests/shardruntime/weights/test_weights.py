"""Where weights come from, and how they are saved."""

import copy
import os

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
