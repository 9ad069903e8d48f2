"""What a rank's budget leaves beside the model and its optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import fx, nn
from torch.distributed.tensor import DTensor

from ckptsolve.offloading import home_of
from fxmeta import Device, TensorSpec, describe_device
from fxmeta.costing import WeightShard, given_bytes, lasting_bytes, weight_bytes
from fxmeta.graph import signature_of, tensor_specs
from shardruntime.planner.request import Request
from shardruntime.running import Peers, split_axes_of

# A whole model that takes more of the budget than this was never going to leave room in it.
WHOLE_MODEL_SHARE = 7 / 8


def _room_beside(
    model: nn.Module, on: torch.device, device: Device, budget: int, ranks: int
) -> int:
    """The budget less the model's tensors, or less their shards if it fits only as those."""
    room, held = budget - device.reserve_bytes(budget), weight_bytes(model, on)
    is_whole = not any(isinstance(p, DTensor) for p in model.parameters())
    return room - (held // ranks if is_whole and held > WHOLE_MODEL_SHARE * room else held)


def calibration_room(model: nn.Module, peers: Peers, budget: int | None) -> float:
    """What measuring the links may take."""
    if budget is None:
        return math.inf
    device = describe_device(peers.device)
    return _room_beside(model, peers.device, device, budget, peers.mesh.size())


def capture_room(model: nn.Module, on: torch.device, request: Request) -> float:
    """What working out the values that the model reads may take. As for measuring, none is all."""
    room = _room_beside(model, on, request.cluster.device, request.budget, request.devices)
    stored = (p for p in model.parameters() if p.requires_grad and isinstance(p, DTensor))
    room -= _state_bytes(stored, request)
    return room if room > 0 else math.inf


def _state_bytes(weights: Iterable[DTensor], request: Request) -> int:
    shards: list[TensorSpec] = [
        WeightShard.cut(tuple(w.shape), w.dtype, tuple(w.device_mesh.shape), axes)
        for w in weights
        if (axes := split_axes_of(w)) is not None and not ((home := home_of(w)) and home.state)
    ]
    return lasting_bytes(request.optimizer, shards, request.cluster.device)


def planning_room(model: nn.Module, graph: fx.GraphModule, request: Request) -> int:
    """What measuring ops may take, beside the inputs and any state that the optimizer has."""
    device, on = request.cluster.device, signature_of(graph).device
    room = _room_beside(model, on, device, request.budget, request.devices)
    room -= given_bytes(graph) // (request.devices if request.batch == "local" else 1)
    # The state of weights that this graph doesn't train is out of the request's budget already.
    trained = weights_to_train(graph)
    stored = (p for n, p in model.named_parameters() if n in trained and isinstance(p, DTensor))
    return room - _state_bytes(stored, request)


def weights_to_train(graph: fx.GraphModule) -> set[str]:
    """The weights that a graph's outputs have gradients for. It needs no costs."""
    reached, pending = set(), list(graph.graph.output_node().all_input_nodes)
    while pending:
        node = pending.pop()
        if node not in reached and any(spec.requires_grad for spec in tensor_specs(node)):
            reached.add(node)
            pending += node.all_input_nodes
    return {str(node.target) for node in reached if node.op == "get_attr"}
