"""Every example in the manual runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import models, trainers
from support.processes import run_script

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)
FRAMEWORKS = ["with_accelerate.py", "with_lightning.py", "with_fabric.py"]
RANKS, TESTED_BELOW = (
    {"passes.py": 2},
    {"train.py", "demo.py", "finetune.py", "sft.py", *FRAMEWORKS},
)


def run(name, launcher=()):
    command = [sys.executable, *launcher, EXAMPLES / name]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    on_cpu.setdefault("GLOO_SOCKET_IFNAME", "lo")
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=on_cpu)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("name", sorted({p.name for p in EXAMPLES.glob("*.py")} - TESTED_BELOW))
def test_an_example_runs(name):
    assert run_script(EXAMPLES / name, ranks=RANKS.get(name, 0)).strip()


def test_training_runs_under_torchrun():
    assert run("train.py", launcher=TORCHRUN).strip()


def test_the_demo_keeps_its_budget_and_one_processs_losses():
    printed = run("demo.py")
    ddp = float(re.search(r"peaks at ([\d.]+)", printed)[1])
    budget, _, measured = map(
        float, re.search(r"Budget (\S+) .* predicted (\S+) .* measured (\S+)", printed).groups()
    )
    assert measured <= budget < ddp
    ours, alone = zip(
        *re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE), strict=True
    )
    assert list(map(float, ours)) == pytest.approx(list(map(float, alone)), abs=2e-3)
    assert float(ours[-1]) < 0.8 * float(ours[0])


def test_fine_tuning_stops_resumes_and_saves(tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "is": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "base")
    (base := models.llama(layers=1, tie_word_embeddings=True).model).save_pretrained(
        tmp_path / "base"
    )
    for steps in (1, 2):
        options = "--model", tmp_path / "base", "--steps", steps
        printed = run_script(EXAMPLES / "finetune.py", tmp_path, *options, ranks=2)
        assert re.findall(r"step (\d): loss", printed) == [str(steps - 1)]
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    # Each of AdamW's first steps moves a weight by about the learning rate.
    moved = (tuned.lm_head.weight - base.lm_head.weight).abs().max()
    assert torch.isclose(moved, torch.tensor(2 * 5e-5), rtol=0.1)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_frameworks_example_learns_and_saves(name, tmp_path):
    printed = run_script(EXAMPLES / name, tmp_path / "run", ranks=2)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < first / 2 and any((tmp_path / "run").iterdir())


def test_sft_samples_and_saves(tmp_path):
    import transformers

    words = trainers.tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(tmp_path / "base")
    (base := trainers.llama()).save_pretrained(tmp_path / "base")
    options = "--model", tmp_path / "base", "--steps", 1
    assert "Sample:" in run_script(EXAMPLES / "sft.py", tmp_path / "run", *options, ranks=2)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    moved = (tuned.lm_head.weight - base.lm_head.weight).abs().max()
    assert torch.isclose(moved, torch.tensor(1e-4), rtol=0.1)
