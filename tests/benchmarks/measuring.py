"""What the benchmarks share: the models, the device, and side-by-side timing."""

import ctypes
import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import fxmeta
from support import models

MIB = 2**20
ON_CUDA = torch.cuda.is_available()
# A GPU needs more rows than a core to be busy.
ROWS = 16 if ON_CUDA else 1
CASES = {
    "gpt2-long": lambda: models.gpt2(
        layers=8, width=256, vocab=2048, rows=8 * ROWS, length=256, use_cache=False
    ),
    "llama-wide": lambda: models.llama(
        layers=4,
        width=1024,
        hidden=2816,
        heads=16,
        kv_heads=8,
        vocab=4096,
        rows=4 * ROWS,
        length=64,
        use_cache=False,
    ),
    "resnet50-long": lambda: models.resnet50(classes=10, rows=16 * ROWS, side=160),
    "unet-long": lambda: models.unet(width=32, depth=4, rows=8 * ROWS, side=128),
}

if not ON_CUDA:
    torch.set_num_threads(1)
    if sys.platform == "linux":
        # Reuse freed blocks as a GPU's allocator does, so that page faults aren't what is timed.
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL("libc.so.6").mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 32 * MIB)


def build(name):
    example, device = CASES[name](), "cuda" if ON_CUDA else "cpu"
    kwargs = {key: value.to(device) for key, value in example.kwargs.items()}
    return models.Example(
        example.model.to(device), tuple(x.to(device) for x in example.args), kwargs
    )


def trainer(example, module=None):
    module = example.model if module is None else module
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5)

    def step():
        example.loss(module).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_peak(make_step):
    """A step, and its measured peak without what the process held before it was made."""
    others = fxmeta.measure_peak(lambda: None)
    step = make_step()
    return step, fxmeta.measure_peak(step) - others


def side_by_side(steps, rounds=7):
    """Each step's median seconds, and its median ratio to the first step, taken round by round."""
    samples = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if ON_CUDA:
                torch.cuda.synchronize()
            samples[name].append(time.perf_counter() - start)
    first = next(iter(samples.values()))
    return {
        name: (
            statistics.median(times[1:]),
            statistics.median(a / b for a, b in zip(times[1:], first[1:], strict=True)),
        )
        for name, times in samples.items()
    }
