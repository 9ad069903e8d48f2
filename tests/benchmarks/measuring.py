"""What the benchmarks share: the models, the device, and side-by-side timing."""

import ctypes
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import fxmeta
from support import models
from support.experts import stock_experts

MIB = 2**20
ON_CUDA = torch.cuda.is_available()
LONG, WIDE = dict(use_cache=False), dict(kv_heads=8, use_cache=False)
DEEP = dict(kv_heads=4, use_cache=False)
# A GPU needs far more work than a core, or launching kernels is all that is timed.
if ON_CUDA:
    LONG |= dict(layers=24, width=1024, heads=16, vocab=8192, rows=16, length=1024)
    WIDE |= dict(layers=4, width=4096, hidden=14336, heads=32, vocab=32000, rows=8, length=1024)
    DEEP |= dict(layers=24, width=1024, hidden=2816, heads=16, vocab=8192, rows=16, length=1024)
    SPARSE = dict(layers=8, width=2048, moe_intermediate_size=768, rows=16, length=1024)
    PHOTOS, SCANS = dict(rows=256, side=224), dict(width=64, rows=32, side=256)
else:
    LONG |= dict(layers=8, width=256, vocab=2048, rows=8, length=256)
    WIDE |= dict(layers=4, width=1024, hidden=2816, heads=16, vocab=4096, rows=4, length=64)
    DEEP |= dict(layers=12, width=256, hidden=704, heads=4, vocab=2048, rows=8, length=128)
    SPARSE = dict(layers=2, width=512, moe_intermediate_size=512, rows=8, length=128)
    PHOTOS, SCANS = dict(rows=16, side=160), dict(width=32, rows=8, side=128)
CASES = {
    "gpt2-long": partial(models.gpt2, **LONG),
    "llama-wide": partial(models.llama, **WIDE),
    "llama-deep": partial(models.llama, **DEEP),
    "qwen3-moe": partial(stock_experts, "qwen3_moe", num_experts=32, padded=False, **SPARSE),
    "resnet50-long": partial(models.resnet50, classes=10, **PHOTOS),
    "unet-long": partial(models.unet, depth=4, **SCANS),
}

if not ON_CUDA:
    torch.set_num_threads(1)
# The user's cache may hold times that were measured while the machine was busy. Ranks inherit this.
if "FXMETA_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["FXMETA_CACHE"] = _cache.name
    if sys.platform == "linux":
        # Reuse freed blocks as a GPU's allocator does, so that page faults aren't what is timed.
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL("libc.so.6").mallopt, -1, -3
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 32 * MIB)


def build(name, cases=CASES):
    """A case's example: in float32 on a CPU, and in bfloat16 on a GPU."""
    if not ON_CUDA:
        return cases[name]()
    torch.cuda.manual_seed(0)
    with torch.device("cuda"):
        model, args, kwargs = cases[name]()

    def narrowed(x):
        return x.bfloat16() if x.is_floating_point() else x

    kwargs = {key: narrowed(value) for key, value in kwargs.items()}
    return models.Example(model.bfloat16(), tuple(map(narrowed, args)), kwargs)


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


def plot(points, label, path):
    """Each point has its line's name, its memory, and its time over plain PyTorch's."""
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name in dict.fromkeys(name for name, _, _ in points):
        axes.plot(*zip(*((p, r) for n, p, r in points if n == name), strict=True), "o-", label=name)
    axes.set(xlabel=label, ylabel="step time over plain PyTorch's", xlim=0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})
