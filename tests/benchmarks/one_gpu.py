"""Steps on one GPU beside their predictions and `torch.compile`: `one_gpu.py [NAME ...]`."""

import gc
import sys
from functools import partial

import torch
from large_models import CASES as LARGE
from measuring import CASES as USUAL
from measuring import ON_CUDA, build, models, side_by_side, trainer

import ckptsolve
import fxmeta

CASES = USUAL | LARGE
# Far too little work for a GPU, so that the host sets the pace.
CASES["llama-tiny"] = partial(
    models.llama, layers=16, width=256, kv_heads=4, vocab=2048, rows=1, length=128, padded=False,
    use_cache=False,
)  # fmt: skip
COMPILED = ("llama-1b", "gpt2-long")


def compare(name):
    example = build(name, CASES)
    fit = partial(ckptsolve.fit, *example, budget=None, output=models.only_loss)
    fitted = {"fit, described": fit(measure=False), "fit": fit()}
    sides = {"plain": example.model, **fitted}
    if name in COMPILED:
        sides["torch.compile"] = torch.compile(example.model)
        sides["fit, compiled"] = fitted["fit, compiled"] = fit(compile=True)
    steps = {label: trainer(example, module) for label, module in sides.items()}

    def several(step):  # The host gets ahead, as it does in training.
        for _ in range(3):
            step()

    times = side_by_side({label: partial(several, step) for label, step in steps.items()}, 3)
    predicted = {label: module.plan.seconds for label, module in fitted.items()}
    predicted["plain"] = fxmeta.profile(*example, output=models.only_loss).seconds
    for label, (seconds, _) in times.items():
        error = (
            f", predicted {3 * predicted[label] / seconds - 1:+.0%}" if label in predicted else ""
        )
        print(f"{name}, {label}: {1000 * seconds / 3:.1f} ms{error}", flush=True)


if __name__ == "__main__":
    if not ON_CUDA:
        print("This benchmark needs a GPU.")
    for name in (sys.argv[1:] or CASES) if ON_CUDA else ():
        compare(name)
        gc.collect()
        torch.cuda.empty_cache()
