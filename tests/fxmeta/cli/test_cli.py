import json
import subprocess
import sys

import pytest
import torch

import fxmeta
from fxmeta.cli.entry import main
from support import models

SCRIPT = """
import torch
from support import models

def build(batch_size=8):
    print("building")
    return models.mlp(rows=batch_size)

def misshapen():
    return torch.nn.Linear(3, 1), (torch.ones(2, 4),)

class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.data_ptr() else x

def branching():
    return torch.nn.Sequential(Branching(3, 3)), (torch.ones(2, 3),)
"""


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)


def test_json_is_the_profile_and_nothing_else(capsys):
    options = "--device a100 --batch-size 64 --optimizer sgd --json"
    assert main(["profile", "net.py:build", *options.split()]) == 0
    expected = fxmeta.profile(*models.mlp(rows=64), device="a100", optimizer=torch.optim.SGD)
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(expected.to_dict()))


def test_a_leaf_can_be_named(capsys):
    assert main(["profile", "net.py:branching", "--device", "a100", "--leaf", "0"]) == 0
    assert "Predicted for a100" in capsys.readouterr().out


def shell(arguments):
    command = [sys.executable, "-m", "fxmeta", "profile", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_wrong_shape_logs_no_traceback():
    done = shell("net.py:misshapen")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("fxmeta: error:")


def test_a_hugging_face_folder_from_a_shell(tmp_path):
    models.llama().model.config.save_pretrained(tmp_path / "llama")
    done = shell("llama --device h100 --length 32 --dtype bf16")
    assert (done.returncode, done.stderr) == (0, "")
    assert "lm_head" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("net.py:build --device h10", 2, "did you mean 'h100'"),
        ("net.py:build --device card.toml", 2, "card.toml"),
        ("net.py:build --batch-size 0", 2, "whole number"),
        ("net.py:build --optimizer lion", 2, "adamw"),
        ("net.py:build --batch 4", 2, "unrecognized"),
        ("other.py:build", 1, "there is no file"),
        ("nobody/no-such-model", 1, "cannot read the config"),
        ("net.py:branching", 1, "net.py"),
    ],
)
def test_mistakes_take_one_line(capsys, arguments, status, cause):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["profile", *arguments.split()]))
    out, err = capsys.readouterr()
    assert (stop.value.code, out, err.count("\n")) == (status, "", 1)
    assert cause in err
