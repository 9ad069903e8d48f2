"""Small Hugging Face trainers, and what they log and save."""

import torch
import torch.distributed as dist

from support import models
from support.launching import launched
from support.parity import assert_close

LOGGED = ("loss", "grad_norm", "eval_loss", "mean_token_accuracy", "rewards/margins", "num_tokens")
LOGGED += ("num_input_tokens_seen", "total_flos", "eval_right")


def tokenizer(vocab=96):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(vocab)}, "w3")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = dict(pad_token="w0", bos_token="w1", eos_token="w2")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def llama(**sizes):
    special = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return models.llama(**dict(layers=1, tie_word_embeddings=True) | special | sizes).model


def rows(count, shortest=5, spread=6):
    """Of different lengths, and later ones are longer."""
    source = torch.Generator().manual_seed(count)
    lengths = (
        shortest + torch.randint(spread, (count,), generator=source) + torch.arange(count) // 4
    )
    return [{"input_ids": torch.randint(3, 96, (n,), generator=source).tolist()} for n in lengths]


def settings(folder, ranks, **changes):
    """Two batches of four rows a step, on any number of ranks."""
    sizes = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // ranks)
    return sizes | dict(
        output_dir=str(folder), gradient_accumulation_steps=2, max_steps=4, learning_rate=1e-2,
        logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2, max_grad_norm=0.5,
        report_to="none", use_cpu=True, disable_tqdm=True, bf16=False, adam_epsilon=1e-5,
        ddp_backend="gloo" if ranks > 1 else None,
    ) | changes  # fmt: skip


def outcome(trainer, resume=None):
    """What a trainer logs, and its weights at the end."""
    import transformers

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    log = trainer.state.log_history
    logged = {key: torch.tensor([float(row[key]) for row in log if key in row]) for key in LOGGED}
    return logged | trainer.model.state_dict()


def assert_same_outcome(got, want, tolerance=1e-4):
    assert got.keys() == want.keys() and len(want["loss"])
    for name in want:
        assert_close(got[name], want[name], name, tolerance)


def one_process(build, folder, resume=None):
    """The outcome of the trainer that `build(folder, ranks)` gives, without this library."""
    with launched(alone=True):
        want = outcome(build(folder / f"plain-{dist.get_rank()}", 1), resume)
    dist.barrier()
    return want


def planned(build, folder, **options):
    from shardruntime.integrations.transformers import parallelize_trainer

    trainer = build(folder / "planned", dist.get_world_size())
    return parallelize_trainer(trainer, **dict(measure=False, strategy="fsdp") | options)


def assert_trains_as_one_process(build, folder, tolerance=1e-4, **options):
    want = one_process(build, folder)
    with launched():
        assert_same_outcome(outcome(planned(build, folder, **options)), want, tolerance)
