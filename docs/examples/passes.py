# torchrun --nproc-per-node=2 passes.py
import torch
import torch.distributed as dist
from torch import nn

import ckptsolve
import fxmeta
import shardruntime
import shardsolve

aten = torch.ops.aten


def replace_nans(graph):
    """A pass of our own, which adds a node after each linear layer."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.linear.default):
        with graph.graph.inserting_after(node):
            new = graph.graph.call_function(aten.nan_to_num.default, (node,))
        node.replace_all_uses_with(new, lambda user: user.target is not aten.nan_to_num.default)
    graph.recompile()
    return graph


def never_keep_activations(graph):
    """And one on a rank's graph: whatever the schedule, GELU's results are recomputed."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.gelu.default):
        node.meta["redo"] = True
    return graph


dist.init_process_group("gloo")
mesh, cluster, budget = dist.init_device_mesh("cpu", (2,)), "cpu", 8 * 2**20
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(128, 128), nn.GELU())))
x = torch.randn(1024, 128)
expected = model(x).detach()

graph = fxmeta.capture(model, (x,))
graph = fxmeta.annotate(replace_nans(graph))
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
torch.testing.assert_close(module(x[:301]), expected[:301])
if dist.get_rank() == 0:
    print(local, schedule, sep="\n\n")
dist.barrier()
dist.destroy_process_group()
