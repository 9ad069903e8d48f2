"""Teach a chat model to answer sums in one style, then sample from it and save it.

torchrun --nproc-per-node=2 sft.py runs/sums
"""

import argparse

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from shardruntime.integrations.transformers import parallelize_trainer

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--budget", default="1600MiB")
options = parser.parse_args()


def question(a, b):
    return [{"role": "user", "content": f"What is {a} plus {b}?"}]


def example(a, b):
    answer = f"By my count, {a} and {b} make {a + b}."
    return {"prompt": question(a, b), "completion": [{"role": "assistant", "content": answer}]}


has_gpus = torch.cuda.is_available()
trainer = SFTTrainer(
    options.model,
    SFTConfig(
        options.folder,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        bf16=has_gpus,
        use_cpu=not has_gpus,
        ddp_backend="nccl" if has_gpus else "gloo",
    ),
    train_dataset=Dataset.from_list([example(a, b) for a in range(12) for b in range(12)]),
)
parallelize_trainer(trainer, budget=options.budget)
say = print if trainer.is_world_process_zero() else lambda *_: None
say(trainer.plan)
trainer.train()

# Every rank samples and saves, as each has a part of the weights.
tokenizer, model = trainer.processing_class, trainer.model.eval()
prompt = tokenizer.apply_chat_template(
    question(13, 4), add_generation_prompt=True, return_tensors="pt"
).to(model.device)
tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False, use_cache=True)
say("Sample:", tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))
trainer.save_model()
trainer.accelerator.end_training()
