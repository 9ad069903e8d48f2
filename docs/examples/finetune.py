"""Fine-tune a pretrained model within a budget. Stop it, and the same command goes on.

torchrun --nproc-per-node=2 finetune.py runs/first --steps 3
torchrun --nproc-per-node=2 finetune.py runs/first --steps 6
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardruntime

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--budget", default="1400MiB")
options = parser.parse_args()
ROWS, LENGTH = 4, 128

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer("".join(topics.values()), verbose=False).input_ids)
batches = tokens[: len(tokens) - len(tokens) % (ROWS * LENGTH)].view(-1, ROWS, LENGTH)

model = shardruntime.parallelize(
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train(),
    kwargs={"input_ids": batches[0], "labels": batches[0]},
    budget=options.budget,
    output=lambda out: out.loss,
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
say = print if dist.get_rank() == 0 else lambda *_: None
say(model.plan)


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


# A checkpoint is whole once it has its .metadata, which is written last.
done = 0
if saved := sorted(options.folder.glob("step-*/.metadata")):
    dcp.load(loaded := state(0), checkpoint_id=saved[-1].parent)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    done = loaded["step"]
    del loaded

for step in range(done, options.steps):
    batch = batches[step % len(batches)]
    loss = model(input_ids=batch, labels=batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    say(f"step {step}: loss {loss.item():.4f}")
if done < options.steps:
    dcp.save(state(options.steps), checkpoint_id=options.folder / f"step-{options.steps:08}")

model.save_pretrained(options.folder / "model")
if dist.get_rank() == 0:
    tokenizer.save_pretrained(options.folder / "model")
dist.barrier()
dist.destroy_process_group()
