"""Time against measured peak on one device: `checkpointing.py [plot.svg]`."""

import sys
from functools import partial

import torch
from measuring import MIB, build, plot, side_by_side, trainer, with_peak

import ckptsolve
import fxmeta
from support.models import only_loss

CASE = "gpt2-long"
SHARES = {"rotor": (0.5, 0.25, 0.14), "pofo": (0.25, 0.14), "chen": (0.25,)}


def fitted(solver, budget):
    example = build(CASE)
    module = ckptsolve.fit(
        *example, budget=budget, solver=solver, output=only_loss, micro_batches=1
    )
    print(
        f"{solver} at {budget / MIB:.0f} MiB offloads {module.plan.offloaded_bytes / MIB:.0f} MiB"
    )
    return trainer(example, module)


def hugging_face():
    example = build(CASE)
    example.model.gradient_checkpointing_enable()
    return trainer(example)


def memory_budget(share):
    example = build(CASE)
    torch.compiler.reset()
    torch._functorch.config.activation_memory_budget = share
    return trainer(example, torch.compile(example.model, backend="aot_eager"))


def main():
    steps, peaks = {}, {}
    steps["plain", 0], peaks["plain", 0] = with_peak(lambda: trainer(build(CASE)))
    state = 4 * sum(p.nbytes for p in build(CASE).model.parameters())
    makers = {("Hugging Face", 0): hugging_face}
    for solver, shares in SHARES.items():
        for share in shares:
            budget = int(state + share * (peaks["plain", 0] - state))
            makers[solver, share] = partial(fitted, solver, budget)
    makers["activation_memory_budget", 0.25] = partial(memory_budget, 0.25)
    for key, make in makers.items():
        try:
            steps[key], peaks[key] = with_peak(make)
        except fxmeta.BudgetError as error:
            print(f"{key[0]} needs {error.minimum_bytes / MIB:.0f} MiB")
    points = []
    for key, (_, ratio) in side_by_side(steps, rounds=11).items():
        less = (peaks["plain", 0] - state) / (peaks[key] - state)
        print(
            f"{key[0]:25} {peaks[key] / MIB:5.0f} MiB  "
            f"{less:4.1f}x less activation memory  {ratio:.2f}x the time"
        )
        points.append((key[0], peaks[key] / MIB, ratio))
    if len(sys.argv) > 1:
        plot(points, "measured peak, MiB", sys.argv[1])


if __name__ == "__main__":
    main()
