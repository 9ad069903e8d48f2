"""How long the chain solvers take, and how much memory, on transformer-like chains.

    python tests/benchmarks/chain_solvers.py

Each case runs in a process of its own, after a tiny solve has loaded the compiled code. Memory is
the rise of the process's high-water mark (Linux). Exits with 1 if a target is missed.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from pathlib import Path

from ckptsolve import chen, minimum_budget, pofo, replay, rotor, tradeoff
from ckptsolve.chains.rotor_solver import keep_everything

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.chains import MIB, transformer_chain

MEMORY_TARGET = 500 * MIB
# Solver, stages, budget as a share of the whole peak, bytes per second, target in seconds.
CASES = [
    ("rotor", 200, 0.2, 0, 1),
    ("rotor", 200, 0.99, 0, 1),
    ("tradeoff", 200, 1, 0, 1),
    ("chen", 100, 0.2, 0, 1),
    ("rotor", 100, 0.2, 0, 1),
    *(("pofo", 100, 0.2, bandwidth, 5) for bandwidth in (0.3e9, 2e9, 5e9, 20e9)),
]


def measure(name, stages, share, bandwidth):
    solve = {
        "rotor": lambda chain, budget: rotor(chain, budget, slots=500),
        "tradeoff": lambda chain, budget: tradeoff(chain, slots=500),
        "chen": chen,
        "pofo": lambda chain, budget: pofo(chain, budget, bandwidth=bandwidth),
    }[name]
    tiny, chain = transformer_chain(6), transformer_chain(stages)
    solve(tiny, 2 * minimum_budget(tiny))
    whole = replay(chain, keep_everything(chain))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        answer = solve(chain, int(share * whole.peak_bytes))
        seconds.append(time.perf_counter() - start)
    rise = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    if name == "tradeoff":
        return statistics.median(seconds), rise, f"{len(answer)} points"
    result = replay(chain, answer, bandwidth)
    quality = (
        f"step time x{result.seconds / whole.seconds:.3f}, "
        f"{result.offloaded_bytes / whole.peak_bytes:.0%} of the whole peak offloaded"
    )
    return statistics.median(seconds), rise, quality


def main():
    missed = False
    print("solver    stages budget  GB/s  seconds   MiB")
    for name, stages, share, bandwidth, target in CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, rise, quality = pool.apply(measure, (name, stages, share, bandwidth))
        over = seconds > target or rise > MEMORY_TARGET
        missed |= over
        print(
            f"{name:9} {stages:6} {share:6.0%} {bandwidth / 1e9:5.1f} {seconds:8.2f} "
            f"{rise / MIB:5.0f}  {quality}{'  MISSED' if over else ''}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
