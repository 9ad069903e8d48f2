"""How long planning takes, and what it predicts for H100s. No step is run."""

import os
import tempfile
import time

import measuring  # noqa: F401
import torch

import shardruntime
from shardruntime.plans.printing import comparison_rows
from support.experts import stock_experts
from support.models import llama_3, only_loss

JOBS = [("8B", (8,)), ("8B", (8, 8)), ("8B", (64, 8)), ("70B", (4, 8)), ("70B", (64, 8))]


def timed_plan(example, mesh):
    start = time.perf_counter()
    plan = shardruntime.plan(*example, mesh=mesh, cluster="h100", budget="70GiB", output=only_loss)
    return plan, time.perf_counter() - start


def special_jobs():
    sizes = dict(layers=48, width=2048, rows=32, length=4096, padded=False, vocab_size=151936)
    sizes |= dict(num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128)
    sizes |= dict(moe_intermediate_size=768, num_experts_per_tok=8, output_router_logits=False)
    with torch.device("meta"):
        experts = stock_experts("qwen3_moe", **sizes)
    experts.model.bfloat16()
    yield "Qwen3-30B-A3B", experts, (2, 8)
    for length, mesh in ((2**17, (8,)), (2**20, (8, 8))):
        yield f"Llama-8B, {length:,} tokens", llama_3("8B", rows=1, length=length), mesh


def main():
    for size, mesh in JOBS:
        devices = mesh[0] * (mesh[1] if len(mesh) > 1 else 1)
        plan, seconds = timed_plan(llama_3(size, rows=devices), mesh)
        rows = "; ".join(" ".join(row) for row in comparison_rows(plan)[1:])
        print(
            f"Llama-{size} on {devices} GPUs, planned in {seconds:.0f} s. Predicted: {rows}",
            flush=True,
        )
    for name, example, mesh in special_jobs():
        plan, seconds = timed_plan(example, mesh)
        facts = (line for line in str(plan).splitlines() if line.startswith("Predicted"))
        sentence = str(plan).partition("\n")[0]
        print(f"{name}, planned in {seconds:.0f} s. {sentence} {next(facts)}", flush=True)
    for layers in (8, 80):
        _, seconds = timed_plan(llama_3("8B", rows=64, layers=layers), (8, 8))
        print(f"{layers} layers of Llama-8B on 64 GPUs: planned in {seconds:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FXMETA_CACHE"]:
        main()
