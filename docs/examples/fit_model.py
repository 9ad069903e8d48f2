import torch
from torch import nn

import ckptsolve
import fxmeta

model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)))
x = torch.randn(8, 128, 64)

model = ckptsolve.fit(model, (x,), budget="24MiB")
print(model.plan)

optimizer = torch.optim.AdamW(model.parameters())


def step():
    model(x).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


print(f"Measured: {fxmeta.measure_peak(step) / 2**20:.1f} MiB")
