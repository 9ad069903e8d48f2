# torchrun --nproc-per-node=2 train.py
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import shardruntime

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
inputs = torch.randn(500, 64)
data = TensorDataset(inputs, inputs[:, :10].argmax(1))
loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 10))

# In place of DistributedDataParallel(model):
model = shardruntime.parallelize(model, (next(iter(loader))[0],), batch="local", budget="1GiB")

optimizer = torch.optim.AdamW(model.parameters())
for x, y in loader:
    logits = model(x)
    loss = nn.functional.cross_entropy(logits, y.to(logits.device))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    print(model.plan, f"\nLast loss: {loss.item():.3f}")
dist.barrier()
dist.destroy_process_group()
