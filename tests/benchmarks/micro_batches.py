"""Micro-batches against accumulation by hand, and a pipeline against PyTorch's, on two ranks."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measuring import MIB, ON_CUDA, build, side_by_side, trainer, with_peak
from racing import own_rows
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardruntime
from shardruntime.cli.launching import on_ranks
from shardruntime.running.meshes import join_world
from support.models import only_loss
from support.parity import sliced

NAME, ROUNDS = "llama-deep", 11


def ours(**options):
    example = build(NAME)
    module = shardruntime.parallelize(*example, output=only_loss, **options)
    step = trainer(example, module)
    step.plan = module.plan
    return step


def by_hand(count):
    """DDP with `no_sync`, and each part's loss weighed by its share of all labels."""
    example = build(NAME)
    module = nn.parallel.DistributedDataParallel(example.model, gradient_as_bucket_view=True)
    optimizer, own = torch.optim.AdamW(module.parameters(), lr=1e-5), own_rows(example)
    size = len(own.kwargs["input_ids"]) // count

    def step():
        labels = (own.kwargs["labels"][:, 1:] != -100).sum()
        dist.all_reduce(labels)
        for index in range(count):
            part = sliced(own, slice(index * size, (index + 1) * size))
            with module.no_sync() if index < count - 1 else nullcontext():
                loss = module(**part.kwargs, num_items_in_batch=labels).loss
                (dist.get_world_size() * loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class LlamaStage(nn.Module):
    """An even share of the layers. It gets the mask ready-made, which spares it some work."""

    def __init__(self, llama, stage, stages):
        super().__init__()
        inner, each = llama.model, len(llama.model.layers) // stages
        self.embedding = inner.embed_tokens if stage == 0 else None
        self.layers, self.rotary = inner.layers[stage * each : (stage + 1) * each], inner.rotary_emb
        self.ending = nn.Sequential(inner.norm, llama.lm_head) if stage == stages - 1 else None

    def forward(self, x, mask):
        x = self.embedding(x) if self.embedding else x
        tables = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, attention_mask=mask, position_embeddings=tables)
        return self.ending(x) if self.ending else x


def torch_1f1b(count):
    example, rank, stages = build(NAME), dist.get_rank(), dist.get_world_size()
    tokens, mask, labels = map(example.kwargs.get, ("input_ids", "attention_mask", "labels"))
    module = LlamaStage(example.model, rank, stages)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-5)
    causal = torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool, device=mask.device).tril()
    mask, labels = causal & mask.bool()[:, None, None], F.pad(labels[:, 1:], (0, 1), value=-100)
    valid = (labels != -100).sum()

    def loss(logits, target):
        return (
            F.cross_entropy(logits.flatten(0, 1).float(), target.flatten(), reduction="sum") / valid
        )

    stage = PipelineStage(module, rank, stages, tokens.device)
    schedule = Schedule1F1B(stage, count, loss_fn=loss, scale_grads=False)

    def step():
        last = {"target": labels} if rank == stages - 1 else {}
        schedule.step(*(() if rank else (tokens,)), mask=mask, return_outputs=False, **last)
        optimizer.step()
        optimizer.zero_grad()

    return step


def together(step):
    """A step that ends on all ranks at once, as stages otherwise end at different times."""
    return lambda: (step(), dist.barrier())


def most(nbytes):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, nbytes)
    return max(found)


def compared(label, rival, make):
    theirs, peak = with_peak(rival)
    peak = most(peak)
    step, own = with_peak(lambda: make(peak))
    times = side_by_side({"theirs": together(theirs), "ours": together(step)}, ROUNDS)
    return (
        f"{NAME} against {label}: {times['ours'][1]:.2f}x the time, at a peak of "
        f"{most(own) / MIB:.0f} MiB against {peak / MIB:.0f}. {str(step.plan).splitlines()[0]}"
    )


def accumulation():
    join_world()
    count = len(build(NAME).kwargs["input_ids"]) // dist.get_world_size()
    label = f"DDP in {count} parts by hand"
    makers = lambda peak: ours(budget=peak), lambda peak: ours(budget=peak, micro_batches=count)
    return "\n".join(compared(label, lambda: by_hand(count), make) for make in makers)


def pipeline():
    join_world()
    options = {"strategy": "pipeline", "mesh": dist.get_world_size(), "micro_batches": 8}
    return compared("PyTorch's 1F1B", lambda: torch_1f1b(8), lambda peak: ours(**options))


if __name__ == "__main__":
    if not ON_CUDA or torch.cuda.device_count() > 1:
        for part in (accumulation, pipeline):
            print(on_ranks(2, part), flush=True)
