"""What a call of a planned 32-layer Llama spends on checking that the model is still the same."""

import logging
import statistics
import time

import measuring  # noqa: F401  It sets the threads and the import path.

import ckptsolve
from fxmeta.calls import Demand
from support.models import llama

MOST_SECONDS = 1e-3


def main():
    example = llama(layers=32)
    model = ckptsolve.fit(*example, budget="4GiB", measure=False)
    logging.basicConfig(level=logging.INFO)  # Planning again would show.
    demand, times = Demand([(example.args, example.kwargs)]), []
    for model.step in range(500):
        start = time.perf_counter()
        model._dispatcher.lookup(demand)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    print(f"Checking modules, weights, settings and arguments: {seconds * 1e3:.2f} ms a call")
    assert seconds < MOST_SECONDS


if __name__ == "__main__":
    main()
