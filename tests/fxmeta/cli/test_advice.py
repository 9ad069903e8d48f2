"""What `fxmeta profile` says of a step that doesn't fit."""

import json
import math
import shlex

import pytest
import torch

import fxmeta
import shardruntime.cli
from fxmeta.cli.advice import largest_batch
from fxmeta.cli.entry import main
from support import models

SCRIPT = """
import torch
from support import models

def build(batch_size=8, width=1024):
    with torch.device("meta"):
        return models.mlp(layers=1, width=width, rows=batch_size)

def fixed():
    return build(2**22)

def huge():
    return build(width=2**16)

def normed(batch_size):
    with torch.device("meta"):
        return torch.nn.BatchNorm1d(1024), (torch.empty(batch_size, 1024),)
"""


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    (tmp_path / "my net.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)


def profiled(capsys, function, options=""):
    assert main(["profile", f"my net.py:{function}", "--device", "h100", *options.split()]) == 0
    out = capsys.readouterr().out
    return json.loads(out) if "--json" in options else out


@pytest.mark.parametrize(
    "peak_of",
    [lambda n: 90 + 3 * n, lambda n: max(400, 7 * n), lambda n: n * n, lambda n: 50 * (n // 16)],
)
def test_the_largest_batch_is_that_of_trying_them_all(peak_of):
    for limit in range(0, 2000, 37):
        for start in (1, 40, 1000):
            rows, peaks = largest_batch(peak_of, limit, start)
            most = max((n for n in range(1, 1000) if peak_of(n) <= limit), default=0)
            assert 0.99 * most <= (rows or 0) <= most
            assert len(peaks) <= 2 * math.log2(1000) + 6


def test_a_batch_of_millions_takes_few_profiles():
    rows, peaks = largest_batch(lambda n: 10**6 + -(-n // 7) * 512, 10**9, 2**25)
    assert rows == pytest.approx(7 * (10**9 - 10**6) / 512, rel=0.01) and len(peaks) <= 5


@pytest.mark.parametrize("call", [("build", f"--batch-size {2**22}"), ("fixed", "")])
def test_the_advised_batch_fits_and_a_hundredth_more_does_not(capsys, call):
    found = profiled(capsys, call[0], f"{call[1]} --precision bf16 --json")
    rows = found["advice"]["batch_size"]
    assert not found["fits"] and list(found["workload"]["flops"]) == ["bfloat16"]
    for size in (rows, rows + rows // 100):
        with torch.device("meta"):
            example = models.mlp(layers=1, width=1024, rows=size)
        assert fxmeta.profile(*example, device="h100", precision="bf16").fits == (size == rows)
    assert not any("with --precision" in step for step in found["advice"]["next"])


def test_a_model_that_refuses_one_row_gets_advice(capsys):
    assert "is predicted to fit" in profiled(capsys, "normed", f"--batch-size {2**24}")


def test_where_no_batch_fits_the_advised_command_runs(capsys):
    text = profiled(capsys, "huge", "--optimizer adam")
    assert "No batch fits" in text and "adafactor" in text and "ckptsolve.fit" not in text
    command = shlex.split(text.rpartition("shardruntime ")[2])
    assert shardruntime.cli.main([*command, "--devices", "1"]) == 0
    assert "weights, gradients and optimizer state alone" in capsys.readouterr().out


def test_a_step_that_fits_gets_no_advice(capsys):
    assert "advice" not in profiled(capsys, "build", "--json")
