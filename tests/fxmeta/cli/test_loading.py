import json

import pytest
import torch

from fxmeta.cli.loading import load_model
from support import models

SCRIPT = """
import torch
from neighbour import WIDTH

def build(batch_size=2):
    return torch.nn.Linear(WIDTH, 1), (torch.ones(batch_size, WIDTH),)

def by_keyword():
    return torch.nn.Linear(WIDTH, 1), {"input": torch.ones(2, WIDTH)}

def no_batch():
    return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())

def broken():
    return 1 / 0

if __name__ == "__main__":
    raise SystemExit("the script's main part ran")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("WIDTH = 3")
    (tmp_path / "net.py").write_text(SCRIPT)
    return tmp_path / "net.py"


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "resnet", "mixtral"])
def test_a_config_gives_its_model_and_a_batch_that_trains(tmp_path, name):
    original = models.BUILDERS[name]().model
    original.config.save_pretrained(tmp_path)
    size = {"image_size": 16} if name in ("vit", "resnet") else {"length": 8}
    model, args, kwargs = load_model(str(tmp_path), batch_size=3, device="cpu", **size)
    assert type(model) is type(original) and model.training
    assert {len(tensor) for tensor in kwargs.values()} == {3}
    model(*args, **kwargs).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_nothing_is_allocated_and_the_config_picks_head_and_dtype(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    model, _, kwargs = load_model(str(tmp_path / "config.json"))
    assert type(model).__name__ == "BertForSequenceClassification"
    assert {(p.is_meta, p.dtype) for p in model.parameters()} == {(True, torch.bfloat16)}
    assert (kwargs["input_ids"].shape, kwargs["labels"].shape) == ((8, 512), (8,))


def test_the_default_length_leaves_room_for_offset_positions(tmp_path):
    config = {"model_type": "roberta", "max_position_embeddings": 66, "num_hidden_layers": 1}
    config |= {"hidden_size": 24, "intermediate_size": 24, "vocab_size": 5000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, _, kwargs = load_model(str(tmp_path), device="cpu")
    assert kwargs["input_ids"].shape == (8, 64)
    assert model(**kwargs).loss.isfinite()


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (None, {}, "no config.json"),
        ("{", {}, "cannot read the config"),
        ('{"model_type": "x", "auto_map": {"AutoConfig": "a.B"}}', {}, "code of its own"),
        ('{"model_type": "whisper"}', {}, "no batch is known"),
        ('{"model_type": "gpt2"}', {"length": 2000}, "1024 positions"),
        ('{"model_type": "gpt2"}', {"image_size": 32}, "takes text"),
        ('{"model_type": "vit"}', {"length": 32}, "takes images"),
    ],
)
def test_wrong_configs(tmp_path, config, options, cause):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=cause):
        load_model(str(tmp_path), **options)


def test_a_function_in_a_file(script):
    model, args, kwargs = load_model(f"{script}:build", batch_size=5)
    assert model(*args, **kwargs).shape == (5, 1)
    model, args, kwargs = load_model(f"{script}:by_keyword")
    assert (args, list(kwargs)) == ((), ["input"])


@pytest.mark.parametrize(
    ("ending", "options", "cause"),
    [
        ("", {}, "name the function"),
        ("x.py:build", {}, "there is no file"),
        (":biuld", {}, "did you mean 'build'"),
        (":build", {"length": 4}, "unexpected keyword argument 'length'"),
        (":no_batch", {}, r"must return \(model, args\)"),
        (":broken", {}, "net.py, line 15: ZeroDivisionError"),
        ("/model", {}, "not a file, a folder"),
    ],
)
def test_wrong_functions(script, ending, options, cause):
    with pytest.raises(ValueError, match=cause):
        load_model(f"{script}{ending}", **options)
