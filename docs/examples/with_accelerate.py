"""torchrun --nproc-per-node=2 with_accelerate.py runs/accelerate"""

import sys

import torch
from accelerate import Accelerator
from torch import nn

from shardruntime.integrations.accelerate import parallelize_model

torch.manual_seed(0)
rows = torch.randn(256, 32)
model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
model = parallelize_model(accelerator, model, (rows[:8],), budget="1GiB")
optimizer, loader = accelerator.prepare(
    torch.optim.AdamW(model.parameters(), lr=0.01), torch.utils.data.DataLoader(rows, 8)
)
for batch in loader:
    with accelerator.accumulate(model):
        loss = nn.functional.mse_loss(model(batch), batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {loss.item():.3f}")
accelerator.save_state(sys.argv[1])
accelerator.end_training()
