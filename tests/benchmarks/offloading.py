"""Time against measured peak with `offload="all"`, down to a tenth: `offloading.py [plot.svg]`."""

import sys
from functools import partial

from measuring import CASES, MIB, ON_CUDA, build, plot, side_by_side, trainer, with_peak

import ckptsolve
import fxmeta
from support.models import only_loss

SHARES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.15, 0.1)
# The second has four times the tokens, and so more computation for each byte that moves.
ROWS = (8, 32) if ON_CUDA else (4, 16)
SIZED = {f"llama-wide, {rows} rows": partial(CASES["llama-wide"], rows=rows) for rows in ROWS}


def fitted(name, budget):
    example = build(name, SIZED)
    module = ckptsolve.fit(*example, budget=budget, output=only_loss, offload="all")
    print(str(module.plan).partition("\n")[0])
    return trainer(example, module)


def points_of(name):
    steps, peaks = {}, {}
    steps["plain"], peaks["plain"] = with_peak(lambda: trainer(build(name, SIZED)))
    for share in SHARES:
        try:
            make = partial(fitted, name, int(share * peaks["plain"]))
            steps[share], peaks[share] = with_peak(make)
        except fxmeta.BudgetError as error:
            print(f"{name} needs {error.minimum_bytes / MIB:.0f} MiB")
    for share, (seconds, ratio) in side_by_side(steps, rounds=5).items():
        print(
            f"{name}  {share:5}  {peaks[share] / MIB:5.0f} MiB  "
            f"{peaks['plain'] / peaks[share]:4.1f}x less memory  {seconds:.2f} s  {ratio:.2f}x"
        )
        if share != "plain":
            yield name, peaks[share] / peaks["plain"], ratio


if __name__ == "__main__":
    points = [point for name in SIZED for point in points_of(name)]
    if len(sys.argv) > 1:
        plot(points, "measured peak over plain PyTorch's", sys.argv[1])
