"""500 steps with changing lengths, dropout, recomputation and evaluation. Fails if memory grows.

`soak.py all` offloads weights, gradients and optimizer state too.
"""

import gc
import sys
from functools import partial
from pathlib import Path

import torch
from measuring import MIB, ON_CUDA, models

import fxmeta
import shardruntime
from ckptsolve.offloading import open_link
from shardruntime.cli.launching import on_ranks
from support.parity import sliced, train

STEPS, ALLOWED_RESIDENT_GROWTH = 500, 4 * MIB


def held():
    """Bytes in tensors, Python objects, resident bytes (Linux), and the link's bytes."""
    tensors = fxmeta.measure_peak(lambda: None)
    return (
        tensors,
        len(gc.get_objects()),
        int(Path("/proc/self/statm").read_text().split()[1]) * 4096,
        open_link("cuda" if ON_CUDA else "cpu").reserved_bytes,
    )


def soak(offload):
    sizes, share = (dict(layers=4, width=256, rows=2), 0.1) if offload == "all" else ({}, 0.3)
    example = models.gpt2(**dict(layers=3, length=48, rows=8, dropout=0.1) | sizes)
    budget = int(share * fxmeta.profile(*example).peak_bytes)
    module = shardruntime.parallelize(
        *example, budget=budget, batch="local", strategy="fsdp", output=lambda out: out.loss,
        offload=offload,
    )  # fmt: skip
    if torch.distributed.get_rank() == 0:
        print(str(module.plan).partition("\n")[0])
    optimizer, marks = torch.optim.AdamW(module.parameters()), []
    for step in range(1, STEPS + 1):
        train(module.train(), sliced(example, length=48 - step % 10), optimizer)
        if step % 25 == 0:
            with torch.no_grad():
                example.loss(module.eval())
        if step % 100 == 0:
            marks.append(held())
    return marks


if __name__ == "__main__":
    marks = on_ranks(torch.cuda.device_count() or 2, partial(soak, [*sys.argv, "activations"][1]))
    for index, (tensors, objects, resident, away) in enumerate(marks, 1):
        print(
            f"step {100 * index}: {tensors} bytes in tensors, {objects} objects, "
            f"{resident / MIB:.1f} MiB resident, {away} bytes beyond the link"
        )
    tensors, objects, resident, away = (
        last - first for first, last in zip(marks[1], marks[-1], strict=True)
    )
    sys.exit(tensors > 0 or away > 0 or objects > 50 or resident > ALLOWED_RESIDENT_GROWTH)
