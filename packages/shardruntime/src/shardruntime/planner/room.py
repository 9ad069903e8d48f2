"""What a rank's budget leaves for measuring."""

from __future__ import annotations

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor

from fxmeta import Device, TensorSpec
from fxmeta.costing import given_bytes, local_part, optimizer_cost, weight_bytes
from fxmeta.graph import node_meta, signature_of
from shardruntime.planner.request import Request

# A whole model that takes more of the budget than this was never going to leave room in it.
WHOLE_MODEL_SHARE = 7 / 8


def room_beside(model: nn.Module, on: torch.device, device: Device, budget: int, ranks: int) -> int:
    """The budget less the model's tensors, or less their shards if it fits only as those."""
    room, held = budget - device.reserve_bytes(budget), weight_bytes(model, on)
    is_whole = not any(isinstance(p, DTensor) for p in model.parameters())
    return room - (held // ranks if is_whole and held > WHOLE_MODEL_SHARE * room else held)


def planning_room(model: nn.Module, graph: fx.GraphModule, request: Request) -> int:
    """The same beside a call's inputs and, once training has begun, the optimizer's state."""
    device, on = request.cluster.device, signature_of(graph).device
    room = room_beside(model, on, device, request.budget, request.devices)
    room -= given_bytes(graph) // (request.devices if request.batch == "local" else 1)
    # The state of weights that this graph doesn't train is out of the request's budget already.
    outputs = graph.graph.output_node().all_input_nodes
    if any(getattr(node_meta(node)["spec"], "requires_grad", False) for node in outputs):
        stored = (p for p in model.parameters() if isinstance(p, DTensor) and p.requires_grad)
        shards = [TensorSpec.of(local_part(p)) for p in stored]
        room -= optimizer_cost(request.optimizer, shards, device).state_bytes
    return room
