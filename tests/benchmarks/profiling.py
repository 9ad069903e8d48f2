"""`fxmeta.profile` against real steps, and on a model that is never allocated."""

import resource
import time

from measuring import CASES, MIB, build, side_by_side, trainer, with_peak

import fxmeta
from support.models import llama_3, only_loss


def main():
    example, start = llama_3("70B", rows=1), time.perf_counter()
    fxmeta.profile(*example, device="h100")
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Llama-70B on meta: {time.perf_counter() - start:.0f} s, {memory:.2f} GiB")
    for name in CASES:
        predicted = fxmeta.profile(*build(name), measure=True, output=only_loss)
        seconds, peak = predicted.seconds, predicted.peak_bytes
        del predicted
        step, real_peak = with_peak(lambda name=name: trainer(build(name)))
        real = side_by_side({name: step}, rounds=3)[name][0]
        del step
        print(
            f"{name:14} peak {real_peak / MIB:5.0f} MiB, predicted {peak / real_peak - 1:+.1%}; "
            f"step {real:.2f} s, predicted {seconds / real - 1:+.0%}"
        )


if __name__ == "__main__":
    main()
