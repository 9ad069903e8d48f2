"""Predicted steps beside measured ones, whose sources are in the manual under Predictions."""

from functools import partial

import torch
from measuring import models

import fxmeta
import shardruntime

ADAMW = partial(torch.optim.AdamW, fused=True)
# Layers, width, heads, heads of keys, hidden width, vocabulary, and whether it is tied.
SIZES = {
    "Llama 2 13B": (40, 5120, 40, 40, 13824, 32000, False),
    "Llama 3.2 3B": (28, 3072, 24, 8, 8192, 128256, True),
    "Llama 3.1 8B": (32, 4096, 32, 8, 14336, 128256, False),
    "nanotron 1B": (16, 2048, 32, 32, 8192, 131072, True),
    "nanotron 8B": (32, 4096, 32, 32, 14336, 131072, False),
}
# The model, GPU, their number, strategy, rows of all GPUs, length, and the published seconds.
RUNS = [
    ("Llama 3.2 3B", "a100", 1, None, 2, 4096, 1.158),
    ("Llama 2 13B", "a100", 64, "fsdp", 128, 4096, 3.789),
    ("Llama 3.1 8B", "h200", 8, "fsdp", 8, 8192, 0.915),
    ("Llama 3.1 8B", "b200", 8, "fsdp", 8, 8192, 0.542),
    ("nanotron 8B", "h100", 8, "tensor", 8, 4096, 0.693),
    ("nanotron 8B", "h100", 8, "tensor", 1, 4096, 0.142),
    ("nanotron 1B", "h100", 8, "tensor", 1, 4096, 0.074),
]


def predicted_seconds(name, gpu, count, strategy, rows, length):
    layers, width, heads, kv_heads, hidden, vocab, tied = SIZES[name]
    example = models.on_meta(
        "llama", layers=layers, width=width, heads=heads, kv_heads=kv_heads, hidden=hidden,
        vocab=vocab, tie_word_embeddings=tied, rows=rows, length=length, padded=False,
        use_cache=False,
    )  # fmt: skip
    # nanotron's times are for one of many micro-batches, so the optimizer's has no part in them.
    options = {"optimizer": None if "nanotron" in name else ADAMW, "output": models.only_loss}
    if count == 1:
        return fxmeta.profile(*example, device=gpu, **options).seconds
    if "13B" in name:
        example.model.float()
        options["precision"] = "bf16"
    return shardruntime.plan(
        *example, mesh=count, cluster=gpu, budget="400GiB", strategy=strategy, solver="rotor",
        micro_batches=1, **options,
    ).seconds  # fmt: skip


if __name__ == "__main__":
    for *run, published in RUNS:
        seconds = predicted_seconds(*run)
        print(*run, f"{published:.3f} s, predicted {seconds:.3f} s, {seconds / published - 1:+.0%}")
