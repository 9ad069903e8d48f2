# torchrun --nproc-per-node=2 passes.py
import torch
import torch.distributed as dist
from torch import nn

import ckptsolve
import fxmeta
import shardruntime
import shardsolve


def never_keep_activations(graph):
    """A pass of our own: whatever the schedule, GELU's results are recomputed."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default):
        node.meta["redo"] = True
    return graph


dist.init_process_group("gloo")
mesh, cluster, budget = dist.init_device_mesh("cpu", (2,)), "cpu", 8 * 2**20
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.GELU())))
x = torch.randn(1024, 128)
expected = model(x).detach()

graph = fxmeta.capture(model, (x,))
sharding = shardsolve.solve(graph, mesh=(2,), cluster=cluster, strategy="fsdp")
local = shardruntime.apply_sharding(graph, sharding, cluster)
local = never_keep_activations(local)
local = shardruntime.annotate_communication(local, cluster)
schedule = ckptsolve.solve(ckptsolve.linearize(local), budget=budget)
overlap = shardruntime.plan_overlap(schedule, budget=budget)
shardruntime.prepare(model, sharding, mesh)
module = shardruntime.assemble(model, mesh, schedule, overlap)

y = module(x)
y.sum().backward()
torch.testing.assert_close(y, expected)
if dist.get_rank() == 0:
    print(local, schedule, sep="\n\n")
dist.barrier()
dist.destroy_process_group()
