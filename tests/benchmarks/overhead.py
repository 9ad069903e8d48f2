"""The host's time for steps that have next to no arithmetic, on two CPU ranks.

It is also given for each launch that a GPU's plan counts, which is what `dispatch` rests on.
"""

import statistics
import time
from functools import partial

import torch
from measuring import models, trainer
from torch import nn

import shardruntime
from shardruntime.cli.launching import on_ranks
from shardsolve import describe_cluster
from support.parity import sliced

ROUNDS = 40


class Tiny(nn.Sequential):
    def __init__(self):
        super().__init__(*(part for _ in range(100) for part in (nn.Linear(32, 32), nn.Tanh())))

    def forward(self, x):
        return super().forward(x).square().mean()


CASES = {
    "100 linear layers": lambda: models.Example(Tiny(), (torch.randn(4, 32),)),
    "12 Llama layers": partial(models.llama, layers=12, length=8, padded=False, use_cache=False),
}


def compare(build, strategy):
    example, options = build(), {"strategy": strategy, "output": models.only_loss}
    cluster = describe_cluster("h100")
    made = shardruntime.plan(*example, mesh=2, cluster=cluster, **options)
    module = shardruntime.parallelize(*example, plan=made, measure=False, **options)
    steps = trainer(example, module), trainer(sliced(build(), slice(2)))
    samples = [], []
    for _ in range(ROUNDS):
        for step, times in zip(steps, samples, strict=True):
            start = time.thread_time()
            step()
            times.append(time.thread_time() - start)
    ours, plain = map(statistics.median, samples)
    launches = made.seconds / cluster.device.dispatch_seconds
    return (
        f"{1e3 * ours:.1f} ms, {ours / plain:.1f}x plain, {1e6 * ours / launches:.1f} us a launch"
    )


def measure():
    torch.manual_seed(0)
    return "\n".join(
        f"{name}, {strategy}: {compare(build, strategy)}"
        for name, build in CASES.items()
        for strategy in ("data", "fsdp", "tensor")
    )


if __name__ == "__main__":
    if torch.cuda.is_available():
        print("This benchmark is for CPUs. On a GPU, see llama-tiny in one_gpu.py.")
    else:
        print(on_ranks(2, measure))
