"""Train GPT-2 on two ranks, within a budget that plain data parallelism exceeds.

Run it with `python`, which starts the ranks, or with `torchrun --nproc-per-node=N`.
"""

import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import fxmeta
import shardruntime

ROWS, LENGTH, STEPS, MIB = 8, 128, 12, 2**20


def batches(device):
    """Bytes of Python's language reference, which every installation has."""
    text = torch.tensor(list("".join(topics.values()).encode()[: STEPS * ROWS * LENGTH]))
    tokens = text.view(ROWS, STEPS, LENGTH).transpose(0, 1).contiguous().to(device)
    return [{"input_ids": rows, "labels": rows} for rows in tokens]


def build(device):
    torch.manual_seed(0)
    sizes = dict(vocab_size=256, n_positions=LENGTH, n_embd=128, n_layer=4, n_head=4)
    rates = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    config = GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0, use_cache=False)
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model.to(device)


def train(model, data):
    """The losses, and the peak memory of a step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return [step(batch) for batch in data], fxmeta.measure_peak(lambda: step(data[0]))


def main(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda *_: None
    data = batches(device)

    own_rows = {name: rows.chunk(ranks)[rank] for name, rows in data[0].items()}
    peaks = [train(torch.nn.parallel.DistributedDataParallel(build(device)), [own_rows])[1]]
    dist.broadcast_object_list(peaks)
    # On a GPU, the math libraries' own workspace is there whatever the plan.
    fixed = fxmeta.describe_device(device).workspace_bytes
    budget = fixed + int(0.6 * (peaks[0] - fixed))

    model = shardruntime.parallelize(build(device), kwargs=data[0], budget=budget)
    say(model.plan)
    losses, peak = train(model, data)
    say(f"\nDistributedDataParallel peaks at {peaks[0] / MIB:.1f} MiB a rank.")
    figures = (nbytes / MIB for nbytes in (budget, model.plan.peak_bytes, peak))
    say("Budget {:.1f} MiB: predicted {:.1f} MiB, measured {:.1f} MiB.".format(*figures))

    if rank == 0:
        say(f"\nstep  {ranks} ranks  one process")
        for step, pair in enumerate(zip(losses, train(build(device), data)[0], strict=True)):
            say("{:4}  {:7.4f}  {:11.4f}".format(step, *pair))


def run(rank, ranks, address):
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    device = torch.device("cuda", local_rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group(
        "nccl" if on_gpus else "gloo", address, timedelta(minutes=5), ranks, rank
    )
    main(device)
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo can abort while the interpreter shuts down.


if __name__ == "__main__":
    if "RANK" in os.environ:
        run(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    else:
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run, (2, Path(folder, "store").as_uri()), nprocs=2)
