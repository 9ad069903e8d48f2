"""torchrun --nproc-per-node=2 with_fabric.py runs/fabric"""

import sys

import lightning
import torch
from torch import nn

from shardruntime.integrations.lightning import FabricStrategy

torch.manual_seed(0)
rows = torch.randn(256, 32)

fabric = lightning.Fabric(strategy=FabricStrategy((rows[:8],), budget="1GiB"), devices=2)
fabric.launch()
model = fabric.setup(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)))
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(rows, 8)):
    loss = nn.functional.mse_loss(model(batch), batch)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    fabric.print(f"loss {loss.item():.3f}")
fabric.save(sys.argv[1], {"model": model, "optimizer": optimizer})
