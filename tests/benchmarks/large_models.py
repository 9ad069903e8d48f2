"""`fit` against Hugging Face's checkpointing at about 1B weights: `large_models.py [NAME ...]`."""

import gc
import sys
import time
from functools import partial

import torch
from measuring import ON_CUDA, build, models, side_by_side, trainer

import ckptsolve
import fxmeta

GIB = 2**30
BATCH = dict(rows=4, length=2048, padded=False, use_cache=False)
CASES = {
    # The sizes of Llama 3.2 1B.
    "llama-1b": partial(
        models.llama, layers=16, width=2048, hidden=8192, heads=32, kv_heads=8, vocab=128256,
        tie_word_embeddings=True, **BATCH,
    ),
    "mixtral-1b": partial(
        models.mixtral, layers=12, width=1024, hidden=3584, heads=16, kv_heads=4, experts=8,
        vocab=32000, **BATCH,
    ),
}  # fmt: skip


def start_afresh():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def report(label, step):
    """Print a step's time and memory, and return its peak."""
    start_afresh()
    peak = fxmeta.measure_peak(step)
    seconds = side_by_side({label: step}, rounds=5)[label][0]
    print(
        f"  {label:24} {1000 * seconds:4.0f} ms, peak {peak / GIB:5.2f} GiB, "
        f"reserved {torch.cuda.max_memory_reserved() / GIB:5.2f} GiB"
    )
    return peak


def fitted(example, budget, solver):
    start_afresh()
    start = time.perf_counter()
    with fxmeta.hardware.Rise("cuda") as rise:
        held = torch.cuda.memory_allocated()
        module = ckptsolve.fit(*example, budget=budget, solver=solver, output=models.only_loss)
    seconds, plan = time.perf_counter() - start, module.plan
    report(f"{solver} in {budget / GIB:.2f} GiB", trainer(example, module))
    print(
        f"    predicted {1000 * plan.seconds:.0f} ms and {plan.peak_bytes / GIB:.2f} GiB, "
        f"offloading {plan.offloaded_bytes / GIB:.2f} GiB; planned in {seconds:.0f} s "
        f"and {(held + rise.peak_bytes) / GIB:.2f} GiB"
    )


def compare(name):
    print(name)
    example = build(name, CASES)
    report("plain PyTorch", trainer(example))
    example.model.gradient_checkpointing_enable()
    theirs = report("Hugging Face", trainer(example))
    example = build(name, CASES)
    start_afresh()
    try:
        ckptsolve.fit(*example, budget=0, solver="rotor", output=models.only_loss)
    except fxmeta.BudgetError as refusal:
        least = refusal.minimum_bytes
    for budget, solver in ((least, "rotor"), (least, "auto"), (max(least, theirs), "auto")):
        fitted(example, budget, solver)


if __name__ == "__main__":
    if not ON_CUDA:
        print("This benchmark needs a GPU.")
    for name in (sys.argv[1:] or CASES) if ON_CUDA else ():
        compare(name)
