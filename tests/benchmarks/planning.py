"""How long planning takes, and what it predicts for H100s. No step is run."""

import os
import tempfile
import time

import measuring  # noqa: F401

import shardruntime
from shardruntime.plans.printing import comparison_rows
from support.models import llama_3, only_loss

JOBS = [("8B", (8,)), ("8B", (8, 8)), ("8B", (64, 8)), ("70B", (4, 8)), ("70B", (64, 8))]


def timed_plan(example, mesh):
    start = time.perf_counter()
    plan = shardruntime.plan(*example, mesh=mesh, cluster="h100", budget="70GiB", output=only_loss)
    return plan, time.perf_counter() - start


def main():
    for size, mesh in JOBS:
        devices = mesh[0] * (mesh[1] if len(mesh) > 1 else 1)
        plan, seconds = timed_plan(llama_3(size, rows=devices), mesh)
        rows = "; ".join(" ".join(row) for row in comparison_rows(plan)[1:])
        print(
            f"Llama-{size} on {devices} GPUs, planned in {seconds:.0f} s. Predicted: {rows}",
            flush=True,
        )
    for layers in (8, 80):
        _, seconds = timed_plan(llama_3("8B", rows=64, layers=layers), (8, 8))
        print(f"{layers} layers of Llama-8B on 64 GPUs: planned in {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FXMETA_CACHE"]:
        main()
