"""`parallelize` against plans written by hand, on every GPU or else on two CPU ranks.

racing.py [eager] [compiled] [budgets] [experts] [long_rows]
"""

import sys
from functools import partial

import torch
import torch.distributed as dist
from measuring import MIB, ON_CUDA, build, side_by_side, trainer, with_peak
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardruntime
from shardruntime.cli.launching import on_ranks
from shardruntime.running.meshes import join_world, open_mesh
from support.experts import Routed
from support.forcing import forced
from support.models import Example, only_loss
from support.models import long_rows as long_example
from support.parity import sliced

BUDGET_SHARES = (1.6, 1.0, 0.8)


def layers(model):
    return [layer for m in model.modules() if isinstance(m, torch.nn.ModuleList) for layer in m]


def own_rows(example):
    rows = len(example.kwargs["input_ids"]) // dist.get_world_size()
    return sliced(example, slice(rows * dist.get_rank(), rows * (dist.get_rank() + 1)))


def ours(name, budget=None, compile=False):
    example = build(name)
    options = {"budget": budget, "compile": compile, "micro_batches": 1}
    module = shardruntime.parallelize(*example, output=only_loss, **options)
    return trainer(example, module)


def ddp(name, compile=False):
    example = build(name)
    module = torch.nn.parallel.DistributedDataParallel(example.model)
    return trainer(own_rows(example), torch.compile(module) if compile else module)


def fsdp2(name, checkpointing=False, compile=False):
    example = build(name)
    for layer in layers(example.model) if compile else ():
        layer.compile()  # Layer by layer, as torchtitan does.
    if checkpointing:
        example.model.gradient_checkpointing_enable()
    for module in (*layers(example.model), example.model):
        fully_shard(module, mesh=open_mesh(join_world()))
    return trainer(own_rows(example))


def tensor_parallel(name):
    example = build(name)
    by_columns = "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"
    styles = {f"{part}_proj": ColwiseParallel() for part in by_columns}
    styles |= {f"{part}_proj": RowwiseParallel() for part in ("self_attn.o", "mlp.down")}
    for layer in layers(example.model):
        parallelize_module(layer, open_mesh(join_world()), styles)
    return trainer(example)


RIVALS = {
    "llama-wide": (ddp, fsdp2, tensor_parallel),
    "llama-deep": (ddp, fsdp2, tensor_parallel),
    "gpt2-long": (ddp, fsdp2),
}


def against(name, rivals, **options):
    times = side_by_side({make.__name__: make(name, **options) for make in (ours, *rivals)}, 11)
    ratios = ", ".join(f"{1 / times[r.__name__][1]:.2f}x {r.__name__}" for r in rivals)
    label = f"{name}, all compiled" if options else name
    return f"{label}: {times['ours'][0]:.2f} s a step, which is {ratios}"


def eager():
    return "\n".join(against(name, rivals) for name, rivals in RIVALS.items())


def compiled():
    return "\n".join(against(name, (ddp, fsdp2), compile=True) for name in RIVALS)


def budgets():
    lines = []
    step, peak = with_peak(lambda: fsdp2("gpt2-long", checkpointing=True))
    steps, peaks = {"FSDP2 with checkpointing": step}, [peak]
    for share in BUDGET_SHARES:
        steps[f"budget {share:g}x"], found = with_peak(
            lambda s=share: ours("gpt2-long", int(s * peak))
        )
        peaks.append(found)
    for (name, (_, ratio)), found in zip(side_by_side(steps, 5).items(), peaks, strict=True):
        lines.append(f"gpt2-long, {name}: peak {found / MIB:.0f} MiB, {ratio:.2f}x the time")
    return "\n".join(lines)


def experts():
    """Against plans by hand; and with all tokens for one rank's experts, against even routing."""
    device, tokens = "cuda" if ON_CUDA else "cpu", 2**16 if ON_CUDA else 2**12
    torch.manual_seed(0)
    x, experts = torch.randn(tokens, 256, device=device), 4 * dist.get_world_size()
    even = torch.arange(2 * tokens, device=device).view(-1, 2) % experts
    with forced(experts=["t+e"]):
        module = shardruntime.parallelize(Routed(2, experts, 256, 512), (x, even), micro_batches=1)
    routings = {"even": even, "worst": even % 4}
    times = side_by_side({name: trainer(Example(module, (x, r))) for name, r in routings.items()})
    worst = f"The worst routing takes {times['worst'][1]:.2f}x the time of an even one"
    return f"{against('qwen3-moe', (ddp, fsdp2))}\n{worst}"


def long_rows():
    """One row on all ranks, against plain PyTorch on each."""
    lines, sizes = [], dict(length=2**15 if ON_CUDA else 2**13, layers=2, width=128, heads=2)
    for kind in ("causal", "window", "packed"):
        cases = {kind: partial(long_example, kind, **sizes)}

        def split(kind=kind, cases=cases):
            example = build(kind, cases)
            return trainer(example, shardruntime.parallelize(*example, output=only_loss))

        plain, theirs = with_peak(lambda kind=kind, cases=cases: trainer(build(kind, cases)))
        step, peak = with_peak(split)
        ratio = side_by_side({"plain": plain, "ours": step}, 5)["ours"][1]
        lines.append(f"{kind}: {ratio:.2f}x the time, {peak / MIB:.0f} of {theirs / MIB:.0f} MiB")
        del plain, step
    return "\n".join(lines)


if __name__ == "__main__":
    for part in (eager, compiled, budgets, experts, long_rows):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(on_ranks(torch.cuda.device_count() or 2, part), flush=True)
