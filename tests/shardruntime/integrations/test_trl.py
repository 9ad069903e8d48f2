"""TRL's trainers on a plan, against the same trainers on one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

import fxmeta
import shardsolve
from support.launching import launched
from support.ranks import on_ranks
from support.trainers import (
    assert_same_outcome,
    assert_trains_as_one_process,
    llama,
    one_process,
    outcome,
    planned,
    rows,
    settings,
    tokenizer,
)


def lora(is_used):
    import peft

    names = ["q_proj", "up_proj"]
    return peft.LoraConfig(r=2, target_modules=names, task_type="CAUSAL_LM") if is_used else None


def sft(folder, ranks, adapted=False, data=None, sizes=None, **changes):
    import datasets
    import trl

    datasets.disable_progress_bars()
    train, held = map(datasets.Dataset.from_list, data or (rows(18), rows(6)))
    config = trl.SFTConfig(**settings(folder, ranks, **changes))
    model = llama(**sizes or {})
    torch.manual_seed(0)
    return trl.SFTTrainer(
        model, config, None, train, held, processing_class=tokenizer(), peft_config=lora(adapted)
    )


def dpo(folder, ranks, adapted):
    import datasets
    import trl

    def pairs(count):
        texts = [" ".join(f"w{i}" for i in row["input_ids"]) + " " for row in rows(3 * count, 2, 4)]
        columns = dict(prompt=texts[::3], chosen=texts[1::3], rejected=texts[2::3])
        return datasets.Dataset.from_dict(columns)

    datasets.disable_progress_bars()
    config = trl.DPOConfig(**settings(folder, ranks, max_steps=2, beta=1.0))
    model, reference = llama(), None if adapted else llama(seed=1)
    torch.manual_seed(0)
    return trl.DPOTrainer(
        model, reference, config, train_dataset=pairs(14), eval_dataset=pairs(3),
        processing_class=tokenizer(), peft_config=lora(adapted),
    )  # fmt: skip


@on_ranks(2)
def test_sft_with_lora_trains_and_resumes(tmp_path):
    build = partial(sft, adapted=True)
    want = one_process(build, tmp_path)
    with launched():
        trainer = planned(build, tmp_path)
        assert_same_outcome(outcome(trainer), want)
        got = outcome(trainer, tmp_path / "planned/checkpoint-2")
    del got["num_tokens"], want["num_tokens"]  # TRL counts on.
    assert_same_outcome(got, want)


@on_ranks(2)
def test_sft_with_local_batches_weighs_all_tokens_alike(tmp_path):
    build = partial(sft, data=(rows(16), rows(8)), max_steps=2, pad_to_multiple_of=16)
    assert_trains_as_one_process(build, tmp_path, batch="local")
    with launched(), pytest.raises(ValueError, match="padding-free"):
        planned(partial(build, padding_free=True, max_length=None), tmp_path, batch="local")


@pytest.mark.parametrize("adapted", [False, True])
@on_ranks(2)
def test_dpo(adapted, tmp_path):
    assert_trains_as_one_process(partial(dpo, adapted=adapted), tmp_path)


def peak_of_a_step(trainer):
    """With the trainer's own loop, which makes its optimizer in the first of two runs."""
    import transformers

    trainer.remove_callback(transformers.PrinterCallback)
    return fxmeta.measure_peak(trainer.train)


@on_ranks(2)
def test_an_sft_step_keeps_a_budget_that_plain_trl_exceeds(tmp_path):
    data = rows(8, 250), rows(1)
    build = partial(sft, data=data, sizes=dict(layers=3, width=128, hidden=4096), max_steps=1)
    build = partial(build, eval_strategy="no", save_strategy="no")
    with launched():
        plain = peak_of_a_step(build(tmp_path, 2))  # With DDP and TRL's checkpointing.
    box = [int(0.8 * plain)]
    dist.broadcast_object_list(box)
    with launched():
        trainer = planned(build, tmp_path, budget=box[0], strategy="auto")
        assert peak_of_a_step(trainer) <= box[0] < plain


@on_ranks(2)
def test_the_rule_for_trls_head():
    from shardruntime.integrations.trainer_trl import ChunkedLogProbFunction

    def head(hidden, weight, bias, targets):
        wanted = "log_probs", "entropy", "is_top1"
        found = ChunkedLogProbFunction.apply(
            hidden, weight, bias, targets, 1.0, 4, None, 1.0, wanted, None, None
        )
        return [each for each in found if each is not None]

    hidden, weight, bias = (torch.randn(*s, requires_grad=True) for s in ((5, 3), (7, 3), (7,)))
    for given in (bias, None):
        assert shardsolve.check_rule(head, hidden, weight, given, torch.randint(7, (5,))) == 1


@pytest.mark.cuda
def test_sft_on_a_gpu(tmp_path):
    pytest.importorskip("trl")
    from shardruntime.integrations.transformers import parallelize_trainer

    if torch.cuda.device_count() > 1:
        pytest.skip("a trainer that sees several GPUs uses DataParallel")
    with launched(alone=True):
        want = outcome(sft(tmp_path / "plain", 1, use_cpu=False))
        trainer = parallelize_trainer(sft(tmp_path / "planned", 1, use_cpu=False), budget="4GiB")
        assert_same_outcome(outcome(trainer), want, 1e-3)
