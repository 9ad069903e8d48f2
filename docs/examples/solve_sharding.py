import torch
from torch import nn

import fxmeta
import shardsolve

with torch.device("meta"):
    model = nn.Sequential(nn.Linear(8192, 32768), nn.GELU(), nn.Linear(32768, 8192))
    x = torch.empty(256, 8192)

graph = fxmeta.capture(model, (x,))
print(shardsolve.solve(graph, mesh=8, cluster="h100", budget="2GiB"))
